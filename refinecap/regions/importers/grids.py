"""Imported feature grids. Truncating one would keep only the top of the image."""

import math
from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F

from refinecap.formats import Array
from refinecap.regions.store import Regions

_MIN_CHANNEL_COUNT = 64
_DETECTOR_REGION_COUNTS = (36, 100)
"""The square numbers that detectors commonly use as a fixed region count."""


def convert_grid(regions: Regions, max_regions: int) -> tuple[Regions, list[int] | None]:
    """Flatten 3-D features, average-pooling a grid of more than `max_regions` cells.

    Also returns the pooled grid's [height, width], or None if nothing was pooled.
    """
    cells, pooled_shape = regions.features, None
    if cells.ndim != 3 or not cells.size:
        return regions, None
    if len(cells) >= _MIN_CHANNEL_COUNT and len(cells) > max(cells.shape[1:]):  # channels first
        cells = cells.transpose(1, 2, 0)
    height, width, channel_count = cells.shape
    if height * width > max_regions and height > 1:  # a height of 1 is a batch dimension
        side = math.isqrt(max_regions)
        pooled_shape = [min(height, side), min(width, side)]
        tensor = torch.from_numpy(cells.astype(np.float32)).permute(2, 0, 1)
        cells = (
            F.adaptive_avg_pool2d(tensor, (pooled_shape[0], pooled_shape[1]))
            .permute(1, 2, 0)
            .numpy()
        )
    features = cells.reshape(-1, channel_count)
    has_boxes = not pooled_shape and regions.boxes.any()
    boxes = regions.boxes if has_boxes else np.zeros((len(features), 4))
    scores = (None, None) if pooled_shape else (regions.confidences, regions.classes)
    return Regions(features, boxes, *scores, regions.size), pooled_shape


def is_flattened_grid(samples: Iterable[Regions]) -> bool:
    """Whether unranked `samples` have boxes that tile, or no boxes and a constant square count."""
    iterator = iter(samples)
    first = next(iterator)
    count = len(first.features)
    if first.confidences is not None:
        return False
    if first.boxes.any():
        return all(_is_tiling(regions.boxes) for regions in chain([first], iterator))
    return (
        math.isqrt(count) ** 2 == count
        and count not in _DETECTOR_REGION_COUNTS
        and all(len(regions.features) == count for regions in iterator)
    )


def _is_tiling(boxes: Array) -> bool:
    column_count, row_count = (len(np.unique(boxes[:, axis::2], axis=0)) for axis in (0, 1))
    return min(column_count, row_count) > 1 and column_count * row_count == len(boxes)
