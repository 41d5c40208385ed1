"""SwiGLU between three linear layers, with everything that backward needs kept in FP8."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn._checks import check_same_device
from fp8fn._internals import in_graph
from fp8fn._layers import lora, siblings
from fp8fn._layers.input import Input
from fp8fn._layers.linear import apply_linear
from fp8fn._layers.lora import MlpAdapters
from fp8fn._layers.memo import Memo
from fp8fn._layers.route import Route
from fp8fn._layers.siblings import Routes, Weights
from fp8fn._layers.weights import Weight, as_weight, check_layer, mlp_bins
from fp8fn._quantized import Quantized
from fp8fn._recipe import Recipe, resolve
from fp8fn.kernels.cast import fused
from fp8fn.kernels.cast.fused import Gated
from fp8fn.kernels.cast.specs import Casts, Join, Operand

_LAYERS = ("gate", "up", "down")


def gated_mlp(
    x: Tensor,
    gate: Tensor | Quantized,
    up: Tensor | Quantized,
    down: Tensor | Quantized,
    *,
    recipe: str | Recipe = "rowwise",
    state: Mapping[str, Any] | Sequence[Any] | None = None,
) -> Tensor:
    """`linear(silu(linear(x, gate)) * linear(x, up), down)`, for x [..., K].

    `gate` and `up` are [H, K], and `down` is [N, H]. A delayed recipe needs `state`: one from
    `init_linear_state` for each of "gate", "up" and "down", as a dict or in that order.

    Backward: `x` and the results of `gate` and `up` are kept in FP8, and their product is made
    anew from those. A recipe with a backward matmul in high precision keeps the two as they are.

    >>> import torch
    >>> gated_mlp(torch.ones(3, 8), torch.ones(2, 8), torch.ones(2, 8), torch.ones(1, 2))[0]
    tensor([128.])
    """
    recipe = resolve(recipe)
    states = mlp_bins("gated_mlp", _LAYERS, recipe, state)
    given = zip(_LAYERS, (gate, up, down), states, strict=True)
    weights = [as_weight("gated_mlp", name, weight, recipe, bins) for name, weight, bins in given]
    check_layer("gated_mlp", x, weights[0], name="gate")
    check_layer("gated_mlp", x, weights[1], name="up")
    if gate.shape != up.shape or down.shape[1:] != gate.shape[:1]:
        raise ValueError(
            f"gated_mlp: gate and up must be [H, K] and down [N, H], but they are "
            f"{list(gate.shape)}, {list(up.shape)} and {list(down.shape)}."
        )
    check_layer("gated_mlp", x.new_empty(0, gate.shape[0]), weights[2], name="down")
    return apply_mlp(x, weights[0], weights[1], weights[2])


def apply_mlp(
    x: Tensor,
    gate: Weight,
    up: Weight,
    down: Weight,
    memo: Memo | None = None,
    casts: Casts | None = None,
) -> Tensor:
    """`gated_mlp`, with the arguments of `apply_linear`. `gate` and `up` must have one recipe."""
    if gate.quantizes:
        return adapted_mlp(x, gate, up, down, MlpAdapters(), memo, casts)[0]
    check_same_device("linear", x=x, up=up.values, down=down.values)
    return apply_linear(fused.swiglu(apply_linear(x, gate), apply_linear(x, up)), down)


@in_graph
def adapted_mlp(
    x: Tensor,
    gate: Weight,
    up: Weight,
    down: Weight,
    adapters: MlpAdapters,
    memo: Memo | None,
    casts: Casts | None,
) -> tuple[Tensor, Tensor | None]:
    """`apply_mlp` in FP8, and what `project` makes of the product with `adapters.down`."""
    check_layer("linear", x, gate)
    check_same_device("linear", x=x, up=up.values, down=down.values)
    pair, weights = zip(*(one.bind(x, gathered=bool(casts)) for one in (gate, up)), strict=True)
    last, down = down.bind(x, behind=pair[0])
    side, a = lora.bind(adapters.down, x, pair[0]) if adapters.down else (None, None)
    source = Input.of(x, pair[0], gate.bins[0], memo, casts)
    together = siblings.can_run_together(source.values, pair)
    terms = [None if term is None else term.reshape(-1, term.shape[-1]) for term in adapters[:2]]
    mask = lora.draw_mask(pair[0], adapters.dropout, x)
    y, projected = _swiglu_mlp((pair, together, last, side), source, weights, terms, down, a, mask)
    projected = projected if mask is None else projected / (1 - adapters.dropout)
    return last.finish(y), side.finish(projected) if side else None


# The routes of gate and up, whether those run together, and the routes of down and its adapter.
_Static = tuple[Routes, bool, Route, Route | None]


def _wants_hidden(of_x: Input, of_pair: Weights, of_terms: Sequence[bool | None]) -> bool:
    """Whether a gradient is wanted of anything before the last layer."""
    return any([of_x.values, *of_terms, *(w.values or any(w.bins) for w in of_pair)])


def _forward(
    static: _Static,
    wanted: Any,
    x: Input,
    weights: Weights,
    terms: Sequence[Tensor | None],
    down: Weight,
    a: Any,
    mask: Tensor | None,
) -> Any:
    (pair, together, last, side), (of_x, of_pair, of_terms, of_down, of_a, _) = static, wanted
    early = _wants_hidden(of_x, of_pair, of_terms)
    (gate, up), _, residuals = siblings.forward_from(pair, together, x, weights, (of_x, of_pair))
    gate, up = (y if t is None else y.add_(t) for y, t in zip((gate, up), terms, strict=True))
    projected = None
    if side:
        projected, a = lora.forward(side, lora.masked(fused.swiglu(gate, up), mask), a, early)

    keep, spec = early or of_down.values or (side and of_a.values), last.plan.forward.a
    in_fp8 = all(route.plan.grad_input.a and route.plan.grad_weight.a for route in (*pair, last))
    saved_as = fused.residual_spec(last.plan.target) if keep and in_fp8 else None
    hidden, hidden_amax, gated = fused.prepare_swiglu(
        gate, up, spec, down.bins[0], saved_as, last.whole_amax("x", spec)
    )
    del gate, up
    (y,), (down,) = siblings.forward([last], False, hidden, [down], early)
    residuals |= {"down": down, "a": a, "mask": mask}
    residuals |= {"gated": gated if keep else None, "hidden_amax": hidden_amax}
    return (y, projected), residuals


def _backward(
    static: _Static,
    wanted: Any,
    results: tuple[Tensor, Tensor],
    x: Input,
    weights: Weights,
    gated: Gated,
    hidden_amax: Tensor | None,
    down: Weight,
    a: Weight,
    mask: Tensor | None,
) -> Any:
    (pair, together, last, side), (of_x, of_pair, of_terms, of_down, of_a, _) = static, wanted
    (grad, grad_projected), early = results, _wants_hidden(of_x, of_pair, of_terms)
    hidden_t = _hidden_t(last, gated, down.bins[0], grad) if of_down.values else None
    grad_hidden, (grad_down,) = siblings.backward(
        [last], None, [grad], hidden_t, hidden_amax, [down], early, [of_down]
    )
    del hidden_t
    if side and early:
        grad_hidden.add_(lora.masked(lora.grad_input(side, grad_projected, a), mask))

    # What adapters read is written out in high precision: the product, and the two gradients.
    for_a, grad_a = bool(side and of_a.values), None
    grads: Sequence[Tensor] = ()
    casts: Sequence[Casts] = ()
    if for_a or any(of_terms):
        given = grad_hidden if any(of_terms) else None
        spec = last.plan.forward.a or last.plan.grad_input.a
        grads = fused.swiglu_values(gated, given, for_a, last.input_dtype, grad, spec)
    if side and for_a:
        grad_a = lora.grad_weight(side, grad_projected, Operand(lora.masked(grads[0], mask).mT))
        grads = grads[1:]
    if not early:
        return None, None, None, grad_down, grad_a

    for_x, for_weights = of_x.values, any(weight.values for weight in of_pair)
    join = siblings.join_for(pair, together, for_x, of_pair)
    if not grads:
        grads, casts = _swiglu_grads(pair[0], join, gated, grad_hidden, weights, for_x, for_weights)
    del grad_hidden
    input_t = x.transposed(pair[0], grad) if for_weights else None
    grad_x, grad_pair = siblings.backward(
        pair, join, grads or (grad, grad), input_t, x.amax, weights, for_x, of_pair, casts
    )
    return Input(grad_x), grad_pair, grads or None, grad_down, grad_a


def _swiglu_grads(
    route: Route,
    join: Join | None,
    gated: Gated,
    grad: Tensor,
    weights: Weights,
    for_x: bool,
    for_weights: bool,
) -> tuple[Sequence[Tensor], Sequence[Casts]]:
    """The gradients of gate and up: as values if some matmul reads those, and else as casts."""
    if gated.saved_as is None:
        return [x.to(grad.dtype) for x in fused.swiglu_grads(grad, *gated.values(grad))], ()
    straight, transposed = route.grad_specs(for_x or not for_weights, for_weights)
    bins = (weights[0].bins[2], weights[1].bins[2])
    whole_amax = route.whole_amax("grad", straight, transposed)
    return (), fused.prepare_swiglu_grads(grad, gated, straight, transposed, bins, whole_amax, join)


def _hidden_t(route: Route, gated: Gated, bins: Tensor | None, grad: Tensor) -> Operand:
    spec = route.plan.grad_weight.b
    if spec is None:
        return Operand(fused.swiglu(gated.after(grad).gate.data, gated.up.data).mT)
    return fused.prepare_swiglu_t(gated, spec, bins, grad, route.whole_amax("x", spec))


_swiglu_mlp = custom_vjp(_forward, _backward)
