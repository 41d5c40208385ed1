"""A Triton FP8 GEMM for block scales. Its reference is `ops.matmul` without a GEMM.

The tensor cores multiply one run of K at a time, over which no scale changes. Each product is then
scaled and added in fp32, so their own less precise sums never span more than 128 terms.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels import layouts
from fp8fn.kernels.blocks import Block, round_up
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.gemm import vendor
from fp8fn.kernels.targets import TILE, target_of
from fp8fn.kernels.triton import program
from fp8fn.kernels.triton.launch import Candidate, Launch
from fp8fn.kernels.triton.tiles import Value, load_scales

# With fewer than 64 rows for each four warps, sm90 falls off its FP8 tensor cores. Three stages of
# the largest tile are 96 KiB of shared memory, and sm89 and sm120 have 99.
_CANDIDATES = (Candidate(128, 128, 8, 3), Candidate(128, 64, 8, 3))
# sm89 holds the operands in registers too, and the largest tile spills there under Triton 3.8.
_SM89_CANDIDATES = (Candidate(128, 64, 8, 3), Candidate(64, 128, 8, 3))

_STAGES = tl.constexpr(3)
_GROUP = tl.constexpr(8)  # programs that run together share this many rows of tiles, for the L2


@triton.jit
def _scales(operand: Value, start: Value, size: Value, k: Value, TILE: tl.constexpr) -> Value:
    """The scales of a tile's rows at depth `k`."""
    at = operand[1]
    if operand[5] != -1:
        at += tl.cast(k // operand[5], tl.int64) * operand[3]
    return scales_of_rows(at, operand[2], operand[4], start, size, TILE)


@triton.jit
def scales_of_rows(
    at: Value, stride: Value, EXTENT: tl.constexpr, start: Value, size: Value, TILE: tl.constexpr
) -> Value:
    """From one column of a grid, a scale for each row of a tile, or one for all."""
    if EXTENT == -1:
        index, rows = tl.zeros((1,), tl.int64), start
    elif EXTENT % TILE == 0:
        index, rows = start // EXTENT + tl.zeros((1,), tl.int64), start
    else:
        rows = start + tl.arange(0, TILE)
        index = rows // EXTENT
    return load_scales(at + index * stride, rows < size)


@triton.jit
def gemm_kernel(
    a: Value, b: Value, out: Value, m: Value, n: Value, depth: Value, STEP: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """An operand is row-major data, its grid of scales, that grid's strides, and the block."""
    down, across = tl.cdiv(m, TILE_ROWS), tl.cdiv(n, TILE_COLS)
    group, within = tl.program_id(0) // (_GROUP * across), tl.program_id(0) % (_GROUP * across)
    height = tl.minimum(down - group * _GROUP, _GROUP)
    top = (group * _GROUP + within % height).to(tl.int64) * TILE_ROWS
    left = (within // height).to(tl.int64) * TILE_COLS
    r, c = (top + tl.arange(0, TILE_ROWS))[:, None], (left + tl.arange(0, TILE_COLS))[None, :]

    run = tl.arange(0, STEP)
    total = tl.zeros((TILE_ROWS, TILE_COLS), tl.float32)
    # Stages that are named here pipeline the scales' loads too, and not only the operands'.
    for k in tl.range(0, depth, STEP, num_stages=_STAGES):
        along, under = (k + run)[None, :], (k + run)[:, None]
        x = tl.load(a[0] + r * depth + along, mask=(r < m) & (along < depth), other=0.0)
        y = tl.load(b[0] + c * depth + under, mask=(c < n) & (under < depth), other=0.0)
        of_x, of_y = _scales(a, top, m, k, TILE_ROWS), _scales(b, left, n, k, TILE_COLS)
        total += tl.dot(x, y) * (of_x[:, None] * of_y[None, :])
    tl.store(out + r * n + c, total.to(out.dtype.element_ty), mask=(r < m) & (c < n))


def matmul(
    a: Operand, block_a: Block, b: Operand, block_b: Block, out_dtype: torch.dtype
) -> Tensor:
    """A [M, K] times the transpose of B [N, K]."""
    depth = round_up(a.data.shape[1], 16)  # or each byte would be loaded by itself
    inputs: list[Any] = []
    for x, block in (a, block_a), (b, block_b):
        scale = x.grid(block) if x.layout in layouts.FLAT else x.scale
        inputs += [vendor.padded(x.data, (len(x.data), depth)), scale]
    return program.run(_plan, (block_a, block_b, out_dtype), inputs)[0]


def candidates(device: torch.device) -> tuple[Candidate, ...]:
    return _SM89_CANDIDATES if target_of(device).sm == 89 else _CANDIDATES


def _plan(static: Any, inputs: list[Tensor], device: torch.device) -> program.Blueprint:
    *both, out_dtype = static
    (m, depth), n = inputs[0].shape, len(inputs[2])
    out = inputs[0].new_empty((m, n), dtype=out_dtype)
    operands = [
        (data, scale, *scale.stride(), *map(tl.constexpr, block))
        for data, scale, block in zip(inputs[::2], inputs[1::2], both, strict=True)
    ]
    step = math.gcd(TILE, *(block[1] for block in both if block[1] != -1))
    args = (*operands, out, m, n, depth, tl.constexpr(step))
    call = Launch("gemm", gemm_kernel, args, (m, n), candidates(device))
    # After each run, a result takes a product of scales and a multiply-add: the time of 4 FLOPs.
    flops = 2 * m * n * depth, 4 * m * n * -(-depth // step)
    return program.Blueprint([out], [program.Step(call, inputs, [out], *flops)])
