"""Repair the two lock files that DVC rewrites in place, which a kill can leave truncated.

`./run` does this automatically. Without it, run: python -m refinecap.project.recovery
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from refinecap.console import log_message
from refinecap.files import replace_atomically

# A truncation invalidates only the last lines. An earlier error is a manual edit, and is kept.
_MAX_INCOMPLETE_LINES = 10
_FIELD_PATTERNS = {
    "path": r".+",
    "hash": r"md5(-dos2unix)?",
    "md5": r"[0-9a-fA-F]{32}(\.dir)?",
    "size": r"\d+",
    "nfiles": r"\d+",
    "isexec": r"true|false",
}
_YAML_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # loads every scalar as str


def repair_lock_files(project_root: Path) -> list[str]:
    """Return the names of the repaired files. Writes nothing if both files are valid."""
    state_directory = project_root / ".dvc" / "tmp"
    if not state_directory.is_dir() or not _find_truncated_files(project_root):
        return []
    try:
        # Hold DVC's locks: a file that a running command is writing also appears truncated.
        with (
            FileLock(state_directory / "lock", timeout=0),
            FileLock(state_directory / "rwlock.lock", timeout=0),
        ):
            valid_prefixes = _find_truncated_files(project_root)
            for path, valid_prefix in valid_prefixes.items():
                if valid_prefix:  # DVC restores the removed stages from its run cache
                    with replace_atomically(path) as temporary_path:
                        temporary_path.write_bytes(valid_prefix)
                else:
                    path.unlink()
            return [path.name for path in valid_prefixes]
    except Timeout:
        return []


def _find_truncated_files(project_root: Path) -> dict[Path, bytes]:
    """Return the longest valid prefix, possibly empty, of each truncated file."""
    valid_prefixes = {}
    for path, find_prefix in (
        (project_root / "dvc.lock", _find_lock_file_prefix),
        (project_root / ".dvc" / "tmp" / "rwlock", _find_rwlock_prefix),
    ):
        if path.is_file() and (valid_prefix := find_prefix(path.read_bytes())) is not None:
            valid_prefixes[path] = valid_prefix
    return valid_prefixes


def _find_rwlock_prefix(content: bytes) -> bytes | None:
    try:
        json.loads(content)
    except ValueError:
        return b""
    return None


def _find_lock_file_prefix(content: bytes) -> bytes | None:
    """Return None if `content` is valid, or is invalid for another reason than truncation."""
    if b"\n>>>>>>>" in content or _is_valid_lock_file(content):  # the marker is a merge conflict's
        return None
    lines = content.splitlines(keepends=True)
    for _ in range(_MAX_INCOMPLETE_LINES):
        lines = lines[:-1]
        if not lines or _is_valid_lock_file(b"".join(lines)):
            return b"".join(lines)
    return None


def _is_valid_lock_file(content: bytes) -> bool:
    try:
        document = yaml.load(content, _YAML_LOADER)
        stages = document.get("stages", {}).values()
        return document["schema"] == "2.0" and all(map(_is_valid_stage, stages))
    except yaml.YAMLError, AttributeError, KeyError:  # the last two: a node is not a full mapping
        return False


def _is_valid_stage(stage: dict[str, Any]) -> bool:
    entry_lists = [stage.get("deps", []), stage.get("outs", [])]
    return (
        bool(stage.get("cmd"))
        and all(isinstance(values, dict) for values in stage.get("params", {}).values())
        and all(isinstance(entries, list) for entries in entry_lists)
        and all(_is_valid_entry(entry) for entries in entry_lists for entry in entries)
    )


def _is_valid_entry(entry: dict[str, Any]) -> bool:
    return bool(entry.get("path")) and all(
        re.fullmatch(pattern, str(entry[key]))
        for key, pattern in _FIELD_PATTERNS.items()
        if key in entry
    )


if __name__ == "__main__":
    for file_name in repair_lock_files(Path()):
        log_message(f"Repaired DVC's {file_name}, which a killed process had left truncated.")
