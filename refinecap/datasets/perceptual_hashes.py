"""Perceptual hashes of image files, and a cache of them keyed by file digest."""

import base64
import hashlib
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import batched
from pathlib import Path

import numpy as np

from refinecap.console import track_progress
from refinecap.errors import UserError
from refinecap.files import resolve_project_path
from refinecap.parallel import map_in_threads

PHASH_BYTES = 32
COLOR_BYTES = 48
PERCEPTUAL_PREFIX = "p"
"""Precedes the base64 of a 256-bit pHash and a 4 x 4 RGB thumbnail. Model files store these."""
_EXACT_PREFIX = "x"

_DRAFT_SIDE = 256
_THUMBNAIL_SIDE = 64
_BACKGROUND_TOLERANCE = 8
_MIN_FOREGROUND_FRACTION = 0.05
_THREAD_COUNT = 8
_WRITE_BATCH_SIZE = 1024


def compute_perceptual_hash(path: Path) -> str:
    """Return the hash of the decoded image. Raise UserError if it cannot be decoded."""
    # Imported here, because `prepare` needs none of them when every hash is cached.
    import imagehash
    from PIL import Image

    from refinecap.datasets.images import load_image

    image = load_image(path, _DRAFT_SIDE)
    thumbnail = image.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.LANCZOS, reducing_gap=3)
    luminance = np.asarray(thumbnail.convert("L"))
    is_foreground = np.abs(luminance - np.median(luminance)) > _BACKGROUND_TOLERANCE
    if is_foreground.mean() < _MIN_FOREGROUND_FRACTION:
        # pHash gives distinct near-blank images the same bits, so require identical pixels.
        pixel_digest = hashlib.sha256(repr(image.size).encode())
        pixel_digest.update(image.tobytes())
        return format_exact_hash(pixel_digest.hexdigest())
    phash = np.packbits(imagehash.phash(thumbnail, hash_size=16).hash).tobytes()
    colors = thumbnail.reduce(_THUMBNAIL_SIDE // 4).tobytes()
    return PERCEPTUAL_PREFIX + base64.b64encode(phash + colors).decode()


def format_exact_hash(digest: str) -> str:
    """Return a hash that matches only an equal `digest`."""
    return _EXACT_PREFIX + digest[:16]


def compute_cached_perceptual_hashes(paths: Sequence[Path], digests: Sequence[str]) -> list[str]:
    """Return each file's hash, or "" if it cannot be decoded, which `extract` reports."""
    cache_path = resolve_project_path(".scratch/perceptual_hashes.sqlite")
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    hash_by_digest = _read_cache(cache_path)
    uncached = {d: path for d, path in zip(digests, paths, strict=True) if d not in hash_by_digest}
    if uncached:
        hashes = map_in_threads(_try_compute_hash, uncached.values(), _THREAD_COUNT)
        progress_bar = track_progress(hashes, "fingerprinting", "images", len(uncached))
        rows = (row for row in zip(uncached, progress_bar, strict=True) if row[1])
        for batch in batched(rows, _WRITE_BATCH_SIZE, strict=False):
            hash_by_digest.update(batch)
            _write_cache(cache_path, batch)
    return [hash_by_digest.get(digest, "") for digest in digests]


def _try_compute_hash(path: Path) -> str:
    with suppress(UserError):
        return compute_perceptual_hash(path)
    return ""


def _read_cache(cache_path: Path) -> dict[str, str]:
    try:
        with closing(sqlite3.connect(cache_path, timeout=60)) as database:
            database.execute("create table if not exists hashes (digest primary key, hash)")
            return dict(database.execute("select digest, hash from hashes"))
    except sqlite3.DatabaseError:  # a corrupt cache is safe to delete
        cache_path.unlink(missing_ok=True)
        return {}


def _write_cache(cache_path: Path, rows: Sequence[tuple[str, str]]) -> None:
    with suppress(sqlite3.Error), closing(sqlite3.connect(cache_path, timeout=60)) as database:
        database.executemany("replace into hashes values (?, ?)", rows)
        database.commit()
