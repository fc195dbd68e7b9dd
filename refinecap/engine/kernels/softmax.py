"""The softmax over logits with a bias on some ids, row by row so that it stays in CPU cache."""

from typing import Any

import numpy as np
from numba import prange

from refinecap.engine.kernels.compiling import jit_helper, jit_kernel
from refinecap.engine.kernels.constants import MASKED_LOGIT
from refinecap.engine.kernels.numbers import (
    bitcast_to_float,
    bitcast_to_uint,
    cast_to_array_dtype,
    exp,
    f32,
    i32,
    load_float32,
    u32,
)
from refinecap.formats import Array
from refinecap.text.vocabulary import END, SPECIAL_TOKENS

_SPECIAL_TOKEN_COUNT = len(SPECIAL_TOKENS)
_BLOCK_SIZE = 64


@jit_helper
def _load_logits(
    token_logits: Array, logit_bias: Array, biased_ids: Array, suppression_level: int
) -> Array:
    """Return one biased row in float32, masked as in `Logits.suppression_levels`."""
    logits = np.empty(len(token_logits), f32)
    for token in range(len(logits)):
        logits[token] = load_float32(token_logits[token])
    for index in range(len(biased_ids)):
        logits[u32(biased_ids[index])] += logit_bias[index]
    if suppression_level:
        for token in range(_SPECIAL_TOKEN_COUNT):
            if token != END or suppression_level == 2:
                logits[token] = MASKED_LOGIT
    return logits


@jit_helper
def _find_max(values: Array) -> Any:
    """Compare bit patterns as integers, since a NaN-propagating float max does not vectorize."""
    max_bits = i32(-(2**31))
    for index in range(len(values)):
        bits = i32(bitcast_to_uint(values[index]))
        max_bits = max(max_bits, i32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    return bitcast_to_float(u32(max_bits ^ ((max_bits >> 31) & 0x7FFFFFFF)))


@jit_helper
def _compute_sum_exp(logits: Array, shift: Any) -> Any:
    total = f32(0)
    for token in range(len(logits)):
        total += exp(logits[token] - shift)
    return total


@jit_helper
def _compute_log_sum_exp(logits: Array) -> Any:
    max_logit = _find_max(logits)
    return max_logit + np.log(_compute_sum_exp(logits, max_logit))


@jit_kernel
def gather_log_probs(
    token_logits: Array,
    logit_bias: Array,
    bias_rows: Array,
    biased_ids: Array,
    suppression_levels: Array,
    targets: Array,
    output: Array,
    log_normalizers: Array,
) -> None:
    for row in prange(len(token_logits)):
        bias = logit_bias[bias_rows[row]]
        logits = _load_logits(token_logits[row], bias, biased_ids, suppression_levels[row])
        log_normalizers[row] = _compute_log_sum_exp(logits)
        output[row] = logits[targets[row]] - log_normalizers[row]


@jit_kernel
def gather_log_probs_backward(
    token_logits: Array,
    logit_bias: Array,
    bias_rows: Array,
    biased_ids: Array,
    suppression_levels: Array,
    targets: Array,
    log_normalizers: Array,
    d_output: Array,
    d_token_logits: Array,
    d_logit_bias: Array,
) -> None:
    for row in prange(len(token_logits)):
        bias = logit_bias[bias_rows[row]]
        logits = _load_logits(token_logits[row], bias, biased_ids, suppression_levels[row])
        upstream, log_normalizer = d_output[row], log_normalizers[row]
        for token in range(len(logits)):
            # Clamp the exponent at -40 to avoid slow denormals in later products.
            logits[token] = -upstream * exp(max(logits[token] - log_normalizer, f32(-40)))
        logits[targets[row]] += upstream
        for token in range(len(logits)):
            d_token_logits[row, token] = cast_to_array_dtype(logits[token], d_token_logits)
        if upstream != 0:  # padding rows share one bias row
            d_bias = d_logit_bias[bias_rows[row]]
            for index in range(len(biased_ids)):
                d_bias[index] = logits[u32(biased_ids[index])]


@jit_kernel
def select_top_k(
    token_logits: Array,
    logit_bias: Array,
    bias_rows: Array,
    biased_ids: Array,
    suppression_levels: Array,
    log_probs: Array,
    token_ids: Array,
) -> None:
    vocabulary_size = token_logits.shape[1]
    for row in prange(len(token_logits)):
        bias = logit_bias[bias_rows[row]]
        logits = _load_logits(token_logits[row], bias, biased_ids, suppression_levels[row])
        block_maxima = np.empty(-(-vocabulary_size // _BLOCK_SIZE), f32)
        for block in range(len(block_maxima)):
            block_maxima[block] = _find_max(logits[block * _BLOCK_SIZE : (block + 1) * _BLOCK_SIZE])
        max_logit = _find_max(block_maxima)
        log_normalizer = max_logit + np.log(_compute_sum_exp(logits, max_logit))
        for rank in range(token_ids.shape[1]):
            block = int(np.argmax(block_maxima))
            block_logits = logits[block * _BLOCK_SIZE : (block + 1) * _BLOCK_SIZE]
            index = np.argmax(block_logits)
            token_ids[row, rank] = block * _BLOCK_SIZE + index
            log_probs[row, rank] = block_logits[index] - log_normalizer
            logits[block * _BLOCK_SIZE + index] = -np.inf
            block_maxima[block] = _find_max(block_logits)


@jit_kernel
def sample_tokens(
    token_logits: Array,
    logit_bias: Array,
    bias_rows: Array,
    biased_ids: Array,
    suppression_levels: Array,
    uniforms: Array,
    log_probs: Array,
    token_ids: Array,
) -> None:
    vocabulary_size = token_logits.shape[1]
    for row in prange(len(token_logits)):
        bias = logit_bias[bias_rows[row]]
        logits = _load_logits(token_logits[row], bias, biased_ids, suppression_levels[row])
        log_normalizer = _compute_log_sum_exp(logits)
        remaining, start = f32(uniforms[row]), 0
        while start + _BLOCK_SIZE < vocabulary_size:
            block_probability = _compute_sum_exp(
                logits[start : start + _BLOCK_SIZE], log_normalizer
            )
            if block_probability > remaining:
                break
            remaining -= block_probability
            start += _BLOCK_SIZE
        token = start
        while token < vocabulary_size - 1:
            remaining -= exp(logits[token] - log_normalizer)
            if remaining < 0 and logits[token] > MASKED_LOGIT / 2:
                break
            token += 1
        token_ids[row], log_probs[row] = token, logits[token] - log_normalizer
