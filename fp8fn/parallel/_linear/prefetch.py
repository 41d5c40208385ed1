"""Communication for many weights at once: their amaxes, and the gather of a block's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8fn._autodiff.custom_vjp import without_gradient
from fp8fn._internals import in_graph
from fp8fn._layers.plan import plan_for
from fp8fn._layers.weights import Weight
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.parcels import Parcel
from fp8fn.parallel._linear.route import Amaxes, source_of, weight_amaxes


@in_graph
def find_amaxes(weights: Sequence[Weight]) -> list[Amaxes]:
    """`Sharded.amaxes` for each of these sharded weights."""
    plans = [plan_for(weight.recipe, weight.values) for weight in weights]
    return without_gradient(weight_amaxes, list(weights), plans)


@in_graph
def start_gather(weights: Sequence[Weight], earlier: Tensor | None) -> Tensor:
    """Start one gather of all these weights, once `earlier` exists. It is for `finish_gather`."""

    def run(weights: Sequence[Weight], earlier: Tensor | None) -> Tensor:
        packed = [part for weight in weights for part in _parcel(weight).pack(earlier)]
        return wire.start_stack(torch.cat(packed), source_of(weights[0]).fsdp)

    return without_gradient(run, list(weights), earlier)


@in_graph
def finish_gather(
    pending: Tensor, weights: Sequence[Weight], following: Tensor | None
) -> tuple[Tensor, ...]:
    """`Sharded.rows` for each weight, once the `following` gather has been started."""

    def run(pending: Tensor, following: Tensor | None) -> Tensor:
        return wire.not_before(wire.wait(pending, source_of(weights[0]).fsdp), following)

    rows = without_gradient(run, pending, following)
    return rows.split([_parcel(weight).nbytes for weight in weights], dim=1)


def _parcel(weight: Weight) -> Parcel:
    return source_of(weight).parcel(weight, plan_for(weight.recipe, weight.values).forward.b)
