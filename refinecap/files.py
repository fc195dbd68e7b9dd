"""Project path resolution, atomic writes and disk space checks."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from refinecap.errors import UserError


def resolve_project_path(path: str | Path) -> Path:
    """Resolve a path from params.yaml against the main workspace, even in a queued experiment."""
    return Path(os.environ.get("DVC_ROOT") or Path.cwd()) / Path(path).expanduser()


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    Writing in place would also corrupt DVC's cache, to which the previous output is hard-linked.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is deterministic, so a retry overwrites the temporary file of a killed process.
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def require_disk_space(directory: Path, required_bytes: int, purpose: str) -> None:
    """Raise UserError if `directory` has less than `required_bytes` free."""
    directory.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise UserError(
            f"{directory} has {free_bytes / 1e6:,.0f} MB free, and {purpose} needs "
            f"{required_bytes / 1e6:,.0f} MB. Free some disk space and run again."
        )
