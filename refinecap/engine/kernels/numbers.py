"""Scalar operations for the kernels: bfloat16 conversion and vectorizable math functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import extending, types

from refinecap.engine.kernels.compiling import jit_inline

f32, u32, i32 = np.float32, np.uint32, np.int32
intrinsic: Callable[..., Any] = extending.intrinsic


@intrinsic
def bitcast_to_float(_: Any, bits: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.float32))

    return types.float32(types.uint32), generate_code


@intrinsic
def bitcast_to_uint(_: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.uint32))

    return types.uint32(types.float32), generate_code


@intrinsic
def load_float32(_: Any, element: Any) -> Any:
    """Convert an array element (float32, or bfloat16 as uint16) to float32."""

    def from_bfloat16(bits: Any) -> Any:
        return bitcast_to_float(u32(u32(bits) << u32(16)))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if element == types.float32:
            return arguments[0]
        return context.compile_internal(builder, from_bfloat16, signature, arguments)

    return types.float32(element), generate_code


@intrinsic
def cast_to_array_dtype(_: Any, value: Any, array: Any) -> Any:
    """Convert the float32 `value` to the dtype of `array`, rounding to nearest even."""

    def to_bfloat16(value: Any) -> Any:
        bits = bitcast_to_uint(value)
        return u32(bits + u32(0x7FFF) + ((bits >> u32(16)) & u32(1))) >> u32(16)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype == types.float32:
            return arguments[0]
        rounding_signature = types.uint16(types.float32)
        return context.compile_internal(builder, to_bfloat16, rounding_signature, arguments[:1])

    return array.dtype(types.float32, array), generate_code


@jit_inline
def exp(x: Any) -> Any:
    """Compute e^x as 2^n times a Taylor polynomial, which vectorizes, unlike libm's exp."""
    x = f32(-80) if x < f32(-80) else x
    x = f32(80) if x > f32(80) else x
    n = np.rint(x * f32(1.4426950408889634))
    r = x - n * f32(0.6931471805599453)
    high_order_terms = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * high_order_terms)))
    return series * bitcast_to_float(u32((i32(n) + 127) << 23))


@jit_inline
def sigmoid(x: Any) -> Any:
    return f32(1) / (f32(1) + exp(-x))
