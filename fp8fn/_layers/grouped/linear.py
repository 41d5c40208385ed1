"""A linear layer with a weight for each group of its input's rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp, without_gradient
from fp8fn._checks import check_same_device, check_source
from fp8fn._internals import in_graph
from fp8fn._layers.grouped.route import GroupedRoute, Saved, route_for
from fp8fn._layers.route import autocast_dtype
from fp8fn._layers.weights import Weight, as_weight, linear_bins
from fp8fn._quantized import Quantized, check_quantized, extents, with_own_scales
from fp8fn._recipe import Recipe, quantizes, resolve
from fp8fn._state import ScaleState
from fp8fn.kernels.blocks import Block, grid
from fp8fn.kernels.grouped.cast import Matrices
from fp8fn.kernels.grouped.groups import Groups, groups_of_sizes


def grouped_linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    sizes: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: str | Recipe = "rowwise",
    state: Mapping[str, ScaleState] | None = None,
) -> Tensor:
    """`linear` on each group of rows: x [T, K], weight [E, N, K] and bias [E, N] give [T, N].

    The rows are sorted by group, and the integers `sizes` [E] add up to T. They stay on the device,
    so new sizes compile nothing anew. A group may be empty, and no scale spans two.

    A delayed recipe needs `state`, from `init_linear_state(experts=E)`. A group without rows keeps
    its entry. `x` may be `Quantized`, as `parallel.dispatch` gives it.

    Backward: as for `linear`.

    >>> weight = torch.tensor([1.0, 2.0, 4.0]).view(3, 1, 1).expand(3, 1, 8)
    >>> grouped_linear(torch.ones(3, 8), weight, torch.tensor([1, 0, 2])).flatten()
    tensor([ 8., 32., 32.])
    """
    where, recipe = "grouped_linear", resolve(recipe)
    rows, (stack,) = as_rows(where, x, recipe), as_stacks(where, recipe, weight=weight)
    count, features, width = weight.shape
    check_indices(where, "sizes", sizes)
    if x.shape[1] != width or sizes.shape != (count,):
        raise ValueError(
            f"{where}: x must be [T, K], weight [E, N, K] and sizes [E], but they are "
            f"{list(x.shape)}, {list(weight.shape)} and {list(sizes.shape)}."
        )
    if bias is not None and bias.shape != (count, features):
        raise ValueError(f"{where}: bias must be [{count}, {features}], not {list(bias.shape)}.")
    bins = linear_bins(where, "state", recipe, state, count)
    check_same_device(
        where, x=rows.values, weight=stack.values, sizes=sizes, bias=bias, state=bins[0]
    )
    return apply_grouped(rows, Weight(stack.values, bins, *stack[2:]), sizes, bias)


class Rows(NamedTuple):
    """X [T, K]. If that is `Quantized`, `values` are its carrier, and the rest are its fields."""

    values: Tensor
    data: Tensor | None = None
    scale: Tensor | None = None
    block: Block = ()
    power_of_two: bool = False

    @staticmethod
    def of(x: Tensor | Quantized) -> "Rows":
        if isinstance(x, Tensor):
            return Rows(x)
        return Rows(x.carrier, x.data.detach(), x.scale.detach(), extents(x), x.power_of_two)

    def route(self, weight: Weight) -> GroupedRoute:
        x = self.values
        return route_for(weight, x, autocast_dtype(x) or x.dtype, self.power_of_two)

    def at(self, index: Tensor | None) -> Matrices:
        if self.data is None or self.scale is None:
            return Matrices(self.values, rows=index)
        block = tuple(map(int, self.block))
        return Matrices(self.data, self.scale.reshape(grid(self.data.shape, block)), block, index)


def as_rows(where: str, x: Any, recipe: Recipe) -> Rows:
    """The `Rows` for a user's `x`."""
    _check_operand(where, "x", x, recipe)
    if len(x.shape) != 2:
        raise ValueError(f"{where}: x must be [T, K], not {list(x.shape)}. Flatten the tokens.")
    return Rows.of(x)


