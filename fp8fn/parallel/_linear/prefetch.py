"""Communication for many weights at once: their amaxes, and the gather of a block's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.functions import without_gradient
from fp8fn._internals import in_graph
from fp8fn._layers.weights import plan_for
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, AxisConstants
from fp8fn.parallel._comm.parcels import Parcel
from fp8fn.parallel._linear.layers import Place, route_at
from fp8fn.parallel._linear.route import Weight, weight_amaxes

# A weight's piece, its bins, its amax if ranks share it, its recipe as constants, and its place.
Stored = tuple[Tensor, Tensor | None, Tensor | None, tuple[Any, ...], Place]


@in_graph
def find_amaxes(weights: Sequence[Stored]) -> tuple[Tensor | None, ...]:
    """For each weight in turn, the shared amaxes of its casts for forward and for backward."""

    def run(weights: Sequence[Stored]) -> Any:
        described: list[Weight] = []
        for piece, bins, _, recipe, place in weights:
            plan = plan_for(recipe, piece)
            described.append((route_at(place), piece, plan.forward.b, plan.grad_input.b, bins))
        return [amax for pair in weight_amaxes(described) for amax in pair]

    return without_gradient(run, weights)


@in_graph
def start_gather(weights: Sequence[Stored], axis: AxisConstants, earlier: Tensor | None) -> Tensor:
    """Start one gather of all these weights, once `earlier` exists. It is for `finish_gather`."""

    def run(weights: Sequence[Stored], earlier: Tensor | None) -> Any:
        packed = [part for parcel in _parcels(weights) for part in parcel.pack(earlier)]
        return [wire.start_stack(torch.cat(packed), Axis(*axis))]

    return without_gradient(run, weights, earlier)[0]


@in_graph
def finish_gather(
    pending: Tensor, weights: Sequence[Stored], axis: AxisConstants, following: Tensor | None
) -> tuple[Tensor, ...]:
    """For each weight, its bytes from every rank, once the `following` gather has been started."""

    def run(pending: Tensor, following: Tensor | None) -> Any:
        return [wire.not_before(wire.wait(pending, Axis(*axis)), following)]

    (rows,) = without_gradient(run, pending, following)
    return rows.split([parcel.nbytes for parcel in _parcels(weights)], dim=1)


def _parcels(weights: Sequence[Stored]) -> list[Parcel]:
    return [
        Parcel(piece, route_at(place).stored, plan_for(recipe, piece).forward.b, bins, amax)
        for piece, bins, amax, recipe, place in weights
    ]
