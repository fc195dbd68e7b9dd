"""A sigmoid gate on values that all positions of a sequence share, in one pass each way."""

from numba import prange

from refinecap.engine.kernels.compiling import jit_kernel
from refinecap.engine.kernels.numbers import cast_to_array_dtype, f32, load_float32, sigmoid
from refinecap.formats import Array


@jit_kernel
def forward(gate_logits: Array, values: Array, output: Array) -> None:
    sequence_count, position_count, width = gate_logits.shape
    for sequence in prange(sequence_count):
        for position in range(position_count):
            for k in range(width):
                gate = sigmoid(load_float32(gate_logits[sequence, position, k]))
                output[sequence, position, k] = gate * values[sequence, k]


@jit_kernel
def backward(
    gate_logits: Array, values: Array, d_output: Array, d_gate_logits: Array, d_values: Array
) -> None:
    sequence_count, position_count, width = gate_logits.shape
    for sequence in prange(sequence_count):
        for position in range(position_count):
            for k in range(width):
                gate = sigmoid(load_float32(gate_logits[sequence, position, k]))
                d_value = d_output[sequence, position, k] * gate
                d_values[sequence, k] += d_value
                d_gate = d_value * values[sequence, k] * (f32(1) - gate)
                d_gate_logits[sequence, position, k] = cast_to_array_dtype(d_gate, d_gate_logits)
