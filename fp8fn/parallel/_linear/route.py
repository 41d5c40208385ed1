"""The route of a linear layer whose weight, and perhaps whose tokens, are sharded over a mesh."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fp8fn._autodiff.enclosing import is_recomputing
from fp8fn._layers.memo import Table, notes_on
from fp8fn._layers.plan import Plan
from fp8fn._layers.route import Route, laid_out
from fp8fn._layers.weights import NO_BINS, Bins, Stored, StoredRoute, Weight
from fp8fn._quantized import Quantized
from fp8fn._recipe import Recipe, to_constants
from fp8fn.kernels import blocks, ops
from fp8fn.kernels.cast.prepare import WholeAmax, prepare
from fp8fn.kernels.cast.recast import transpose
from fp8fn.kernels.cast.specs import Casts, Operand, OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.parallel._comm import linear_maps, wire
from fp8fn.parallel._comm.collectives import gather_over
from fp8fn.parallel._comm.mesh import ALONE, Axis, Sharding, resized
from fp8fn.parallel._comm.parcels import Parcel, agree
from fp8fn.parallel._linear.overlap import OverlapRoute
from fp8fn.parallel._linear.tokens import can_recast, gather_tokens, same_blocks, travels_in_fp8

Amaxes = tuple[Tensor | None, Tensor | None]  # that ranks share, for the casts of W and of W.mT


class Sharded(NamedTuple):
    """The source of a weight on a mesh.

    Attributes:
        fsdp, dim, size: the axis over which W [N, K] is stored and gathered at its use, the dim
            that it shards, and that dim's whole size.
        tp, style: W is itself this rank's part of the layer: along N for "column", K for "row".
        scatter: whether a row layer's result is this rank's tokens of the sum, and not all.
        amaxes, rows: what `find_amaxes` and `finish_gather` made ahead, if they ran.
        storage: how the shard is stored, if it exists only in FP8.
        overlap: the length of the whole sequence, if the layer sends tokens while it multiplies.
            A column layer then takes this rank's tokens.
    """

    fsdp: Axis
    dim: int
    size: int
    tp: Axis = ALONE
    style: str = ""
    scatter: bool = False
    amaxes: Amaxes = (None, None)
    rows: Tensor | None = None
    storage: Stored | None = None
    overlap: int | None = None

    @property
    def sharding(self) -> Sharding:
        return Sharding(self.fsdp, self.dim, self.size)

    def bind(self, route: Route, weight: Weight, gathered: bool) -> tuple[Route, Weight]:
        features, width = resized(weight.values.shape, self.dim, self.size)
        shape, tokens = list(route.input_shape[:-1]), None
        if list(route.input_shape[-1:]) != [width]:
            raise ValueError(
                f"linear: this rank multiplies by a weight of {[features, width]}, but x is "
                f"{list(route.input_shape)}. Only a row layer takes the result of a column layer."
            )
        overlaps = self.overlap is not None
        if self.scatter or gathered or overlaps:
            if not shape:
                raise ValueError(f"a sequence-parallel layer needs tokens, but x is {[width]}.")
            length = shape[-1] if self.scatter or self.overlap is None else self.overlap
            tokens = Sharding(self.tp, len(shape) - 1, length)
            if not (self.scatter or gathered) and shape[-1] != tokens.length:
                raise ValueError(
                    f"a sequence-parallel layer: of {length} tokens, rank {self.tp.rank} holds "
                    f"{tokens.length}, but x is {list(route.input_shape)}."
                )
            shape[-1] = tokens.length if self.scatter else tokens.size
        if is_recomputing():  # gather anew, or the first run's bytes would be kept until now
            weight = weight._replace(source=self._replace(rows=None))
        route = dataclasses.replace(route, out_shape=(*shape, features))
        if self.storage is not None:
            route, weight = self.storage.bind(route, weight, gathered)
        mesh = _ROUTES[self.storage is not None, overlaps](
            **vars(route), stored=self.sharding, tp=self.tp, style=self.style, tokens=tokens
        )
        return mesh, weight

    def whole(self, weight: Weight) -> Tensor:
        assert not self.style or self.tp.size == 1, "no rank has the whole of this weight"
        return self.part(weight)

    def part(self, weight: Weight) -> Tensor:
        """This rank's part along "tp", in high precision."""
        shard = weight.values if self.storage is None else self.storage.whole(weight)
        return gather_over(shard, self.fsdp, self.dim, self.size)

    def parcel(self, weight: Weight, spec: OperandSpec | None) -> Parcel:
        """How the shard travels to the forward matmul, which wants `spec`."""
        if self.storage is not None:
            return _as_stored(*self.storage.read(weight), self.sharding)
        return Parcel(weight.values, self.sharding, spec, weight.bins[1], self.amaxes[0])


