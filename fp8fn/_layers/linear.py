"""A linear layer with its three matmuls in FP8."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn._internals import in_graph, is_batched, is_tracked, version
from fp8fn._layers import siblings
from fp8fn._layers.grouped.linear import as_stack, stacked_linear
from fp8fn._layers.input import Input
from fp8fn._layers.memo import Memo, notes_on, stamp, table
from fp8fn._layers.route import autocast_dtype
from fp8fn._layers.siblings import Routes, Weights
from fp8fn._layers.weights import Weight, as_weight, check_layer, linear_bins
from fp8fn._quantized import Quantized
from fp8fn._recipe import Recipe, resolve
from fp8fn._state import ScaleState
from fp8fn.kernels.cast.specs import Casts


def linear(
    x: Tensor,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    recipe: str | Recipe = "rowwise",
    state: Mapping[str, ScaleState] | None = None,
) -> Tensor:
    """`F.linear` in FP8: x [..., K] and weight [N, K] give [..., N], for any sizes.

    The result has the dtype of `x`, or autocast's. `weight` may have another, as fp32 master
    weights do. The bias is added to that result. A delayed recipe needs `state`, from
    `init_linear_state`; the gradient with respect to it is what `update_state` takes.

    A `Quantized` weight is used as it is, and no copy in high precision is kept. Backward casts its
    values again, unless it has one scale or square blocks. So does forward on a GPU that has no
    GEMM for its blocks beside the recipe's.

    Backward: each gradient that is asked for is one FP8 matmul, with operands cast for that
    direction from high precision. `x` is kept in FP8, and only if the weight's gradient is needed.

    >>> import torch
    >>> linear(torch.ones(3, 10), torch.ones(2, 10), recipe="blockwise")[0]
    tensor([10., 10.])
    """
    recipe = resolve(recipe)
    bins = linear_bins("linear", "state", recipe, state)
    return apply_linear(x, as_weight("linear", "weight", weight, recipe, bins), bias)


def apply_linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    memo: Memo | None = None,
    followers: Sequence[Weight] = (),
    casts: Casts | None = None,
) -> Tensor:
    """`linear`, on one device or on a mesh.

    Calls in a row with the same `x` and `memo` cast `x` once, with the first one's state.
    `followers` are the layers that are about to be called on `x`. Where it pays they run now, and
    their results wait in `memo`. With `casts`, which `gather_input` made, `x` is not read.
    """
    check_layer("linear", x, weight, bias)
    if weight.quantizes:
        y = _linear(x, weight, memo, followers, casts)
    elif weight.source is not None:
        y = _linear(x.to(autocast_dtype(x) or x.dtype), weight, None, (), casts)
    elif autocast_dtype(x):
        return F.linear(x, weight.values, bias)
    else:
        return F.linear(x, weight.values.to(x.dtype), None if bias is None else bias.to(x.dtype))
    return y if bias is None else y + bias.to(y.dtype)


@in_graph
def _linear(
    x: Tensor, weight: Weight, memo: Memo | None, followers: Weights, casts: Casts | None
) -> Tensor:
    if weight.source is None and not weight.casts.straight and is_batched(weight.values):
        stack = x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])
        return stacked_linear(stack, as_stack(weight)).view(*x.shape[:-1], weight.values.shape[0])
    notes = notes_on(x, table(memo, "input"), alone=True)
    if "results" in notes and (waiting := notes["results"].get(_identity(weight))):
        route, y = waiting.pop(0)
        return route.finish(y)

    route, bound = weight.bind(x, gathered=bool(casts))
    rows, plan = Input.of(x, route, weight.bins[0], memo, casts), route.plan
    keep = is_tracked(weight.values)
    key = (plan.recipe, plan.forward.a, plan.grad_weight.b, keep, rows.normed is None)
    if cached := notes.get(key):
        made, bins = cached
        rows = rows._replace(casts=made, bins=bins)

    routes, weights = [route], [bound]
    if followers and plan.target.triton and memo and version(x) is not None:
        others, also = zip(*(one.bind(x, gathered=bool(casts)) for one in followers), strict=True)
        alike = all(is_tracked(one.values) == keep for one in followers)
        if alike and siblings.can_run_together(rows.values, [route, *others]):
            routes, weights = [route, *others], [bound, *also]

    (y, *ahead), made = matmuls((routes, len(routes) > 1), rows, weights)
    notes[key] = made, rows.bins
    if ahead:
        results = notes["results"] = {}
        for follower, *result in zip(followers, routes[1:], ahead, strict=True):
            results.setdefault(_identity(follower), []).append(result)
    return route.finish(y)


def _identity(weight: Weight) -> Hashable:
    """What tells a follower from other layers. Layers with one identity have one result."""
    data, scale, _ = weight.casts.straight or (None, None, None)
    return stamp(weight.values, *weight.bins, data, scale), str(weight.recipe)


_Static = tuple[Routes, bool]  # and whether they run together


def _forward(static: _Static, wanted: Any, x: Input, weights: Weights) -> Any:
    # A caller may view a result in any way, or change it.
    ys, casts, residuals = siblings.forward_from(*static, x, weights, wanted, copy=True)
    return (ys, casts), residuals


def _backward(
    static: _Static, wanted: Any, grads: Sequence[Any], x: Input, weights: Weights
) -> Any:
    (routes, together), (of_x, of_weights) = static, wanted
    earlier = next(grad for grad in grads if grad is not None)
    input_t = x.transposed(routes[0], earlier) if any(w.values for w in of_weights) else None
    join = siblings.join_for(routes, together, of_x.values, of_weights)
    grad_x, grad_weights = siblings.backward(
        routes, join, grads, input_t, x.amax, weights, of_x.values, of_weights
    )
    return Input(grad_x), grad_weights


matmuls = custom_vjp(_forward, _backward, has_aux=True)
