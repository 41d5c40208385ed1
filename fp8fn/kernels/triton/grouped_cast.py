"""One kernel that permutes, pads and casts all groups. Its reference is `grouped.reference.cast`.

As in the dense casts, another kernel first finds the amaxes of blocks that exceed a tile.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.specs import CastSpec, Operand, fits_a_tile, parse
from fp8fn.kernels.grouped.groups import Groups
from fp8fn.kernels.grouped.reference import empty_casts
from fp8fn.kernels.triton import casts, program, tiles
from fp8fn.kernels.triton.launch import Launch
from fp8fn.kernels.triton.program import Blueprint, Step
from fp8fn.kernels.triton.sources import block_index
from fp8fn.kernels.triton.tiles import Span, Value


class Strided(NamedTuple):
    """A pointer, and its strides. That of the `group` is 0 where the row's index says it all."""

    at: Any
    group: int
    row: int
    col: int


class Layout(NamedTuple):
    """The fields of `Groups` that kernels read. Their shapes vary little with the routing."""

    sizes: Any = None
    starts: Any = None
    ends: Any = None
    owners: Any = None


class Source(NamedTuple):
    """`Matrices` of `rows` by `cols`, and for a grouped matrix its `Layout`."""

    data: Strided
    scale: Strided | None
    index: Any
    groups: Any
    rows: int
    cols: int
    BLOCK_ROWS: tl.constexpr
    BLOCK_COLS: tl.constexpr


class Result(NamedTuple):
    """One orientation. `span` has the amaxes in the layout of `scale`."""

    span: Span
    data: Strided
    scale: Strided
    REPEATS: tl.constexpr


@triton.jit
def _locate(x: Value, ROWS: tl.constexpr, COLS: tl.constexpr) -> Value:
    """This program's group, the tile's corner, and the rows at which values and padding end."""
    across = tl.cdiv(x.cols, COLS)
    down, left = tl.program_id(0) // across, (tl.program_id(0) % across).to(tl.int64) * COLS
    if x.groups is None:
        each = tl.cdiv(x.rows, ROWS)
        group, top, last, end = down // each, down % each * ROWS, x.rows, x.rows
    else:
        top = down * ROWS
        group = tl.load(x.groups.owners + top)
        last = tl.load(x.groups.starts + group) + tl.load(x.groups.sizes + group)
        end = tl.load(x.groups.ends + group)
    return group.to(tl.int64), top.to(tl.int64), left, last, end


@triton.jit
def _address(x: Value, group: Value, r: Value, c: Value) -> Value:
    return x.at + group * x.group + r * x.row + c * x.col


@triton.jit
def _load(x: Value, group: Value, r: Value, c: Value, last: Value) -> Value:
    """A tile in fp32, with zeros for padding."""
    inside = (r < last) & (c < x.cols)
    if x.index is not None:
        r = tl.load(x.index + r).to(tl.int64)
    tile = tiles.widen(tl.load(_address(x.data, group, r, c), mask=inside, other=0.0))
    if x.scale is not None:
        at = _address(x.scale, group, block_index(r, x.BLOCK_ROWS), block_index(c, x.BLOCK_COLS))
        tile *= tl.load(tl.broadcast_to(at, tile.shape), mask=inside, other=0.0)
    return tile


@triton.jit
def grouped_amax_kernel(
    x: Value, results: Value, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr
) -> None:
    group, top, left, last, _ = _locate(x, TILE_ROWS, TILE_COLS)
    if top >= last:
        return
    r, c = (top + tl.arange(0, TILE_ROWS))[:, None], (left + tl.arange(0, TILE_COLS))[None, :]
    tile, place = _load(x, group, r, c, last), (top, left, x.rows, x.cols, 0)
    for i in tl.static_range(tl.constexpr(results.__len__())):
        at, _, exists, _ = tiles.grid_of(results[i].span, place, TILE_ROWS, TILE_COLS)
        at = results[i].span.amax + group * results[i].scale.group + at
        amax = tiles.block_amax(tile, at.shape[0], at.shape[1])
        tl.atomic_max(at, amax, mask=exists, sem="relaxed")


