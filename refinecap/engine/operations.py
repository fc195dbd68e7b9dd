"""The fast form of each function in `model.operations`, with the same name and arguments."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from refinecap.engine.kernels import autograd
from refinecap.engine.kernels.launch import has_kernel
from refinecap.engine.packing import PackedMask
from refinecap.model import operations

# Above this many query-key pairs per image, training is faster with matmul than with the kernel.
_MAX_KERNEL_ATTENTION_PAIRS = 1500

_reference_add_and_normalize = vars(operations.add_and_normalize)["__wrapped__"]
_reference_additive_scores = vars(operations.compute_additive_scores)["__wrapped__"]
_reference_log_mean_exp = vars(operations.pool_log_mean_exp)["__wrapped__"]
_reference_sigmoid_gate = vars(operations.apply_sigmoid_gate)["__wrapped__"]


def attend(
    queries: Tensor,
    key_values: Tensor,
    mask: Tensor | PackedMask,
    head_count: int,
    bias: Tensor | None = None,
) -> Tensor:
    """With a `PackedMask`, queries and the result are packed rows, and `key_values` may be."""
    if not isinstance(mask, PackedMask):
        query_mask = mask.new_ones(queries.shape[:2])
        return _attend_padded(queries, key_values, mask, query_mask, head_count, bias)
    packing = mask.packing
    if key_values.ndim == 2:
        key_values = packing.unpack(key_values)
    queries = packing.unpack(queries)
    return packing.pack(
        _attend_padded(queries, key_values, mask.mask, packing.mask, head_count, bias)
    )


def _attend_padded(
    queries: Tensor,
    key_values: Tensor,
    mask: Tensor,
    query_mask: Tensor,
    head_count: int,
    bias: Tensor | None,
) -> Tensor:
    """`key_values` may be a cache that is longer than `mask`. Valid only within `query_mask`."""
    mask = mask[:, None] if mask.ndim == 2 else mask
    _, mask_rows, key_count = mask.shape
    key_values = key_values.to(queries.dtype)
    is_dense = mask_rows == 1 and queries.shape[1] * key_count > _MAX_KERNEL_ATTENTION_PAIRS
    if has_kernel(queries) and bias is None and not (is_dense and queries.requires_grad):
        _require_shape("attend's mask", mask, len(queries), mask_rows, key_count)
        if mask_rows not in (1, queries.shape[1]) or key_values.shape[1] < key_count:
            raise ValueError(f"attend's mask {mask.shape} does not fit {key_values.shape} keys")
        _require_shape("attend's key_values", key_values[:, 0], len(queries), 2 * queries.shape[2])
        head_tuple = (0,) * (queries.shape[2] // head_count)  # its length is the head dimension
        return autograd.Attention.apply(queries, key_values, mask, query_mask, head_tuple)
    keys, values = key_values[:, :key_count].chunk(2, dim=2)
    # (images, columns, width) to (images, heads, columns, width / heads)
    q, k, v = (x.unflatten(2, (head_count, -1)).transpose(1, 2) for x in (queries, keys, values))
    mask_bias = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)[:, None]
    bias = mask_bias if bias is None else (mask_bias + bias.to(q.dtype)).contiguous()
    if q.device.type == "cpu" and q.requires_grad:
        # At these sequence lengths, the CPU flash attention backward pass is 4x slower.
        output = torch.softmax(torch.add(bias, q @ k.mT, alpha=q.shape[-1] ** -0.5), dim=-1) @ v
    else:
        output = functional.scaled_dot_product_attention(q, k, v, bias)
    return output.transpose(1, 2).flatten(2)


def add_and_normalize(
    residual: Tensor, update: Tensor, norm: nn.LayerNorm, dropout: float
) -> Tensor:
    is_affine_layer_norm = type(norm) is nn.LayerNorm and norm.bias is not None
    if not (has_kernel(update) and is_affine_layer_norm and residual.shape == update.shape):
        return _reference_add_and_normalize(residual, update, norm, dropout)
    _require_shape("the norm's weight", norm.weight, update.shape[-1])
    rows = residual.to(update.dtype).flatten(0, -2), update.flatten(0, -2)
    output = autograd.ResidualNorm.apply(*rows, norm.weight, norm.bias, norm.eps, float(dropout))
    return output.view(update.shape)


def compute_additive_scores(queries: Tensor, keys: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    """Never stores the (B, T, S, D) intermediate."""
    if has_kernel(queries):
        _require_shape("keys", keys, len(queries), mask.shape[1], queries.shape[2])
        _require_shape("mask", mask, *keys.shape[:2])
        _require_shape("weight", weight, queries.shape[2])
        return autograd.AdditiveScores.apply(queries, keys, mask, weight.float())
    if torch.is_grad_enabled():
        return checkpoint(
            _reference_additive_scores, queries, keys, mask, weight, use_reentrant=False
        )
    return _reference_additive_scores(queries, keys, mask, weight)


def pool_log_mean_exp(scores: Tensor, mask: Tensor) -> Tensor:
    if not has_kernel(scores):
        return _reference_log_mean_exp(scores, mask)
    _require_shape("mask", mask, *scores.shape[:2])
    return autograd.LogMeanExp.apply(scores, mask)


def apply_sigmoid_gate(gate_logits: Tensor, values: Tensor) -> Tensor:
    if not has_kernel(gate_logits) or gate_logits.shape[::2] != values.shape:
        return _reference_sigmoid_gate(gate_logits, values)
    return autograd.SigmoidGate.apply(gate_logits, values.float())


def _require_shape(name: str, tensor: Tensor, *shape: int) -> None:
    """The kernels do not check bounds, and extensions can pass them anything."""
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {shape}")