def sharded(
    shard: Tensor | Quantized, source: Sharded, recipe: Recipe, bins: Bins = NO_BINS
) -> Weight:
    """A weight of which this rank holds `shard`."""
    if isinstance(shard, Tensor):
        return Weight(shard, bins, to_constants(recipe), source)
    carrier, _, constants, storage, casts = Weight.stored(shard, recipe)
    assert isinstance(storage, Stored)
    fsdp, dim, size, tp, style, scatter, amaxes, rows, _, overlap = source
    source = Sharded(fsdp, dim, size, tp, style, scatter, amaxes, rows, storage, overlap)
    return Weight(carrier, bins, constants, source, casts)


def overlapping(weight: Weight, length: int) -> Weight:
    """A sequence-parallel layer's `weight`, to overlap on a sequence of this length."""
    values, bins, recipe, _, casts = weight
    fsdp, dim, size, tp, style, scatter, amaxes, rows, storage, _ = source_of(weight)
    source = Sharded(fsdp, dim, size, tp, style, scatter, amaxes, rows, storage, length)
    return Weight(values, bins, recipe, source, casts)


def source_of(weight: Weight) -> Sharded:
    assert isinstance(weight.source, Sharded)
    return weight.source


@dataclass(frozen=True, kw_only=True)
class MeshRoute(Route):
    """The route of a `Sharded` weight. Under sequence parallelism, `tokens` shards the input."""

    stored: Sharding
    tp: Axis
    style: str
    tokens: Sharding | None

    @property
    def _scatters(self) -> Sharding | None:
        return self.tokens if self.style == "row" else None

    def output(self, x: Operand, weight: Operand) -> Tensor:
        y = super().output(x, weight)
        if not (tokens := self._scatters):
            return y
        whole = y.view(*self.input_shape[:-1], y.shape[-1])
        return wire.start_scatter(whole, tokens)().flatten(0, -2).detach()

    def finish(self, y: Tensor) -> Tensor:
        y = super().finish(y)
        return linear_maps.reduce(y, self.tp) if self.style == "row" and not self.tokens else y

    def weight(self, weight: Weight) -> tuple[Operand, Tensor | None]:
        source = source_of(weight)
        amax, amax_t = source.amaxes
        if amax is None and amax_t is None:
            ((amax, amax_t),) = weight_amaxes([weight], [self.plan])
        parcel = Parcel(weight.values, self.stored, self.plan.forward.b, weight.bins[1], amax)
        whole = parcel.start_gather()() if source.rows is None else parcel.unpack(source.rows)
        return whole, amax_t

    def weight_t(self, weight: Weight, grad: Tensor) -> Callable[[], Operand]:
        return _transposed(weight, self.stored, self.plan, weight.casts.amax).start_gather(grad)

    def input_t(self, saved: Operand, grad: Tensor, shared: Table | None) -> Operand:
        if self.style != "column" or self.tokens is None:
            return saved
        if saved.scale is not None:
            spec, later = self.plan.forward.a, self.plan.grad_weight.b
            is_recast = spec and later and not same_blocks(spec, later)
            return laid_out(saved, later) if is_recast else saved
        # Forward saved only this rank's tokens. Layers that share them gather them once.
        if "whole" not in (notes := notes_on(saved.data, shared)):
            notes["whole"] = Parcel(saved.data, self.tokens, None).start_gather(grad)().data
        x = notes["whole"].flatten(0, -2)
        return prepare(x, None, self.plan.grad_weight.b).transposed or Operand(x.mT)

    def cast_grad(self, grad: Tensor, for_x: bool, for_weight: bool, bins: Tensor | None) -> Casts:
        if not (tokens := self._scatters):
            return super().cast_grad(grad, for_x, for_weight, bins)
        spec, later = self.grad_specs(for_x, for_weight)
        shard = grad.reshape(self.out_shape)
        if spec and travels_in_fp8(spec) and (not for_weight or can_recast(spec, later)):
            whole, amax = gather_tokens(shard, tokens, spec, bins)
            return Casts(whole, transpose(whole, spec, later) if later else None, amax)
        grad = wire.gather(shard, tokens).flatten(0, -2)
        straight, transposed, amax = super().cast_grad(grad, for_x, for_weight, bins)
        return Casts(straight or Operand(grad), transposed or Operand(grad.mT), amax)

    @property
    def casts_grad_alone(self) -> bool:
        specs = self.grad_specs(True, True)
        return not self._scatters and not any(self.whole_amax("grad", spec) for spec in specs)

    def reduce_grad(self, grad_weight: Tensor) -> Callable[[], Tensor]:
        return wire.start_scatter(grad_weight, self.stored)

    def whole_amax(self, name: str, *specs: OperandSpec | None) -> WholeAmax:
        parts = {"row": ("x", "weight"), "column": ("weight", "grad")}.get(self.style, ())
        is_part = self.tp.size > 1 and name in parts
        wanted = [spec for spec in specs if spec is not None]
        if not is_part or not wanted or not all(map(_depends_on_whole, wanted)):
            return None
        return lambda x: agree([ops.amax(x, list(blocks.TENSOR), wanted[0].triton)], self.tp)[0]


