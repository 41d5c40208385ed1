"""Prologues: where the tiles that a cast kernel works on come from.

Each returns a tuple of fp32 tiles. Those that compute have their references in `fused`, and round
where those do.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.triton.tiles import Value, load_scales, widen

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_MINUS_LOG2_E = tl.constexpr(-math.log2(math.e))


class Prologue(NamedTuple):
    """For the `args` of each of its `parts`, `load(args, r, c, place)` gives tiles of one shape."""

    name: str
    load: Any
    parts: list[tuple[Any, ...]]


@triton.jit
def _read(matrix: Value, r: Value, c: Value, place: Value) -> Value:
    """A tile of data and a row stride. With a grid and its strides too, of FP8 in runs of 128."""
    _, left, rows, cols, inside = place
    tile = widen(tl.load(matrix[0] + r * matrix[1] + c, mask=inside, other=0.0))
    if len(matrix) > 2:
        at = matrix[2] + r * matrix[3] + left // 128 * matrix[4]
        tile *= load_scales(at, (r < rows) & (left < cols))
    return tile


@triton.jit
def _rounded(x: Value, DTYPE: tl.constexpr) -> Value:
    return widen(x.to(DTYPE))


@triton.jit
def _sigmoid(x: Value, APPROXIMATE: tl.constexpr) -> Value:
    """The approximation is within a few units of the last place, and flushes subnormals to zero."""
    if APPROXIMATE:
        code: tl.constexpr = (
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        )
        y = tl.inline_asm_elementwise(code, "=f,f", [x * _MINUS_LOG2_E], tl.float32, True, 1)
    else:
        y = tl.sigmoid(x)
    return y


@triton.jit
def _plain(args: Value, r: Value, c: Value, place: Value) -> Value:
    return (_read(args, r, c, place),)


@triton.jit
def block_index(index: Value, EXTENT: tl.constexpr) -> Value:
    return tl.zeros((1, 1), index.dtype) if EXTENT == -1 else index // EXTENT


@triton.jit
def _decoded(args: Value, r: Value, c: Value, place: Value) -> Value:
    _, _, rows, cols, inside = place
    # Beyond the edge the data is zero, and any scale that exists will do.
    i = block_index(tl.minimum(r, rows - 1), args[4])
    j = block_index(tl.minimum(c, cols - 1), args[5])
    values = _read(args[0], r, c, place) * tl.load(args[1] + i * args[2] + j * args[3])
    return (tl.where(inside, values, 0.0),)


@triton.jit
def _rms_norm(args: Value, r: Value, c: Value, place: Value) -> Value:
    _, _, rows, cols, inside = place
    unit = _read(args[0], r, c, place) * tl.load(
        args[2][0] + r * args[2][1], mask=r < rows, other=0.0
    )
    weight = widen(tl.load(args[1] + c, mask=c < cols, other=0.0))
    values = _rounded(_rounded(unit, args[3]) * weight, args[4])
    return (tl.where(inside, values, 0.0),)  # 0 * inf would spoil a block


@triton.jit
def _swiglu(args: Value, r: Value, c: Value, place: Value) -> Value:
    gate, up = _read(args[0], r, c, place), _read(args[1], r, c, place)
    return _rounded(_rounded(gate * _sigmoid(gate, args[3]), args[2]) * up, args[2]), gate, up


@triton.jit
def _swiglu_grads(args: Value, r: Value, c: Value, place: Value) -> Value:
    gate, up = _read(args[0], r, c, place), _read(args[1], r, c, place)
    grad, sigmoid = _read(args[2], r, c, place), _sigmoid(gate, args[3])
    return grad * up * sigmoid * (1.0 + gate * (1.0 - sigmoid)), grad * (gate * sigmoid)


def _matrix(data: Tensor, scale: Tensor | None = None) -> tuple[Any, ...]:
    return (data, data.stride(0), *(() if scale is None else (scale, *scale.stride())))


def make(name: str, inputs: Sequence[Tensor], device: torch.device) -> Prologue:
    """The source of this name, for inputs whose last stride is 1.

    - "plain": each input is a matrix.
    - "decoded", followed by a block's extents: data * scale, from FP8 data and its grid.
    - "rms_norm" and "rms_norm_rounded_twice": `Normed.values`, from `x`, its weight and `rstd`.
    - "swiglu" and "swiglu_in_fp32": the product, and then gate and up. The inputs are gate and up,
      each followed by its scales if it has any.
    - "swiglu_grads": the gradients of gate and up, from the same inputs and then `grad`.
    """
    if name == "plain":
        return Prologue("", _plain, [_matrix(x) for x in inputs])
    if name.startswith("decoded"):
        (data, grid), block = inputs, (tl.constexpr(int(n)) for n in name.split()[1:])
        return Prologue("decoded_", _decoded, [(_matrix(data), grid, *grid.stride(), *block)])
    if name.startswith("rms_norm"):
        x, weight, rstd = inputs
        promoted = torch.promote_types(x.dtype, weight.dtype)
        steps = (torch.float32, x.dtype) if name == "rms_norm" else (x.dtype, promoted)
        rounding = (tl.constexpr(_DTYPES[dtype]) for dtype in steps)
        return Prologue("rms_norm_", _rms_norm, [(_matrix(x), weight, _matrix(rstd), *rounding)])
    half = len(inputs) // 2
    gate, up = _matrix(*inputs[:half]), _matrix(*inputs[half : 2 * half])
    approximate = tl.constexpr(device.type != "cpu")  # the interpreter runs no assembly
    if name == "swiglu_grads":
        return Prologue(
            "swiglu_grads_", _swiglu_grads, [(gate, up, _matrix(inputs[-1]), approximate)]
        )
    dtype = torch.float32 if name == "swiglu_in_fp32" else inputs[0].dtype
    return Prologue("swiglu_", _swiglu, [(gate, up, tl.constexpr(_DTYPES[dtype]), approximate)])
