"""A linear layer with its three matmuls in FP8."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn._autograd import Final, PerExample
from fp8fn._checks import check_same_device, check_source
from fp8fn._internals import in_graph, is_tracked, version
from fp8fn._plan import Plan, make_plan
from fp8fn._recipe import Recipe, from_constants, quantizes, resolve, to_constants
from fp8fn._route import LOCAL, NOT_READY, Ready, Route
from fp8fn._state import LINEAR_TENSORS, ScaleState, bins_of
from fp8fn.kernels import ops
from fp8fn.kernels.matmul import Operand
from fp8fn.kernels.targets import target_of

Bins = tuple[Tensor | None, Tensor | None, Tensor | None]
NO_BINS: Bins = (None, None, None)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: str | Recipe = "rowwise",
    state: Mapping[str, ScaleState] | None = None,
) -> Tensor:
    """`F.linear` in FP8: x [..., K] and weight [N, K] give [..., N], for any sizes.

    The result has the dtype of `x`, or autocast's. `weight` may have another, as fp32 master
    weights do. The bias is added to that result. A delayed recipe needs `state`, from
    `init_linear_state`; the gradient with respect to it is what `update_state` takes.

    Backward: each gradient that is asked for is one FP8 matmul, with operands cast for that
    direction from high precision. `x` is kept in FP8, and only if the weight's gradient is needed.

    >>> linear(torch.ones(3, 10), torch.ones(2, 10), recipe="blockwise")[0]
    tensor([10., 10.])
    """
    recipe = resolve(recipe)
    return shared_linear(x, weight, bias, recipe, linear_bins("linear", "state", recipe, state))


def linear_bins(where: str, name: str, recipe: Recipe, state: Any) -> Bins:
    """The bins of a layer's input, weight and output gradient."""
    if not recipe.delayed:
        if state is not None and not (isinstance(state, (Mapping, tuple, list)) and not state):
            raise ValueError(
                f"{where}: this recipe takes its scales from the data, so {name} would be "
                "ignored. Use recipe='delayed', or pass no state."
            )
        return NO_BINS
    if not isinstance(state, Mapping) or set(state) != set(LINEAR_TENSORS):
        raise ValueError(
            f"{where}: a delayed recipe needs {name} to be a layer's state, from "
            f"init_linear_state(), not {type(state).__name__}."
        )
    x, weight, grad = (bins_of(where, f"{name}['{key}']", state[key]) for key in LINEAR_TENSORS)
    return x, weight, grad


def shared_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    bins: Bins,
    scope: Tensor | None = None,
) -> Tensor:
    """`linear`, where calls in a row with the same `x` and `scope` cast `x` once.

    `scope` is any tensor that lives for one forward pass. The casts are noted on it.
    """
    check_layer(x, weight, bias, recipe)
    if quantizes(recipe):
        return add_bias(_linear(x, weight, bins, scope, to_constants(recipe)), bias)
    if not autocast_dtype(x):
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return F.linear(x, weight, bias)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)


def check_layer(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> None:
    if quantizes(recipe):
        check_source("linear", "x", x)
        check_source("linear", "weight", weight)
    elif not x.is_floating_point():
        raise TypeError(f"linear: x is {x.dtype}, but must be a floating-point tensor.")
    if x.ndim < 1 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"linear: x must be [..., K] and weight [N, K], but x is {list(x.shape)} and weight "
            f"is {list(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"linear: weight is {list(weight.shape)}, so bias must be [{weight.shape[0]}], "
            f"not {list(bias.shape)}."
        )
    check_same_device("linear", x=x, weight=weight, bias=bias)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


@dataclass(frozen=True)
class _Call:
    """What is static about one call."""

    plan: Plan
    route: Route
    out_dtype: torch.dtype
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    keep_input: bool
    keep_weight: bool


@in_graph
def _linear(
    x: Tensor, weight: Tensor, bins: Bins, scope: Tensor | None, recipe: tuple[Any, ...]
) -> Tensor:
    y = routed_linear(x, weight, bins, scope, plan_for(recipe, x), LOCAL)
    return y.view(*x.shape[:-1], weight.shape[0])


def plan_for(recipe: tuple[Any, ...], x: Tensor) -> Plan:
    """The plan on the device of `x`, for a recipe that is given as constants."""
    return make_plan(from_constants(recipe), target_of(x.device))


