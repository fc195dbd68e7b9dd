"""Log-mean-exp pooling of `scores` over each sequence's unmasked positions."""

import numpy as np
from numba import prange

from refinecap.engine.kernels.compiling import jit_kernel
from refinecap.engine.kernels.numbers import cast_to_array_dtype, exp, f32, load_float32
from refinecap.formats import Array


@jit_kernel
def forward(scores: Array, mask: Array, output: Array) -> None:
    width = scores.shape[2]
    for sequence in prange(len(scores)):
        maxima, total = np.full(width, -np.inf, f32), np.zeros(width, f32)
        positions = np.flatnonzero(mask[sequence])
        for position in positions:
            row = scores[sequence, position]
            for k in range(width):
                maxima[k] = load_float32(row[k]) if load_float32(row[k]) > maxima[k] else maxima[k]
        for position in positions:
            row = scores[sequence, position]
            for k in range(width):
                total[k] += exp(load_float32(row[k]) - maxima[k])
        for k in range(width):
            output[sequence, k] = maxima[k] + np.log(total[k] / f32(len(positions)))


@jit_kernel
def backward(scores: Array, mask: Array, output: Array, d_output: Array, d_scores: Array) -> None:
    for sequence in prange(len(scores)):
        positions = np.flatnonzero(mask[sequence])
        for index in range(len(positions)):
            position = np.uint64(positions[index])
            for k in range(scores.shape[2]):
                exponent = load_float32(scores[sequence, position, k]) - output[sequence, k]
                weight = exp(max(exponent, f32(-40))) / f32(len(positions))
                d_score = d_output[sequence, k] * weight
                d_scores[sequence, position, k] = cast_to_array_dtype(d_score, d_scores)
