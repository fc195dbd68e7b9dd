"""Run DVC's command line in a project."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from refinecap.errors import UserError
from refinecap.metrics.inputs.revisions import find_project_root

DVC_COMMAND = (sys.executable, "-m", "dvc")


def require_project_root() -> Path:
    root = find_project_root()
    if root is None:
        raise UserError(
            f"{Path.cwd()} is not in a DVC project. Change to the project's directory, or create "
            "a project with `refinecap init DIRECTORY`."
        )
    return root


def run_dvc(root: Path, *arguments: str, thread_count: int | None = None) -> None:
    """Run a DVC command in this interpreter's environment, redirecting its stdout to stderr."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = os.environ | {"PATH": path}
    if thread_count:
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(thread_count))
    if subprocess.run([*DVC_COMMAND, *arguments], cwd=root, env=environment, stdout=2).returncode:
        raise UserError(f"DVC failed; see its output above. Arguments: {shlex.join(arguments)}")


def capture_dvc_output(root: Path, *arguments: str) -> str:
    """Return a DVC command's stdout. Unlike with `--quiet`, a failure includes DVC's message."""
    result = subprocess.run([*DVC_COMMAND, *arguments], cwd=root, capture_output=True)
    if result.returncode:
        message = result.stderr.decode(errors="replace").strip()
        raise UserError(f"DVC failed. Arguments: {shlex.join(arguments)}\n{message}")
    return os.fsdecode(result.stdout)
