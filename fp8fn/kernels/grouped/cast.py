"""From a stack or from groups of rows to the operands of their matmuls. No scale spans two."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn.kernels import ops
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast import specs
from fp8fn.kernels.cast.specs import Casts, Operand, OperandSpec, cast_spec
from fp8fn.kernels.grouped import reference
from fp8fn.kernels.grouped.groups import Groups, sum_rows
from fp8fn.kernels.grouped.reference import empty_casts, transposed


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

    def values(self, dtype: torch.dtype, triton: bool = False) -> Operand:
        """The operand of a matmul in high precision."""
        x = self.data
        if self.scale is not None:
            x = ops.decode(x, self.scale, [*[1] * (x.ndim - 2), *self.block], dtype)
        if self.rows is not None and triton:
            return Operand(sum_rows(x, self.rows.unsqueeze(1), None, dtype, True))
        return Operand((x if self.rows is None else x.index_select(0, self.rows)).to(dtype))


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


def _fake(
    x: Tensor, _: Any, __: Any, rows: Any, groups: Any, bins: Any, spec: str, *___: Any
) -> Any:
    return empty_casts(specs.parse(spec), x, rows, groups[0] if groups else None, bins is not None)


@ops.operator(_fake)
def grouped_cast(
    x: Tensor,
    scale: Tensor | None,
    block: list[int],
    rows: Tensor | None,
    groups: Sequence[Tensor],
    bins: Tensor | None,
    spec: str,
    earlier: Tensor | None,
) -> list[Tensor]:
    """What `empty_casts` lists."""
    how, layout = specs.parse(spec), Groups(*groups) if groups else None
    if how.triton and x.shape[-1] and (layout or x.numel()):
        from fp8fn.kernels.triton import grouped_cast as kernel

        return kernel.cast(how, Operand(x, scale), tuple(block), rows, layout, bins)
    if x.is_meta:
        return _fake(x, scale, block, rows, groups, bins, spec)
    return reference.cast(how, Operand(x, scale), tuple(block), rows, layout, bins)
