"""Digests of the external files that later stages read, so that DVC detects changes."""

from collections.abc import Sequence
from pathlib import Path

from refinecap.datasets.file_listing import list_files
from refinecap.digests import compute_cached_digests
from refinecap.errors import UserError
from refinecap.files import resolve_project_path
from refinecap.formats import Format, format_rerun_hint

INPUTS_FORMAT = Format("inputs", 1, format_rerun_hint("prepare"))


def list_input_files(parameter: str, value: str | None, pattern: str | None = None) -> list[Path]:
    """Return the file at `value` or, if it is a directory, its files that match `pattern`."""
    if value is None:
        return []
    path = resolve_project_path(value)
    if path.is_file():
        return [path]
    if pattern and path.is_dir():
        if files := [path / file for file in list_files(path) if Path(file).match(pattern)]:
            return files
        raise UserError(f"{parameter} is {value}, but {path} contains no {pattern} file.")
    raise UserError(f"{parameter} is {value}, but there is no file at {path}.")


def write_hashes(path: Path, files: Sequence[Path]) -> None:
    rows = zip((file.name for file in files), compute_cached_digests(files), strict=True)
    INPUTS_FORMAT.write_json(path, {"files": [{"name": n, "digest": d} for n, d in rows]})
