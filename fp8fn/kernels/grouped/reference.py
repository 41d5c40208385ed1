"""The dense casts and matmul, group by group: the kernels' specification, and the CPU's code.

A *stack* [E, R, C] has the grids of its matrices as [E, down, across]. A grouped matrix [P, C] has
its groups' grids one below the other.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from fp8fn.kernels import blocks, ops
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast import emulation
from fp8fn.kernels.cast.specs import Operand, Side
from fp8fn.kernels.grouped.groups import Groups


def members(x: Operand, block: Block, groups: Groups | None) -> Iterator[Operand]:
    """Each group's part of a stack, or of a grouped matrix, where it includes the padding."""
    if x.data.ndim == 3:
        for g, data in enumerate(x.data):
            yield Operand(data, None if x.scale is None else x.scale[g])
        return
    assert groups is not None
    top = 0
    for start, _, end in groups.spans():
        count = 0 if x.scale is None else blocks.grid([end - start], block[:1])[0]
        yield Operand(x.data[start:end], None if x.scale is None else x.scale[top : top + count])
        top += count


def cast(
    x: Operand,
    block: Block,
    index: Tensor | None,
    groups: Groups | None,
    bins: Tensor | None,
    results: Sequence[tuple[Side, Operand]],
    amax: Tensor | None,
) -> None:
    """Fill `results`, and `amax` [E] if it is given."""
    targets = [members(result, side.cast.block, groups) for side, result in results]
    kinds = dict.fromkeys(side.cast for side, _ in results)
    for g, (values, *parts) in enumerate(
        zip(_values(x, block, index, groups), *targets, strict=True)
    ):
        for kind in kinds:
            pairs = zip(results, parts, strict=True)
            forms = [(side.stored, part) for (side, _), part in pairs if side.cast == kind]
            state = None if bins is None else bins[g]
            datas, scale, found = emulation.cast(values, kind, [f for f, _ in forms], state, None)
            for data, (_, part) in zip(datas, forms, strict=True):
                part.data.copy_(data)
                assert part.scale is not None
                part.scale.copy_(scale)
            if amax is not None:
                amax[g] = found.reshape(())


def _values(
    x: Operand, block: Block, index: Tensor | None, groups: Groups | None
) -> Iterator[Tensor]:
    if groups is None:
        yield from (emulation.values_of(member, block) for member in members(x, block, None))
        return
    values = emulation.values_of(x, block)
    for start, size, end in groups.spans():
        own = slice(start, start + size)
        rows = values[own] if index is None else values.index_select(0, index[own])
        yield blocks.pad_to(rows, (end - start, rows.shape[1]))


def matmul(
    a: Operand, block_a: Block, b: Operand, block_b: Block, groups: Groups | None, out: Tensor
) -> None:
    """Fill `out` with each group's A times the transpose of its B."""
    if b.data.ndim == 2:  # the transposes of two grouped matrices
        sides = [
            map(transposed, members(transposed(x), block[::-1], groups))
            for x, block in ((a, block_a), (b, block_b))
        ]
    else:
        sides = [members(a, block_a, groups), members(b, block_b, None)]  # type: ignore[list-item]
    for left, right, (part, *_) in zip(*sides, members(Operand(out), (), groups), strict=True):
        if left.data.numel() and right.data.numel():
            x, y = emulation.values_of(left, block_a), emulation.values_of(right, block_b)
            part.copy_(ops.multiply(x, y))
        else:
            part.zero_()


def transposed(x: Operand) -> Operand:
    return Operand(x.data.mT, None if x.scale is None else x.scale.mT)
