"""From a stack or from groups of rows to the operands of their matmuls. No scale spans two."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn.kernels import blocks, ops
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast import specs
from fp8fn.kernels.cast.specs import Casts, Operand, OperandSpec, cast_spec
from fp8fn.kernels.gemm import cpu
from fp8fn.kernels.grouped import reference
from fp8fn.kernels.grouped.groups import Groups, gather_rows
from fp8fn.kernels.grouped.reference import transposed


class Matrices(NamedTuple):
    """What a cast reads: a stack [E, R, C], a grouped matrix [P, C], or the `rows` [P] of one.

    With `scale`, which is a grid for `block` in the last two dims, `data` is FP8.
    """

    data: Tensor
    scale: Tensor | None = None
    block: Block = ()
    rows: Tensor | None = None

    @property
    def mT(self) -> "Matrices":
        return Matrices(*transposed(Operand(self.data, self.scale))[:2], self.block[::-1])

    def values(self, groups: Groups | None, dtype: torch.dtype) -> Operand:
        """The operand of a matmul in high precision."""
        x = self.data
        if self.scale is not None:
            x = ops.decode(x, self.scale, [*[1] * (x.ndim - 2), *self.block], dtype)
        if self.rows is None or groups is None:
            return Operand(x.to(dtype))
        return Operand(gather_rows(x.to(dtype), self.rows, list(groups)))


def prepare(
    x: Matrices,
    groups: Groups | None,
    straight: OperandSpec | None,
    mirrored: OperandSpec | None,
    bins: Tensor | None = None,
    earlier: Tensor | None = None,
) -> Casts:
    """The operands for each group and for its transpose, from one pass that permutes and pads too.

    With `bins` [E, 256], the result has each group's amax. A compiled graph casts after `earlier`.
    """
    if (first := straight or mirrored) is None:
        return Casts()
    if x.data.ndim == 3 and x.data.stride(1) == 1 and x.data.stride(2) != 1:
        second, other, amax = _prepare(x.mT, None, first.triton, mirrored, straight, bins, earlier)
        return Casts(other, second, amax)
    return _prepare(x, groups, first.triton, straight, mirrored, bins, earlier)


def _prepare(
    x: Matrices,
    groups: Groups | None,
    triton: bool,
    straight: OperandSpec | None,
    mirrored: OperandSpec | None,
    bins: Tensor | None,
    earlier: Tensor | None,
) -> Casts:
    spec, block = cast_spec(straight, mirrored, triton), list(x.block)
    made = grouped_cast(
        x.data, x.scale, block, x.rows, list(groups or ()), bins, spec.text, earlier
    )
    amax = None if bins is None else made.pop()
    return Casts(
        Operand(made[0], made[1] if straight.stored else None) if straight else None,
        transposed(Operand(made[-2], made[-1] if mirrored.stored else None)) if mirrored else None,
        amax,
    )


def _empty(
    x: Tensor,
    _: Any,
    __: Any,
    index: Any,
    groups: Sequence[Tensor],
    bins: Any,
    spec: str,
    *___: Any,
) -> list[Tensor]:
    """Data and scales for each distinct side, and then the amaxes if there is a state."""
    *stack, rows, cols = x.shape
    count = groups[0].shape[0] if groups else stack[0]
    rows, results = rows if index is None else index.shape[0], []
    for side in (how := specs.parse(spec)).sides[0]:
        narrow = x.dtype == torch.bfloat16 and side.cast.power_of_two and cpu.has_bf16(x)
        dtype = side.cast.dtype if side.stored else x.dtype if narrow else torch.float32
        extent = side.cast.block[0]
        down, across = blocks.grid((rows, cols), side.cast.block)
        if groups and extent != 1:  # each group may end in a short block
            down = count if extent == -1 else down + count
        shape = (cols, rows) if side.column_major else (rows, cols)
        data = x.new_empty((*stack, *shape), dtype=dtype)
        scale = (x.new_empty if how.triton else x.new_ones)(
            (*stack, down, across), dtype=torch.float32
        )
        results += [data.mT if side.column_major else data, scale]
    return results if bins is None else [*results, x.new_empty(count, dtype=torch.float32)]


@ops.operator(_empty)
def grouped_cast(
    x: Tensor,
    scale: Tensor | None,
    block: list[int],
    index: Tensor | None,
    groups: Sequence[Tensor],
    bins: Tensor | None,
    spec: str,
    earlier: Tensor | None,
) -> list[Tensor]:
    how, results = specs.parse(spec), _empty(x, scale, block, index, groups, bins, spec)
    outputs = [*zip(how.sides[0], map(Operand, results[::2], results[1::2]), strict=True)]
    run: Any = reference.cast
    if how.triton and results[0].numel():
        from fp8fn.kernels.triton import grouped_cast as kernel

        run = kernel.cast
    elif x.is_meta:
        return results
    amax = None if bins is None else results[-1]
    layout = Groups(*groups) if groups else None
    run(Operand(x, scale), tuple(block), index, layout, bins, outputs, amax)
    return results
