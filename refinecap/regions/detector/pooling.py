"""ROIAlign and ROIPool, vectorised over channels. They match torchvision's per-element kernels.

Feature maps have shape (height, width, channels). Outputs have shape (boxes, channels, bins, bins)
in channels_last format. Boxes are in feature map coordinates.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def roi_align(
    feature_map: Tensor,
    boxes: Tensor,
    output_size: int,
    stride: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Compute only every `stride`-th bin per axis: a strided 1 x 1 convolution reads no others."""
    height, width, channels = feature_map.shape
    boxes = boxes - 0.5 if aligned else boxes
    start, extent = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    bin_size = (extent if aligned else extent.clamp(min=1)) / output_size
    bins = torch.arange(0, output_size, stride, device=boxes.device)
    # Bilinear sampling on a grid is separable. Each result has shape (boxes, bins, kernel_size).
    x, x_weights = _compute_axis_weights(start[:, 0], bin_size[:, 0], bins, sampling_ratio, width)
    y, y_weights = _compute_axis_weights(start[:, 1], bin_size[:, 1], bins, sampling_ratio, height)
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
    weights = weights.flatten(3).flatten(0, 2)
    indices = (y[:, :, None, :, None] * width + x[:, None, :, None, :]).view_as(weights)
    nonzero_mask = weights != 0
    bag_sizes = nonzero_mask.sum(1)
    pooled = F.embedding_bag(
        indices[nonzero_mask],
        feature_map.view(-1, channels),
        bag_sizes.cumsum(0) - bag_sizes,
        mode="sum",
        per_sample_weights=weights[nonzero_mask].to(feature_map.dtype),
    )
    return pooled.view(len(boxes), len(bins), len(bins), channels).permute(0, 3, 1, 2)


def _compute_axis_weights(
    start: Tensor, bin_size: Tensor, bins: Tensor, sampling_ratio: int, length: int
) -> tuple[Tensor, Tensor]:
    """For one axis, return the indices that each bin reads and their weights in the bin's mean."""
    start, bin_size = start[:, None, None], bin_size[:, None, None]
    sample_counts = (
        torch.full_like(bin_size, sampling_ratio)
        if sampling_ratio
        else bin_size.ceil().clamp(min=1)
    )
    maxima = torch.stack([sample_counts.max(), bin_size.max().ceil()])
    max_sample_count, max_bin_size = maxima.int().tolist()
    sample_indices = torch.arange(max_sample_count, device=start.device)
    positions = start + bins[:, None] * bin_size + (sample_indices + 0.5) * bin_size / sample_counts
    sample_mask = (sample_indices < sample_counts) & (positions >= -1) & (positions <= length)
    positions = positions.clamp(0, length - 1)
    indices = positions[..., :1].long() + torch.arange(max_bin_size + 2, device=start.device)
    weights = (1 - (positions[..., None] - indices[..., None, :]).abs()).clamp(min=0)
    return indices, (weights * sample_mask[..., None]).sum(-2) / sample_counts


def build_max_table(feature_map: Tensor, output_size: int) -> Tensor:
    """Build the 2D sparse table for `roi_pool`.

    Element [a, b, y, x] is the maximum over the 2^a x 2^b window whose top left corner is (y, x).
    """
    level_count = (max(feature_map.shape[:2]) // output_size + 3).bit_length()
    table = feature_map.expand(level_count, level_count, *feature_map.shape).clone()
    for level in range(1, level_count):
        shift = 2 ** (level - 1)
        previous = table[level - 1, 0]
        torch.maximum(previous[:-shift], previous[shift:], out=table[level, 0, :-shift])
    for level in range(1, level_count):
        shift = 2 ** (level - 1)
        previous = table[:, level - 1]
        table[:, level, :, :-shift] = torch.maximum(previous[:, :, :-shift], previous[:, :, shift:])
    return table


def roi_pool(max_table: Tensor, boxes: Tensor, output_size: int) -> Tensor:
    """Compute each bin as the maximum of four `max_table` windows, one aligned to each corner."""
    level_count, _, height, width, channels = max_table.shape
    boxes = (boxes.double() + 0.5).floor().float()  # equals C's round() for non-negative values
    x_levels, left, right, x_empty = _compute_axis_windows(
        boxes[:, 0], boxes[:, 2], output_size, width
    )
    y_levels, top, bottom, y_empty = _compute_axis_windows(
        boxes[:, 1], boxes[:, 3], output_size, height
    )
    row_offsets = (y_levels[:, :, None] * level_count + x_levels[:, None, :]) * height
    flat_table = max_table.view(-1, channels)
    pooled, *other_corners = (
        F.embedding((row_offsets + y[:, :, None]) * width + x[:, None, :], flat_table)
        for y in (top, bottom)
        for x in (left, right)
    )
    for corner in other_corners:
        torch.maximum(pooled, corner, out=pooled)
    pooled[(y_empty[:, :, None] | x_empty[:, None, :]).nonzero(as_tuple=True)] = 0
    return pooled.permute(0, 3, 1, 2)


def _compute_axis_windows(
    box_start: Tensor, box_end: Tensor, output_size: int, length: int
) -> tuple[Tensor, ...]:
    """For each bin on one axis, return its table level, two window starts, and an empty flag."""
    # Divide by a tensor: on a GPU, division by a scalar multiplies by its rounded reciprocal.
    bin_size = (box_end - box_start + 1).clamp(min=1) / torch.full_like(box_start, output_size)
    edges = torch.arange(output_size + 1, device=box_start.device) * bin_size[:, None]
    start = (edges[:, :-1].floor() + box_start[:, None]).clamp(0, length).long()
    end = (edges[:, 1:].ceil() + box_start[:, None]).clamp(0, length).long()
    level = torch.frexp((end - start).clamp(min=1).float()).exponent.long() - 1
    return level, start.clamp(max=length - 1), (end - 2**level).clamp(min=0), end <= start
