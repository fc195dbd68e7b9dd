"""Scratch directories for resumable stages, keyed by a hash of parameters, code and inputs."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from refinecap.console import log_message
from refinecap.digests import hash_file, hash_json
from refinecap.files import resolve_project_path

_MAX_STALE_DIRECTORIES = 3
_MAX_STALE_AGE_SECONDS = 14 * 24 * 3600


def compute_scratch_key(packages: Sequence[str], *inputs: object) -> str:
    """Hash `inputs` with the source of the library's top-level modules and of `packages`."""
    library_root = Path(__file__).parent
    source_paths = list(library_root.glob("*.py"))
    for package in packages:
        source_paths += (library_root / package).rglob("*.py")
    return hash_json([hash_file(path) for path in sorted(source_paths)], *inputs)[:16]


@contextmanager
def lock_scratch_directory(stage: str, key: str) -> Iterator[Path]:
    """Yield a locked directory that persists after an exception or kill and is deleted on success.

    It is in the main workspace, so it persists when DVC deletes a queued experiment's workspace.
    """
    stage_directory = resolve_project_path(".scratch") / stage
    stage_directory.mkdir(parents=True, exist_ok=True)
    directory = stage_directory / key
    lock = _create_lock(directory)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log_message(f"Another job is running an identical {stage} stage; waiting for its lock.")
        lock.acquire()
    try:
        _delete_stale_directories(stage_directory, directory)
        directory.mkdir(exist_ok=True)
        yield directory
        shutil.rmtree(directory)
    finally:
        lock.release()


def _create_lock(directory: Path) -> FileLock:
    return FileLock(directory.with_suffix(".lock"))


def _delete_stale_directories(stage_directory: Path, current_directory: Path) -> None:
    age_seconds = {}
    for directory in stage_directory.iterdir():
        with suppress(FileNotFoundError, Timeout):  # another job deleted it, or holds its lock
            if directory.is_dir() and directory != current_directory:
                with _create_lock(directory).acquire(blocking=False):
                    age_seconds[directory] = time.time() - directory.stat().st_mtime
    for index, directory in enumerate(sorted(age_seconds, key=age_seconds.__getitem__)):
        if index >= _MAX_STALE_DIRECTORIES or age_seconds[directory] > _MAX_STALE_AGE_SECONDS:
            with suppress(Timeout), _create_lock(directory).acquire(blocking=False):
                shutil.rmtree(directory, ignore_errors=True)
