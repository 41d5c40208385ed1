"""SwiGLU between three linear layers, with everything that backward needs kept in FP8."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fp8fn._autodiff.functions import Final, PerExample, mark_constant, new_anchor
from fp8fn._internals import in_graph, is_tracked
from fp8fn._layers.input import KEPT_TENSORS, NORM_TENSORS, Input, InputCasts
from fp8fn._layers.linear import check_layer, describe, input_of, linear_bins, run_layer
from fp8fn._layers.parts import (
    DIFFERENTIATED,
    TENSORS,
    Call,
    Kept,
    Layer,
    groups,
    padded_gradients,
)
from fp8fn._layers.siblings import Siblings
from fp8fn._layers.weights import Described, local_layer
from fp8fn._quantized import Quantized
from fp8fn._recipe import Recipe, quantizes, resolve
from fp8fn.kernels.cast import fused
from fp8fn.kernels.cast.fused import Gated
from fp8fn.kernels.cast.specs import Casts, Operand, OperandSpec

_LAYERS = ("gate", "up", "down")
_KEPT = len(Kept._fields)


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
    check_layer("gated_mlp", x, gate, None, recipe, "gate")
    check_layer("gated_mlp", x, up, None, recipe, "up")
    if gate.shape != up.shape or (hasattr(down, "shape") and down.shape[1:] != gate.shape[:1]):
        raise ValueError(
            f"gated_mlp: gate and up must be [H, K] and down [N, H], but they are "
            f"{list(gate.shape)}, {list(up.shape)} and {list(down.shape)}."
        )
    check_layer("gated_mlp", x.new_empty(0, gate.shape[0]), down, None, recipe, "down")
    layers = [
        describe(weight, bins, recipe)
        for weight, bins in zip((gate, up, down), _bins(recipe, state), strict=True)
    ]
    if quantizes(recipe):
        return local_mlp(x, *layers)
    hidden = fused.swiglu(*(run_layer(x, layer, None, recipe) for layer in layers[:2]))
    return run_layer(hidden, layers[2], None, recipe)


def _bins(recipe: Recipe, state: Any) -> list[Any]:
    if isinstance(state, (tuple, list)) and len(state) == len(_LAYERS):
        state = dict(zip(_LAYERS, state, strict=True))
    if isinstance(state, Mapping) and set(state) == set(_LAYERS):
        return [linear_bins("gated_mlp", f"state['{key}']", recipe, state[key]) for key in _LAYERS]
    if recipe.delayed:
        raise ValueError(
            "gated_mlp: a delayed recipe needs a state for each layer, as in "
            "{name: init_linear_state() for name in ('gate', 'up', 'down')}."
        )
    return [linear_bins("gated_mlp", "state", recipe, state)] * len(_LAYERS)


@in_graph
def local_mlp(x: Tensor, gate: Described, up: Described, down: Described) -> Tensor:
    y = routed_mlp(x, local_layer(gate), local_layer(up), local_layer(down))
    return y.view(*x.shape[:-1], y.shape[1])


def routed_mlp(
    x: Tensor, gate: Layer, up: Layer, down: Layer, casts: Sequence[Tensor | None] = ()
) -> Tensor:
    """Like `routed_linear`. `gate` and `up` must have the same recipe."""
    tensors = (*gate.tensors, *up.tensors, *down.tensors)
    early = any(t is not None and is_tracked(t) for t in (x, *gate.tensors, *up.tensors))
    calls = (gate.call(x), up.call(x), down.call(x, needs_grad=early))
    calls = (*calls[:2], dataclasses.replace(calls[2], input_dtype=calls[0].out_dtype))
    shared = dataclasses.replace(calls[0], keep_input=calls[0].keep_input or calls[1].keep_input)
    source, norm = input_of(x, shared, casts)

    keeps = early or calls[2].keep_input
    in_fp8 = all(call.plan.grad_input.a and call.plan.grad_weight.a for call in calls)
    kept_as = fused.kept_for_backward(down.plan.target) if keeps and in_fp8 else None
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    pair = Siblings.of(rows, calls[:2], [gate.features, up.features])
    static = _Static(source, pair, calls[2], keeps, kept_as)
    return _Mlp.apply(static, rows, *tensors, *norm, *casts)[0]


@dataclass(frozen=True)
class _Static:
    source: Input
    pair: Siblings  # gate and up
    down: Call
    keeps: bool
    kept_as: OperandSpec | None


class _Mlp(PerExample):
    """Returns the result, an anchor, four amaxes, `Gated`, and any new casts of `x`."""

    @staticmethod
    def forward(static: _Static, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        gate, up, down, norm, given = groups(rest, TENSORS, TENSORS, TENSORS, NORM_TENSORS)
        casts = InputCasts(*given) if given else static.source.cast(x, gate[1], norm)
        operand, need = Input.operand(x, casts), static.down.plan.forward.a
        (gate_y, up_y), (gate_amax, up_amax) = static.pair.outputs(operand, (gate, up))
        hidden, hidden_amax, gated = fused.prepare_swiglu(
            gate_y, up_y, need, down[1], static.kept_as, static.down.route.whole_amax("x", need)
        )
        del gate_y, up_y
        y, down_amax = static.down.output(hidden, down)
        kept = (*gated.gate, *gated.up) if static.keeps else (None,) * 4
        amaxes = (gate_amax, up_amax, down_amax, hidden_amax)
        return y, new_anchor(y), *amaxes, *kept, *(() if given else casts)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        static, x, *rest = inputs
        gate, up, down, norm, given = groups(rest, TENSORS, TENSORS, TENSORS, NORM_TENSORS)
        (_, anchor), (gate_amax, up_amax, down_amax, hidden_amax), gated, made = groups(
            output, 2, 4, 4
        )
        casts = InputCasts(*(given or made))
        ctx.static, ctx.inputs = static, len(inputs)
        mark_constant(ctx, output[2:])
        ctx.save_for_backward(
            anchor,
            *static.pair.calls[0].keep(gate, casts.amax, gate_amax),
            *static.pair.calls[1].keep(up, casts.amax, up_amax),
            *static.down.keep(down, hidden_amax, down_amax),
            *static.source.keep(x, casts, norm),
            *gated,
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        if grad is None:
            return (None,) * ctx.inputs
        (_, need_x), *layers, rest = groups(ctx.needs_input_grad, 2, TENSORS, TENSORS, TENSORS)
        needed = (need_x, *(layer[:DIFFERENTIATED] for layer in layers))
        anchor, *saved = ctx.saved_tensors
        grad_x, *grads = _MlpGradients.apply((ctx.static, needed), anchor, grad, *saved)
        return None, grad_x, *padded_gradients(grads), *(None,) * len(rest)


class _MlpGradients(Final):
    @staticmethod
    def forward(given: Any, anchor: Tensor, grad: Tensor, *saved: Any) -> tuple[Any, ...]:
        static, (need_x, of_gate, of_up, of_down) = given
        *layers, kept_x, halves = groups(saved, _KEPT, _KEPT, _KEPT, KEPT_TENSORS)
        gate, up, down = (Kept(*layer) for layer in layers)
        early = need_x or any(of_gate) or any(of_up)
        gated = Gated(Operand(*halves[:2]), Operand(*halves[2:]), static.kept_as)

        hidden_t = _hidden_t(static.down, gated, down, grad) if of_down[0] else None
        grad_hidden, *down_grads = static.down.gradients(grad, hidden_t, down, (early, *of_down))
        del hidden_t
        if not early:
            return None, *(None,) * (2 * DIFFERENTIATED), *down_grads

        pair, kept, needed = static.pair, (gate, up), (of_gate, of_up)
        for_weights = of_gate[0] or of_up[0]
        grads, casts = _swiglu_grads(pair, gated, grad_hidden, kept, need_x, needed)
        del grad_hidden
        input_t = static.source.transposed(kept_x, gate, grad) if for_weights else None
        grad_x, (of_gate, of_up) = pair.gradients(
            grads or (grad, grad), input_t, kept, need_x, needed, casts
        )
        return grad_x, *of_gate, *of_up, *down_grads


def _swiglu_grads(
    pair: Siblings, gated: Gated, grad: Tensor, kept: Sequence[Kept], for_x: bool, needed: Any
) -> tuple[Sequence[Tensor], Sequence[Casts]]:
    """The gradients of gate and up: as values if some matmul reads those, and else as casts."""
    if gated.kept_as is None:
        return [x.to(grad.dtype) for x in fused.swiglu_grads(grad, *gated.values(grad))], ()
    call, for_weights = pair.calls[0], any(layer[0] for layer in needed)
    straight = call.plan.grad_input.a if for_x or not for_weights else None
    transposed = call.plan.grad_weight.a if for_weights else None
    bins = (kept[0].grad_bins, kept[1].grad_bins)
    whole, join = call.route.whole_amax("grad", straight, transposed), pair.join_for(for_x, needed)
    return (), fused.prepare_swiglu_grads(grad, gated, straight, transposed, bins, whole, join)


def _hidden_t(down: Call, gated: Gated, kept: Kept, grad: Tensor) -> Operand:
    need = down.plan.grad_weight.b
    if need is None:
        return Operand(fused.swiglu(gated.after(grad).gate.data, gated.up.data).mT)
    return fused.prepare_swiglu_t(gated, need, kept.x_bins, grad, down.route.whole_amax("x", need))
