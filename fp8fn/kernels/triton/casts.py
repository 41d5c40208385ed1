"""Planning the launches of a Triton cast.

One kernel writes the data in both orientations and the scales, for each matrix that its source
gives. It finds the amax of a block that lies within a tile. For larger blocks, another kernel finds
the amaxes first, unless they are given or a warm state makes them unnecessary.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fp8fn.kernels import blocks, layouts
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.specs import CastSpec, fits_a_tile, parse
from fp8fn.kernels.formats import FORMATS, Cast
from fp8fn.kernels.scales import BINS
from fp8fn.kernels.targets import TILE, target_of
from fp8fn.kernels.triton import cast_kernels, program, sources, tiles
from fp8fn.kernels.triton.launch import Candidate, Launch
from fp8fn.kernels.triton.program import Blueprint, Step

# Rows, columns and elements for each thread. A tile grows to hold whole blocks. Sides of 64 and
# more give 16-byte accesses in both orientations.
_TILES = ((64, 128, 32), (64, 64, 16))

# With a warm state the amax kernel has nothing to do, so it starts about one wave of programs.
_IDLE_PROGRAMS = 512

_DTYPES = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}

Grids = dict[tuple[int, Block], Tensor]  # by matrix and block


def cast(
    spec: CastSpec, tensors: Sequence[Tensor], bins: Sequence[Tensor], amaxes: Sequence[Tensor]
) -> list[Tensor]:
    """`ops.cast`."""
    inputs = [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]
    inputs += [x.contiguous() for x in (*bins, *amaxes)]
    return program.run(_plan_cast, (spec.text, len(tensors), len(bins)), inputs)


def observe(amaxes: Sequence[Tensor], dtypes: tuple[torch.dtype, ...]) -> list[Tensor]:
    """`scales.observe` of each fp32 amax."""
    return program.run(_plan_observe, dtypes, amaxes)


def converts_natively(device: torch.device) -> bool:
    """Whether Triton converts fp32 to FP8 in one step. The interpreter does not."""
    return device.type != "cpu" and target_of(device).sm >= 90


def _plan_observe(dtypes: Any, amaxes: list[Tensor], device: torch.device) -> Blueprint:
    results = [amax.new_empty(BINS) for amax in amaxes]
    tensors = tuple(
        (amax.view(torch.int32), counts, encoding(Cast(dtype, blocks.TENSOR, True), device))
        for amax, counts, dtype in zip(amaxes, results, dtypes, strict=True)
    )
    kernel, tile = cast_kernels.observe_kernel, Candidate(1, BINS, 2)
    call = Launch("observe", kernel, (tensors,), (1, BINS), [tile])
    return Blueprint(results, [Step(call, amaxes, results)])


def _plan_cast(static: Any, inputs: list[Tensor], device: torch.device) -> Blueprint:
    text, count, states = static
    spec, tensors, bins = parse(text), inputs[:count], inputs[count : count + states]
    source, shapes = sources.make(spec.source, tensors, device), spec.shapes(tensors)
    results, steps = spec.empty(tensors), []
    grids: Grids = {
        (index, block): results[0][start : start + math.prod(grid)]
        for index, block, grid, start in spec.grids(shapes)
    }
    reach = max(x.untyped_storage().nbytes() // x.itemsize for x in (*inputs, *results))
    index = tl.constexpr(tl.int32 if reach < 2**30 else tl.int64)  # with room for a tile's overhang

    def launch(
        name: str, matrices: Sequence[Any], held: list[Candidate], padded: bool, sharers: int
    ) -> Launch:
        each = len(matrices) // len(source.parts)
        parts = []
        for i, (args, shape) in enumerate(zip(source.parts, shapes, strict=False)):
            covered = [blocks.round_up(n, TILE) if padded else n for n in shape]
            whole = tl.constexpr(all(n % TILE == 0 for n in shape))
            own = tuple(matrices[i * each : (i + 1) * each])
            parts.append(cast_kernels.Part._make((args, own, *shape, *covered, whole, index)))
        first, *further = [(part.height * sharers, part.width) for part in parts]
        kernel = getattr(cast_kernels, f"{name}_kernel")
        args = source.load, tuple(parts), *([tl.constexpr(sharers)] if name == "cast" else [])
        return Launch(source.name + name, kernel, args, first, held, further_shapes=further)

    if grids:
        measured = [
            cast_kernels.Measured(
                tuple(span(block, grids[i, block]) for block in spec.measured),
                bins[i] if bins else None,
            )
            for i in range(spec.count)
        ]
        call = launch("amax", measured, candidates([]), padded=False, sharers=1)
        if bins:
            steps.append(Step(call._replace(most_programs=_IDLE_PROGRAMS), bins, []))
        else:
            steps.append(Step(call, tensors, results[:1]))
    if sides := [side for sides in spec.sides for side in sides]:
        given = inputs[count + states :]
        grids |= {(i, sides[0].cast.block): amax for i, amax in enumerate(given)}
        sinks = _sinks(spec, shapes, spec.unpack(results), grids, bins, device)
        held = candidates([side.cast.block for side in sides if fits_a_tile(side.cast.block)])
        # The registers hold one matrix's largest tile. So programs share it, through the L2 cache.
        largest = all(tile.rows == tile.cols == TILE for tile in held)
        sharers = len(sinks) // len(source.parts) if largest else 1
        padded = sharers > 1 or any(side.layout in layouts.FLAT for side in sides)
        reads = [*tensors, *(bins or grids.values())]
        writes = results if bins else results[bool(spec.measured) :]
        steps.append(Step(launch("cast", sinks, held, padded, sharers), reads, writes))
    return Blueprint(results, steps, zeroed=bool(spec.measured))


def _sinks(
    spec: CastSpec,
    shapes: Sequence[Sequence[int]],
    made: Sequence[Sequence[tuple[Tensor, Tensor]]],
    grids: Grids,
    bins: Sequence[Tensor],
    device: torch.device,
) -> list[tiles.Sink]:
    """The kernel's view of each matrix's results."""
    sinks, corner = [], [0, 0]
    for i, sides in enumerate(spec.sides):
        seen = []
        for side, (data, scale) in zip(sides, made[i], strict=True):
            bits = scale if scale.dtype == torch.uint8 else scale.view(torch.int32)
            repeats = side != sides[0] and side.cast == sides[0].cast
            within = (*corner, *data.shape) if side.joined else None
            own = span(side.cast.block, grids.get((i, side.cast.block)))
            layout = layouts.ALL.index(side.layout)
            constants = map(tl.constexpr, (layout, side.column_major, repeats))
            seen.append(tiles.Output(own, data.view(torch.uint8), bits, within, *constants))
        state, fmt = bins[i] if i < len(bins) else None, encoding(sides[0].cast, device)
        sinks.append(tiles.Sink(tuple(seen), state, fmt, tl.constexpr(not spec.given)))
        if spec.join is not None:
            corner[spec.join.dim] += shapes[i][spec.join.dim]
    return sinks


def candidates(held: list[Block]) -> list[Candidate]:
    found = []
    for rows, cols, per_thread in _TILES:
        rows, cols = (max(extents) for extents in zip((rows, cols), *held, strict=True))
        warps = rows * cols // (32 * per_thread)
        found.append(Candidate(rows, cols, warps if warps <= 16 else 8))  # 32 warps would spill
    return found


def span(block: Block, amax: Tensor | None) -> tiles.Span:
    return tiles.Span(None if amax is None else amax.view(torch.int32), *map(tl.constexpr, block))


def encoding(cast: Cast, device: torch.device) -> tiles.Encoding:
    fmt = FORMATS[cast.dtype]
    (bits,) = struct.unpack("i", struct.pack("f", fmt.max))
    numbers = (_DTYPES[cast.dtype], fmt.max, bits, fmt.min_normal, fmt.rounder)
    constants = (*numbers, cast.power_of_two, converts_natively(device))
    return tiles.Encoding(*map(tl.constexpr, constants))
