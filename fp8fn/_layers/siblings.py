"""Forward and backward of the layers that multiply one input: one, or q, k and v, or gate and up.

On a GPU they run `together`, and their casts share launches. In each direction where no scale would
span two of them, they also share one GEMM. Otherwise each follows its own route.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._layers.input import Input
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
    if together:
        operands, amaxes = _weights(routes, weights)
        ys = _apart(routes, _outputs(routes, operands, x), copy)
    else:
        ys, amaxes = [], []
        for route, weight in zip(routes, weights, strict=True):
            operand, amax = route.weight(weight)
            ys.append(route.output(x, operand))
            amaxes.append(amax)
    return ys, _residuals(weights, amaxes, keep)


def forward_from(
    routes: Routes, together: bool, x: Input, weights: Weights, wanted: Any, *, copy: bool = False
) -> tuple[Sequence[Tensor], Casts, dict[str, Any]]:
    """`forward` from an input that is yet to be cast: the results, its casts and the residuals."""
    (of_x, of_weights), first = wanted, routes[0]
    keep = any(weight.values for weight in of_weights)
    if first.gathers_input:
        operands, amaxes = (_weights if together else _each_weight)(routes, weights)
        multiply = functools.partial(_outputs, routes, operands)
        ys, casts = first.gather_outputs(x.values, x.bins, keep, multiply)
        ys, saved = _apart(routes, ys, copy), _residuals(weights, amaxes, of_x.values)
    else:
        casts = x.cast(first, keep)
        operand = casts.straight or Operand(x.values)
        ys, saved = forward(routes, together, operand, weights, of_x.values, copy=copy)
    return ys, casts, {"x": x.residual(casts, keep), "weights": saved}


def _outputs(routes: Routes, operands: Sequence[Operand], x: Operand) -> list[Tensor]:
    return [route.output(x, operand) for route, operand in zip(routes, operands, strict=False)]


def _apart(routes: Routes, ys: Sequence[Tensor], copy: bool) -> list[Tensor]:
    """Each layer's result, from those or from a joint one."""
    if len(ys) == len(routes):
        return list(ys)
    parts = ys[0].split(_features(routes), 1)
    return [y.clone(memory_format=torch.contiguous_format) if copy else y for y in parts]


def _residuals(weights: Weights, amaxes: Sequence[Tensor | None], keep: bool) -> Weights:
    return [weight.residual(amax, keep) for weight, amax in zip(weights, amaxes, strict=True)]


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
    grad_x, grad_weights = routes[0].collect([x for x in terms if x is not None], grad_weights)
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
    terms = [first.input_term(cast.straight, w) for cast, w in pairs]
    grad_weights, amaxes = [wait() for wait in pending], [cast.amax for cast in casts]
    return list(itertools.zip_longest(terms, grad_weights, amaxes))


def _weights(routes: Routes, weights: Weights) -> tuple[Sequence[Any], list[Any]]:
    """The weights' operands, or the one that joins them, and their amaxes."""
    spec, later = routes[0].plan.forward.b, routes[0].plan.grad_input.b
    assert spec is not None
    joined = routes[0].plan.forward.can_join("n", _features(routes))
    if _are_fresh(routes, weights):
        values, bins = [w.values for w in weights], [w.bins[1] for w in weights]
        join = Join(0, joined, False)
        casts = prepare_by_triton(values, spec, None, bins, later=later, join=join)
        return [c.straight for c in casts[: 1 if joined else None]], [c.amax for c in casts]
    operands, amaxes = _each_weight(routes, weights)
    return [matmul.join(operands, spec, 0)] if joined else operands, amaxes


def _each_weight(routes: Routes, weights: Weights) -> tuple[Sequence[Any], list[Any]]:
    made = [route.weight(weight) for route, weight in zip(routes, weights, strict=True)]
    return [operand for operand, _ in made], [amax for _, amax in made]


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
