"""A Triton GEMM for all groups at once. Its reference is `grouped.reference.matmul`.

As in the dense GEMM, the product of each run of K is scaled and added in fp32.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.grouped.groups import Groups
from fp8fn.kernels.grouped.reference import empty_product
from fp8fn.kernels.targets import TILE
from fp8fn.kernels.triton import gemm, program
from fp8fn.kernels.triton.grouped_cast import Layout, Strided, strided
from fp8fn.kernels.triton.launch import Launch
from fp8fn.kernels.triton.tiles import Value

_STAGES = tl.constexpr(3)


class Factor(NamedTuple):
    """An operand of `rows` by the depth, with one scale for ROWS by DEPTH if it has any."""

    data: Strided
    scale: Strided | None
    rows: int
    ROWS: tl.constexpr
    DEPTH: tl.constexpr


@triton.jit
def _scales(x: Value, group: Value, start: Value, k: Value, TILE: tl.constexpr) -> Value:
    """The scales of a tile's rows at depth `k`: one for each, or one for all."""
    at = x.scale.at + group * x.scale.group
    if x.DEPTH != -1:
        at += tl.cast(k // x.DEPTH, tl.int64) * x.scale.col
    return gemm.scales_of_rows(at, x.scale.row, x.ROWS, start, x.rows, TILE)


@triton.jit
def grouped_gemm_kernel(
    a: Value, b: Value, out: Value, depth: Value, groups: Value, BY_ROWS: tl.constexpr,
    STEP: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The `groups`, if there are any, cut the rows of A, or else the depth."""
    across, each = tl.cdiv(b.rows, TILE_COLS), tl.cdiv(a.rows, TILE_ROWS)
    down, left = tl.program_id(0) // across, (tl.program_id(0) % across).to(tl.int64) * TILE_COLS
    group, top = (down // each).to(tl.int64), (down % each).to(tl.int64) * TILE_ROWS
    first, last, height = 0, depth, a.rows
    if BY_ROWS:
        group = tl.load(groups.owners + top).to(tl.int64)
        height = tl.load(groups.ends + group)
    elif groups is not None:
        first = tl.multiple_of(tl.load(groups.starts + group), 128)
        last = tl.load(groups.ends + group)

    if top >= height:  # behind the last group
        return
    r, c = (top + tl.arange(0, TILE_ROWS))[:, None], (left + tl.arange(0, TILE_COLS))[None, :]
    of_a = a.data.at + group * a.data.group + r * a.data.row
    of_b = b.data.at + group * b.data.group + c * b.data.row
    run = tl.arange(0, STEP).to(tl.int64)
    total = tl.zeros((TILE_ROWS, TILE_COLS), tl.float32)
    for k in tl.range(first, last, STEP, num_stages=_STAGES):
        along, under = (k + run)[None, :], (k + run)[:, None]
        x = tl.load(of_a + along * a.data.col, (r < a.rows) & (along < depth), other=0.0)
        y = tl.load(of_b + under * b.data.col, (c < b.rows) & (under < depth), other=0.0)
        if a.scale is None:
            total = tl.dot(x, y, total, input_precision="ieee")
        else:
            of_x = _scales(a, group, top, k, TILE_ROWS)
            of_y = _scales(b, group, left, k, TILE_COLS)
            total += tl.dot(x, y) * (of_x[:, None] * of_y[None, :])
    at = out.at + group * out.group + r * out.row + c
    tl.store(at, total.to(out.at.dtype.element_ty), mask=(r < a.rows) & (c < b.rows))


def matmul(
    a: Operand,
    block_a: Block,
    b: Operand,
    block_b: Block,
    groups: Groups | None,
    dtype: torch.dtype,
) -> Tensor:
    """`reference.matmul`."""
    inputs = [*a[:2], *b[:2], *Layout(*(groups or ())[:4])]
    return program.run(_plan, (block_a, block_b, dtype), inputs)[0]


def _plan(static: Any, inputs: list[Any], device: torch.device) -> program.Blueprint:
    (block_a, block_b, dtype), a, b = static, Operand(*inputs[:2]), Operand(*inputs[2:4])
    groups = None if inputs[4] is None else Layout(*inputs[4:])
    out = empty_product(a.data, b.data, inputs[4], dtype)
    by_rows, depth = out.ndim == 2, a.data.shape[-1]

    def factor(x: Operand, block: Block) -> Factor:
        scale = None if x.scale is None else strided(x.scale, block)
        if scale and b.data.ndim == 2:  # the groups lie side by side
            scale = scale._replace(group=scale.col if block[1] == -1 else 0)
        return Factor(strided(x.data), scale, x.data.shape[-2], *map(tl.constexpr, block or (1, 1)))

    runs = [block[1] for block in (block_a, block_b) if block and block[1] != -1]
    step = math.gcd(TILE // a.data.itemsize, *runs)
    args = factor(a, block_a), factor(b, block_b), strided(out), depth, groups
    call = Launch(
        "grouped_gemm",
        grouped_gemm_kernel,
        (*args, tl.constexpr(by_rows), tl.constexpr(step)),
        out.shape[-2:],
        gemm.candidates(device),
        stacked=1 if by_rows else len(out),
    )
    products = out.shape[-2] * out.shape[-1] * (1 if groups else len(out))
    flops = 2 * products * depth, 0 if a.scale is None else 4 * products * -(-depth // step)
    reads = [x for x in inputs[:4] if x is not None]
    return program.Blueprint([out], [program.Step(call, reads, [out], *flops)])