@dataclass(frozen=True, kw_only=True)
class _StoredMeshRoute(StoredRoute, MeshRoute):
    """Shards that exist only in FP8 are gathered as they are, for forward and for backward."""

    def fetch(self, weight: Weight, earlier: Tensor | None) -> Callable[[], Operand]:
        parcel = _as_stored(super().fetch(weight, None)(), self.cast, self.stored)
        rows = source_of(weight).rows if earlier is None else None
        return parcel.start_gather(earlier) if rows is None else lambda: parcel.unpack(rows)


@dataclass(frozen=True, kw_only=True)
class _OverlapRoute(OverlapRoute, MeshRoute):
    pass


@dataclass(frozen=True, kw_only=True)
class _StoredOverlapRoute(OverlapRoute, _StoredMeshRoute):
    pass


# By whether the weight exists only in FP8, and whether the layer overlaps.
_ROUTES: dict[tuple[bool, bool], type[MeshRoute]] = {
    (False, False): MeshRoute,
    (True, False): _StoredMeshRoute,
    (False, True): _OverlapRoute,
    (True, True): _StoredOverlapRoute,
}


def _as_stored(shard: Operand, cast: Cast, sharding: Sharding) -> Parcel:
    spec = OperandSpec(cast, stored=True, vendor=False, triton=False)
    return Parcel(shard.data, sharding, spec, scale=shard.scale)


def _transposed(weight: Weight, stored: Sharding, plan: Plan, amax: Tensor | None = None) -> Parcel:
    sharding = dataclasses.replace(stored, dim=1 - stored.dim)
    return Parcel(weight.values.mT, sharding, plan.grad_input.b, weight.bins[1], amax)


def _depends_on_whole(spec: OperandSpec) -> bool:
    """With powers of two, a part's own scale gives the same values, but for less underflow."""
    return spec.cast.block == blocks.TENSOR and not spec.cast.power_of_two


def weight_amaxes(weights: Sequence[Weight], plans: Sequence[Plan]) -> list[Amaxes]:
    """For each weight, the amaxes that ranks share. All take one all-reduce for each mesh axis."""
    sources = [source_of(weight) for weight in weights]
    mirrored = [same_blocks(plan.forward.b, plan.grad_input.b) for plan in plans]
    parcels: dict[tuple[int, str], Parcel] = {}
    for i, (weight, source, plan) in enumerate(zip(weights, sources, plans, strict=True)):
        parcels[i, "W"] = Parcel(weight.values, source.sharding, plan.forward.b, weight.bins[1])
        if not mirrored[i]:
            parcels[i, "W.mT"] = _transposed(weight, source.sharding, plan)
    parcels = {key: parcel for key, parcel in parcels.items() if parcel.shares_scales}

    kinds = {parcel.coarse and parcel.cast.dtype for parcel in parcels.values()}
    coarse = next(iter(parcels.values())).coarse if len(kinds) == 1 else None
    partial = [parcel.partial_amax() for parcel in parcels.values()]
    amaxes = dict(zip(parcels, agree(partial, sources[0].fsdp, coarse), strict=True))
    parts = [
        (i, name)
        for (i, name), parcel in parcels.items()
        if sources[i].style and parcel.spec and _depends_on_whole(parcel.spec)
    ]
    amaxes |= zip(parts, agree([amaxes[key] for key in parts], sources[0].tp), strict=True)
    amaxes |= {(i, "W.mT"): amax.mT for (i, _), amax in amaxes.items() if mirrored[i]}
    return [(amaxes.get((i, "W")), amaxes.get((i, "W.mT"))) for i in range(len(weights))]
