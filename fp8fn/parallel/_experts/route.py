"""The route of a stack of weights that FSDP shards. It is gathered in FP8 for each direction."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fp8fn._layers.grouped.route import Fetch, GroupedRoute, matrices_of
from fp8fn._layers.weights import Stored, Weight
from fp8fn.kernels.cast.specs import OperandSpec
from fp8fn.kernels.grouped.cast import Matrices
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, Sharding
from fp8fn.parallel._comm.parcels import Parcel, agree


class ShardedStack(NamedTuple):
    """The source of a stack [E, N, K] whose `dim`, of `size` in all, is sharded over `fsdp`."""

    fsdp: Axis
    dim: int
    size: int
    storage: Stored | None = None

    def route(self, route: GroupedRoute) -> GroupedRoute:
        return _MeshRoute(route.plan, route.dtype, Sharding(self.fsdp, self.dim, self.size))


@dataclass(frozen=True)
class _MeshRoute(GroupedRoute):
    stored: Sharding

    def weight(self, weight: Weight, earlier: Tensor | None = None) -> Fetch:
        if (shard := matrices_of(weight)).scale is not None:
            return self._as_stored(shard, weight, earlier)
        values, sharding, spec = weight.values, self.stored, self.weight_spec(earlier)
        if earlier is not None:
            values, sharding = values.mT, dataclasses.replace(sharding, dim=-sharding.dim % 3)
        if spec is None:
            wait = Parcel(values.to(self.dtype), sharding, None).start_gather(earlier)
            return lambda: (wait(), None)

        cast = dataclasses.replace(spec.cast, block=(1, *spec.cast.block))
        parcel, amax = Parcel(values, sharding, dataclasses.replace(spec, cast=cast)), None
        if (bins := weight.bins[1]) is not None:
            own = bins.narrow(0, sharding.start, sharding.length) if sharding.dim == 0 else bins
            parcel = dataclasses.replace(parcel, bins=own[:, None, None])
        parcel = parcel.agreed()
        if bins is not None and earlier is None:  # each rank observes the weights that it uses
            amax = parcel.amax
            amax = agree([parcel.partial_amax()], sharding.axis)[0] if amax is None else amax
        wait = parcel.start_gather(earlier)
        return lambda: (wait(), None if amax is None else amax.flatten())

    def _as_stored(self, shard: Matrices, weight: Weight, earlier: Tensor | None) -> Fetch:
        source: object = weight.source
        assert isinstance(source, ShardedStack)
        assert source.storage is not None
        spec = OperandSpec(source.storage.read(weight)[1], stored=True, vendor=False, triton=False)
        wait = Parcel(shard.data, self.stored, spec, scale=shard.scale).start_gather(earlier)
        return lambda: self.operand(Matrices(*wait()[:2], shard.block), None, earlier)

    def reduce_grad(self, grad_weight: Tensor) -> Callable[[], Tensor]:
        return wire.start_scatter(grad_weight, self.stored)
