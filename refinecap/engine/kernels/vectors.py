"""Dot products and scaled sums over one attention head, as explicit vector instructions.

LLVM does not auto-vectorize loops this short. `len(head_tuple)` is the head dimension, which makes
it a compile-time constant. Offsets count elements from the start of a contiguous array.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from refinecap.engine.kernels.compiling import FASTMATH_FLAGS
from refinecap.engine.kernels.numbers import intrinsic

_FLOAT, _INDEX = ir.FloatType(), ir.IntType(32)


class _HeadSlice:
    """The elements of an array that belong to one head, as float32 vectors."""

    def __init__(
        self, context: Any, builder: Any, numba_type: Any, array: Any, offset: Any, *, size: int
    ) -> None:
        self._builder, self._is_bfloat16 = builder, numba_type.dtype == types.uint16
        self.lane_count = math.gcd(size, 16)
        self.vector_type = ir.VectorType(_FLOAT, self.lane_count)
        self._storage_type = (
            ir.VectorType(ir.IntType(16), self.lane_count)
            if self._is_bfloat16
            else self.vector_type
        )
        base = builder.gep(context.make_array(numba_type)(context, builder, array).data, [offset])
        self.pointers = [
            builder.bitcast(builder.gep(base, [_INDEX(start)]), self._storage_type.as_pointer())
            for start in range(0, size, self.lane_count)
        ]

    def load(self) -> list[Any]:
        builder, bits = self._builder, ir.VectorType(_INDEX, self.lane_count)
        loaded = [
            builder.load(pointer, align=2, typ=self._storage_type) for pointer in self.pointers
        ]
        if not self._is_bfloat16:
            return loaded
        shifted = (
            builder.shl(builder.zext(vector, bits), bits([16] * self.lane_count))
            for vector in loaded
        )
        return [builder.bitcast(vector, self.vector_type) for vector in shifted]


@intrinsic
def compute_dot(
    _: Any, left: Any, left_offset: Any, right: Any, right_offset: Any, head_tuple: Any
) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left_slice = _HeadSlice(context, builder, left, *arguments[:2], size=len(head_tuple))
        right_slice = _HeadSlice(context, builder, right, *arguments[2:4], size=len(head_tuple))
        total = left_slice.vector_type([0.0] * left_slice.lane_count)
        for a, b in zip(left_slice.load(), right_slice.load(), strict=True):
            product = builder.fmul(a, b, flags=FASTMATH_FLAGS)
            total = builder.fadd(total, product, flags=FASTMATH_FLAGS)
        function_type = ir.FunctionType(_FLOAT, [_FLOAT, left_slice.vector_type])
        name = f"llvm.vector.reduce.fadd.v{left_slice.lane_count}f32"
        reduce = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(reduce, [_FLOAT(0), total], fastmath=FASTMATH_FLAGS)

    return types.float32(left, types.int64, right, types.int64, head_tuple), generate_code


@intrinsic
def add_scaled(
    _: Any,
    accumulator: Any,
    accumulator_offset: Any,
    addend: Any,
    addend_offset: Any,
    scale: Any,
    head_tuple: Any,
) -> Any:
    """Compute accumulator += scale * addend, where `accumulator` is float32."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target = _HeadSlice(context, builder, accumulator, *arguments[:2], size=len(head_tuple))
        source = _HeadSlice(context, builder, addend, *arguments[2:4], size=len(head_tuple))
        first = builder.insert_element(target.vector_type(None), arguments[4], _INDEX(0))
        factor = builder.shuffle_vector(
            first, first, ir.VectorType(_INDEX, target.lane_count)(None)
        )
        for pointer, accumulated, term in zip(
            target.pointers, target.load(), source.load(), strict=True
        ):
            product = builder.fmul(factor, term, flags=FASTMATH_FLAGS)
            total = builder.fadd(accumulated, product, flags=FASTMATH_FLAGS)
            builder.store(total, pointer, align=4)

    signature = types.void(accumulator, types.int64, addend, types.int64, types.float32, head_tuple)
    return signature, generate_code
