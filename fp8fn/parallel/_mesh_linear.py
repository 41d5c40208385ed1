"""Linear layers for the body of `shard_map`. They reuse `linear`, by another route."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autograd import PerExample
from fp8fn._internals import in_graph, is_tracked
from fp8fn._linear import (
    Bins,
    add_bias,
    autocast_dtype,
    check_layer,
    linear_bins,
    plan_for,
    routed_linear,
)
from fp8fn._plan import Plan
from fp8fn._recipe import Recipe, quantizes, resolve, to_constants
from fp8fn._replay import is_later_run
from fp8fn._route import NOT_READY, Ready
from fp8fn._state import ScaleState
from fp8fn.kernels.matmul import transpose
from fp8fn.parallel._linear_maps import Carry, Gather, Reduce, Scatter, dim_of, find_cut
from fp8fn.parallel._mesh import ALONE, Axis, AxisConstants, Cut, axis_of, resized
from fp8fn.parallel._mesh_route import MeshRoute, can_recast, gather_tokens, travels_in_fp8

# Where a weight is, as plain constants: the axis that stores it in pieces, with their dim and its
# whole size; then the axis that multiplies in parallel, and the style.
Place = tuple[AxisConstants, int, int, AxisConstants, str]

# An input for the column layers that share it: the tensor that stands for it, and then its casts.
Gathered = tuple[Tensor | None, ...]


def column_linear(
    x: Tensor,
    weight: Tensor,
    axis: DeviceMesh,
    *,
    bias: Tensor | None = None,
    recipe: str | Recipe = "rowwise",
    state: Mapping[str, ScaleState] | None = None,
    sequence_parallel: bool = False,
    size: int | None = None,
) -> Tensor:
    """This rank's output features of `linear`, from its rows of `weight` and `bias`: P(axis).

    With `sequence_parallel`, `x` is this rank's piece along dim -2, and is gathered in FP8. `size`
    is then as for `all_gather`. Backward: the gradient of such an `x` is reduce-scattered.
    Like the collectives, it belongs in the body of `shard_map`.
    """
    recipe, tp = resolve(recipe), axis_of("column_linear", axis)
    check_layer(x, weight, bias, recipe)
    bins, constants = linear_bins("column_linear", "state", recipe, state), to_constants(recipe)
    casts: Sequence[Tensor | None] = ()
    if sequence_parallel:
        x, *casts = gather_input(x, bins[0], [weight], constants, tp, size)  # type: ignore[assignment]
    place = (ALONE, 0, weight.shape[0], tp, "column")
    return add_bias(mesh_linear(x, weight, bins, None, constants, place, casts=casts), bias)


def row_linear(
    x: Tensor,
    weight: Tensor,
    axis: DeviceMesh,
    *,
    bias: Tensor | None = None,
    recipe: str | Recipe = "rowwise",
    state: Mapping[str, ScaleState] | None = None,
    sequence_parallel: bool = False,
) -> Tensor:
    """`linear` summed over `axis`, from this rank's features of `x` and columns of `weight`.

    `bias` is replicated. With `sequence_parallel`, the result is this rank's piece along dim -2,
    and backward gathers its gradient in FP8. It belongs in the body of `shard_map`.
    """
    recipe, tp = resolve(recipe), axis_of("row_linear", axis)
    check_layer(x, weight, bias, recipe)
    bins = linear_bins("row_linear", "state", recipe, state)
    place = (ALONE, 0, weight.shape[0], tp, "row")
    y = mesh_linear(x, weight, bins, None, to_constants(recipe), place, scatter=sequence_parallel)
    return add_bias(y, bias)


def route_at(place: Place, tokens: Cut | None = None, batch: Sequence[int] = ()) -> MeshRoute:
    axis, dim, size, tp, style = place
    return MeshRoute(Cut(Axis(*axis), dim, size), Axis(*tp), style, tokens, tuple(batch))


@in_graph
def mesh_linear(
    x: Tensor,
    weight: Tensor,
    bins: Bins,
    scope: Tensor | None,
    recipe: tuple[Any, ...],
    place: Place,
    ready: Ready = NOT_READY,
    casts: Sequence[Tensor | None] = (),
    scatter: bool = False,
) -> Tensor:
    """A layer without its bias. `ready` and `casts` are what was gathered for it beforehand."""
    plan, route = plan_for(recipe, x), route_at(place)
    features, width = resized(weight.shape, route.stored.dim, route.stored.size)
    if x.ndim < 1 or x.shape[-1] != width:
        raise ValueError(
            f"linear: this rank multiplies by a weight of {[features, width]}, but x is "
            f"{list(x.shape)}. Only a row layer takes the result of a column layer."
        )
    if is_later_run():  # gather anew, or the first run's bytes would be kept until now
        ready = (None, ready[1], ready[2])
    if not quantizes(plan.recipe):
        x, scope = x.to(autocast_dtype(x) or x.dtype), None
    shape = list(x.shape[:-1])
    if scatter or casts:
        tokens = Cut(route.tp, dim_of("a sequence-parallel layer", x, -2), x.shape[-2])
        route = route_at(place, tokens, shape[:-1])
        shape[-1] = tokens.length if scatter else tokens.size
    y = routed_linear(x, weight, bins, scope, plan, route, ready, casts).view(*shape, features)
    return Reduce(route.tp)(y) if route.style == "row" and not scatter else y


@in_graph
def gather_input(
    x: Tensor,
    bins: Tensor | None,
    weights: Sequence[Tensor],
    recipe: tuple[Any, ...],
    axis: AxisConstants,
    size: int | None,
) -> Gathered:
    """All tokens for the column layers that have these `weights`.

    If they travel in FP8, the tensor that stands for them is all NaN, so that misuse shows.
    """
    x, cut = find_cut("a sequence-parallel layer", x, Axis(*axis), -2, size)
    plan = plan_for(recipe, x)
    if plan.forward.a is None or not travels_in_fp8(plan.forward.a):
        return (Gather(cut)(x.to(autocast_dtype(x) or x.dtype)),)
    return _GatherInput.apply((plan, cut, any(map(is_tracked, weights))), x, bins)


class _GatherInput(PerExample):
    @staticmethod
    def forward(static: tuple[Plan, Cut, bool], x: Tensor, bins: Tensor | None) -> Gathered:
        plan, cut, keep = static
        need, later = plan.forward.a, plan.grad_weight.b
        assert need is not None
        whole, amax = gather_tokens(x, cut, need, bins)
        kept: Gathered = (x.detach(), None)
        if later and can_recast(need, later):
            # Never None, even if unused: `remat` runs one traced graph with gradients and without.
            pair = transpose(whole, need, later) if keep else whole
            kept = tuple(t.detach() for t in pair if t is not None)
        return Carry(cut, fill=torch.nan).run(x), *whole, *kept, amax

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Gathered) -> None:
        ctx.cut = inputs[0][1]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t in output[1:] if t is not None))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        needed = grad is not None and ctx.needs_input_grad[1]
        return None, Scatter(ctx.cut)(grad) if needed else None, None  # type: ignore[arg-type]
