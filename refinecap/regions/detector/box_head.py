"""The C4 box head: ROI pooling on the res4 feature map, res5, then global average pooling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from refinecap.regions.detector.layers import FusedBottleneck, FusedConv2d, fold_batch_norm
from refinecap.regions.detector.pooling import build_max_table, roi_align, roi_pool
from refinecap.regions.detector.settings import DetectorSettings

_RES4_STRIDE = 16
_MAX_BINS_PER_CHUNK = {"cpu": 1600, "cuda": 64_000}  # a CPU chunk is sized to fit in the cache


class BoxHead:
    def __init__(
        self, res5: Any, settings: DetectorSettings, device: torch.device, dtype: torch.dtype
    ):
        self._settings, self._dtype = settings, dtype
        self._first_block = FusedBottleneck(res5[0], device, dtype)
        self._remaining_blocks = nn.Sequential(
            *(FusedBottleneck(block, device, dtype) for block in res5[1:])
        )
        output_size = -(-settings.bins // res5[0].shortcut.stride[0])
        self._chunk_size = max(1, _MAX_BINS_PER_CHUNK[device.type] // output_size**2)
        self._projections = [
            (
                FusedConv2d(layer, device, dtype, projection_only=True),
                fold_batch_norm(layer)[1].to(device, dtype)[:, None, None],
                layer.stride[0],
            )
            for layer in (res5[0].conv1, res5[0].shortcut)
        ]

    def bind_feature_map(self, res4: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function from boxes to float32 features, for one image's `res4` feature map."""
        res4 = res4.to(self._dtype)
        uses_roi_pool = self._settings.pooler == "ROIPool"
        first_block = self._build_roi_pool(res4) if uses_roi_pool else self._build_roi_align(res4)

        def compute_features(boxes: Tensor) -> Tensor:
            chunks = (boxes / _RES4_STRIDE).split(self._chunk_size)
            outputs = (self._remaining_blocks(first_block(chunk)) for chunk in chunks)
            return torch.cat(list(map(_compute_spatial_mean, outputs)))

        return compute_features

    def _build_roi_pool(self, res4: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that applies ROIPool and the first res5 block to boxes."""
        max_table = build_max_table(_to_hwc(res4), self._settings.bins)
        return lambda boxes: self._first_block(roi_pool(max_table, boxes, self._settings.bins))

    def _build_roi_align(self, res4: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that applies ROIAlign and the first res5 block to boxes.

        ROIAlign is linear, so it commutes with the block's 1 x 1 convolutions. They run before it,
        once per image instead of once per box.
        """
        output_size, sampling_ratio = self._settings.bins, self._settings.samples
        aligned = self._settings.pooler == "ROIAlignV2"
        projected_maps = [
            (_to_hwc(conv(res4, relu=False)), bias, stride)
            for conv, bias, stride in self._projections
        ]

        def run_first_block(boxes: Tensor) -> Tensor:
            conv1_output, shortcut = (
                roi_align(projected, boxes, output_size, stride, sampling_ratio, aligned).add_(bias)
                for projected, bias, stride in projected_maps
            )
            return self._first_block.forward_from_conv2(conv1_output.relu_(), shortcut)

        return run_first_block


def _to_hwc(feature_map: Tensor) -> Tensor:
    return feature_map[0].permute(1, 2, 0).contiguous()


def _compute_spatial_mean(output: Tensor) -> Tensor:
    return output.permute(0, 2, 3, 1).flatten(1, 2).mean(1).float()
