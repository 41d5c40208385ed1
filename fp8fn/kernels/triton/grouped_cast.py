"""One kernel that permutes, pads and casts all groups. Its reference is `grouped.reference.cast`.

As in the dense casts, another kernel first finds the amaxes of blocks that exceed a tile.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.specs import Operand, Side, fits_a_tile
from fp8fn.kernels.grouped.groups import Groups
from fp8fn.kernels.triton import casts, launch, tiles
from fp8fn.kernels.triton.launch import Launch
from fp8fn.kernels.triton.sources import block_index
from fp8fn.kernels.triton.tiles import Span, Value


class Strided(NamedTuple):
    """A pointer, and its strides. That of the `group` is 0 where the row's index says it all."""

    at: Any
    group: int
    row: int
    col: int


class Source(NamedTuple):
    """`Matrices` of `rows` by `cols`, and for a grouped matrix its `Groups`."""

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
    x: Operand,
    block: Block,
    index: Tensor | None,
    groups: Groups | None,
    bins: Tensor | None,
    outputs: Sequence[tuple[Side, Operand]],
    amax: Tensor | None,
) -> None:
    """`reference.cast`."""
    (first, (like, *_)), results = outputs[0], list[Result]()
    *stack, rows, cols = like.shape
    grids: dict[Block, Tensor] = {}
    for side, (data, scale, _) in outputs:
        assert scale is not None
        own = side.cast.block
        if not fits_a_tile(own) and own not in grids:
            grids[own] = torch.zeros_like(scale) if amax is None else amax.zero_()
        repeats = tl.constexpr(bool(results) and side.cast == first.cast)
        bits = strided(data.view(torch.uint8)), strided(scale.view(torch.int32), own)
        results.append(Result(casts.span(own, grids.get(own)), *bits, repeats))

    grid = None if x.scale is None else strided(x.scale)
    extents = map(tl.constexpr, block or (1, 1))
    source = Source(strided(x.data), grid, index, groups, rows, cols, *extents)
    held = casts.candidates([s.cast.block for s, _ in outputs if fits_a_tile(s.cast.block)])
    reads = [tensor for tensor in x[:2] if tensor is not None]

    def run(kernel: Any, args: tuple[Any, ...], writes: list[Any]) -> None:
        name = kernel.fn.__name__.removesuffix("_kernel")
        call = Launch(
            name, kernel, (source, *args), (rows, cols), held, stacked=stack[0] if stack else 1
        )
        launch.run(call, reads, writes)

    if grids:
        measured = tuple(
            one for one in results if one.span.amax is not None and not one.REPEATS.value
        )
        run(grouped_amax_kernel, (measured,), list(grids.values()))
    state = None if bins is None else bins.contiguous()
    args = tuple(results), state, casts.encoding(first.cast, like.device)
    run(grouped_cast_kernel, args, [tensor for _, made in outputs for tensor in made[:2]])
