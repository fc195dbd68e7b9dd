"""Inference-only versions of detectron2's ResNet layers, with folded batch norm and fused ReLU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PRECISION_LOCK = threading.RLock()  # cuDNN's precision setting is process-wide


@contextmanager
def disable_tf32(device: torch.device) -> Iterator[None]:
    """Run cuDNN's float32 convolutions in IEEE precision. The default is TF32."""
    if device.type != "cuda":
        yield
        return
    settings: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with _PRECISION_LOCK:
        previous_precision, settings.fp32_precision = settings.fp32_precision, "ieee"
        try:
            yield
        finally:
            settings.fp32_precision = previous_precision


def _has_onednn(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def fold_batch_norm(layer: Any) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution equal to `layer` with its frozen batch norm."""
    if layer.norm is None:
        return layer.weight.detach(), layer.bias.detach()
    norm = layer.norm
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = layer.weight.detach() * scale[:, None, None, None]
    return weight, norm.bias - norm.running_mean * scale


class FusedConv2d(nn.Module):
    """Expects channels_last input. With oneDNN, caches the packed weight for the last shape."""

    def __init__(
        self, layer: Any, device: torch.device, dtype: torch.dtype, projection_only: bool = False
    ) -> None:
        """`projection_only` drops the stride and the bias; call such a layer with `relu=False`."""
        super().__init__()
        weight, bias = fold_batch_norm(layer)
        self.weight = weight.to(device, dtype).contiguous(memory_format=torch.channels_last)
        self.bias = None if projection_only else bias.to(device, dtype)
        self.stride = (1, 1) if projection_only else layer.stride
        self.padding, self.dilation, self.groups = layer.padding, layer.dilation, layer.groups
        self.conv_options = (self.padding, self.stride, self.dilation, self.groups)
        self.use_onednn = _has_onednn(device)
        self._packed_weight_cache = (torch.Size(), self.weight)

    def _get_packed_weight(self, input_shape: torch.Size) -> Tensor:
        """The optimal weight layout depends on `input_shape`; a mismatched layout is very slow."""
        cached_shape, packed_weight = self._packed_weight_cache
        if cached_shape != input_shape:
            reorder_weight = torch.ops.mkldnn._reorder_convolution_weight
            packed_weight = reorder_weight(self.weight, *self.conv_options, input_shape)
            self._packed_weight_cache = (input_shape, packed_weight)
        return packed_weight

    def forward(self, x: Tensor, relu: bool = True, residual: Tensor | None = None) -> Tensor:
        """`residual` is added before the ReLU, and is overwritten with the result."""
        if self.use_onednn:
            arguments = (x, self._get_packed_weight(x.shape), self.bias, *self.conv_options)
            activation: tuple[str, list[float], str] = ("relu" if relu else "none", [], "")
            if residual is None:
                return torch.ops.mkldnn._convolution_pointwise(*arguments, *activation)
            convolve_and_add = torch.ops.mkldnn._convolution_pointwise_.binary
            return convolve_and_add(residual, *arguments, "add", None, *activation)
        x = F.conv2d(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )
        x = x if residual is None else residual.add_(x)
        return x.relu_() if relu else x


class FusedBottleneck(nn.Module):
    def __init__(self, block: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (
            FusedConv2d(layer, device, dtype) for layer in (block.conv1, block.conv2, block.conv3)
        )
        self.shortcut = block.shortcut and FusedConv2d(block.shortcut, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Overwrites `x`, unless the block has a shortcut convolution."""
        return self.forward_from_conv2(
            self.conv1(x), self.shortcut(x, relu=False) if self.shortcut else x
        )

    def forward_from_conv2(self, conv1_output: Tensor, shortcut: Tensor) -> Tensor:
        return self.conv3(self.conv2(conv1_output), residual=shortcut)


def build_fused_backbone(backbone: Any, caffe_pooling: bool, device: torch.device) -> nn.Module:
    """Build the stem to res4 in float32: lower precision would reorder nearly tied proposals."""
    pooling = nn.MaxPool2d(3, 2, ceil_mode=True) if caffe_pooling else nn.MaxPool2d(3, 2, padding=1)
    blocks = [*backbone.res2, *backbone.res3, *backbone.res4]
    return nn.Sequential(
        FusedConv2d(backbone.stem.conv1, device, torch.float32),
        pooling,
        *(FusedBottleneck(block, device, torch.float32) for block in blocks),
    )
