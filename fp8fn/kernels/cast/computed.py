"""Casts of matrices that a Triton kernel computes as it goes, as operators."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fp8fn.kernels import blocks
from fp8fn.kernels.cast.requests import Order, Request
from fp8fn.kernels.gemm.matmul import Casts, Need, operands_from, order_for
from fp8fn.kernels.ops import operator
from fp8fn.kernels.targets import STANDARD

if TYPE_CHECKING:
    from fp8fn.kernels.triton.sources import Source


class Wanted(NamedTuple):
    """The arguments of `prepare` for one of the matrices."""

    straight: Need | None
    transposed: Need | None = None
    bins: Tensor | None = None
    amax: Tensor | None = None


def supports(x: Tensor, wanted: Sequence[Wanted]) -> bool:
    """Whether Triton makes all these casts of matrices that are shaped as `x`."""
    orders = [order_for(*one) for one in wanted]
    return (
        all(need.triton for one in wanted for need in one[:2] if isinstance(need, Need))
        and all(order is not None and order.suits_triton for order in orders)
        and x.ndim == 2
        and x.numel() > 0
    )


def prepare(
    prologue: str,
    inputs: Sequence[Tensor],
    wanted: Sequence[Wanted],
    whole_amax: Callable[[Tensor], Tensor] | None = None,
    agreeing: int = 1,
) -> list[Casts]:
    """`matmul.prepare` for each of the first matrices that `prologue` makes of `inputs`.

    `whole_amax` is for the first `agreeing` of them. It is shown a matrix of one element, which is
    the amax of this part.
    """
    first, *others = inputs
    orders = [order for one in wanted if (order := order_for(*one))]
    if whole_amax is not None:
        for i, part in enumerate(computed_amax(first, others, prologue, agreeing)):
            orders[i] = orders[i]._replace(amax=whole_amax(part))
    rows = [
        (i, STANDARD.index(order.dtype), int(order.power_of_two), *block, form, layout)
        for i, order in enumerate(orders)
        for block, form, layout in order.requests
    ]
    bins, amaxes = [order.bins for order in orders], [order.amax for order in orders]
    results = computed_cast(first, others, prologue, [n for row in rows for n in row], bins, amaxes)
    casts = []
    for one, order in zip(wanted, orders, strict=True):
        casts.append(operands_from(results, one.straight, one.transposed))
        results = results[1 + 2 * len(order.requests) :]
    return casts


def _orders(
    table: list[int], bins: list[Tensor | None], amaxes: list[Tensor | None]
) -> list[Order]:
    orders = []
    for i, given in enumerate(zip(bins, amaxes, strict=True)):
        rows = [table[at + 1 : at + 7] for at in range(0, len(table), 7) if table[at] == i]
        requests = [Request(tuple(row[2:4]), *row[4:]) for row in rows]
        orders.append(Order(STANDARD[rows[0][0]], bool(rows[0][1]), requests, *given))
    return orders


def _source(prologue: str, inputs: list[Tensor]) -> "Source":
    """The prologues are "rms_norm" and "rms_norm_rounded_twice" of `x`, its weight and `rstd`, and
    "swiglu", "swiglu_in_fp32" and "swiglu_grads".

    Those take gate and up, each followed by its scales if it has any. The last takes `grad` too.
    "decoded", followed by a block's extents, takes FP8 data and its grid.
    """
    from fp8fn.kernels.triton import sources as triton_sources  # only a GPU needs Triton

    if prologue.startswith("decoded"):
        return triton_sources.decoded(inputs[0], inputs[1], tuple(map(int, prologue.split()[1:])))
    if prologue.startswith("rms_norm"):
        return triton_sources.rms_norm(*inputs, rounds_twice=prologue != "rms_norm")
    half = len(inputs) // 2
    gate, up = inputs[:half], inputs[half : 2 * half]
    if prologue == "swiglu_grads":
        return triton_sources.swiglu_grads(gate, up, inputs[-1])
    in_fp32 = prologue == "swiglu_in_fp32"
    return triton_sources.swiglu(gate, up, torch.float32 if in_fp32 else gate[0].dtype)


@operator(lambda x, _, __, *order: [t for one in _orders(*order) for t in one.empty(x)])
def computed_cast(
    x: Tensor,
    others: list[Tensor],
    prologue: str,
    table: list[int],
    bins: list[Tensor | None],
    amaxes: list[Tensor | None],
) -> list[Tensor]:
    """`ops.cast` for each matrix, end to end. `table` has seven numbers for each request."""
    from fp8fn.kernels.triton import casts as triton_casts

    return triton_casts.cast(_source(prologue, [x, *others]), _orders(table, bins, amaxes))


@operator(lambda x, _, __, n: [x.new_empty((1, 1), dtype=torch.float32) for _ in range(n)])
def computed_amax(x: Tensor, others: list[Tensor], prologue: str, count: int) -> list[Tensor]:
    """The amax of each of the first `count` matrices."""
    from fp8fn.kernels.triton import casts as triton_casts

    source = _source(prologue, [x, *others])
    found = triton_casts.find_amax(source, [[blocks.TENSOR]] * count, [None] * count)
    return [grids[blocks.TENSOR] for grids in found]
