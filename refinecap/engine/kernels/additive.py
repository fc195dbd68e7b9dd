"""Additive scores via tanh(a + b) = 1 - 2 / (1 + e^2a e^2b): one division per term."""

import numpy as np
from numba import prange

from refinecap.engine.kernels.compiling import jit_helper, jit_kernel
from refinecap.engine.kernels.numbers import exp, f32, load_float32
from refinecap.formats import Array


@jit_helper
def _compute_exp_2x(source: Array, target: Array) -> None:
    for d in range(len(source)):
        target[d] = exp(f32(2) * load_float32(source[d]))


@jit_kernel
def forward(queries: Array, keys: Array, mask: Array, weight: Array, output: Array) -> None:
    sequence_count, query_count, width = queries.shape
    for sequence in prange(sequence_count):
        query, key = np.empty(width, f32), np.empty(keys.shape[1:], f32)
        for index in range(len(key)):
            _compute_exp_2x(keys[sequence, index], key[index])
        for column in range(query_count):
            _compute_exp_2x(queries[sequence, column], query)
            for index in range(len(key)):
                if mask[sequence, index]:
                    total = f32(0)
                    for d in range(width):
                        total += weight[d] * (f32(1) - f32(2) / (f32(1) + query[d] * key[index, d]))
                    output[sequence, column, index] = total


@jit_kernel
def backward(
    d_output: Array,
    queries: Array,
    keys: Array,
    mask: Array,
    weight: Array,
    d_queries: Array,
    d_keys: Array,
    d_weight: Array,
) -> None:
    sequence_count, query_count, width = queries.shape
    for sequence in prange(sequence_count):
        query, key = np.empty(width, f32), np.empty(keys.shape[1:], f32)
        for index in range(len(key)):
            _compute_exp_2x(keys[sequence, index], key[index])
        for column in range(query_count):
            _compute_exp_2x(queries[sequence, column], query)
            for index in range(len(key)):
                upstream = d_output[sequence, column, index]
                if mask[sequence, index] and upstream != 0:  # padding queries have no gradient
                    for d in range(width):
                        tanh = f32(1) - f32(2) / (f32(1) + query[d] * key[index, d])
                        d_sum = upstream * weight[d] * (f32(1) - tanh * tanh)
                        d_queries[sequence, column, d] += d_sum
                        d_keys[sequence, index, d] += d_sum
                        d_weight[sequence, d] += upstream * tanh
