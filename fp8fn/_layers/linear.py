"""A linear layer with its three matmuls in FP8."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fp8fn._autodiff.functions import Final, PerExample, mark_constant
from fp8fn._checks import check_same_device, check_source
from fp8fn._internals import in_graph, version
from fp8fn._layers.input import KEPT_TENSORS, NORM_TENSORS, Input, InputCasts
from fp8fn._layers.parts import (
    DIFFERENTIATED,
    NO_BINS,
    TENSORS,
    Bins,
    Call,
    Kept,
    Layer,
    autocast_dtype,
    groups,
)
from fp8fn._layers.rms_norm import origin
from fp8fn._layers.weights import Described, format_of, local_layer
from fp8fn._quantized import Quantized, check_quantized
from fp8fn._recipe import Recipe, quantizes, resolve, to_constants
from fp8fn._state import LINEAR_TENSORS, ScaleState, bins_of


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
    check_layer("linear", x, weight, bias, recipe)
    return run_layer(x, describe(weight, bins, recipe), bias, recipe)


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


def describe(weight: Tensor | Quantized, bins: Bins, recipe: Recipe) -> Described:
    if isinstance(weight, Quantized):
        ready = (weight.data, weight.scale)
        return weight.carrier, bins, ready, to_constants(recipe), format_of(weight)
    return weight, bins, (), to_constants(recipe), ()


def run_layer(
    x: Tensor, layer: Described, bias: Tensor | None, recipe: Recipe, scope: Tensor | None = None
) -> Tensor:
    """`linear`, where calls in a row with the same `x` and `scope` cast `x` once.

    `scope` is any tensor that lives for one forward pass. The casts are noted on it.
    """
    weight, _, _, _, format = layer
    if quantizes(recipe):
        return add_bias(_linear(x, layer, scope), bias)
    if format:
        return add_bias(_linear(x.to(autocast_dtype(x) or x.dtype), layer, None), bias)
    if not autocast_dtype(x):
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return F.linear(x, weight, bias)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)


def check_layer(
    where: str,
    x: Tensor,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    recipe: Recipe,
    name: str = "weight",
) -> None:
    if isinstance(weight, Quantized):
        check_quantized(where, name, weight)
        weight = weight.carrier
    if quantizes(recipe):
        check_source(where, "x", x)
        check_source(where, name, weight)
    elif not x.is_floating_point():
        raise TypeError(f"{where}: x is {x.dtype}, but must be a floating-point tensor.")
    if x.ndim < 1 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{where}: x must be [..., K] and {name} [N, K], but x is {list(x.shape)} and {name} "
            f"is {list(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"{where}: {name} is {list(weight.shape)}, so bias must be [{weight.shape[0]}], "
            f"not {list(bias.shape)}."
        )
    check_same_device(where, x=x, **{name: weight}, bias=bias)


@in_graph
def _linear(x: Tensor, layer: Described, scope: Tensor | None) -> Tensor:
    y = routed_linear(x, local_layer(layer), scope)
    return y.view(*x.shape[:-1], y.shape[1])


def input_of(x: Tensor, call: Call, casts: Sequence[Any]) -> tuple[Input, Sequence[Tensor | None]]:
    """The input, and the tensors that RMSNorm made it from if they can stand in for it."""
    need = call.plan.forward.a
    normed = None if casts or need is None or call.route.whole_amax("x", need) else origin(x)
    if normed is None:
        return Input(call), (None,) * NORM_TENSORS
    return Input(call, normed.rounds_twice), (normed.x, normed.weight, normed.rstd)


def routed_linear(
    x: Tensor, layer: Layer, scope: Tensor | None, casts: Sequence[Tensor | None] = ()
) -> Tensor:
    """The layer's result as a matrix. Call it from a function that is marked `in_graph`.

    With `casts`, which are `InputCasts`, `x` is not read.
    """
    call = layer.call(x)
    source, norm = input_of(x, call, casts)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])

    plan = layer.plan
    key = (version(x), plan.forward.a, plan.grad_weight.b, plan.recipe, call.keep_input)
    key += (norm[0] is None,)  # type: ignore[assignment]
    last_x, last_key, last_casts = getattr(scope, "last_input", (None, None, ()))
    if last_x is not None and last_x() is x and last_key == key:
        casts = last_casts
    y, _, _, *made = _Linear.apply(source, rows, *layer.tensors, *norm, *casts)
    if scope is not None and made and key[0] is not None:
        # The casts go when `x` does.
        scope.last_input = (weakref.ref(x, lambda _: made.clear()), key, made)  # type: ignore[attr-defined]
    return y


class _Linear(PerExample):
    """Returns the result, a scalar for `Final`, the weight's amax, and any new casts of `x`."""

    @staticmethod
    def forward(source: Input, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        layer, norm, given = groups(rest, TENSORS, NORM_TENSORS)
        casts = InputCasts(*given) if given else source.cast(x, layer[1], norm)
        y, weight_amax = source.call.output(Input.operand(x, casts), layer)
        return y, y.new_zeros(()), weight_amax, *(() if given else casts)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        source, x, *rest = inputs
        layer, norm, given = groups(rest, TENSORS, NORM_TENSORS)
        _, anchor, weight_amax, *made = output
        casts = InputCasts(*(given or made))
        ctx.source, ctx.inputs = source, len(inputs)
        mark_constant(ctx, output[2:])
        kept = source.call.keep(layer, casts.amax, weight_amax)
        ctx.save_for_backward(anchor, *source.keep(x, casts, norm), *kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        if grad is None:
            return (None,) * ctx.inputs
        anchor, *saved = ctx.saved_tensors
        needed = ctx.needs_input_grad[1 : 2 + DIFFERENTIATED]
        grads = _LinearGradients.apply((ctx.source, needed), anchor, grad, *saved)
        return None, *grads, *(None,) * (ctx.inputs - 1 - len(grads))


class _LinearGradients(Final):
    @staticmethod
    def forward(static: Any, anchor: Tensor, grad: Tensor, *saved: Any) -> tuple[Any, ...]:
        (source, needed), (kept_x, rest) = static, groups(saved, KEPT_TENSORS)
        kept = Kept(*rest)
        input_t = source.transposed(kept_x, kept, grad) if needed[1] else None
        return source.call.gradients(grad, input_t, kept, needed)