def as_stacks(where: str, recipe: Recipe, **weights: Any) -> list[Weight]:
    """A `Weight` without state for each of a user's stacks."""
    stacks = []
    for name, weight in weights.items():
        _check_operand(where, name, weight, recipe)
        if len(weight.shape) != 3:
            raise ValueError(
                f"{where}: {name} must have three dims, the first for the experts, but it is "
                f"{list(weight.shape)}."
            )
        weight = with_own_scales(weight) if isinstance(weight, Quantized) else weight
        stacks.append(as_weight(where, name, weight, recipe, (None, None, None)))
    return stacks


def _check_operand(where: str, name: str, x: Any, recipe: Recipe) -> None:
    if isinstance(x, Quantized):
        check_quantized(where, name, x)
    elif quantizes(recipe) or not (isinstance(x, Tensor) and x.is_cpu and x.is_floating_point()):
        check_source(where, name, x)


def check_indices(where: str, name: str, x: Any) -> None:
    if not isinstance(x, Tensor) or x.is_floating_point() or x.dtype == torch.bool:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{where}: {name} must be a tensor of integers, not {found}.")


@in_graph
def apply_grouped(x: Rows, weight: Weight, sizes: Tensor, bias: Tensor | None) -> Tensor:
    """`grouped_linear`, on one device or on a mesh."""
    route, rows = x.route(weight), x.values.shape[0]
    groups = without_gradient(lambda n: Groups(*groups_of_sizes(n, rows, route.plan.padded)), sizes)
    return _grouped((route, x.values.dtype, bias is None or bias.dtype), x, weight, bias, groups)


@in_graph
def stacked_linear(x: Tensor, weight: Weight) -> Tensor:
    """`linear` on each of x [E, M, K] and its weight."""
    return _stacked((Rows(x).route(weight), x.dtype, None), Rows(x), weight, None, None)


def as_stack(weight: Weight) -> Weight:
    """A fresh weight as a stack of one."""
    x, own, grad = (None if bins is None else bins.unsqueeze(0) for bins in weight.bins)
    return Weight(weight.values.unsqueeze(0), (x, own, grad), weight.recipe)


def add_bias(y: Tensor, bias: Tensor | None, groups: Any) -> Tensor:
    return y if bias is None else y.add_(bias.to(y.dtype).index_select(0, groups.owners))


# The route, and the dtypes of the input and the bias.
_Static = tuple[GroupedRoute, torch.dtype, Any]


def _forward(
    static: _Static, wanted: Any, x: Rows, weight: Weight, bias: Tensor | None, groups: Any
) -> Any:
    route, (_, of_weight, *_) = static[0], wanted
    index = groups.sources if groups and route.plan.padded else None
    y, saved = route.forward(x.at(index), groups, weight, route.weight(weight), of_weight.values)
    y = add_bias(y, bias, groups)
    residuals = {"saved": saved, "weight": weight, "groups": groups}
    return y if index is None else y.index_select(0, groups.places), residuals


def _backward(
    static: _Static, wanted: Any, grad: Tensor, saved: Saved, weight: Weight, groups: Any
) -> Any:
    (route, input_dtype, bias_dtype), (of_x, of_weight, for_bias, _) = static, wanted
    index = groups.sources if groups and route.plan.padded else None
    fetch = route.weight(weight, grad) if of_x.values else None
    rows, grad_x, grad_bias = Matrices(grad, rows=index), None, None
    casts = route.cast_grad(rows, groups, weight, of_x.values, of_weight)
    pending = route.grad_weight(casts, saved, groups, weight, of_weight)
    if fetch:
        grad_x = route.grad_input(casts, groups, fetch, input_dtype)
        grad_x = grad_x if index is None else grad_x.index_select(0, groups.places)
    if for_bias:
        grad_bias = route.grad_bias(
            rows.values(grad.dtype, route.plan.padded).data, groups, bias_dtype
        )
    return (grad_x,), pending(), grad_bias


_grouped = custom_vjp(_forward, _backward)
_stacked = custom_vjp(_forward, _backward, stacked=True)
