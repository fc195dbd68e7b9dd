"""SHA-256 digests, cached so that an unchanged file is read only once."""

import hashlib
import json
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import batched
from pathlib import Path

from refinecap.console import track_progress
from refinecap.files import resolve_project_path
from refinecap.parallel import map_in_threads

# Newer files are not cached: two writes within the timestamp resolution give the same ctime.
_MIN_FILE_AGE_NS = 2 * 10**9
_WRITE_BATCH_SIZE = 1024
_THREAD_COUNT = 8


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(*values: object) -> str:
    """Return the SHA-256 of JSON-serialisable `values`, independent of key order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def compute_cached_digests(paths: Sequence[Path]) -> list[str]:
    """Return each file's SHA-256, recomputed only if its size, mtime, ctime or inode changed."""
    cache_path = resolve_project_path(".scratch/digests.sqlite")
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    path_keys = [ascii(str(path.absolute())) for path in paths]
    signatures = [_read_stat_signature(path) for path in paths]
    cached_digests = _read_cache(cache_path)
    digests = [cached_digests.get(key, "") for key in zip(path_keys, signatures, strict=True)]
    uncached_indices = [index for index, digest in enumerate(digests) if not digest]
    if not uncached_indices:
        return digests
    new_digests = map_in_threads(hash_file, (paths[i] for i in uncached_indices), _THREAD_COUNT)
    progress_bar = track_progress(new_digests, "hashing", "files", len(uncached_indices))
    indexed_digests = zip(uncached_indices, progress_bar, strict=True)
    for batch in batched(indexed_digests, _WRITE_BATCH_SIZE, strict=False):
        for index, digest in batch:
            digests[index] = digest
        rows = [(path_keys[i], signatures[i], digest) for i, digest in batch if signatures[i]]
        _write_cache(cache_path, rows)
    return digests


def _read_stat_signature(path: Path) -> str:
    """Return size, mtime, ctime and inode, or "" for a file newer than `_MIN_FILE_AGE_NS`."""
    stat = path.stat()
    if time.time_ns() - stat.st_ctime_ns < _MIN_FILE_AGE_NS:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def _read_cache(cache_path: Path) -> dict[tuple[str, str], str]:
    try:
        with closing(sqlite3.connect(cache_path, timeout=60)) as database:
            database.execute("create table if not exists files (name primary key, state, digest)")
            rows = database.execute("select name, state, digest from files")
            return {(path_key, signature): digest for path_key, signature, digest in rows}
    except sqlite3.DatabaseError:  # a corrupt cache is safe to delete
        cache_path.unlink(missing_ok=True)
        return {}


def _write_cache(cache_path: Path, rows: list[tuple[str, str, str]]) -> None:
    with suppress(sqlite3.Error), closing(sqlite3.connect(cache_path, timeout=60)) as database:
        database.executemany("replace into files values (?, ?, ?)", rows)
        database.commit()
