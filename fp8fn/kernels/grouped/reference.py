"""The dense casts and matmul, group by group: the kernels' specification, and the CPU's code.

A *stack* [E, R, C] has the grids of its matrices as [E, down, across]. A grouped matrix [P, C] has
its groups' grids one below the other. Here it has no padding.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp8fn.kernels import blocks, ops
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast import emulation
from fp8fn.kernels.cast.specs import CastSpec, Operand
from fp8fn.kernels.formats import FP32_MANTISSA, wide
from fp8fn.kernels.gemm import cpu
from fp8fn.kernels.grouped.groups import Groups

_AT_ONCE = 2**18  # elements of small groups that are cast together


def _split(x: Operand, block: Block, sizes: Sequence[int]) -> Iterator[Operand]:
    """A matrix and its grid, in runs of rows."""
    if x.scale is None:
        return map(Operand, x.data.split(list(sizes)))
    counts = [blocks.grid([size], block[:1])[0] for size in sizes]
    return map(Operand, x.data.split(list(sizes)), x.scale[: sum(counts)].split(counts))


def _members(x: Operand, block: Block, sizes: Sequence[int]) -> Iterator[Operand]:
    if x.data.ndim == 2:
        return _split(x, block, sizes)
    return map(Operand, x.data) if x.scale is None else map(Operand, x.data, x.scale)


def _merged(sizes: Sequence[int], extent: int, width: int) -> list[int]:
    """The sizes of runs of groups, between which a block ends anyway."""
    runs: list[int] = []
    for size in sizes:
        if runs and extent > 0 and runs[-1] % extent == 0 and (runs[-1] + size) * width <= _AT_ONCE:
            runs[-1] += size
        else:
            runs.append(size)
    return runs


def empty_casts(
    how: CastSpec, x: Tensor, rows: Tensor | None, sizes: Tensor | None, observed: bool
) -> list[Tensor]:
    """Room for the data and scales of each side, and then for the amaxes [E] if `observed`."""
    *stack, height, width = x.shape
    count = stack[0] if sizes is None else sizes.shape[0]
    height, results = height if rows is None else rows.shape[0], []
    for side in how.sides[0]:
        narrow = x.dtype == torch.bfloat16 and side.cast.power_of_two and cpu.has_bf16(x)
        dtype = side.cast.dtype if side.stored else x.dtype if narrow else torch.float32
        (down, across), extent = blocks.grid((height, width), side.cast.block), side.cast.block[0]
        if not stack and extent != 1:  # each group may end in a short block
            down = count if extent == -1 else down + count
        shape = (width, height) if side.column_major else (height, width)
        data = x.new_empty((*stack, *shape), dtype=dtype)
        scale = x.new_ones((*stack, down, across), dtype=torch.float32)
        results += [data.mT if side.column_major else data, scale]
    return [*results, x.new_zeros(count, dtype=torch.float32)] if observed else results


def cast(
    how: CastSpec,
    x: Operand,
    block: Block,
    index: Tensor | None,
    groups: Groups | None,
    bins: Tensor | None,
) -> list[Tensor]:
    """The casts of `x`, or of its rows `index`, as `empty_casts` lists them."""
    results = empty_casts(how, x.data, index, groups.sizes if groups else None, bins is not None)
    outputs = list(zip(how.sides[0], results[::2], results[1::2], strict=False))
    values = x.data
    if x.scale is not None:
        values = emulation.decode(values, x.scale, (1,) * (values.ndim - 2) + block)
    sizes = groups.sizes.tolist() if groups else [values.shape[1]] * len(values)
    values = values.flatten(0, -2) if index is None else values.index_select(0, index)
    for kind in dict.fromkeys(side.cast for side in how.sides[0] if sizes):
        runs = _merged(sizes, kind.block[0], values.shape[1])
        forms = [side.stored for side in how.sides[0] if side.cast == kind]
        targets = [
            _split(Operand(data.flatten(0, -2), scale.flatten(0, -2)), kind.block, runs)
            for side, data, scale in outputs
            if side.cast == kind
        ]
        for g, (rows, *parts) in enumerate(zip(values.split(runs), *targets, strict=True)):
            datas, scale, found = emulation.cast(
                rows, kind, forms, None if bins is None else bins[g], None
            )
            for data, (target, grid, _) in zip(datas, parts, strict=True):
                target.copy_(data)
                grid.copy_(scale)
            if bins is not None:
                results[-1][g] = found.reshape(())
    return results


def empty_product(a: Tensor, b: Tensor, sizes: Tensor | None, dtype: torch.dtype) -> Tensor:
    stack = sizes.shape if sizes is not None and b.ndim == 2 else ()
    return a.new_empty((*stack, *a.shape[:-1], b.shape[-2]), dtype=dtype)


def matmul(
    a: Operand,
    block_a: Block,
    b: Operand,
    block_b: Block,
    groups: Groups | None,
    dtype: torch.dtype,
) -> Tensor:
    """Each group's A times the transpose of its B."""
    sizes = groups.sizes.tolist() if groups else []
    out = empty_product(a.data, b.data, groups.sizes if groups else None, dtype)
    if out.numel() == 0:
        return out
    narrow = (
        out.dtype == torch.bfloat16 and cpu.has_bf16(out) and all(map(_is_exact_in_bf16, (a, b)))
    )
    sides = [
        _members(x, block, sizes)
        if b.data.ndim == 3
        else map(transposed, _members(transposed(x), block[::-1], sizes))
        for x, block in ((a, block_a), (b, block_b))
    ]
    for left, right, (part, *_) in zip(*sides, _members(Operand(out), (), sizes), strict=True):
        if not (left.data.numel() and right.data.numel()):
            part.zero_()
            continue
        x, y = emulation.values_of(left, block_a), emulation.values_of(right, block_b)
        if narrow:  # which sums in fp32 too
            torch.mm(x.bfloat16(), y.bfloat16().mT, out=part)
        else:
            part.copy_(ops.multiply(x.to(wide(x.dtype)), y.to(wide(y.dtype))))
    return out


def _is_exact_in_bf16(x: Operand) -> bool:
    if x.scale is None:
        return x.data.dtype == torch.bfloat16
    return not (x.scale.view(torch.int32) & FP32_MANTISSA).any()


def transposed(x: Operand) -> Operand:
    return Operand(x.data.mT, None if x.scale is None else x.scale.mT)
