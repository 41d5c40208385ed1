"""Tokens through their experts' two layers and back, with the residuals kept in FP8."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp, without_gradient
from fp8fn._checks import check_same_device
from fp8fn._internals import in_graph
from fp8fn._layers.grouped.linear import Rows, add_bias, as_rows, as_stacks, check_indices
from fp8fn._layers.grouped.route import GroupedRoute, Saved
from fp8fn._layers.weights import Weight, mlp_bins
from fp8fn._quantized import Quantized
from fp8fn._recipe import Recipe, resolve
from fp8fn.kernels import blocks, ops
from fp8fn.kernels.cast.specs import Operand, OperandSpec
from fp8fn.kernels.formats import Cast, wide
from fp8fn.kernels.grouped.cast import Matrices, prepare
from fp8fn.kernels.grouped.groups import Groups, groups_of_experts, sum_rows
from fp8fn.kernels.targets import TILE

LAYERS = ("gate_up", "down")

Activation = Callable[[Tensor], Tensor]


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


# What may come between the two layers: functions of each row alone. A graph can take only a name.
ACTIVATIONS = weakref.WeakValueDictionary[str, Activation](swiglu=_swiglu)


def expert_mlp(
    x: Tensor | Quantized,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    experts: Tensor,
    weights: Tensor,
    *,
    recipe: str | Recipe = "rowwise",
    state: Mapping[str, Any] | Sequence[Any] | None = None,
) -> Tensor:
    """For each token of x [T, H], the sum of its experts' `gated_mlp` times their weights.

    `experts` and `weights` are [T, k]. `gate_up` is [E, 2I, H] with the gate's rows first, and
    `down` is [E, H, I]. A delayed recipe needs `state`: one from `init_linear_state(experts=E)` for
    each of "gate_up" and "down", as a dict or in that order.

    Backward: `x` and the result of `gate_up` are kept in FP8, and nothing after that. The gradient
    of `weights` comes from the last layer's input and its gradient, and not from its result.

    >>> experts, weights = torch.tensor([[0, 2]]), torch.tensor([[0.5, 0.25]])
    >>> gate_up, down = torch.ones(3, 4, 8), torch.ones(3, 8, 2)
    >>> expert_mlp(torch.ones(1, 8), gate_up, down, experts, weights)[0, 0]
    tensor(96.)
    """
    where, recipe = "expert_mlp", resolve(recipe)
    rows, stacks = as_rows(where, x, recipe), as_stacks(where, recipe, gate_up=gate_up, down=down)
    count, _, width = down.shape
    if gate_up.shape != (count, 2 * width, x.shape[1]):
        raise ValueError(
            f"{where}: x must be [T, H], gate_up [E, 2I, H] and down [E, H, I], but they are "
            f"{list(x.shape)}, {list(gate_up.shape)} and {list(down.shape)}."
        )
    check_routing(where, rows.values, experts, weights)
    states = mlp_bins(where, LAYERS, recipe, state, count)
    first, last = (Weight(w.values, bins, *w[2:]) for w, bins in zip(stacks, states, strict=True))
    check_same_device(
        where, x=rows.values, gate_up=first.values, down=last.values, state=last.bins[0]
    )
    return apply_experts(rows, Experts(count, first, last), experts, weights)


def check_routing(where: str, x: Tensor, experts: Any, weights: Any) -> None:
    check_indices(where, "experts", experts)
    if not isinstance(weights, Tensor) or not weights.is_floating_point():
        found = weights.dtype if isinstance(weights, Tensor) else type(weights).__name__
        raise TypeError(f"{where}: weights must be a floating-point tensor, not {found}.")
    if experts.ndim != 2 or experts.shape != weights.shape or experts.shape[0] != x.shape[0]:
        raise ValueError(
            f"{where}: experts and weights must be [T, k] for the {x.shape[0]} tokens of x, but "
            f"they are {list(experts.shape)} and {list(weights.shape)}."
        )
    check_same_device(where, x=x, experts=experts, weights=weights)


class Experts(NamedTuple):
    """A `number` of experts: their layers, the first one's bias, and their activation."""

    number: int
    up: Weight
    down: Weight
    up_bias: Tensor | None = None
    activation: str | Activation = "swiglu"


@in_graph
def apply_experts(x: Rows, layers: Experts, experts: Tensor, weights: Tensor) -> Tensor:
    """`expert_mlp`, on one device or on a mesh."""
    up, down, bias = x.route(layers.up), x.route(layers.down), layers.up_bias
    groups = without_gradient(
        lambda ids: Groups(*groups_of_experts(ids, layers.number, up.plan.padded)),
        experts.flatten(),
    )
    dtypes = x.values.dtype, None if bias is None else bias.dtype
    given = layers.activation
    static = _Static(up, down, ACTIVATIONS[given] if isinstance(given, str) else given, *dtypes)
    return _mlp(static, x, weights, layers.up, layers.down, bias, groups)


class _Static(NamedTuple):
    up: GroupedRoute
    down: GroupedRoute
    activation: Activation
    input_dtype: torch.dtype
    bias_dtype: Any


def _wants_first(of_x: Rows, of_up: Weight, for_bias: bool | None) -> bool:
    """Whether a gradient is wanted of anything before the activation."""
    return bool(of_x.values or of_up.values or any(of_up.bins) or for_bias)


