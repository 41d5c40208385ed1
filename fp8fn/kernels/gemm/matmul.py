"""One FP8 matmul on one target: the choice of its kernel, and what that wants of the operands.

Every matmul is A [M, K] times the transpose of B [N, K], so both operands have the contracted dim
last.
"""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8fn.kernels import layouts, ops
from fp8fn.kernels.cast import fusible
from fp8fn.kernels.cast.specs import Operand, OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.gemm import bf16
from fp8fn.kernels.targets import BF16_GEMM, CPU, GEMMS, TILE, Target


@dataclass(frozen=True)
class Matmul:
    """A matmul's specs for A and B (None if it is not quantized), and its FP8 GEMM if any.

    Without one it multiplies in fp32, or `in_bf16`. A GEMM with a `result_dtype` has no other.
    """

    a: OperandSpec | None = None
    b: OperandSpec | None = None
    gemm: str | None = None
    in_bf16: bool = False
    result_dtype: torch.dtype | None = None

    def __call__(
        self, a: Operand, b: Operand, out_dtype: torch.dtype, *, fast_accum: bool = False
    ) -> Tensor:
        kernel = BF16_GEMM if self.in_bf16 else self.gemm
        if self.a and self.b and kernel is None:
            a, b = _decode_if_fusible(a, self.a, b.data), _decode_if_fusible(b, self.b, a.data)
            if a.scale is None and b.scale is None and fusible.is_traced_on_cpu(a.data):
                return fusible.matmul(a.data, b.data, out_dtype)
        extents = [*self.a.cast.block, *self.b.cast.block] if self.a and self.b else []
        dtype = self.result_dtype or out_dtype
        out = ops.matmul(
            a.data, b.data, dtype, a.scale, b.scale, a.layout, b.layout, extents, kernel, fast_accum
        )
        return out if dtype == out_dtype else out.to(out_dtype)

    def can_join(self, dim: str, sizes: Sequence[int]) -> bool:
        """Whether matmuls with these sizes of "m", "n" or "k" can be one GEMM with the same scales.

        No block may span two of them. Only a GEMM with row scales takes less than whole tiles.
        """
        if self.gemm is None or self.a is None or self.b is None:
            return False
        (m, depth_a), (n, depth_b) = self.a.cast.block, self.b.cast.block
        extents = {"m": [m], "n": [n], "k": [depth_a, depth_b]}[dim]
        steps = [*extents, 16 if self.gemm == "row" and extents == [1] else TILE]
        return -1 not in extents and all(size % step == 0 for size in sizes for step in steps)


def choose(
    target: Target, a: Cast, b: Cast, *, fast_accum: bool = True, store_b: bool = False
) -> Matmul:
    """The matmul for these casts. With `store_b`, B is made in FP8 even where that is slower."""
    gemm = target.gemm(a, b, fast_accum=fast_accum)
    in_bf16 = gemm is None and target.sm >= 80 and bf16.is_exact(a) and bf16.is_exact(b)
    vendor, stored = gemm is not None, gemm is not None or in_bf16
    block_a, block_b = GEMMS.get(gemm or "", (None, None))
    return Matmul(
        OperandSpec(a, stored, vendor, target.triton, block_a, compact=True),
        OperandSpec(b, stored or store_b, vendor, target.triton, block_b, compact=True),
        gemm,
        in_bf16,
        torch.bfloat16 if gemm == "row" and not target.row_gemm_has_any_dtype else None,
    )


def join(operands: Sequence[Operand], spec: OperandSpec, dim: int) -> Operand:
    """The operands concatenated along `dim`, where `Matmul.can_join` allows it."""
    datas, scales, (layout, *others) = zip(*operands, strict=True)
    assert all(other == layout for other in others)
    data = torch.cat([x.view(torch.uint8) for x in datas], dim).view(spec.cast.dtype)
    return Operand(data, layouts.join(scales, [x.shape for x in datas], layout, dim), layout)


def warn_if_emulated(target: Target, matmul: Matmul) -> None:
    """Say once, with the reason, that a GPU is not multiplying in FP8."""
    if matmul.gemm is None and matmul.a and matmul.b and target != CPU:
        reason = target.why_no_gemm(matmul.a.cast, matmul.b.cast)
        _warn_once(reason, "bf16" if matmul.in_bf16 else "fp32")


@functools.cache
def _warn_once(reason: str, dtype: str) -> None:
    warnings.warn(
        f"fp8fn: {reason}. The same FP8 values are multiplied in {dtype} instead, which is slower.",
        stacklevel=2,
    )


def _decode_if_fusible(operand: Operand, spec: OperandSpec, other: Tensor) -> Operand:
    data, block = operand.data, spec.cast.block
    if operand.scale is not None and fusible.supports(data, data.dtype, block):
        return Operand(fusible.decode(data, operand.grid(block), other))
    return operand
