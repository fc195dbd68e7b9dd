"""Resolve annotation entries to image files, restricted to the image directory."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from refinecap.datasets.file_listing import list_files
from refinecap.datasets.image_ids import (
    fold_case,
    get_basename,
    group_by_key,
    is_image_name,
    strip_image_suffix,
)
from refinecap.datasets.problems import ProblemKind, Problems
from refinecap.datasets.readers.annotations import SPLIT_ALIASES, AnnotationEntry

_MAX_CANDIDATES = 200

_OUTSIDE_DIRECTORY = ProblemKind(
    "images outside the image directory",
    "Set data.images to a directory that contains all the images.",
    is_fatal=True,
)
_AMBIGUOUS_NAME = ProblemKind(
    "names that match multiple files",
    "Include their directories in the annotations, or set data.images to the correct one.",
    is_fatal=True,
)
_DIRECTORY_MISMATCH = ProblemKind(
    "images in a different directory than annotated", "Each is matched by its file name."
)


class ImageResolver:
    def __init__(
        self, image_directory: Path, entries: Sequence[AnnotationEntry], problems: Problems
    ) -> None:
        self._image_directory = image_directory
        self._root = os.path.abspath(image_directory)  # noqa: PTH100 (must not resolve symlinks)
        self._entries = entries
        self._problems = problems
        self._base_directories: dict[Path, str] = {}
        self._listing_cache: dict[str, set[str]] = {}
        self.rejected_entries: set[AnnotationEntry] = set()
        """Unresolved entries that are already reported, and must not be reported as missing."""

    @cached_property
    def files(self) -> list[str]:
        return list_files(self._image_directory) if self._image_directory.is_dir() else []

    def resolve_entry(self, entry: AnnotationEntry) -> str | None:
        """Return the path of the entry's file relative to the image directory, or None."""
        bases = dict.fromkeys((self._get_base_directory(entry), "."))
        paths = [self._to_relative_path(posixpath.join(base, entry.file)) for base in bases]
        for path in paths:
            if is_contained_path(path) and self._has_file(path):
                return path
        if not is_contained_path(entry.file) and any(
            not is_contained_path(path) and os.path.isfile(f"{self._root}/{path}")  # noqa: PTH113
            for path in paths
        ):
            return self._reject_entry(_OUTSIDE_DIRECTORY, entry, entry.file)
        return self._search_by_name(entry, paths[0])

    def list_unannotated_images(self, annotated_files: set[str], recursive: bool) -> list[str]:
        """Unless `recursive`, search only the directories that contain an annotated file."""
        files = self.files
        if not recursive:
            directories = {posixpath.dirname(file) for file in annotated_files}
            files = sorted(
                posixpath.join(directory, name)
                for directory in directories
                for name in self._list_directory(directory)
            )
        return [file for file in files if file not in annotated_files and is_image_name(file)]

    def _search_by_name(self, entry: AnnotationEntry, expected_path: str) -> str | None:
        """`expected_path` is `entry.file` joined to the directory of its annotation file."""
        directory, _, name = fold_case(entry.file).rpartition("/")
        candidates = self._files_by_name.get(name, [])
        if not candidates and not is_image_name(name):  # `name` is an id or a stem
            candidates = self._files_by_stem.get(name.lstrip("0"), [])
        if not candidates:
            return None
        if len(candidates) > _MAX_CANDIDATES:
            detail = f"{len(candidates):,} files are named {name}"
            return self._reject_entry(_AMBIGUOUS_NAME, entry, detail)
        expected_directory = fold_case(posixpath.dirname(expected_path))
        parents = {file: fold_case(posixpath.dirname(file)) for file in candidates}
        matches = [file for file in candidates if _has_path_suffix(parents[file], directory)] or [
            file
            for file in candidates
            if parents[file] and _has_path_suffix(directory, parents[file])
        ]
        # Ignore the directory only if no other entry has this file name: a missing cats/1.jpg
        # must not resolve to dogs/1.jpg.
        annotated_paths = self._annotated_paths_by_name[name]
        if len({base for base, _ in annotated_paths}) > 1:
            base = self._get_base_directory(entry)
            matches = [file for file in matches if base == "." or file.startswith(f"{base}/")]
        elif not matches and len(candidates) == len(annotated_paths) == 1:
            if parents[candidates[0]]:
                detail = f"{entry.file} resolved to {candidates[0]}"
                self._problems.add(_DIRECTORY_MISMATCH, entry.source, entry.location, detail)
            return candidates[0]
        for tie_breaker in (
            lambda file: parents[file] == expected_directory,
            lambda file: entry.split is not None and entry.split in _parse_directory_splits(file),
            lambda file: parents[file] == directory != "",
            lambda file: get_basename(file) == get_basename(entry.file),
        ):
            if len(matches) > 1:
                matches = list(filter(tie_breaker, matches)) or matches
        if len(matches) > 1:
            detail = f"{entry.file} matches {matches[0]} and {matches[1]}"
            return self._reject_entry(_AMBIGUOUS_NAME, entry, detail)
        return matches[0] if matches else None

    def _reject_entry(self, kind: ProblemKind, entry: AnnotationEntry, detail: str) -> str | None:
        self._problems.add(kind, entry.source, entry.location, detail)
        self.rejected_entries.add(entry)
        return None

    def _get_base_directory(self, entry: AnnotationEntry) -> str:
        """Return the directory that `entry.file` starts from, relative to the image directory."""
        if not entry.location:  # a sidecar entry: `file` is already the full relative path
            return "."
        if entry.source not in self._base_directories:
            base = os.path.relpath(entry.source.parent, self._root)
            self._base_directories[entry.source] = Path(base).as_posix()
        return self._base_directories[entry.source]

    def _to_relative_path(self, path: str) -> str:
        path = posixpath.normpath(path)
        if is_contained_path(path):
            return path
        return posixpath.relpath(posixpath.join(self._root, path), self._root)

    def _has_file(self, path: str) -> bool:
        directory, _, name = path.rpartition("/")
        return name in self._list_directory(directory)

    def _list_directory(self, directory: str) -> set[str]:
        if directory not in self._listing_cache:
            try:
                with os.scandir(self._image_directory / directory) as items:
                    names = {i.name for i in items if i.is_file() and not i.name.startswith("._")}
            except OSError, ValueError:
                names = set()
            self._listing_cache[directory] = names
        return self._listing_cache[directory]

    @cached_property
    def _files_by_name(self) -> dict[str, list[str]]:
        return group_by_key(self.files, lambda file: fold_case(get_basename(file)))

    @cached_property
    def _files_by_stem(self) -> dict[str, list[str]]:
        """Keys have no leading zeros, because spreadsheets strip them from numeric ids."""
        return group_by_key(
            filter(is_image_name, self.files),
            lambda file: fold_case(strip_image_suffix(get_basename(file))).lstrip("0"),
        )

    @cached_property
    def _annotated_paths_by_name(self) -> dict[str, set[tuple[str, str]]]:
        """The distinct (base directory, annotated path) pairs of each case-folded file name."""
        paths = defaultdict(set)
        for entry in self._entries:
            file = fold_case(entry.file)
            paths[get_basename(file)].add((self._get_base_directory(entry), file))
        return paths


def is_contained_path(path: str) -> bool:
    """Return True if the normalised `path` is relative and does not escape its base directory."""
    return not (path.startswith(("/", "../")) or path == ".." or path[1:3] == ":/")


def _has_path_suffix(directory: str, suffix: str) -> bool:
    return not suffix or f"/{directory}".endswith(f"/{suffix}")


def _parse_directory_splits(file: str) -> set[str | None]:
    directories = fold_case(file).split("/")[:-1]
    return {SPLIT_ALIASES.get(directory.rstrip("0123456789_-")) for directory in directories}