@triton.jit
def grouped_cast_kernel(
    x: Value, results: Value, bins: Value, fmt: Value,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    group, top, left, last, end = _locate(x, TILE_ROWS, TILE_COLS)
    if top >= end:  # behind the last group
        return
    r, c = (top + tl.arange(0, TILE_ROWS))[:, None], (left + tl.arange(0, TILE_COLS))[None, :]
    tile, place = _load(x, group, r, c, last), (top, left, x.rows, x.cols, 0)
    for i in tl.static_range(tl.constexpr(results.__len__())):
        at, _, exists, _ = tiles.grid_of(results[i].span, place, TILE_ROWS, TILE_COLS)
        at += group * results[i].scale.group
        if not results[i].REPEATS:
            if results[i].span.amax is None:
                amax = tiles.block_amax(tile, at.shape[0], at.shape[1])
            else:
                amax = tl.load(results[i].span.amax + at, mask=exists, other=0)
            scale, multiplier = tiles.choose(amax, fmt)
            if bins is not None:
                scale, multiplier = tiles.overrule(scale, tiles.highest_bin(bins + group * 256))
            multiplier = tiles.spread_over(multiplier, TILE_ROWS, TILE_COLS)
            byte = tiles.encode(tile, multiplier, fmt, bins is not None)
        tl.store(_address(results[i].data, group, r, c), byte, (r < x.rows) & (c < x.cols))
        tl.store(results[i].scale.at + at, scale, mask=exists)  # a block's tiles all agree


def strided(x: Tensor, block: Block = ()) -> Strided:
    """A stack or a grouped matrix, or with its `block`, the grid of one."""
    if x.ndim == 3:
        return Strided(x, *x.stride())
    return Strided(x, x.stride(0) if block[:1] == (-1,) else 0, *x.stride())


def cast(
    how: CastSpec,
    x: Operand,
    block: Block,
    index: Tensor | None,
    groups: Groups | None,
    bins: Tensor | None,
) -> list[Tensor]:
    """`reference.cast`."""
    data, scale, _ = x
    if index is not None and not data.is_meta:  # so that one plan serves any number of tokens
        data, scale = data[:1], None if scale is None else scale[:1]
    state = None if bins is None else bins.contiguous()
    results = program.run(
        _plan, (how.text, block), [data, scale, index, state, *Layout(*(groups or ())[:4])]
    )
    return results[-2 * len(how.sides[0]) :] + results[: bins is not None]


def _plan(static: Any, inputs: list[Any], device: torch.device) -> Blueprint:
    """The results are the amaxes, of which those for a state come first, and then the casts."""
    (text, block), (data, scale, index, bins, *layout) = static, inputs
    how, groups = parse(text), None if layout[0] is None else Layout(*layout)
    sides, made = how.sides[0], empty_casts(how, data, index, layout[0], False)
    grids: dict[Block, Tensor] = {}
    results: list[Result] = []
    for side, cast, grid in zip(sides, made[::2], made[1::2], strict=True):
        if not fits_a_tile(own := side.cast.block):
            grids.setdefault(own, torch.empty_like(grid if bins is None else grid.flatten()))
        bits = strided(cast.view(torch.uint8)), strided(grid.view(torch.int32), own)
        repeats = tl.constexpr(bool(results) and side.cast == sides[0].cast)
        results.append(Result(casts.span(own, grids.get(own)), *bits, repeats))

    *stack, rows, cols = made[0].shape
    extents, scales = map(tl.constexpr, block or (1, 1)), None if scale is None else strided(scale)
    source = Source(strided(data), scales, index, groups, rows, cols, *extents)
    held = casts.candidates([side.cast.block for side in sides if fits_a_tile(side.cast.block)])

    def step(name: str, kernel: Any, args: tuple[Any, ...], writes: list[Tensor]) -> Step:
        call = Launch(name, kernel, (source, *args), (rows, cols), held, stacked=math.prod(stack))
        return Step(call, [data] if scale is None else [data, scale], writes)

    amaxes, fmt = list(grids.values()), casts.encoding(sides[0].cast, device)
    measured = tuple(one for one in results if one.span.amax is not None and not one.REPEATS.value)
    steps = [step("grouped_amax", grouped_amax_kernel, (measured,), amaxes)] if grids else []
    steps.append(step("grouped_cast", grouped_cast_kernel, (tuple(results), bins, fmt), made))
    return Blueprint([*amaxes, *made], steps, zeroed=len(amaxes))
