"""The Triton kernels that measure and cast matrices. Their reference is `reference.cast`.

One launch serves several parts, whose tiles follow one another in its grid. LOAD is a prologue from
`sources`. It is passed as the bare function, which puts its code into Triton's cache key.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fp8fn.kernels.triton import tiles
from fp8fn.kernels.triton.tiles import Span, Value


class Measured(NamedTuple):
    """The amax grids of one matrix, and the state of delayed scaling if there is one."""

    spans: tuple[Span, ...]
    bins: Any


class Part(NamedTuple):
    """A prologue's arguments, a `Measured` or a `Sink` for each of its matrices, and their shape.

    The tiles cover `height` by `width`, which may include padding. With WHOLE, no tile needs a
    mask. INDEX is a type that holds every offset.
    """

    source: Any
    matrices: tuple[Any, ...]
    rows: int
    cols: int
    height: int
    width: int
    WHOLE: tl.constexpr
    INDEX: tl.constexpr


@triton.jit
def _count(part: Value, ROWS: tl.constexpr, COLS: tl.constexpr) -> Value:
    return tl.cast(tl.cdiv(part.height, ROWS) * tl.cdiv(part.width, COLS), tl.int32)


@triton.jit
def _locate(part: Value, tile: Value, ROWS: tl.constexpr, COLS: tl.constexpr) -> Value:
    """A tile's row and column indices, and its place."""
    across = tl.cdiv(part.width, COLS)
    top, left = (tile // across).to(part.INDEX) * ROWS, (tile % across).to(part.INDEX) * COLS
    r, c = (top + tl.arange(0, ROWS))[:, None], (left + tl.arange(0, COLS))[None, :]
    if part.WHOLE:  # noqa: SIM108 (a static branch)
        inside = tl.full((ROWS, COLS), 1, tl.int1)
    else:
        inside = (r < part.rows) & (c < part.cols)
    return r, c, (top, left, part.rows, part.cols, inside)


@triton.jit
def _measure(
    LOAD: tl.constexpr, part: Value, tile: Value, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    r, c, place = _locate(part, tile, ROWS, COLS)
    values = LOAD(part.source, r, c, place)
    for i in tl.static_range(tl.constexpr(part.matrices.__len__())):
        for j in tl.static_range(tl.constexpr(part.matrices[i].spans.__len__())):
            tiles.raise_amax(values[i], part.matrices[i].spans[j], place)


@triton.jit
def amax_kernel(
    LOAD: tl.constexpr, parts: Value, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr
) -> None:
    """Raise zeroed amax grids to the tiles' magnitudes. With a state, only while that is empty."""
    tile = tl.program_id(0)
    for p in tl.static_range(tl.constexpr(parts.__len__())):
        count = _count(parts[p], TILE_ROWS, TILE_COLS)
        if parts[p].matrices[0].bins is not None:
            stop = 0
            for i in tl.static_range(tl.constexpr(parts[p].matrices.__len__())):
                if tiles.highest_bin(parts[p].matrices[i].bins) == 0:
                    stop = count
            for index in range(tile, stop, tl.num_programs(0)):
                _measure(LOAD, parts[p], tl.cast(index, tl.int32), TILE_ROWS, TILE_COLS)
        else:
            if (tile >= 0) & (tile < count):
                _measure(LOAD, parts[p], tile, TILE_ROWS, TILE_COLS)
            tile -= count


@triton.jit
def _cast(
    LOAD: tl.constexpr, part: Value, program: Value, SHARERS: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    r, c, place = _locate(part, program // SHARERS, ROWS, COLS)
    if SHARERS == 1:
        values = LOAD(part.source, r, c, place)
        for i in tl.static_range(tl.constexpr(part.matrices.__len__())):
            tiles.emit(values[i], part.matrices[i], place)
    else:
        for i in tl.static_range(SHARERS):
            if program % SHARERS == i:
                tiles.emit(LOAD(part.source, r, c, place)[i], part.matrices[i], place)


@triton.jit
def cast_kernel(
    LOAD: tl.constexpr, parts: Value, SHARERS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Cast a tile of each matrix of a part.

    With several SHARERS, that many neighbouring programs have the same tile, and one matrix each.
    """
    program = tl.program_id(0)
    if parts.__len__() == 1:
        _cast(LOAD, parts[0], program, SHARERS, TILE_ROWS, TILE_COLS)
    else:
        for p in tl.static_range(tl.constexpr(parts.__len__())):
            count = _count(parts[p], TILE_ROWS, TILE_COLS) * SHARERS
            if (program >= 0) & (program < count):
                _cast(LOAD, parts[p], program, SHARERS, TILE_ROWS, TILE_COLS)
            program -= count


@triton.jit
def observe_kernel(tensors: Value, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr) -> None:
    """Each of `tensors` is an amax, room for its counts, and its format."""
    index = tl.arange(0, TILE_COLS)
    for i in tl.static_range(tl.constexpr(tensors.__len__())):
        largest = tl.load(tensors[i][0]) & 0x7FFFFFFF
        scale, _ = tiles.choose(largest, tensors[i][2])
        tl.store(tensors[i][1] + index, ((index == scale >> 23) & (largest != 0)).to(tl.float32))
