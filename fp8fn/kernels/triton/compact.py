"""Compact AdamW's format inside a kernel. `fp8fn.kernels.compact` defines it."""

import triton
import triton.language as tl

from fp8fn.kernels import compact, noise
from fp8fn.kernels.triton.tiles import Value

_BITS, _MASK, _ELEMENTS = map(tl.constexpr, (noise.BITS, noise.MASK, noise.ELEMENTS))
_PARAM_STEPS, _PARAM_DROPPED = map(tl.constexpr, (noise.PARAM_STEPS, compact.PARAM_DROPPED))
_SQUARE_STEPS, _SQUARE_DROPPED = map(tl.constexpr, (noise.SQUARE_STEPS, compact.SQUARE_DROPPED))
_MEAN_STEPS, _MEAN_CODES = map(tl.constexpr, (noise.MEAN_STEPS, compact.MEAN_CODES))
_TINY = tl.constexpr(compact.TINY)


@triton.jit
def decode(param: Value, mean: Value, square: Value) -> Value:
    bits, wide = square.to(tl.int32), param.to(tl.float32)
    if param.dtype == tl.bfloat16:
        corrected = wide.to(tl.int32, bitcast=True) + (bits << 28 >> 16)
        wide = tl.where(wide == 0, wide, corrected.to(tl.float32, bitcast=True))
    second = ((bits & 0xFFF0) << 15).to(tl.float32, bitcast=True)
    code = mean.to(tl.float32)
    return wide, code / (2 * _MEAN_CODES - 2 * tl.abs(code)) * tl.sqrt(second), second


@triton.jit
def encode(
    param: Value, first: Value, second: Value, index: Value, step: Value, DTYPE: tl.constexpr
) -> Value:
    places = index.to(tl.int32) * _ELEMENTS  # overflow changes none of the bits that count
    square = _rounded(second, _draw(places, step, _SQUARE_STEPS), _SQUARE_DROPPED) << 4
    root = tl.sqrt((square << 15).to(tl.float32, bitcast=True))
    code = first / tl.maximum(tl.abs(first) + 0.5 * root, _TINY) * _MEAN_CODES
    code = tl.floor(code + _draw(places, step, _MEAN_STEPS).to(tl.float32) / (_MASK + 1))
    code = tl.minimum(tl.maximum(code, 1 - _MEAN_CODES), _MEAN_CODES - 1)
    if tl.bfloat16 == DTYPE:
        bits = _rounded(param, _draw(places, step, _PARAM_STEPS), _PARAM_DROPPED)
        param = (bits + 8 >> 4).to(tl.int16).to(tl.bfloat16, bitcast=True)
        square |= bits & 15
    return param, code.to(tl.int8), square.to(tl.int16)


@triton.jit
def _draw(places: Value, step: Value, STRIDE: tl.constexpr) -> Value:
    return places + (step * STRIDE & _MASK).to(tl.int32) & _MASK


@triton.jit
def _rounded(x: Value, draws: Value, DROPPED: tl.constexpr) -> Value:
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)
    return bits + (draws >> _BITS - DROPPED) >> DROPPED
