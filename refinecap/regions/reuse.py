"""Reuse rows from earlier stores. They are read from DVC's cache, which already retains them."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from refinecap.digests import hash_json
from refinecap.errors import UserError
from refinecap.files import replace_atomically, resolve_project_path
from refinecap.regions.store import FeatureStore, RowWriter

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HIGH_BIT_DEPTH_SUFFIXES = (".tif", ".tiff", ".png", ".pgm", ".ppm")


def compute_row_digest(path: Path, file_digest: str) -> str:
    """Return the key under which an image's row is stored and reused: normally `file_digest`.

    The first release scaled samples of over 8 bits incorrectly, so those images have another key.
    """
    if path.suffix.lower() in _HIGH_BIT_DEPTH_SUFFIXES:
        # Pillow raises many exception types on corrupt data, which extraction reports later.
        with suppress(Exception), Image.open(path, formats=["PNG", "TIFF", "PPM"]) as image:
            if image.mode.startswith(("I", "F")) or ";16" in str(image.tile[0].args):
                return hash_json(file_digest, "high bit depth")
    return file_digest


def list_earlier_stores(output_path: Path) -> list[Path]:
    """List the HDF5 files that may have reusable rows, in order of preference."""
    if os.environ.get("REFINECAP_REUSE_FEATURES") == "0":
        return []
    lock_path = Path("dvc.lock")
    lock_text = lock_path.read_text(errors="replace") if lock_path.is_file() else ""
    sort_keys = {}
    unfinished_paths = resolve_project_path(".scratch/extract").glob("*/*.h5")
    for path in (output_path, *_list_cache_objects(), *unfinished_paths):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
                # Prefer the previous output, so that an unchanged store invalidates no later stage.
                is_previous = path == output_path or path.parent.name + path.name in lock_text
                sort_keys[path] = is_previous, path.stat().st_mtime
    return sorted(sort_keys, key=sort_keys.__getitem__, reverse=True)


def _list_cache_objects() -> list[Path]:
    root = resolve_project_path(".")
    if not (root / ".dvc").is_dir():
        return []
    command = [sys.executable, "-m", "dvc", "cache", "dir"]
    output = subprocess.run(command, cwd=root, capture_output=True).stdout
    cache_directory = root / (os.fsdecode(output).rstrip("\n") or ".dvc/cache")
    return list(cache_directory.glob("files/md5/*/*"))


def open_matching_stores(
    paths: Sequence[Path], identity: Mapping[str, Any], feature_width: int
) -> Iterator[FeatureStore]:
    """Yield the readable stores among `paths` that the extractor with `identity` wrote."""
    for path in paths:
        with suppress(UserError):
            store = FeatureStore(path, verify_rows=False)
            if store.extractor == identity and store.features.shape[2] == feature_width:
                yield store


def link_identical_store(
    store: FeatureStore,
    ids: Sequence[str],
    digests: Sequence[str],
    max_regions: int,
    output_path: Path,
) -> bool:
    """Hard-link `store` to `output_path` if it has exactly these rows, and all are valid."""
    if (store.ids, store.list_digests(), store.features.shape[1]) != (ids, digests, max_regions):
        return False
    if store.path.is_relative_to(resolve_project_path(".scratch")):  # its job may write to it again
        return False
    try:
        store.verify()
        with replace_atomically(output_path) as temporary_path:
            temporary_path.unlink(missing_ok=True)
            temporary_path.hardlink_to(store.path)
    except UserError, OSError:  # a corrupt row, or a file system without hard links
        return False
    return True


def copy_matching_rows(
    source: FeatureStore, writer: RowWriter, digests: Sequence[str], rows: Sequence[int]
) -> list[int]:
    """Copy those of `rows` whose digest has a valid row in `source`. Return the other rows."""
    source_rows = {digest: row for row, digest in enumerate(source.list_digests()) if digest}
    matching_rows = [row for row in rows if digests[row] in source_rows]
    copied_rows = set()
    with suppress(FileNotFoundError):  # another job, or `dvc gc`, deleted `source`
        source_regions = source.read_rows(source_rows[digests[row]] for row in matching_rows)
        for row, regions in zip(matching_rows, source_regions, strict=True):
            if regions is not None:
                writer.write_row(row, regions, digests[row])
                copied_rows.add(row)
    return [row for row in rows if row not in copied_rows]
