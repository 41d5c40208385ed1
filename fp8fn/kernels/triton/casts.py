"""The Triton casts. Their twin is `reference.cast`.

One kernel writes the data in both orientations and the scales, for each matrix that its source
gives. It finds the amax of a block that lies within a tile. For larger blocks, another kernel finds
the amaxes first, unless they are given or a warm state makes them unnecessary.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels import blocks, layouts
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.requests import COLUMN_MAJOR, Order
from fp8fn.kernels.formats import FORMATS
from fp8fn.kernels.scales import BINS
from fp8fn.kernels.targets import TILE, target_of
from fp8fn.kernels.triton import launch
from fp8fn.kernels.triton import tiles as triton_tiles
from fp8fn.kernels.triton.launch import Candidate, Launch
from fp8fn.kernels.triton.sources import Source
from fp8fn.kernels.triton.tiles import Format, Side, Sink, Span, Value

# Rows, columns and elements for each thread. A tile grows to hold whole blocks. Sides of 64 and
# more give 16-byte accesses in both orientations.
_TILES = ((64, 128, 32), (64, 64, 16))

# With a warm state the amax kernel has nothing to do, so it starts about one wave of programs.
_IDLE_PROGRAMS = 512

_DTYPES = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}


class _Measured(NamedTuple):
    spans: tuple[Span, ...]
    bins: Tensor | None


@triton.jit
def _locate(
    tile: Value, rows: Value, cols: Value, width: Value, ROWS: tl.constexpr, COLS: tl.constexpr
) -> Value:
    """A tile's row and column indices, and its place. All offsets from them have 64 bits."""
    across = tl.cdiv(width, COLS)
    top, left = (tile // across).to(tl.int64) * ROWS, (tile % across).to(tl.int64) * COLS
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    return r[:, None], c[None, :], (top, left, rows, cols)


@triton.jit
def _measure(
    LOAD: tl.constexpr, source: Value, measured: Value, tile: Value, rows: Value, cols: Value,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    r, c, place = _locate(tile, rows, cols, cols, ROWS, COLS)
    tiles = LOAD(source, r, c, place)
    for i in tl.static_range(tl.constexpr(measured.__len__())):
        for j in tl.static_range(tl.constexpr(measured[i].spans.__len__())):
            triton_tiles.raise_amax(tiles[i], measured[i].spans[j], place)


@triton.jit
def amax_kernel(
    LOAD: tl.constexpr, source: Value, measured: Value, rows: Value, cols: Value,
    DELAYED: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Raise zeroed amax grids to the tiles' magnitudes. If DELAYED, only if some state is empty."""
    tile = tl.program_id(0)
    if DELAYED:
        count = 0
        for i in tl.static_range(tl.constexpr(measured.__len__())):
            if triton_tiles.highest_bin(measured[i].bins) == 0:
                count = tl.cast(tl.cdiv(rows, TILE_ROWS) * tl.cdiv(cols, TILE_COLS), tl.int32)
        while tile < count:
            _measure(LOAD, source, measured, tile, rows, cols, TILE_ROWS, TILE_COLS)
            tile += tl.num_programs(0)
    else:
        _measure(LOAD, source, measured, tile, rows, cols, TILE_ROWS, TILE_COLS)


@triton.jit
def cast_kernel(
    LOAD: tl.constexpr, source: Value, sinks: Value, rows: Value, cols: Value, width: Value,
    SHARERS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Cast a tile of each matrix. The tiles cover `width`, which may include padding.

    With several SHARERS, that many neighbouring programs have the same tile, and one matrix each.
    """
    r, c, place = _locate(tl.program_id(0) // SHARERS, rows, cols, width, TILE_ROWS, TILE_COLS)
    if SHARERS == 1:
        tiles = LOAD(source, r, c, place)
        for i in tl.static_range(tl.constexpr(sinks.__len__())):
            triton_tiles.emit(tiles[i], sinks[i], place)
    else:
        for i in tl.static_range(SHARERS):
            if tl.program_id(0) % SHARERS == i:
                triton_tiles.emit(LOAD(source, r, c, place)[i], sinks[i], place)


@triton.jit
def observe_kernel(
    amax: Value, counts: Value, fmt: Value, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr
) -> None:
    largest, index = tl.load(amax) & 0x7FFFFFFF, tl.arange(0, TILE_COLS)
    scale, _ = triton_tiles.choose(largest, fmt)
    tl.store(counts + index, ((index == scale >> 23) & (largest != 0)).to(tl.float32))


def observe(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """`scales.observe` in one launch, for an fp32 `amax`."""
    counts = amax.new_empty(BINS)
    args = (amax.view(torch.int32), counts, _format(Order(dtype, True, []), amax.device))
    call = Launch("observe", observe_kernel, args, (1, BINS), [Candidate(1, BINS, 2)])
    launch.run(call, amax, [amax], [counts])
    return counts


def find_amax(
    source: Source, wanted: Sequence[Sequence[Block]], bins: Sequence[Tensor | None]
) -> list[dict[Block, Tensor]]:
    """For each of the source's first matrices, the amax grid of each block, in one read.

    If every matrix has warm `bins`, the grids stay zero.
    """
    x = source.reads[0]
    grids = [
        {b: x.new_zeros(blocks.grid(x.shape, b), dtype=torch.float32) for b in blocks_of_one}
        for blocks_of_one in wanted
    ]
    measured = [
        _Measured(tuple(_span(b, grid) for b, grid in found.items()), state)
        for found, state in zip(grids, bins, strict=True)
    ]
    while measured and not measured[-1].spans:
        measured.pop()
    if measured:
        states = [one.bins for one in measured if one.bins is not None]
        delayed = len(states) == len(measured)
        args = (
            tl.constexpr(source.load),
            source.args,
            tuple(measured),
            *x.shape,
            tl.constexpr(delayed),
        )
        call = Launch(f"{source.name}amax", amax_kernel, args, x.shape, _candidates([]))
        if delayed:
            launch.run(call._replace(most_programs=_IDLE_PROGRAMS), x, states, [])
        else:
            launch.run(call, x, source.reads, [g for found in grids for g in found.values()])
    return grids


def cast(source: Source, orders: Sequence[Order]) -> list[Tensor]:
    """What `ops.cast` gives for each of the source's first matrices, end to end."""
    x = source.reads[0]
    bins = [None if order.bins is None else order.bins.contiguous() for order in orders]
    large = [
        [r.block for r in order.requests if order.amax is None and not _fits(r.block)]
        for order in orders
    ]
    amaxes = find_amax(source, large, bins)

    results, sinks, reads, writes = [], [], list(source.reads), []
    for order, state, amax in zip(orders, bins, amaxes, strict=True):
        if order.amax is not None:
            amax[order.requests[0].block] = order.amax.clone(memory_format=torch.contiguous_format)
        sides, made = _sides(x, order, amax)
        sinks.append(Sink(sides, state, _format(order, x.device)))
        whole = amax.get(blocks.TENSOR)
        results += [x.new_empty(0, dtype=torch.float32) if whole is None else whole, *made]
        reads += amax.values() if state is None else [state]
        writes += made + ([] if state is None else list(amax.values()))

    requests = [request for order in orders for request in order.requests]
    tiles = _candidates([request.block for request in requests if _fits(request.block)])
    # The registers hold one matrix's largest tile. So programs share it, through the L2 cache.
    sharers = len(sinks) if all(tile.rows == tile.cols == TILE for tile in tiles) else 1
    padded = sharers > 1 or any(request.layout in layouts.FLAT for request in requests)
    height, width = (blocks.round_up(n, TILE) if padded else n for n in x.shape)
    shape = (height * sharers, width)
    args = (
        tl.constexpr(source.load),
        source.args,
        tuple(sinks),
        *x.shape,
        width,
        tl.constexpr(sharers),
    )
    launch.run(Launch(f"{source.name}cast", cast_kernel, args, shape, tiles), x, reads, writes)
    return results


def converts_natively(device: torch.device) -> bool:
    """Whether Triton converts fp32 to FP8 in one step. The interpreter does not."""
    return device.type != "cpu" and target_of(device).sm >= 90


def _fits(block: Block) -> bool:
    return all(0 < extent <= TILE for extent in block)


def _candidates(held: list[Block]) -> list[Candidate]:
    found = []
    for rows, cols, per_thread in _TILES:
        rows, cols = (max(extents) for extents in zip((rows, cols), *held, strict=True))
        warps = rows * cols // (32 * per_thread)
        found.append(Candidate(rows, cols, warps if warps <= 16 else 8))  # 32 warps would spill
    return found


def _span(block: Block, amax: Tensor | None) -> Span:
    return Span(None if amax is None else amax.view(torch.int32), *map(tl.constexpr, block))


def _sides(
    x: Tensor, order: Order, amax: dict[Block, Tensor]
) -> tuple[tuple[Side, ...], list[Tensor]]:
    """The kernel's view of an order's results, and their tensors."""
    sides, made = [], []
    for i, request in enumerate(order.requests):
        data, scale = request.empty(x, order.dtype)
        bits = scale if scale.dtype == torch.uint8 else scale.view(torch.int32)
        repeats = i > 0 and request.block == order.requests[0].block
        constants = map(tl.constexpr, (request.layout, request.form == COLUMN_MAJOR, repeats))
        span = _span(request.block, amax.get(request.block))
        sides.append(Side(span, data.view(torch.uint8), bits, *constants))
        made += [data, scale]
    return tuple(sides), made


def _format(order: Order, device: torch.device) -> Format:
    fmt = FORMATS[order.dtype]
    (bits,) = struct.unpack("i", struct.pack("f", fmt.max))
    numbers = (_DTYPES[order.dtype], fmt.max, bits, fmt.min_normal, fmt.rounder)
    return Format(*map(tl.constexpr, (*numbers, order.power_of_two, converts_natively(device))))
