"""Fused dropout, residual connection and layer norm: one forward and one backward pass."""

from typing import Any

import numpy as np
from numba import prange

from refinecap.engine.kernels.compiling import jit_inline, jit_kernel
from refinecap.engine.kernels.constants import NORM_CHUNK_COUNT
from refinecap.engine.kernels.numbers import cast_to_array_dtype, f32, load_float32, u32
from refinecap.formats import Array


@jit_inline
def _compute_dropout_scale(seed: int, index: int, dropout: float) -> Any:
    """Return the dropout multiplier from a hash of `seed` and `index`, so no mask is stored."""
    bits = u32(u32(index) * u32(0x9E3779B1) + u32(seed))
    bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x85EBCA6B))
    bits = u32(u32(bits ^ (bits >> u32(13))) * u32(0xC2B2AE35))
    return f32(1 / (1 - dropout)) if bits >= u32(dropout * 2.0**32) else f32(0)


@jit_kernel
def forward(
    residual: Array,
    update: Array,
    weight: Array,
    bias: Array,
    epsilon: float,
    dropout: float,
    seed: int,
    output: Array,
    normalized: Array,
    inverse_stds: Array,
) -> None:
    row_count, width = residual.shape
    for chunk in prange(NORM_CHUNK_COUNT):
        total = np.empty(width, f32)
        for row in range(
            chunk * row_count // NORM_CHUNK_COUNT, (chunk + 1) * row_count // NORM_CHUNK_COUNT
        ):
            mean = f32(0)
            for d in range(width):
                dropout_scale = _compute_dropout_scale(seed, row * width + d, dropout)
                dropped_update = load_float32(update[row, d]) * dropout_scale
                total[d] = load_float32(residual[row, d]) + dropped_update
                mean += total[d]
            mean /= f32(width)
            sum_of_squares = f32(0)
            for d in range(width):
                sum_of_squares += (total[d] - mean) * (total[d] - mean)
            inverse_std = f32(1) / np.sqrt(sum_of_squares / f32(width) + f32(epsilon))
            inverse_stds[row] = inverse_std
            for d in range(width):
                x_hat = (total[d] - mean) * inverse_std
                normalized[row, d] = cast_to_array_dtype(x_hat, normalized)
                output[row, d] = cast_to_array_dtype(x_hat * weight[d] + bias[d], output)


@jit_kernel
def backward(
    d_output: Array,
    normalized: Array,
    inverse_stds: Array,
    weight: Array,
    dropout: float,
    seed: int,
    d_residual: Array,
    d_update: Array,
    d_weight: Array,
    d_bias: Array,
) -> None:
    row_count, width = d_output.shape
    for chunk in prange(NORM_CHUNK_COUNT):
        for row in range(
            chunk * row_count // NORM_CHUNK_COUNT, (chunk + 1) * row_count // NORM_CHUNK_COUNT
        ):
            mean, projection = f32(0), f32(0)
            for d in range(width):
                upstream, x_hat = load_float32(d_output[row, d]), load_float32(normalized[row, d])
                d_weight[chunk, d] += upstream * x_hat
                d_bias[chunk, d] += upstream
                mean += upstream * weight[d]
                projection += upstream * weight[d] * x_hat
            mean, projection = mean / f32(width), projection / f32(width)
            inverse_std = inverse_stds[row]
            for d in range(width):
                centered = load_float32(d_output[row, d]) * weight[d] - mean
                d_sum = (centered - load_float32(normalized[row, d]) * projection) * inverse_std
                d_residual[row, d] = cast_to_array_dtype(d_sum, d_residual)
                dropout_scale = _compute_dropout_scale(seed, row * width + d, dropout)
                d_update[row, d] = cast_to_array_dtype(d_sum * dropout_scale, d_update)
