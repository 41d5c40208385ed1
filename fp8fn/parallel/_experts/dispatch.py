"""Tokens to the ranks of their experts, and back. Each direction is the other's backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.custom_vjp import custom_vjp, without_gradient
from fp8fn._checks import check_source
from fp8fn._internals import in_graph, promise
from fp8fn._layers.grouped.mlp import check_routing
from fp8fn._layers.plan import RecipeConstants
from fp8fn._layers.route import autocast_dtype
from fp8fn._quantized import Quantized
from fp8fn._recipe import Recipe, from_constants, quantizes, resolve, to_constants
from fp8fn.kernels import blocks, layouts, ops
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.specs import OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.grouped.groups import Groups, groups_of_experts, sum_rows
from fp8fn.kernels.targets import target_of
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, axis_of, span


class Itinerary(NamedTuple):
    """The way of T tokens, each as k rows, of which R arrive here.

    Attributes:
        sent, received: the rows that go to each rank, and that come from each.
        leaving: [T k], the row that leaves in each place of the message.
        places: [T, k], the inverse of that.
        order, arrivals: [R], the same two for sorting the rows that arrive, if they are sorted.
    """

    axis: Axis
    recipe: RecipeConstants
    sent: Sequence[int]
    received: Sequence[int]
    leaving: Tensor
    places: Tensor
    order: Tensor | None = None
    arrivals: Tensor | None = None


class Routing(NamedTuple):
    """What `dispatch` says of the R rows that it gave.

    Attributes:
        sizes: the rows of each of this rank's experts, for `grouped_linear`.
        experts, weights: [R, 1], each row's expert on this rank and its weight, for `expert_mlp`.
        itinerary: the way back, for `combine`.
    """

    sizes: Tensor
    experts: Tensor
    weights: Tensor
    itinerary: Itinerary


def dispatch(
    x: Tensor,
    experts: Tensor,
    axis: DeviceMesh,
    *,
    num_experts: int,
    weights: Tensor | None = None,
    recipe: str | Recipe = "rowwise",
) -> tuple[Tensor | Quantized, Routing]:
    """The rows that all ranks have for this rank's experts, sorted by expert. None is dropped.

    Each token of x [T, H] goes to its `experts` [T, k], with its `weights` [T, k], by default 1.
    The experts lie on `axis` as a stack with the spec P(axis) does. Ranks may differ in T.

    A token is cast once, with power-of-two scales of its own, and the rows are `Quantized`. If the
    recipe has a matmul in high precision, they travel so. The host waits once, for the counts.

    Backward: `combine`. It belongs in the body of `shard_map`.
    """
    recipe = resolve(recipe)
    if quantizes(recipe) or not isinstance(x, Tensor):
        check_source("dispatch", "x", x)
    if x.ndim != 2:
        raise ValueError(f"dispatch: x must be [T, H], not {list(x.shape)}. Flatten the tokens.")
    if not isinstance(num_experts, (int, torch.SymInt)) or num_experts < 1:
        raise ValueError(f"dispatch: num_experts must be a positive integer, not {num_experts!r}.")
    if weights is None and isinstance(experts, Tensor):
        weights = torch.ones_like(experts, dtype=x.dtype)
    check_routing("dispatch", x, experts, weights)
    assert weights is not None
    return send_tokens(x, experts, weights, axis_of("dispatch", axis), num_experts, recipe, True)


def combine(y: Tensor, routing: Routing) -> Tensor:
    """For each of this rank's tokens, the sum of its rows of y [R, N] on all ranks: [T, N].

    The rows travel in the dtype of `y`, and are summed in fp32. Multiply them by `routing.weights`
    first, as `expert_mlp` does. Backward: `dispatch`, in FP8.
    """
    if not isinstance(routing, Routing):
        raise TypeError(
            f"combine: routing must come from dispatch, not be {type(routing).__name__}."
        )
    if not isinstance(y, Tensor) or y.ndim != 2:
        raise TypeError("combine: y must be a tensor [R, N] in high precision.")
    # A graph does not know R, and must not branch on it.
    if not torch.compiler.is_compiling() and len(y) != len(routing.experts):
        raise ValueError(f"combine: dispatch gave {len(routing.experts)} rows, but y has {len(y)}.")
    return _combine(y, routing.itinerary)


def send_tokens(
    x: Tensor, experts: Tensor, weights: Tensor, axis: Axis, number: int, recipe: Recipe, sort: bool
) -> tuple[Tensor | Quantized, Routing]:
    """`dispatch`. Without `sort`, which `expert_mlp` does not need, rows stay as they arrive."""
    leaving, places, counts, totals = _count(experts, number, axis)
    sent, received = _splits(totals, experts.numel(), number, axis)
    own = span(number, axis.size, axis.rank)[1]
    sizes, ids, order, arrivals = _arrivals(counts, sum(received), own, sort)
    way = Itinerary(axis, to_constants(recipe), sent, received, leaving, places, order, arrivals)
    rows, shares, data, scale = _dispatch(x, weights, way)
    if data is None or scale is None:
        return rows, Routing(sizes, ids, shares, way)
    return Quantized(data, scale, rows, _block(recipe.forward), True), Routing(
        sizes, ids, shares, way
    )


@in_graph
def _count(experts: Tensor, number: int, axis: Axis) -> tuple[Tensor, ...]:
    """`leaving` and `places`, each rank's rows for each expert here, and the sent and received."""

    def run(experts: Tensor) -> tuple[Tensor, ...]:
        groups = Groups(*groups_of_experts(experts.flatten(), int(number), False))
        each, ones = span(number, axis.size, 0)[1], [1] * axis.size
        mine = blocks.pad_to(groups.sizes, [axis.size * each]).view(axis.size, each)
        theirs = wire.start_uneven(mine, axis, ones, ones)()
        totals = torch.stack([mine.sum(1), theirs.sum(1)])
        return groups.sources, groups.places.view(experts.shape).clone(), theirs.clone(), totals

    return without_gradient(run, experts)


