"""One FP8 matmul on one target: the choice of its kernel, and the casts that feed it.

Every matmul is A [M, K] times the transpose of B [N, K], so both operands have the contracted dim
last. A training step needs most tensors twice, as they are and transposed.
"""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8fn.kernels import blocks, layouts, ops
from fp8fn.kernels.cast import fusible
from fp8fn.kernels.cast.requests import COLUMN_MAJOR, ROW_MAJOR, VALUES, Order, Request, flatten
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.targets import CPU, GEMMS, Target


class Operand(NamedTuple):
    """A matrix as a matmul reads it. Without `scale`, `data` holds the values themselves.

    `scale` is in any of the `layouts`. `layouts.to_grid` gives the plain fp32 grid.
    """

    data: Tensor
    scale: Tensor | None = None


Casts = tuple[Operand | None, Operand | None, Tensor | None]


@dataclass(frozen=True)
class Need:
    """What a matmul wants for one operand: a cast, as FP8 bytes or only as their values.

    With `vendor`, the bytes go to an FP8 GEMM, which is the vendor's if it has a `gemm_block`.
    With `compact`, the scales come in the layout that suits the matmul, and not as an fp32 grid.
    """

    cast: Cast
    stored: bool
    vendor: bool
    triton: bool
    gemm_block: blocks.Block | None = None
    compact: bool = False

    @property
    def layout(self) -> int:
        if not (self.compact and self.stored):
            return layouts.GRID
        return layouts.choose(self.cast, self.gemm_block if self.vendor else None)


@dataclass(frozen=True)
class Matmul:
    """A matmul's needs for A and B (None if it is not quantized), and its FP8 GEMM if any."""

    a: Need | None = None
    b: Need | None = None
    gemm: str | None = None

    def __call__(
        self, a: Operand, b: Operand, out_dtype: torch.dtype, *, fast_accum: bool = False
    ) -> Tensor:
        if self.a and self.b and self.gemm is None:
            a, b = _decode_if_fusible(a, self.a, b.data), _decode_if_fusible(b, self.b, a.data)
            if a.scale is None and b.scale is None and fusible.is_traced_on_cpu(a.data):
                return fusible.matmul(a.data, b.data, out_dtype)
        extents = [*self.a.cast.block, *self.b.cast.block] if self.a and self.b else []
        return ops.matmul(
            a.data, b.data, a.scale, b.scale, extents, self.gemm, out_dtype, fast_accum
        )


def choose(target: Target, a: Cast, b: Cast, *, store_b: bool = False) -> Matmul:
    """The matmul for these casts. With `store_b`, B is made in FP8 even where that is slower."""
    gemm = target.gemm(a, b)
    vendor = gemm is not None
    block_a, block_b = GEMMS.get(gemm or "", (None, None))
    need_a = Need(a, vendor, vendor, target.triton, block_a, compact=True)
    need_b = Need(b, vendor or store_b, vendor, target.triton, block_b, compact=True)
    return Matmul(need_a, need_b, gemm)


def warn_if_emulated(target: Target, matmul: Matmul) -> None:
    """Say once, with the reason, that a GPU is not multiplying in FP8."""
    if target != CPU and matmul.a and matmul.b and matmul.gemm is None:
        _warn_once(target.why_no_gemm(matmul.a.cast, matmul.b.cast))


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"fp8fn: {reason}. The same FP8 values are multiplied in fp32 instead, which is slower.",
        stacklevel=2,
    )


def prepare(
    x: Tensor,
    straight: Need | None,
    transposed: Need | None,
    bins: Tensor | None = None,
    amax: Tensor | None = None,
) -> Casts:
    """The operands for `x` and for `x.mT`, cast together, and the amax if either has one scale.

    `bins` is the state of delayed scaling, and `amax` a grid that both operands use.
    """
    order = order_for(straight, transposed, bins, amax)
    if order is None:
        return None, None, None
    triton = any(need.triton for need in (straight, transposed) if need)
    return operands_from(_cast(x, order, triton), straight, transposed)


def order_for(
    straight: Need | None,
    transposed: Need | None,
    bins: Tensor | None = None,
    amax: Tensor | None = None,
) -> Order | None:
    """What a cast must make for `prepare`, or None if that is nothing."""
    need = straight or transposed
    if need is None:
        return None
    distinct = list(dict.fromkeys(_requests(straight, transposed).values()))
    return Order(need.cast.dtype, need.cast.power_of_two, distinct, bins, amax)


def operands_from(
    results: Sequence[Tensor], straight: Need | None, transposed: Need | None
) -> Casts:
    """What `prepare` returns, from the results of a cast for `order_for` these needs."""
    requests = _requests(straight, transposed)
    distinct = list(dict.fromkeys(requests.values()))
    operands = {}
    for side, request in requests.items():
        data, scale = results[1 + 2 * distinct.index(request) :][:2]
        if side == 1:
            data, scale = data.mT, scale.mT if scale.ndim == 2 else scale
        operands[side] = Operand(data, None if request.form == VALUES else scale)
    single = any(request.block == blocks.TENSOR for request in distinct)
    return operands.get(0), operands.get(1), results[0] if single else None


def _requests(straight: Need | None, transposed: Need | None) -> dict[int, Request]:
    requests = {}
    if straight:
        form = ROW_MAJOR if straight.stored else VALUES
        requests[0] = Request(straight.cast.block, form, straight.layout)
    if transposed:
        form = COLUMN_MAJOR if transposed.vendor else ROW_MAJOR
        form = form if transposed.stored else VALUES
        requests[1] = Request(transposed.cast.transposed.block, form, transposed.layout)
    return requests


def _cast(x: Tensor, order: Order, triton: bool) -> list[Tensor]:
    """`ops.cast`, or the same in operations that Inductor can fuse where that is faster."""
    dtype, power_of_two, requests, bins, amax = order
    wanted = [request.block for request in requests]
    extents, forms, arranged = flatten(requests)
    if COLUMN_MAJOR in forms or any(arranged) or not fusible.supports(x, dtype, *wanted):
        return ops.cast(x, dtype, power_of_two, extents, forms, bins, amax, triton, arranged)
    amaxes = {} if amax is None else {wanted[0]: amax}
    amaxes |= {block: fusible.amax(x, block) for block in wanted if block not in amaxes}
    results = [amaxes.get(blocks.TENSOR, x)]
    for block, form, _ in requests:
        how = Cast(dtype, block, power_of_two)
        results += fusible.cast(x, how, amaxes[block], bins, stored=form != VALUES)
    return results


def _decode_if_fusible(operand: Operand, need: Need, other: Tensor) -> Operand:
    data, scale = operand
    if scale is not None and fusible.supports(data, data.dtype, need.cast.block):
        return Operand(
            fusible.decode(data, layouts.to_grid(scale, data.shape, need.cast.block), other)
        )
    return operand
