"""Prologues: where the tiles that a cast kernel works on come from.

Each returns a tuple of fp32 tiles. Those that compute have their twins in `fused`, and round where
those do.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.triton.tiles import Value, load_scales, widen

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Source(NamedTuple):
    """`load(args, r, c, place)` gives tiles of matrices that are shaped as `reads[0]`."""

    name: str
    load: Any
    args: tuple[Any, ...]
    reads: list[Tensor]


@triton.jit
def _read(matrix: Value, r: Value, c: Value, place: Value) -> Value:
    """A tile of data and a row stride. With a grid and its strides too, of FP8 in runs of 128."""
    _, left, rows, cols = place
    tile = widen(tl.load(matrix[0] + r * matrix[1] + c, mask=(r < rows) & (c < cols), other=0.0))
    if len(matrix) > 2:
        at = matrix[2] + r * matrix[3] + left // 128 * matrix[4]
        tile *= load_scales(at, (r < rows) & (left < cols))
    return tile


@triton.jit
def _rounded(x: Value, DTYPE: tl.constexpr) -> Value:
    return widen(x.to(DTYPE))


@triton.jit
def _plain(args: Value, r: Value, c: Value, place: Value) -> Value:
    return (_read(args, r, c, place),)


@triton.jit
def _block_index(index: Value, EXTENT: tl.constexpr) -> Value:
    return tl.zeros((1, 1), tl.int64) if EXTENT == -1 else index // EXTENT


@triton.jit
def _decoded(args: Value, r: Value, c: Value, place: Value) -> Value:
    _, _, rows, cols = place
    # Beyond the edge the data is zero, and any scale that exists will do.
    i = _block_index(tl.minimum(r, rows - 1), args[4])
    j = _block_index(tl.minimum(c, cols - 1), args[5])
    values = _read(args[0], r, c, place) * tl.load(args[1] + i * args[2] + j * args[3])
    return (tl.where((r < rows) & (c < cols), values, 0.0),)


@triton.jit
def _rms_norm(args: Value, r: Value, c: Value, place: Value) -> Value:
    _, _, rows, cols = place
    unit = _read(args[0], r, c, place) * tl.load(args[2] + r, mask=r < rows, other=0.0)
    weight = widen(tl.load(args[1] + c, mask=c < cols, other=0.0))
    values = _rounded(_rounded(unit, args[3]) * weight, args[4])
    return (tl.where((r < rows) & (c < cols), values, 0.0),)  # 0 * inf would spoil a block


@triton.jit
def _swiglu(args: Value, r: Value, c: Value, place: Value) -> Value:
    gate, up = _read(args[0], r, c, place), _read(args[1], r, c, place)
    return _rounded(_rounded(gate * tl.sigmoid(gate), args[2]) * up, args[2]), gate, up


@triton.jit
def _swiglu_grads(args: Value, r: Value, c: Value, place: Value) -> Value:
    gate, up = _read(args[0], r, c, place), _read(args[1], r, c, place)
    grad, sigmoid = _read(args[2], r, c, place), tl.sigmoid(gate)
    return grad * up * sigmoid * (1.0 + gate * (1.0 - sigmoid)), grad * (gate * sigmoid)


def _matrix(data: Tensor, scale: Tensor | None = None) -> tuple[Any, ...]:
    data = data if data.stride(1) == 1 else data.contiguous()
    return (data, data.stride(0), *(() if scale is None else (scale, *scale.stride())))


def plain(x: Tensor) -> Source:
    return Source("", _plain, _matrix(x), [x])


def decoded(data: Tensor, grid: Tensor, block: Sequence[int]) -> Source:
    """data * scale."""
    args = (_matrix(data), grid, *grid.stride(), *map(tl.constexpr, block))
    return Source("decoded_", _decoded, args, [data, grid])


def rms_norm(x: Tensor, weight: Tensor, rstd: Tensor, *, rounds_twice: bool) -> Source:
    """The twin of `Normed.values`."""
    promoted = torch.promote_types(x.dtype, weight.dtype)
    steps = (x.dtype, promoted) if rounds_twice else (torch.float32, x.dtype)
    rounding = (tl.constexpr(_DTYPES[dtype]) for dtype in steps)
    args = (_matrix(x), weight.contiguous(), rstd.contiguous(), *rounding)
    return Source("rms_norm_", _rms_norm, args, [x, weight, rstd])


def swiglu(gate: Sequence[Tensor], up: Sequence[Tensor], dtype: torch.dtype) -> Source:
    """The product, computed in `dtype`, then gate and up. Each is data, and scales if it is FP8."""
    args = (_matrix(*gate), _matrix(*up), tl.constexpr(_DTYPES[dtype]))
    return Source("swiglu_", _swiglu, args, [*gate, *up])


def swiglu_grads(gate: Sequence[Tensor], up: Sequence[Tensor], grad: Tensor) -> Source:
    """The gradients of gate and up."""
    args = (_matrix(*gate), _matrix(*up), _matrix(grad))
    return Source("swiglu_grads_", _swiglu_grads, args, [*gate, *up, grad])
