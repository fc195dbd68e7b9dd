"""Pool a timm model's last feature map into a pyramid of regions."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FeatureMap(NamedTuple):
    cells: Tensor
    """Shape (batch, channels, height, width)."""
    class_token: Tensor | None = None
    """Shape (batch, channels). It replaces the 1 x 1 level."""
    final_norm: nn.Module | None = None
    """The normalization layer that the model applies after pooling, if any."""

    def pool_pyramid(self, level_count: int) -> Tensor:
        """Return float32 features of shape (batch, region_count, channels)."""
        cells = self.cells.float()
        levels = [
            F.adaptive_avg_pool2d(cells, level).flatten(2).mT for level in range(1, level_count + 1)
        ]
        if self.final_norm is not None:
            levels = [_apply_norm(self.final_norm, features) for features in levels]
        if self.class_token is not None:
            levels[0] = self.class_token.float()[:, None]
        return torch.cat(levels, dim=1)


def compute_feature_map(model: Any, pixels: Tensor, returns_tokens: bool) -> FeatureMap:
    """`returns_tokens` is whether `model.forward_features` returns a sequence instead of a map.

    Only `forward_intermediates` knows a sequence's spatial layout. It is not used for the other
    models, because it omits layers after the last stage, such as EfficientNet's `conv_head`.
    """
    class_token = None
    if returns_tokens:
        supports_norm = type(model).__name__ != "Hiera"  # its only final norm is `head.norm`
        tokens, (cells,) = model.forward_intermediates(pixels, indices=1, norm=supports_norm)
        cells = cells.contiguous(memory_format=torch.channels_last)
        if getattr(model, "cls_token", None) is not None:
            class_token = tokens[:, 0]
    else:
        cells = _to_channels_first(model, model.forward_features(pixels))
    final_norm = _find_final_norm(model, channel_count=cells.shape[1])
    if class_token is not None and final_norm is getattr(model, "fc_norm", False):
        is_pooled_by_token = model.global_pool == "token"  # else the head ignores the class token
        class_token = model.fc_norm(class_token.float()) if is_pooled_by_token else None
    return FeatureMap(cells, class_token, final_norm)


def compute_v1_feature_map(model: Any, pixels: Tensor) -> FeatureMap:
    """The feature map that models with `feature_map_version` 1 were trained on. Do not change it.

    It assumes a square grid of patch tokens, and omits any normalization after pooling.
    """
    output = model.forward_features(pixels)
    if output.ndim != 3:
        return FeatureMap(_to_channels_first(model, output))
    patch_tokens = output[:, getattr(model, "num_prefix_tokens", 0) :]
    side = round(patch_tokens.shape[1] ** 0.5)
    class_token = None if getattr(model, "cls_token", None) is None else output[:, 0]
    return FeatureMap(patch_tokens.unflatten(1, (side, side)).permute(0, 3, 1, 2), class_token)


def _to_channels_first(model: Any, cells: Tensor) -> Tensor:
    return cells if cells.shape[1] == model.num_features else cells.permute(0, 3, 1, 2)  # Swin


def _find_final_norm(model: Any, channel_count: int) -> nn.Module | None:
    """Return the final norm that even `forward_intermediates(norm=True)` does not apply."""
    from timm.models.pit import PoolingVisionTransformer

    if isinstance(model, PoolingVisionTransformer):  # it normalizes only its class tokens
        return model.norm
    # BEiT, EVA and average-pooled ViTs have `fc_norm`; ConvNeXt and MetaFormer have `head.norm`.
    for norm in (
        getattr(model, "fc_norm", None),
        getattr(getattr(model, "head", None), "norm", None),
    ):
        weight = getattr(norm, "weight", None)
        if weight is not None and weight.shape == (channel_count,):
            return norm
    return None


def _apply_norm(norm: nn.Module, features: Tensor) -> Tensor:
    vectors = features.flatten(0, 1)
    if "2d" in type(norm).__name__:  # timm's NCHW norms have no common base class
        vectors = vectors[:, :, None, None]
    return norm(vectors).reshape(features.shape)
