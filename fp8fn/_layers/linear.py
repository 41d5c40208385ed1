"""A linear layer with its three matmuls in FP8."""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn._autodiff.functions import Final, PerExample, mark_constant, new_anchor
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
    padded_gradients,
)
from fp8fn._layers.rms_norm import origin
from fp8fn._layers.siblings import Siblings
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
    x: Tensor,
    layer: Described,
    bias: Tensor | None,
    recipe: Recipe,
    scope: Tensor | None = None,
    name: str = "",
    followers: Sequence[tuple[str, Described]] = (),
) -> Tensor:
    """`linear`, where calls in a row with the same `x` and `scope` cast `x` once.

    `scope` is any tensor that lives for one forward pass. The casts are noted on it. `name` and
    `followers` are those of `routed_linear`.
    """
    weight, _, _, _, format = layer
    if quantizes(recipe):
        return add_bias(_linear(x, layer, scope, name, followers), bias)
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
def _linear(
    x: Tensor,
    layer: Described,
    scope: Tensor | None,
    name: str = "",
    followers: Sequence[tuple[str, Described]] = (),
) -> Tensor:
    others = ((key, local_layer(follower)) for key, follower in followers)
    y = routed_linear(x, local_layer(layer), scope, (), name, others)
    return y.view(*x.shape[:-1], y.shape[1])


def input_of(x: Tensor, call: Call, casts: Sequence[Any]) -> tuple[Input, Sequence[Tensor | None]]:
    """The input, and the tensors that RMSNorm made it from if they can stand in for it."""
    need = call.plan.forward.a
    normed = None if casts or need is None or call.route.whole_amax("x", need) else origin(x)
    if normed is None:
        return Input(call), (None,) * NORM_TENSORS
    return Input(call, normed.rounds_twice), (normed.x, normed.weight, normed.rstd)


def routed_linear(
    x: Tensor,
    layer: Layer,
    scope: Tensor | None,
    casts: Sequence[Tensor | None] = (),
    name: str = "",
    followers: Iterable[tuple[str, Layer]] = (),
) -> Tensor:
    """The layer's result as a matrix. Call it from a function that is marked `in_graph`.

    With `casts`, which are `InputCasts`, `x` is not read. `followers` are the named layers that
    are about to be called on `x`. Where it pays they run now, and their results wait on `scope`
    for the call with that `name` and that weight.
    """
    last = getattr(scope, "last_input", None)
    if last is not None and (last.x() is not x or last.version != version(x)):
        last = None
    if last is not None and name in last.results and last.results[name][0] is layer.weight:
        return last.results.pop(name)[1]

    plan, call = layer.plan, layer.call(x)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    layers, siblings = {name: layer}, Siblings((call,), (), together=False)
    noted = scope is not None and version(x) is not None
    if noted and plan.target.triton and (others := dict(followers)):
        calls = [call, *(other.call(x) for other in others.values())]
        group = Siblings.of(rows, calls, [one.features for one in (layer, *others.values())])
        if group.together and all(one.keep_input == call.keep_input for one in calls):
            layers, siblings = layers | others, group

    source, norm = input_of(x, call, casts)
    key = (plan.forward.a, plan.grad_weight.b, plan.recipe, call.keep_input, norm[0] is None)
    casts = last.casts if last is not None and last.key == key else casts
    tensors = [tensor for one in layers.values() for tensor in one.tensors]
    outputs = _Linear.apply(_Static(source, siblings), rows, *tensors, *norm, *casts)
    (y, *ahead), _, made = groups(outputs, len(layers), 1 + len(layers))
    if noted and (made or ahead):
        waiting = zip(list(layers.items())[1:], ahead, strict=True)
        results = {follower: (one.weight, result) for (follower, one), result in waiting}
        scope.last_input = _LastInput(x, key, made or casts, results)  # type: ignore[union-attr]
    return y


class _LastInput:
    """What a scope knows of the latest input: its casts, and results that wait for their layers."""

    def __init__(self, x: Tensor, key: Any, casts: Sequence[Any], results: dict[str, Any]) -> None:
        self.version, self.key, self.results = version(x), key, results
        self.casts = held = list(casts)

        def forget(_: Any) -> None:
            held.clear()
            results.clear()

        self.x = weakref.ref(x, forget)


@dataclass(frozen=True)
class _Static:
    source: Input
    siblings: Siblings

    def split(self, arguments: Sequence[Any]) -> list[Sequence[Any]]:
        """Each layer's tensors, then the norm's, and then any casts of `x`."""
        return groups(arguments, *[TENSORS] * len(self.siblings.calls), NORM_TENSORS)


class _Linear(PerExample):
    """Returns each result, an anchor, each weight's amax, and any new casts of `x`."""

    @staticmethod
    def forward(static: _Static, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        *layers, norm, given = static.split(rest)
        casts = InputCasts(*given) if given else static.source.cast(x, layers[0][1], norm)
        ys, amaxes = static.siblings.outputs(Input.operand(x, casts), layers)
        if static.siblings.joins_forward:  # a caller may view a result in any way, or change it
            ys = [y.clone(memory_format=torch.contiguous_format) for y in ys]
        return *ys, new_anchor(x), *amaxes, *(() if given else casts)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        static, x, *rest = inputs
        *layers, norm, given = static.split(rest)
        _, (anchor,), amaxes, made = groups(output, len(layers), 1, len(layers))
        casts = InputCasts(*(given or made))
        ctx.static, ctx.inputs = static, len(inputs)
        mark_constant(ctx, (*amaxes, *made))
        each = zip(static.siblings.calls, layers, amaxes, strict=True)
        kept = [t for call, layer, amax in each for t in call.keep(layer, casts.amax, amax)]
        ctx.save_for_backward(anchor, *static.source.keep(x, casts, norm), *kept)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        count = len(ctx.static.siblings.calls)
        if all(grad is None for grad in grads[:count]):
            return (None,) * ctx.inputs
        _, need_x, *rest = ctx.needs_input_grad
        needed = [layer[:DIFFERENTIATED] for layer in ctx.static.split(rest)[:count]]
        anchor, *saved = ctx.saved_tensors
        static = (ctx.static, need_x, needed)
        grad_x, *others = _LinearGradients.apply(static, anchor, *grads[:count], *saved)
        results = [None, grad_x, *padded_gradients(others)]
        return *results, *(None,) * (ctx.inputs - len(results))


class _LinearGradients(Final):
    @staticmethod
    def forward(given: Any, anchor: Tensor, *tensors: Any) -> tuple[Any, ...]:
        static, need_x, needed = given
        sizes = len(needed), KEPT_TENSORS, *[len(Kept._fields)] * (len(needed) - 1)
        grads, kept_x, *layers = groups(tensors, *sizes)
        kept, input_t = [Kept(*layer) for layer in layers], None
        if any(layer[0] for layer in needed):
            earlier = next(grad for grad in grads if grad is not None)
            input_t = static.source.transposed(kept_x, kept[0], earlier)
        grad_x, each = static.siblings.gradients(grads, input_t, kept, need_x, needed)
        return grad_x, *(grad for layer in each for grad in layer)