def _forward(
    static: _Static,
    wanted: Any,
    x: Rows,
    weights: Tensor,
    up: Weight,
    down: Weight,
    bias: Tensor | None,
    groups: Groups,
) -> Any:
    (first, last, activation, *_), (of_x, for_weights, of_up, of_down, for_bias, _) = static, wanted
    fetch_up, fetch_down = first.weight(up), last.weight(down)
    tokens = groups.sources // max(weights.shape[1], 1)
    gate_up, saved = first.forward(x.at(tokens), groups, up, fetch_up, of_up.values)
    gate_up = add_bias(gate_up, bias, groups)
    keep = _wants_first(of_x, of_up, for_bias) or for_weights or of_down.values
    hidden, residual = activation(gate_up), _residual(first, gate_up, groups) if keep else None
    del gate_up
    out, amaxes = last.forward(Matrices(hidden), groups, down, fetch_down, False)
    y = sum_rows(out, groups.places.view(weights.shape), weights, last.dtype, last.plan.padded)
    residuals = {"saved": (saved, amaxes), "gate_up": residual, "layers": (up, down)}
    return y, residuals | {"weights": weights, "groups": groups}


def _backward(
    static: _Static,
    wanted: Any,
    grad: Tensor,
    saved: tuple[Saved, Saved],
    gate_up: Operand | None,
    layers: tuple[Weight, Weight],
    weights: Tensor,
    groups: Groups,
) -> Any:
    (first, last, activation, input_dtype, bias_dtype), (up, down) = static, layers
    of_x, for_weights, of_up, of_down, for_bias, _ = wanted
    for_first = _wants_first(of_x, of_up, for_bias)
    fetch_down = last.weight(down, grad) if for_first or for_weights else None
    fetch_up = first.weight(up, grad) if of_x.values else None
    rows = Matrices(grad, rows=groups.sources // max(weights.shape[1], 1))
    casts = last.cast_grad(rows, groups, down, bool(fetch_down), of_down)
    if gate_up is None:  # only the last layer's state asks for anything
        return None, None, None, last.grad_weight(casts, saved[1], groups, down, of_down)()

    # The routing weights go to the other side of the last layer, so `grad` is cast as it came.
    factors = weights.new_zeros(groups.owners.shape)
    factors = factors.scatter(0, groups.places.long(), weights.flatten())[:, None].to(last.dtype)
    with torch.enable_grad():
        leaf = _decoded(gate_up, last, grad).detach().requires_grad_()
        hidden = activation(leaf)
    input_t = last.input_t(Matrices(hidden.detach() * factors), groups) if of_down.values else None
    of_last = last.grad_weight(casts, saved[1]._replace(input_t=input_t), groups, down, of_down)
    if not fetch_down:
        return None, None, None, of_last()
    grad_hidden, grad_weights = last.grad_input(casts, groups, fetch_down, last.dtype), None
    del casts, input_t
    if for_weights:
        dots = (grad_hidden.to(wide(last.dtype)) * hidden.detach()).sum(1)
        grad_weights = dots.index_select(0, groups.places).view(weights.shape).to(weights.dtype)
    if not for_first:
        return None, grad_weights, None, of_last()

    (grad_gate_up,) = torch.autograd.grad(hidden, leaf, (grad_hidden * factors).to(hidden.dtype))
    del leaf, hidden, grad_hidden
    grad_bias = first.grad_bias(grad_gate_up, groups, bias_dtype) if for_bias else None
    casts, grad_x = first.cast_grad(Matrices(grad_gate_up), groups, up, of_x.values, of_up), None
    del grad_gate_up
    of_first = first.grad_weight(casts, saved[0], groups, up, of_up)
    if fetch_up:
        terms, places = first.grad_input(casts, groups, fetch_up, first.dtype), groups.places
        grad_x = sum_rows(terms, places.view(weights.shape), None, input_dtype, first.plan.padded)
    return (grad_x,), grad_weights, of_first(), of_last(), grad_bias


def _residual(route: GroupedRoute, gate_up: Tensor, groups: Groups) -> Operand:
    """In FP8 under powers of two, unless a backward matmul is in high precision.

    Runs spare a GPU the pass that would find each row's amax.
    """
    if not (route.plan.grad_input.a and route.plan.grad_weight.a):
        return Operand(gate_up)
    block = (1, TILE) if route.plan.padded and gate_up.shape[1] % TILE == 0 else blocks.ROW
    spec = OperandSpec(Cast(torch.float8_e4m3fn, block, True), True, False, route.plan.padded)
    return prepare(Matrices(gate_up), groups, spec, None).straight or Operand(gate_up)


def _decoded(gate_up: Operand, route: GroupedRoute, earlier: Tensor) -> Tensor:
    """The values of a `_residual`. A compiled graph has them only once `earlier` exists."""
    data, scale, _ = gate_up
    if scale is None:
        return data
    scale, dtype = ops.after(scale, earlier), route.dtype
    if not route.plan.padded:
        return ops.decode(data, scale, list(blocks.ROW), dtype)
    runs = data.to(torch.bfloat16).unflatten(1, (scale.shape[1], -1))  # a compiler fuses all this
    return (runs * scale.unsqueeze(2).to(torch.bfloat16)).flatten(1).to(dtype)


_mlp = custom_vjp(_forward, _backward)
