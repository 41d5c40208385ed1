"""Forward and backward of the layers that multiply one input: one, or q, k and v, or gate and up.

On a GPU they run `together`, and their casts share launches. In each direction where no scale would
span two of them, they also share one GEMM. Otherwise each follows its own route.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._layers.plan import observe
from fp8fn._layers.route import Route
from fp8fn._layers.weights import Weight
from fp8fn.kernels.cast.prepare import by_triton, prepare_by_triton
from fp8fn.kernels.cast.specs import Casts, Join, Operand
from fp8fn.kernels.gemm import matmul

Routes = Sequence[Route]
Weights = Sequence[Weight]


def can_run_together(x: Tensor, routes: Routes) -> bool:
    """Whether the layers can share launches on the matrix `x`."""
    first, plan = routes[0], routes[0].plan
    return (
        all(route.plan is plan and route.weight_dtype == first.weight_dtype for route in routes)
        and all(product.gemm for product in (plan.forward, plan.grad_input))
        and by_triton(x, *plan.operands)
        and all(_features(routes))
        and first.casts_grad_alone
    )


def forward(
    routes: Routes, together: bool, x: Operand, weights: Weights, keep: bool, *, copy: bool = False
) -> tuple[Sequence[Tensor], Weights]:
    """Each layer's result and `Weight.residual`. With `copy`, none is a view of a joint result."""
    plan = routes[0].plan
    joined = together and plan.forward.can_join("n", _features(routes))
    if together:
        operands, amaxes = _weights(routes, weights, joined)
        ys = [route.output(x, operand) for route, operand in zip(routes, operands, strict=False)]
    else:
        ys, amaxes = [], []
        for route, weight in zip(routes, weights, strict=True):
            operand, amax = route.weight(weight)
            ys.append(route.output(x, operand))
            amaxes.append(amax)
    if joined:
        ys = list(ys[0].split(_features(routes), 1))
        ys = [y.clone(memory_format=torch.contiguous_format) for y in ys] if copy else ys
    return ys, [weight.residual(amax, keep) for weight, amax in zip(weights, amaxes, strict=True)]


def join_for(routes: Routes, together: bool, for_x: bool, wanted: Weights) -> Join | None:
    """How the results' gradients are cast as one, or None if each is cast alone."""
    plan, for_weights = routes[0].plan, {weight.values for weight in wanted}
    if not together or len(for_weights) > 1 or not (for_x or any(for_weights)):
        return None
    straight = for_x and plan.grad_input.can_join("k", _features(routes))
    return Join(1, straight, any(for_weights) and plan.grad_weight.can_join("m", _features(routes)))


def backward(
    routes: Routes,
    join: Join | None,
    grads: Sequence[Any],
    input_t: Operand | None,
    x_amax: Tensor | None,
    weights: Weights,
    for_x: bool,
    wanted: Weights,
    casts: Sequence[Casts] = (),
) -> tuple[Any, Weights]:
    """The input's gradient, and each weight's with its observations.

    With `casts`, which are made as `join` says, `grads` only order a compiled graph.
    """
    if join and all(grad is not None for grad in grads):
        found = _joined(routes, join, grads, input_t, weights, for_x, casts)
    else:
        found = []
        layers = itertools.zip_longest(routes, grads, weights, wanted, casts)
        for route, grad, weight, asked, cast in layers:
            if grad is None:  # its result was not used
                found.append((None, None, None))
                continue
            weight_t = route.weight_t(weight, grad) if for_x else None
            x_t = input_t if asked.values else None
            found.append(route.gradients(grad, weight_t, x_t, weight.bins[2], cast))
    terms, grad_weights, amaxes = zip(*found, strict=True)
    seen = [
        () if grad is None else (x_amax, weight.casts.amax, amax)
        for grad, weight, amax in zip(grads, weights, amaxes, strict=True)
    ]
    observations = observe(routes[0].plan.recipe, seen, [weight.bins for weight in wanted])
    grad_x = functools.reduce(operator.add, [x for x in terms if x is not None]) if for_x else None
    return grad_x, list(map(Weight, grad_weights, observations))


