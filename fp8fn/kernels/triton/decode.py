"""Decoding a ring's message in one pass: a byte read and one value written for each element."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.triton import launch
from fp8fn.kernels.triton.launch import Candidate, Launch
from fp8fn.kernels.triton.tiles import Value

_ELEMENTS = 4096  # of a tile


@triton.jit
def _decode(
    data: Value, scales: Value, out: Value, rows: Value, cols: Value, rows_per_scale: Value,
    TOP: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(cols, TILE_COLS)
    row = (tl.program_id(0) // across).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    col = tl.program_id(0) % across * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    inside = (row < rows) & (col < cols)
    exponent = tl.load(scales + row // rows_per_scale, row < rows, 0).to(tl.int32)
    scale = tl.where(exponent == 0, 1 << 22, exponent << 23).to(tl.float32, bitcast=True)
    # Done on the bits, since sm80 has no e4m3. Moved into an fp16, they stand for 1/256 as much.
    bits = tl.load(data + row * cols + col, inside, 0).to(tl.int32)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    values = tl.minimum(tl.maximum(half.to(tl.float32) * 256.0 * scale, -TOP), TOP)
    values = tl.where(((bits & 0x7F) == 0x7F) | (exponent == 0xFF), float("nan"), values)
    tl.store(out + row * cols + col, values.to(out.dtype.element_ty), inside)


def decode_(out: Tensor, data: Tensor, scales: Tensor) -> None:
    """Fill a matrix from e4m3 bytes, and the byte of an e8m0 scale for each equal run of rows."""
    rows, cols = out.shape
    width = min(triton.next_power_of_2(cols), _ELEMENTS)
    top = tl.constexpr(torch.finfo(out.dtype).max)
    args = data, scales, out, rows, cols, rows // scales.numel(), top
    candidates = [Candidate(_ELEMENTS // width, width, warps) for warps in (4, 8)]
    kernel = Launch("decode message", _decode, args, (rows, cols), candidates)
    launch.run(kernel, [data, scales], [out])