def _splits(totals: Tensor, rows: int, number: int, axis: Axis) -> tuple[list[int], list[int]]:
    """The one wait for the device. Meta tensors have no counts, and are taken to be balanced."""
    if totals.is_meta or axis.size == 1:
        sent = [rows * span(number, axis.size, r)[1] // number for r in range(axis.size)]
        received = [sent[axis.rank]] * axis.size
    else:
        sent, received = totals.cpu().tolist()  # a graph reads each number on its own
    # What stays here is the rest, so that a compiler knows the sum.
    sent[axis.rank] = received[axis.rank] = rows - (sum(sent) - sent[axis.rank])
    for count in sent + received:
        promise(count >= 0)
    return sent, received


@in_graph
def _arrivals(counts: Tensor, rows: int, own: int, sort: bool) -> tuple[Any, ...]:
    """`Routing.sizes` and `Routing.experts`, and `Itinerary.order` and `Itinerary.arrivals`."""

    def run(counts: Tensor) -> tuple[Any, ...]:
        sizes, index = counts.sum(0)[:own].clone(), torch.arange(rows, device=counts.device)
        ids = torch.searchsorted(counts.flatten().cumsum(0), index, right=True) % counts.shape[1]
        if not sort:
            return sizes, ids.unsqueeze(1).clone(), None, None
        *_, order, arrivals = groups_of_experts(ids, int(own), False)
        return sizes, ids.unsqueeze(1).index_select(0, order), order, arrivals

    return without_gradient(run, counts)


def _block(pair: Any) -> blocks.Block:
    """That of a matmul's first operand if it lies within a token, and else the whole token."""
    return pair[0] if pair[0] is not None and pair[0][0] == 1 else blocks.ROW


def _casts(constants: RecipeConstants) -> tuple[Cast | None, Cast | None]:
    """How tokens and their gradients travel."""
    recipe = from_constants(constants)
    if not (recipe.forward and recipe.grad_input and recipe.grad_weight):
        return None, None
    tokens = Cast(recipe.input_dtype, _block(recipe.forward), True)
    return tokens, Cast(recipe.grad_dtype, _block(recipe.grad_input), True)


def _start_out(x: Tensor, way: Itinerary, k: int) -> wire.Transfer:
    """Send row i // k of `x` as row i."""
    rows = wire.sendable(x).index_select(0, way.leaving // k)
    return wire.start_uneven(rows, way.axis, way.sent, way.received)


def _arrived(pending: wire.Transfer, way: Itinerary) -> Tensor:
    return pending() if way.order is None else pending().index_select(0, way.order)


def _out(x: Tensor, way: Itinerary, cast: Cast | None) -> tuple[Tensor, Tensor | None]:
    """The rows that arrive, and their scales if they are cast."""
    k = max(way.places.shape[1], 1)
    if cast is None:
        return _arrived(_start_out(x, way, k), way), None
    spec = OperandSpec(cast, stored=True, vendor=False, triton=target_of(x.device).triton)
    operand: Any = prepare(x, spec, None, fuse=False).straight
    pending = [
        _start_out(part, way, k) for part in (operand.data, layouts.exponents(operand.scale))
    ]
    data, exponents = (_arrived(part, way) for part in pending)
    return data.view(cast.dtype), layouts.powers(exponents)


def _back(y: Tensor, way: Itinerary) -> Tensor:
    """The rows in the order in which they left."""
    # gloo's thread may hold what it sent a while longer, and must not hold the graph with it.
    y = y.detach() if way.arrivals is None else y.index_select(0, way.arrivals)
    return wire.start_uneven(y, way.axis, way.received, way.sent)()


def _summed(y: Tensor, way: Itinerary, dtype: torch.dtype) -> Tensor:
    return sum_rows(_back(y, way), way.places, None, dtype, target_of(y.device).plain_triton)


def _dispatch_forward(dtypes: Any, wanted: Any, x: Tensor, weights: Tensor, way: Itinerary) -> Any:
    cast, _ = _casts(way.recipe)
    pending = _start_out(weights.reshape(-1, 1), way, 1)
    rows, scale = _out(x if cast else x.to(dtypes[1]), way, cast)
    shares, residuals = _arrived(pending, way).detach(), {"way": way}
    if cast is None:
        return ((rows.detach(), shares), (None, None)), residuals
    carrier = x.new_zeros((), dtype=dtypes[1]).expand(rows.shape)
    return ((carrier, shares), (rows.detach(), scale)), residuals


def _dispatch_backward(dtypes: Any, wanted: Any, grads: Any, way: Itinerary) -> Any:
    grad_x, grad_weights = None, None
    if wanted[0] and grads[0] is not None:
        grad_x = _summed(grads[0], way, dtypes[0])
    if wanted[1] and grads[1] is not None:
        terms = _back(grads[1], way).index_select(0, way.places.flatten())
        grad_weights = terms.view(way.places.shape)
    return grad_x, grad_weights


def _combine_backward(static: None, wanted: Any, grad: Tensor, way: Itinerary) -> Any:
    _, cast = _casts(way.recipe)
    rows, scale = _out(grad, way, cast)
    if cast is None or scale is None:
        return (rows.detach(),)
    return (ops.decode(rows, scale, list(cast.block), grad.dtype),)


_outward = custom_vjp(_dispatch_forward, _dispatch_backward, has_aux=True)
_homeward = custom_vjp(
    lambda _, wanted, y, way: (_summed(y, way, y.dtype), {"way": way}), _combine_backward
)


@in_graph
def _dispatch(x: Tensor, weights: Tensor, way: Itinerary) -> tuple[Any, ...]:
    results, fp8 = _outward((x.dtype, autocast_dtype(x) or x.dtype), x, weights, way)
    return *results, *fp8


@in_graph
def _combine(y: Tensor, way: Itinerary) -> Tensor:
    return _homeward(None, y, way)