def _joined(
    routes: Routes,
    join: Join,
    grads: Sequence[Tensor],
    input_t: Operand | None,
    weights: Weights,
    for_x: bool,
    casts: Sequence[Any],
) -> list[tuple[Any, Any, Tensor | None]]:
    """`Route.gradients` for all layers at once. A joint term of grad_x goes with the first."""
    first, plan = routes[0], routes[0].plan
    weights_t = _weights_t(routes, weights, join.straight, grads[0]) if for_x else list
    if not casts:
        straight, transposed = first.grad_specs(for_x, bool(input_t))
        bins = [weight.bins[2] for weight in weights]
        casts = prepare_by_triton(grads, straight, transposed, bins, join=join)

    pending: Sequence[Callable[[], Tensor | None]] = [lambda: None] * len(grads)
    if input_t:
        parts = [
            plan.grad_weight(cast.transposed or Operand(grad.mT), input_t, first.weight_dtype)
            for cast, grad in zip(casts[: 1 if join.transposed else None], grads, strict=False)
        ]
        if join.transposed:
            parts = [part.detach() for part in parts[0].split(_features(routes))]
        pending = [route.reduce_grad(part) for route, part in zip(routes, parts, strict=True)]
    pairs: Any = zip(casts, weights_t(), strict=False)
    terms = [plan.grad_input(cast.straight, w, first.input_dtype) for cast, w in pairs]
    grad_weights, amaxes = [wait() for wait in pending], [cast.amax for cast in casts]
    return list(itertools.zip_longest(terms, grad_weights, amaxes))


def _weights(routes: Routes, weights: Weights, joined: bool) -> tuple[Sequence[Any], list[Any]]:
    """The weights' operands, or the one that joins them, and their amaxes."""
    spec, later = routes[0].plan.forward.b, routes[0].plan.grad_input.b
    assert spec is not None
    if _are_fresh(routes, weights):
        values, bins = [w.values for w in weights], [w.bins[1] for w in weights]
        join = Join(0, joined, False)
        casts = prepare_by_triton(values, spec, None, bins, later=later, join=join)
        return [c.straight for c in casts[: 1 if joined else None]], [c.amax for c in casts]
    made = [route.weight(weight) for route, weight in zip(routes, weights, strict=True)]
    operands, amaxes = zip(*made, strict=True)
    return [matmul.join(operands, spec, 0)] if joined else operands, list(amaxes)


def _weights_t(
    routes: Routes, weights: Weights, joined: bool, grad: Tensor
) -> Callable[[], Sequence[Any]]:
    """A function that gives the weights' transposes, or the one that joins them."""
    spec = routes[0].plan.grad_input.b
    assert spec is not None

    def cast() -> Sequence[Any]:
        values, bins = [w.values for w in weights], [w.bins[1] for w in weights]
        amaxes, join = [w.casts.amax for w in weights], Join(0, False, joined)
        casts = prepare_by_triton(values, None, spec, bins, amaxes, join=join, earlier=grad)
        return [c.transposed for c in casts[: 1 if joined else None]]

    if _are_fresh(routes, weights):
        return cast
    started = [route.weight_t(w, grad) for route, w in zip(routes, weights, strict=True)]
    if joined:
        return lambda: [matmul.join([wait() for wait in started], spec, 1)]
    return lambda: [wait() for wait in started]


def _are_fresh(routes: Routes, weights: Weights) -> bool:
    is_cast = any(weight.casts.straight or weight.casts.transposed for weight in weights)
    return not is_cast and all(type(route) is Route for route in routes)


def _features(routes: Routes) -> list[int]:
    return [route.out_shape[-1] for route in routes]
