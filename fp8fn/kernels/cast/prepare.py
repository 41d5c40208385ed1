"""From matrices to the operands of their matmuls.

A training step needs most matrices twice, as they are and transposed. In every function here,
`bins` is the state of delayed scaling, and `amax` a grid that both operands use. A compiled graph
runs a Triton cast only once `earlier` exists.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fp8fn.kernels import blocks, layouts, ops
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast import fusible
from fp8fn.kernels.cast.specs import (
    Casts,
    CastSpec,
    Join,
    Operand,
    OperandSpec,
    cast_spec,
    fits_a_tile,
)

# For a matrix that is a shard of a tensor: the amax of the whole, from that shard.
WholeAmax = Callable[[Tensor], Tensor] | None
Optionals = Sequence[Tensor | None]


def by_triton(x: Tensor, *specs: OperandSpec | None) -> bool:
    """Whether Triton makes all these operands of a matrix that is shaped as `x`."""
    wanted = [spec.by_triton for spec in specs if spec]
    return bool(wanted) and all(wanted) and x.ndim == 2 and x.numel() > 0


def prepare(
    x: Tensor,
    straight: OperandSpec | None,
    transposed: OperandSpec | None,
    bins: Tensor | None = None,
    amax: Tensor | None = None,
    *,
    later: OperandSpec | None = None,
    earlier: Tensor | None = None,
    whole_amax: WholeAmax = None,
    fuse: bool = True,
) -> Casts:
    """The operands for `x` and for `x.mT`, cast together, and the amax if either has one scale.

    With `later`, the amax is instead the one to give to that cast of `x.mT`, if it came for free.
    With `fuse`, a cast that is compiled for a CPU may be plain operations.
    """
    if straight is None and transposed is None:
        return Casts()
    amax = amax if whole_amax is None else whole_amax(x)
    if by_triton(x, straight, transposed):
        return prepare_by_triton(
            [x], straight, transposed, [bins], [amax], later=later, earlier=earlier
        )[0]
    spec = cast_spec(straight, transposed, False, given=amax is not None)
    sides = spec.sides[0]
    plain = all(side.layout == layouts.GRID and not side.column_major for side in sides)
    if (
        fuse
        and plain
        and fusible.supports(x, sides[0].cast.dtype, *(side.cast.block for side in sides))
    ):
        casts = _fusible(spec, x, bins, amax)
    else:
        (casts,) = _run(spec, [x], [bins], [amax], None)
    return _for_later(casts, spec, later)


def prepare_by_triton(
    tensors: Sequence[Tensor],
    straight: OperandSpec | None,
    transposed: OperandSpec | None,
    bins: Optionals,
    amaxes: Optionals = (),
    *,
    source: str = "plain",
    later: OperandSpec | None = None,
    residual: OperandSpec | None = None,
    join: Join | None = None,
    whole_amax: WholeAmax = None,
    earlier: Tensor | None = None,
) -> list[Casts]:
    """`prepare` in one kernel, for as many of the source's matrices as there are `bins`.

    Each of those gets the whole of an operand that is joined. The `residual` operands come last.
    `whole_amax` is shown a matrix of one element, which is the amax of this shard.
    """
    count, measure = len(bins), None
    if whole_amax is not None:
        parts = cast_spec(None, None, True, source, count, blocks.TENSOR)
        amaxes = [
            whole_amax(part)
            for *_, part in _run(parts, tensors, (), (), earlier)
            if part is not None
        ]
    given = bool(amaxes) and amaxes[0] is not None
    if later and straight and later.by_triton and not given:
        block = later.cast.block[::-1]
        # If a pass for the amaxes runs anyway, it saves backward its own.
        measure = None if fits_a_tile(block) or fits_a_tile(straight.cast.block) else block
    spec = cast_spec(straight, transposed, True, source, count, measure, given, residual, join)
    return [_for_later(casts, spec, later) for casts in _run(spec, tensors, bins, amaxes, earlier)]


def _for_later(casts: Casts, spec: CastSpec, later: OperandSpec | None) -> Casts:
    if later is None or later.cast.block[::-1] == spec.reported:
        return casts
    return Casts(casts.straight, casts.transposed)


def _run(
    spec: CastSpec,
    tensors: Sequence[Tensor],
    bins: Optionals,
    amaxes: Optionals,
    earlier: Tensor | None,
) -> list[Casts]:
    states, given = ([x for x in group if x is not None] for group in (bins, amaxes))
    results = ops.cast(tensors[0], list(tensors[1:]), states, given, spec.text, earlier)
    reported: dict[int, Tensor] = dict(enumerate(given)) if spec.reported else {}
    if spec.reported and not spec.given:
        for index, block, grid, start in spec.grids(spec.shapes(tensors)):
            if block != spec.reported:
                break
            reported[index] = results[0][start : start + math.prod(grid)].view(grid)
    return [
        _casts(spec, index, made, reported.get(index))
        for index, made in enumerate(spec.unpack(results))
    ]


def _casts(spec: CastSpec, index: int, made: Sequence[Any], amax: Tensor | None) -> Casts:
    """`made` has data and scales for each distinct side, of which the transpose has the last."""
    straight, transposed = spec.pairs[index]
    first = second = None
    if straight:
        data, scale = made[0]
        first = Operand(data, scale if straight.stored else None, straight.layout)
    if transposed:
        data, scale = made[-1]
        scale = scale if transposed.layout in layouts.FLAT else scale.mT
        second = Operand(data.mT, scale if transposed.stored else None, transposed.layout)
    return Casts(first, second, amax)


def _fusible(spec: CastSpec, x: Tensor, bins: Tensor | None, amax: Tensor | None) -> Casts:
    """`ops.cast` in operations that Inductor can fuse."""
    wanted = [side.cast.block for side in spec.sides[0]]
    amaxes: dict[Block, Tensor] = {} if amax is None else {wanted[0]: amax}
    amaxes |= {block: fusible.amax(x, block) for block in wanted if block not in amaxes}
    made = [
        fusible.cast(x, side.cast, amaxes[side.cast.block], bins, side.stored)
        for side in spec.sides[0]
    ]
    return _casts(spec, 0, made, amaxes.get(blocks.TENSOR))
