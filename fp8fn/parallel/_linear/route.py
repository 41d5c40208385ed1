"""The route of a linear layer whose weight, and perhaps whose tokens, are cut over a mesh."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fp8fn._layers.route import GradCasts, Made, Needs, Ready, Route
from fp8fn.kernels import blocks, ops
from fp8fn.kernels.cast.prepare import WholeAmax, prepare
from fp8fn.kernels.cast.recast import transpose
from fp8fn.kernels.cast.specs import Operand, OperandSpec
from fp8fn.kernels.gemm.matmul import Matmul
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, Cut
from fp8fn.parallel._comm.parcels import Parcel, agree


@dataclass(frozen=True)
class MeshRoute(Route):
    """`stored` cuts the weight [N, K] that this rank multiplies by, which is gathered at its use.

    That weight is itself a part of the layer's, cut over `tp`: along N for the `style` "column",
    and along K for "row". If the tokens are cut too, `tokens` cuts a tensor whose leading dims are
    `batch`, and a row layer's result is this rank's piece of the sum.
    """

    stored: Cut
    tp: Axis
    style: str = ""
    tokens: Cut | None = None
    batch: tuple[int, ...] = ()

    def features(self, weight: Tensor) -> int:
        return self.stored.size if self.stored.dim == 0 else weight.shape[0]

    def input_t(self, kept: Operand, need: OperandSpec | None, grad: Tensor) -> Operand:
        if self.style != "column" or self.tokens is None or kept.scale is not None:
            return kept
        # Forward kept only its piece. Layers that share it gather it once.
        piece = kept.data
        if not hasattr(piece, "whole"):
            piece.whole = Parcel(piece, self.tokens, None).start_gather(grad)().data  # type: ignore[attr-defined]
        x = piece.whole.flatten(0, -2)  # type: ignore[attr-defined]
        return prepare(x, None, need)[1] or Operand(x.mT)

    def weight(self, weight: Tensor, needs: Needs, bins: Tensor | None, ready: Ready) -> Made:
        need, later = needs
        rows, amax, later_amax = ready.data, ready.amax, ready.amax_t
        if amax is None and later_amax is None:
            ((amax, later_amax),) = weight_amaxes([(self, weight, need, later, bins)])
        parcel = Parcel(weight, self.stored, need, bins, amax)
        whole = parcel.start_gather()() if rows is None else parcel.unpack(rows)
        return whole, None if later_amax is None else later_amax.clone()

    def weight_t(
        self, kept: Operand, need: OperandSpec | None, bins: Tensor | None, amax: Any, grad: Tensor
    ) -> Callable[[], Operand]:
        return self.transposed_parcel(kept.data, need, bins, amax).start_gather(grad)

    def transposed_parcel(
        self,
        weight: Tensor,
        need: OperandSpec | None,
        bins: Tensor | None,
        amax: Tensor | None = None,
    ) -> Parcel:
        cut = dataclasses.replace(self.stored, dim=1 - self.stored.dim)
        return Parcel(weight.mT, cut, need, bins, amax)

    def grad(
        self, grad: Tensor, straight: Matmul | None, transposed: Matmul | None, bins: Tensor | None
    ) -> GradCasts:
        if self.style == "row" and self.tokens is not None:
            first, second = (None if m is None else m.a for m in (straight, transposed))
            piece = grad.reshape(*self.batch, self.tokens.length, grad.shape[-1])
            if first and travels_in_fp8(first) and (not transposed or can_recast(first, second)):
                whole, amax = gather_tokens(piece, self.tokens, first, bins)
                return whole, transpose(whole, first, second) if second else whole, amax
            grad = wire.gather(piece, self.tokens).flatten(0, -2)
        return super().grad(grad, straight, transposed, bins)

    def output(self, y: Tensor) -> Tensor:
        if self.style != "row" or self.tokens is None:
            return y
        whole = y.view(*self.batch, self.tokens.size, y.shape[-1])
        return wire.start_scatter(whole, self.tokens)().flatten(0, -2).detach()

    def grad_weight(self, grad: Tensor) -> Callable[[], Tensor]:
        return wire.start_scatter(grad, self.stored)

    def whole_amax(self, name: str, *needs: OperandSpec | None) -> WholeAmax:
        is_part = self.tp.size > 1 and (self.style, name) in (("row", "x"), ("column", "grad"))
        wanted = [need for need in needs if need is not None]
        if not is_part or not wanted or not all(map(_depends_on_whole, wanted)):
            return None
        return lambda x: agree([ops.amax(x, list(blocks.TENSOR), wanted[0].triton)], self.tp)[0]


def _depends_on_whole(need: OperandSpec) -> bool:
    """With powers of two, a part's own scale gives the same values, but for less underflow."""
    return need.cast.block == blocks.TENSOR and not need.cast.power_of_two


