"""One grouped matmul on one target. Each group's A [M, K] multiplies the transpose of its B [N, K].

| A | B | Result | It is |
|---|---|---|---|
| grouped [P, K] | stack [E, N, K] | grouped [P, N] | forward, and the input's gradient |
| transpose [M, P] | transpose [N, P] | stack [E, M, N] | the weight's gradient |
| stack [E, M, K] | stack [E, N, K] | stack [E, M, N] | any matmul of groups of one size |
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8fn.kernels import blocks, ops
from fp8fn.kernels.cast.specs import Operand, OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.grouped import reference, vendor
from fp8fn.kernels.grouped.groups import Groups
from fp8fn.kernels.targets import STANDARD, TILE, TRITON_GEMM, Target


@dataclass(frozen=True)
class GroupedMatmul:
    """The specs for A and B (None if it is not quantized), and its GEMM.

    Without one, it goes group by group. Triton's takes over wherever the vendor's refuses a shape.
    """

    a: OperandSpec | None
    b: OperandSpec | None
    gemm: str | None

    def __call__(
        self, a: Operand, b: Operand, groups: Groups | None, dtype: torch.dtype, fast: bool = False
    ) -> Tensor:
        extents = [*self.a.cast.block, *self.b.cast.block] if self.a and self.b else []
        return grouped_matmul(
            a.data, b.data, list(groups or ()), dtype, a.scale, b.scale, extents, self.gemm, fast
        )

    @property
    def swapped(self) -> "GroupedMatmul":
        """The matmul that gives the transposed result."""
        return GroupedMatmul(self.b, self.a, self.gemm)


def has_kernels(target: Target, casts: Sequence[Cast]) -> bool:
    """Whether `target` has grouped kernels for these casts: a tile must hold whole runs of 32."""
    if not casts:
        return target.plain_triton
    return target.triton and all(
        cast.dtype in STANDARD
        and blocks.refines((1, 32), cast.block)
        and all(extent == -1 or TILE % extent == 0 for extent in cast.block)
        for cast in casts
    )


def choose(
    target: Target | None, pair: tuple[Cast, Cast] | None, *, bf16: bool, store_b: bool = False
) -> GroupedMatmul:
    """The matmul for a pair of casts, on a target that `has_kernels` or else group by group.

    The vendor's GEMMs round their results to bf16, so they serve only if activations are `bf16`.
    """
    gemm = ((bf16 and vendor.gemm_for(target, pair)) or TRITON_GEMM) if target else None
    if pair is None:
        return GroupedMatmul(None, None, gemm)
    (a, b), gpu = pair, target is not None
    return GroupedMatmul(
        OperandSpec(a, gpu, gpu, gpu), OperandSpec(b, gpu or store_b, gpu, gpu), gemm
    )


def _empty(
    a: Tensor, b: Tensor, groups: Sequence[Tensor], dtype: torch.dtype, *_: object
) -> Tensor:
    return reference.empty_product(a, b, groups[0] if groups else None, dtype)


@ops.operator(_empty)
def grouped_matmul(
    a: Tensor,
    b: Tensor,
    groups: Sequence[Tensor],
    dtype: torch.dtype,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    extents: list[int],
    gemm: str | None,
    fast_accum: bool,
) -> Tensor:
    """An operand without scales holds its values as they are. `extents` is A's block, then B's."""
    left, right = (
        (Operand(a, scale_a), tuple(extents[:2])),
        (Operand(b, scale_b), tuple(extents[2:])),
    )
    layout = Groups(*groups) if groups else None
    if gemm and gemm != TRITON_GEMM and layout and vendor.takes(gemm, a, b, layout):
        return vendor.matmul(left[0], right[0], layout, gemm, fast_accum).to(dtype)
    if gemm is None and not a.is_meta:
        return reference.matmul(*left, *right, layout, dtype)
    if gemm is None or a.numel() == 0 or b.numel() == 0:
        return _empty(a, b, groups, dtype).zero_()
    from fp8fn.kernels.triton import grouped_gemm

    return grouped_gemm.matmul(*left, *right, layout, dtype)