def routed_linear(
    x: Tensor,
    weight: Tensor,
    bins: Bins,
    scope: Tensor | None,
    plan: Plan,
    route: Route,
    ready: Ready = NOT_READY,
    casts: Sequence[Tensor | None] = (),
) -> Tensor:
    """The layer's result as a matrix. Call it from a function that is marked `in_graph`.

    `ready` is for `route.weight`. With `casts`, as `_Linear` makes them, `x` is not read.
    """
    check_same_device("linear", x=x, state=bins[0])
    out_dtype = autocast_dtype(x) or x.dtype
    call = _Call(plan, route, out_dtype, x.dtype, weight.dtype, is_tracked(weight), is_tracked(x))
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])

    key = (version(x), plan, call.keep_input)
    last_x, last_key, last_casts = getattr(scope, "last_input", (None, None, ()))
    if last_x is not None and last_x() is x and last_key == key:
        casts = last_casts
    y, _, _, *made = _Linear.apply(call, rows, weight, *bins, *ready, *casts)
    if scope is not None and made and key[0] is not None:
        # The casts go when `x` does.
        scope.last_input = (weakref.ref(x, lambda _: made.clear()), key, made)  # type: ignore[attr-defined]
    return y


class _Linear(PerExample):
    """Returns the result, a scalar for `Final`, the weight's amax, and any new casts of `x`.

    The casts of `x` are data and scale for forward, the same for backward, and its amax.
    """

    @staticmethod
    def forward(call: _Call, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        (x_bins, weight_bins, _), ready, casts = rest[:3], rest[3:6], rest[6:]
        plan, route = call.plan, call.route
        made: tuple[Tensor | None, ...] = ()
        if not casts:
            kept = plan.grad_weight.b if call.keep_input else None
            straight, transposed, amax = route.input(x, plan.forward.a, kept, x_bins)
            casts = made = (*(straight or (None, None)), *(transposed or (None, None)), amax)
        cast_weight, weight_amax = route.weight(
            weight, plan.forward.b, plan.grad_input.b, weight_bins, ready
        )
        cast_x = Operand(x) if casts[0] is None else Operand(*casts[:2])
        y = route.output(plan.output(cast_x, cast_weight, call.out_dtype))
        return y, y.new_zeros(()), weight_amax, *made

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        call, x, weight, _, weight_bins, grad_bins, _, _, _, *casts = inputs
        _, anchor, weight_amax, *made = output
        _, _, x_data, x_scale, x_amax = casts or made
        if x_data is None:
            x_data = x.mT
        ctx.call, ctx.inputs = call, len(inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t in (weight_amax, *made) if t is not None))
        kept = (x_data, x_scale) if call.keep_input else (None, None)
        # The weight is alive anyway, so it is cast again instead of being kept in FP8 as well.
        weight = weight if call.keep_weight else None
        ctx.save_for_backward(anchor, *kept, x_amax, weight, weight_amax, weight_bins, grad_bins)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        if grad is None:
            return (None,) * ctx.inputs
        anchor, *saved = ctx.saved_tensors
        grads = _LinearGradients.apply((ctx.call, ctx.needs_input_grad[1:6]), anchor, grad, *saved)
        return None, *grads, *(None,) * (ctx.inputs - 6)


class _LinearGradients(Final):
    @staticmethod
    def forward(static: Any, anchor: Tensor, grad: Tensor, *saved: Any) -> tuple[Any, ...]:
        x_data, x_scale, x_amax, weight, weight_amax, weight_bins, grad_bins = saved
        call, (need_x, need_weight, observe_x, observe_weight, observe_grad) = static
        plan, route, weight_t, input_t = call.plan, call.route, None, None
        if need_x:
            weight_t = route.weight_t(weight, plan.grad_input.b, weight_bins, weight_amax, grad)
        if need_weight:
            input_t = route.input_t(Operand(x_data, x_scale), plan.grad_weight.b, grad)
        dtypes = (call.input_dtype, call.weight_dtype)
        grad_x, grad_weight, seen_grad = plan.gradients(
            grad, weight_t, input_t, dtypes, grad_bins, observe_grad, route
        )
        seen_x = ops.observe(x_amax, plan.recipe.input_dtype) if observe_x else None
        seen_weight = ops.observe(weight_amax, plan.recipe.weight_dtype) if observe_weight else None
        return grad_x, grad_weight, seen_x, seen_weight, seen_grad
