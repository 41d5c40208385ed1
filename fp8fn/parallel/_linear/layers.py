"""Linear layers for the body of `shard_map`. They reuse `linear`, by another route."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.enclosing import is_recomputing
from fp8fn._autodiff.functions import PerExample, mark_constant
from fp8fn._internals import in_graph, is_tracked
from fp8fn._layers.linear import add_bias, check_layer, linear_bins, routed_linear
from fp8fn._layers.mlp import routed_mlp
from fp8fn._layers.parts import Bins, Layer, autocast_dtype
from fp8fn._layers.plan import Plan
from fp8fn._layers.route import Ready
from fp8fn._layers.weights import plan_for
from fp8fn._recipe import Recipe, quantizes, resolve, to_constants
from fp8fn._state import ScaleState
from fp8fn.kernels.cast.recast import transpose
from fp8fn.parallel._comm.linear_maps import Carry, Gather, Reduce, Scatter, find_cut
from fp8fn.parallel._comm.mesh import ALONE, Axis, AxisConstants, Cut, axis_of, resized
from fp8fn.parallel._linear.route import MeshRoute, can_recast, gather_tokens, travels_in_fp8

# Where a weight is, as plain constants: the axis that stores it in pieces, with their dim and its
# whole size; then the axis that multiplies in parallel, and the style.
Place = tuple[AxisConstants, int, int, AxisConstants, str]

# A layer as tensors and plain constants: its weight's piece, its bins, what is `Ready`, its recipe,
# its place, and whether its result is scattered.
Placed = tuple[Tensor, Bins, Sequence[Tensor | None], tuple[Any, ...], Place, bool]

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
    _check_layer("column_linear", x, weight, bias, recipe)
    bins, constants = linear_bins("column_linear", "state", recipe, state), to_constants(recipe)
    casts: Sequence[Tensor | None] = ()
    if sequence_parallel:
        x, *casts = gather_input(x, bins[0], [weight], constants, tp, size)  # type: ignore[assignment]
    place = (ALONE, 0, weight.shape[0], tp, "column")
    return add_bias(mesh_linear(x, (weight, bins, (), constants, place, False), None, casts), bias)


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
    _check_layer("row_linear", x, weight, bias, recipe)
    bins = linear_bins("row_linear", "state", recipe, state)
    place = (ALONE, 0, weight.shape[0], tp, "row")
    y = mesh_linear(x, (weight, bins, (), to_constants(recipe), place, sequence_parallel), None)
    return add_bias(y, bias)


def _check_layer(where: str, x: Tensor, weight: Tensor, bias: Any, recipe: Recipe) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"{where}: weight must be a tensor, not {type(weight).__name__}.")
    check_layer(where, x, weight, bias, recipe)


def route_at(place: Place, tokens: Cut | None = None, batch: Sequence[int] = ()) -> MeshRoute:
    axis, dim, size, tp, style = place
    return MeshRoute(Cut(Axis(*axis), dim, size), Axis(*tp), style, tokens, tuple(batch))


@in_graph
def mesh_linear(
    x: Tensor,
    placed: Placed,
    scope: Tensor | None,
    casts: Sequence[Tensor | None] = (),
    name: str = "",
    followers: Sequence[tuple[str, Placed]] = (),
) -> Tensor:
    """A layer without its bias. `casts` are what was gathered of `x` beforehand.

    `name` and `followers` are those of `routed_linear`.
    """
    layer, shape = _layer(placed, x.shape, bool(casts))
    if not quantizes(layer.plan.recipe):
        x, scope = x.to(autocast_dtype(x) or x.dtype), None
    others = ((key, _layer(one, x.shape, bool(casts))[0]) for key, one in followers)
    return _summed(routed_linear(x, layer, scope, casts, name, others).view(shape), placed)


@in_graph
def mesh_mlp(
    x: Tensor, gate: Placed, up: Placed, down: Placed, casts: Sequence[Tensor | None]
) -> Tensor:
    """`gated_mlp`, likewise."""
    (first, hidden), (second, _) = (_layer(layer, x.shape, bool(casts)) for layer in (gate, up))
    last, shape = _layer(down, hidden, False)
    return _summed(routed_mlp(x, first, second, last, casts).view(shape), down)


def _layer(placed: Placed, x_shape: Sequence[int], gathered: bool) -> tuple[Layer, list[int]]:
    """The layer for an input of this shape, and the shape of its result."""
    weight, bins, given, recipe, place, scatter = placed
    route, ready, shape = route_at(place), Ready(*given), list(x_shape[:-1])
    features, width = resized(weight.shape, route.stored.dim, route.stored.size)
    if list(x_shape[-1:]) != [width]:
        raise ValueError(
            f"linear: this rank multiplies by a weight of {[features, width]}, but x is "
            f"{list(x_shape)}. Only a row layer takes the result of a column layer."
        )
    if is_recomputing():  # gather anew, or the first run's bytes would be kept until now
        ready = ready._replace(data=None)
    if scatter or gathered:
        if not shape:
            raise ValueError(f"a sequence-parallel layer needs tokens, but x is {list(x_shape)}.")
        tokens = Cut(route.tp, len(shape) - 1, shape[-1])
        route = route_at(place, tokens, shape[:-1])
        shape[-1] = tokens.length if scatter else tokens.size
    return Layer(plan_for(recipe, weight), route, weight, bins, ready), [*shape, features]


def _summed(y: Tensor, placed: Placed) -> Tensor:
    *_, (_, _, _, tp, style), scatter = placed
    return Reduce(Axis(*tp))(y) if style == "row" and not scatter else y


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
        mark_constant(ctx, output[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        needed = grad is not None and ctx.needs_input_grad[1]
        return None, Scatter(ctx.cut)(grad) if needed else None, None  # type: ignore[arg-type]
