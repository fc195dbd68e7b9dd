"""Sparse attention, which skips masked keys and masked queries.

Shapes: `queries` (images, columns, width); `key_values` (images, at least keys, 2 * width), each
key concatenated with its value; `attention_mask` (images, columns or 1, keys).
"""

import numpy as np
from numba import prange

from refinecap.engine.kernels.compiling import jit_helper, jit_kernel
from refinecap.engine.kernels.numbers import cast_to_array_dtype, exp, f32
from refinecap.engine.kernels.vectors import add_scaled, compute_dot
from refinecap.formats import Array

HeadTuple = tuple[int, ...]
_unsigned = np.uint64  # an unsigned index skips numba's negative-index wraparound check


@jit_helper
def _compute_weights(
    query: Array,
    key_values: Array,
    attention_mask: Array,
    head_tuple: HeadTuple,
    offsets: Array,
    weights: Array,
) -> int:
    """Write the unmasked keys' `offsets` and per-head softmax `weights`; return their count."""
    head_dim, count = len(head_tuple), 0
    for key in range(len(attention_mask)):
        offsets[_unsigned(count)] = key * key_values.shape[1]
        count += attention_mask[key]
    head_count, scale = len(query) // head_dim, f32(head_dim**-0.5)
    for h in range(head_count):
        max_score = f32(-np.inf)
        for key in range(count):
            score = scale * compute_dot(
                query, h * head_dim, key_values, offsets[key] + h * head_dim, head_tuple
            )
            weights[_unsigned(h * count + key)], max_score = score, max(max_score, score)
        for key in range(count):
            weights[_unsigned(h * count + key)] -= max_score
    for index in range(head_count * count):
        weights[index] = exp(weights[index])
    for h in range(head_count):
        total = f32(0)
        for key in range(count):
            total += weights[_unsigned(h * count + key)]
        for key in range(count):
            weights[_unsigned(h * count + key)] /= total
    return count


@jit_kernel
def forward(
    queries: Array,
    key_values: Array,
    attention_mask: Array,
    query_mask: Array,
    head_tuple: HeadTuple,
    output: Array,
) -> None:
    image_count, column_count, width = queries.shape
    head_dim, key_count = len(head_tuple), attention_mask.shape[2]
    for image in prange(image_count):
        offsets = np.empty(key_count, np.int64)
        weights = np.empty(key_count * width // head_dim, f32)
        accumulator, image_kv = np.empty(width, f32), key_values[image]
        for column in range(column_count):
            for d in range(width):
                accumulator[d] = 0
            if query_mask[image, column]:
                key_mask = attention_mask[image, min(column, attention_mask.shape[1] - 1)]
                count = _compute_weights(
                    queries[image, column], image_kv, key_mask, head_tuple, offsets, weights
                )
                for key in range(count):
                    for h in range(width // head_dim):
                        weight = weights[_unsigned(h * count + key)]
                        index = offsets[key] + width + h * head_dim
                        add_scaled(accumulator, h * head_dim, image_kv, index, weight, head_tuple)
            for d in range(width):
                output[image, column, d] = cast_to_array_dtype(accumulator[d], output)


@jit_kernel
def backward(
    queries: Array,
    key_values: Array,
    attention_mask: Array,
    query_mask: Array,
    head_tuple: HeadTuple,
    d_output: Array,
    d_queries: Array,
    d_key_values: Array,
) -> None:
    image_count, column_count, width = queries.shape
    head_dim, key_count = len(head_tuple), attention_mask.shape[2]
    for image in prange(image_count):
        offsets = np.empty(key_count, np.int64)
        weights = np.empty(key_count * width // head_dim, f32)
        d_weights, d_query = np.empty(key_count, f32), np.empty(width, f32)
        image_kv, d_image_kv = key_values[image], np.zeros(key_values.shape[1:], f32)
        for column in range(column_count):
            for d in range(width):
                d_query[d] = 0
            if query_mask[image, column]:
                query, upstream = queries[image, column], d_output[image, column]
                key_mask = attention_mask[image, min(column, attention_mask.shape[1] - 1)]
                count = _compute_weights(query, image_kv, key_mask, head_tuple, offsets, weights)
                for h in range(width // head_dim):
                    start, mean = h * head_dim, f32(0)
                    for key in range(count):
                        index = offsets[key] + width + start
                        d_weights[key] = compute_dot(upstream, start, image_kv, index, head_tuple)
                        mean += d_weights[key] * weights[_unsigned(h * count + key)]
                    for key in range(count):
                        weight = weights[_unsigned(h * count + key)]
                        index = offsets[key] + start
                        d_score = weight * (d_weights[key] - mean) * f32(head_dim**-0.5)
                        add_scaled(d_query, start, image_kv, index, d_score, head_tuple)
                        add_scaled(d_image_kv, index, query, start, d_score, head_tuple)
                        add_scaled(d_image_kv, index + width, upstream, start, weight, head_tuple)
            for d in range(width):
                d_queries[image, column, d] = cast_to_array_dtype(d_query[d], d_queries)
        for key in range(len(d_image_kv)):
            for d in range(2 * width):
                d_key_values[image, key, d] = cast_to_array_dtype(d_image_kv[key, d], d_key_values)