Weight = tuple[MeshRoute, Tensor, OperandSpec | None, OperandSpec | None, Tensor | None]


def weight_amaxes(weights: list[Weight]) -> list[tuple[Tensor | None, Tensor | None]]:
    """For each weight, the amaxes that its two casts share among ranks.

    All weights take one all-reduce for each mesh axis.
    """
    parcels: list[tuple[MeshRoute, Parcel]] = []
    places: list[list[int | None]] = []
    for route, weight, need, later, bins in weights:
        places.append([])
        pair = (
            Parcel(weight, route.stored, need, bins),
            route.transposed_parcel(weight, later, bins),
        )
        for parcel in pair[: 1 if _same_blocks(need, later) else 2]:
            places[-1].append(len(parcels) if parcel.shares_scales else None)
            parcels += [(route, parcel)] if parcel.shares_scales else []
    amaxes = [parcel.partial_amax() for _, parcel in parcels]
    if parcels:
        route, first = parcels[0]
        alike = all(p.coarse and p.how.dtype == first.how.dtype for _, p in parcels)
        amaxes = agree(amaxes, route.stored.axis, first.coarse if alike else None)
    cut = [
        i for i, (r, p) in enumerate(parcels) if r.style and p.need and _depends_on_whole(p.need)
    ]
    if cut:
        for i, amax in zip(
            cut, agree([amaxes[i] for i in cut], parcels[cut[0]][0].tp), strict=True
        ):
            amaxes[i] = amax
    results = []
    for place in places:
        found = [None if i is None else amaxes[i] for i in place]
        mirrored = None if found[0] is None else found[0].mT
        results.append((found[0], found[1] if len(found) == 2 else mirrored))
    return results


def _same_blocks(need: OperandSpec | None, later: OperandSpec | None) -> bool:
    """Whether the cast of a transpose has the scales of the first cast."""
    return need is not None and later is not None and later.cast == need.cast.transposed


def travels_in_fp8(need: OperandSpec) -> bool:
    """Whether tokens can be cast before they are gathered: no block may span some of them."""
    return need.cast.block == blocks.TENSOR or need.cast.block[0] == 1


def can_recast(need: OperandSpec, later: OperandSpec | None) -> bool:
    """Whether FP8 values can serve for the `later` cast of their transpose, to save a gather.

    From one power of two to another, only what underflowed the first time is lost.
    """
    return later is not None and (_same_blocks(need, later) or need.cast.power_of_two)


def gather_tokens(
    piece: Tensor, tokens: Cut, need: OperandSpec, bins: Tensor | None
) -> tuple[Operand, Tensor | None]:
    """Every token as a row of FP8, and the amax if there is one scale."""
    block = need.cast.block
    cast = dataclasses.replace(need.cast, block=block[:1] * (piece.ndim - 1) + block[1:])
    parcel = Parcel(piece, tokens, dataclasses.replace(need, cast=cast, stored=True), bins).agreed()
    data, scale = parcel.start_gather()()
    assert scale is not None
    amax = None if parcel.amax is None else parcel.amax.reshape(1, 1)
    return Operand(data.flatten(0, -2), scale.flatten(0, -2)), amax
