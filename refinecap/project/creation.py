"""Create a DVC project from the template files, linked to the installed library."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from refinecap.errors import UserError
from refinecap.project.library import link_library
from refinecap.project.template_files import (
    RECORD_NAME,
    TEMPLATE_ROOT,
    format_record,
    read_template,
)

PHOTOS_PRESET = TEMPLATE_ROOT / "presets" / "photos.yaml"
_FALLBACK_AUTHOR = ("-c", "user.name=refinecap init", "-c", "user.email=init@refinecap.invalid")


def create_project(directory: Path, data_root: Path | None) -> None:
    """Use presets/photos.yaml on `data_root`, or the demo if None. Rolls back on failure."""
    directory_existed = directory.exists()
    if directory_existed and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} is not an empty directory. Specify a new or empty directory.")
    if not shutil.which("git"):
        raise UserError("A DVC project needs git, which is not on PATH. Install it and run again.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        _write_template_files(directory, data_root)
        _create_initial_commit(directory)
        link_library(directory)
    except BaseException:
        for path in list(directory.iterdir()):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        if not directory_existed:
            directory.rmdir()
        raise


def _write_template_files(directory: Path, data_root: Path | None) -> None:
    template = read_template()
    for name, text in (template | {RECORD_NAME: format_record(template)}).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())
    if data_root is not None:
        # A JSON string is valid YAML. Text substitution preserves the preset's comments.
        quoted_root = json.dumps(str(data_root.resolve()), ensure_ascii=False)
        preset = PHOTOS_PRESET.read_text(encoding="utf-8")
        params = re.sub(r"(?m)(?<=^  root: )\S+", lambda _: quoted_root, preset, count=1)
        (directory / "params.yaml").write_text(params, encoding="utf-8")


def _create_initial_commit(directory: Path) -> None:
    def run_git(*arguments: str, check: bool = True) -> bool:
        result = subprocess.run(["git", *arguments], cwd=directory, capture_output=True, text=True)
        if check and result.returncode:
            raise UserError(f"git could not initialise {directory}: {result.stderr.strip()}")
        return not result.returncode

    run_git("init")
    run_git("add", "--force", ".")  # overrides the user's global gitignore
    author = () if run_git("var", "GIT_COMMITTER_IDENT", check=False) else _FALLBACK_AUTHOR
    run_git(*author, "commit", "--message", "Start a RefineCap project")
