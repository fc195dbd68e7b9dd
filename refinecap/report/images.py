"""Image paths and boxes for the gallery, and thumbnails encoded within a total size limit."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from refinecap.console import log_message, track_progress
from refinecap.datasets.images import load_image
from refinecap.datasets.manifest import ImageId, ImageManifest
from refinecap.errors import UserError
from refinecap.formats import Array
from refinecap.parallel import map_in_threads
from refinecap.regions.store import FeatureStore

_MAX_THUMBNAIL_SIDE = 480
_MIN_THUMBNAIL_BYTES = 600
_HIGH_QUALITY_THRESHOLD_BYTES = 50_000


@dataclass(frozen=True)
class GalleryImage:
    path: Path | None = None
    size: tuple[int, int] | None = None
    """(width, height) in the pixel coordinates of `boxes`."""
    boxes: Array | None = None
    """(regions, 4): left, top, right, bottom."""


def find_images(
    ids: Sequence[ImageId],
    image_list: ImageManifest,
    image_directory: Path | None,
    features_path: Path | None,
) -> list[GalleryImage]:
    """Look up each id's image file and boxes. With imported features, both may be missing."""
    file_by_id = {str(image.id): image.file for image in image_list.images if image.digest}
    store = FeatureStore(features_path) if features_path else None
    row_by_id = {image_id: row for row, image_id in enumerate(store.ids)} if store else {}
    images = []
    for image_id in map(str, ids):
        path = None
        if image_directory and image_id in file_by_id:
            path = image_directory / file_by_id[image_id]
        image = GalleryImage(path)
        if store and image_id in row_by_id:
            row = row_by_id[image_id]
            width, height = map(int, store.sizes[row])
            boxes = store.boxes[row, : store.counts[row]]
            if boxes.any():
                # Some imported feature files store boxes without the image size.
                size = (width, height) if width and height else _read_image_size(path)
                image = GalleryImage(path, size, boxes)
        images.append(image)
    return images


def _read_image_size(path: Path | None) -> tuple[int, int] | None:
    try:
        return load_image(path).size if path else None
    except UserError:
        return None


def encode_thumbnails(
    paths: Sequence[Path | None], max_total_bytes: int, workers: int
) -> list[str | None]:
    """Encode each file as base64 WebP; `max_total_bytes` limits the total base64 length."""
    file_count = sum(path is not None for path in paths)
    if not file_count:
        return [None] * len(paths)
    max_bytes = max(max_total_bytes // file_count * 3 // 4 - 3, _MIN_THUMBNAIL_BYTES)
    results = map_in_threads(partial(_encode_thumbnail, max_bytes=max_bytes), paths, workers)
    thumbnails = list(track_progress(results, "Thumbnails", "images", len(paths)))
    failed_paths = [
        path for path, thumbnail in zip(paths, thumbnails, strict=True) if path and not thumbnail
    ]
    if failed_paths:
        log_message(
            f"Unreadable images without a thumbnail: {len(failed_paths):,} "
            f"(first: {failed_paths[0]})."
        )
    return thumbnails


def _encode_thumbnail(path: Path | None, max_bytes: int) -> str | None:
    if path is None:
        return None
    max_side = min(_estimate_max_side(max_bytes), _MAX_THUMBNAIL_SIDE)
    quality = 80 if max_bytes > _HIGH_QUALITY_THRESHOLD_BYTES else 45
    try:
        image = load_image(path, draft_side=max_side)
    except UserError:
        return None
    while True:
        image.thumbnail((max_side, max_side), Image.Resampling.BICUBIC)
        buffer = io.BytesIO()
        image.save(buffer, "WEBP", quality=quality, method=2)
        if buffer.tell() <= max_bytes:
            return base64.b64encode(buffer.getvalue()).decode()
        max_side = max(image.size) * 0.95 * math.sqrt(max_bytes / buffer.tell())


def _estimate_max_side(max_bytes: int) -> float:
    """Return the longer side, in pixels, at which about 75% of images encode within `max_bytes`."""
    return 1.3 * max_bytes**0.605
