"""Recursive listing of a dataset directory."""

import os
from pathlib import Path


def list_files(root: Path) -> list[str]:
    """Return sorted paths relative to `root`, excluding hidden files and nested projects."""
    files: list[str] = []
    visited: set[Path] = set()
    pending = [""]
    pending_symlinks: list[str] = []
    # Visit symlinks last, so that a directory reachable both ways is listed under its real path.
    while pending or pending_symlinks:
        prefix = (pending or pending_symlinks).pop()
        directory = (root / prefix).resolve()
        if directory in visited or (prefix and _should_skip_directory(directory, root)):
            continue
        visited.add(directory)
        with os.scandir(directory) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith((".", "~$", "__MACOSX")):
                    continue
                if entry.is_dir():
                    stack = pending_symlinks if entry.is_symlink() else pending
                    stack.append(f"{prefix}{entry.name}/")
                elif entry.is_file():
                    files.append(prefix + entry.name)
    return sorted(files)


def _should_skip_directory(directory: Path, root: Path) -> bool:
    """Skip unreadable directories (lost+found), nested projects, and ancestors of `root`."""
    return (
        not os.access(directory, os.R_OK | os.X_OK)
        or ((directory / "dvc.yaml").exists() and (directory / "stages").exists())
        or root.resolve().is_relative_to(directory)
    )
