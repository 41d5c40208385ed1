"""A linear layer with its three matmuls in FP8."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn._autograd import Final, PerExample
from fp8fn._checks import check_same_device, check_source
from fp8fn._internals import is_tracked, version
from fp8fn._plan import Plan, make_plan
from fp8fn._recipe import Recipe, from_constants, quantizes, resolve, to_constants
from fp8fn._state import LINEAR_TENSORS, ScaleState, bins_of
from fp8fn.kernels import ops
from fp8fn.kernels.matmul import Operand, prepare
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
    weights do. The bias is added in high precision. A delayed recipe needs `state`, from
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
    _check(x, weight, bias, recipe)
    if quantizes(recipe):
        y = _linear(x, weight, *bins, scope, to_constants(recipe))
        return y if bias is None else y + bias.to(y.dtype)
    if not _autocast_dtype(x):
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return F.linear(x, weight, bias)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> None:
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


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


@dataclass(frozen=True)
class _Call:
    """What is static about one call."""

    plan: Plan
    out_dtype: torch.dtype
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    keep_input: bool
    keep_weight: bool


@torch.compiler.allow_in_graph
def _linear(
    x: Tensor,
    weight: Tensor,
    x_bins: Tensor | None,
    weight_bins: Tensor | None,
    grad_bins: Tensor | None,
    scope: Tensor | None,
    recipe: tuple[Any, ...],
) -> Tensor:
    check_same_device("linear", x=x, state=x_bins)
    plan = make_plan(from_constants(recipe), target_of(x.device))
    out_dtype = _autocast_dtype(x) or x.dtype
    call = _Call(plan, out_dtype, x.dtype, weight.dtype, is_tracked(weight), is_tracked(x))
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])

    key = (version(x), plan, call.keep_input)
    last_x, last_key, casts = getattr(scope, "last_input", (None, None, ()))
    if last_x is None or last_x() is not x or last_key != key:
        casts = ()
    y, _, _, *made = _Linear.apply(call, rows, weight, x_bins, weight_bins, grad_bins, *casts)
    if scope is not None and made and key[0] is not None:
        # The casts go when `x` does.
        scope.last_input = (weakref.ref(x, lambda _: made.clear()), key, made)  # type: ignore[attr-defined]
    return y.view(*x.shape[:-1], weight.shape[0])


class _Linear(PerExample):
    """Returns the result, a scalar for `Final`, the weight's amax, and any new casts of `x`.

    The casts of `x` are data and scale for forward, the same for backward, and its amax.
    """

    @staticmethod
    def forward(call: _Call, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        x_bins, weight_bins, _, *casts = rest
        plan, made = call.plan, []
        if not casts:
            kept = plan.grad_weight.b if call.keep_input else None
            straight, transposed, amax = prepare(x, plan.forward.a, kept, x_bins)
            casts = made = [*(straight or (None, None)), *(transposed or (None, None)), amax]
        cast_weight, _, weight_amax = prepare(weight, plan.forward.b, None, weight_bins)
        cast_x = Operand(x) if casts[0] is None else Operand(*casts[:2])
        y = plan.output(cast_x, cast_weight or Operand(weight), call.out_dtype)
        return y, y.new_zeros(()), weight_amax, *made

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        call, x, weight, _, weight_bins, grad_bins, *casts = inputs
        _, anchor, weight_amax, *made = output
        _, _, x_data, x_scale, x_amax = casts or made
        if call.keep_input and x_data is None:
            x_data = x.mT
        ctx.call, ctx.inputs = call, len(inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t in (weight_amax, *made) if t is not None))
        # The weight is alive anyway, so it is cast again instead of being kept in FP8 as well.
        weight = weight if call.keep_weight else None
        ctx.save_for_backward(
            anchor, x_data, x_scale, x_amax, weight, weight_amax, weight_bins, grad_bins
        )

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
        plan, weight_t = call.plan, None
        if need_x:
            _, weight_t, _ = prepare(weight, None, plan.grad_input.b, weight_bins, weight_amax)
            weight_t = weight_t or Operand(weight.mT)
        input_t = Operand(x_data, x_scale) if need_weight else None
        grad_x, grad_weight, seen_grad = plan.gradients(
            grad, weight_t, input_t, (call.input_dtype, call.weight_dtype), grad_bins, observe_grad
        )
        seen_x = ops.observe(x_amax, plan.recipe.input_dtype) if observe_x else None
        seen_weight = ops.observe(weight_amax, plan.recipe.weight_dtype) if observe_weight else None
        return grad_x, grad_weight, seen_x, seen_weight, seen_grad
