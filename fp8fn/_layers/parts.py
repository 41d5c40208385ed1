"""The parts of a linear layer's forward and backward, which `linear` and `gated_mlp` assemble.

A Function takes tensors one by one, so each group of them is a flat tuple.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._checks import check_same_device
from fp8fn._internals import is_tracked
from fp8fn._layers.plan import Plan, largest
from fp8fn._layers.route import Ready, Route
from fp8fn._recipe import Recipe
from fp8fn.kernels import ops
from fp8fn.kernels.cast.specs import Operand

Bins = tuple[Tensor | None, Tensor | None, Tensor | None]
NO_BINS: Bins = (None, None, None)

# A layer's tensors are its weight, its three bins, and what is `Ready`. The first four have
# gradients.
TENSORS, DIFFERENTIATED = 4 + len(Ready._fields), 4


class Layer(NamedTuple):
    """A linear layer without its bias."""

    plan: Plan
    route: Route
    weight: Tensor
    bins: Bins
    ready: Ready

    @property
    def features(self) -> int:
        """The width of the result."""
        return self.route.features(self.weight)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, *self.bins, *self.ready

    def call(self, x: Tensor, *, needs_grad: bool = False) -> "Call":
        """A call on `x`, or with `needs_grad` on something like it that needs a gradient."""
        check_same_device("linear", x=x, state=self.bins[0])
        dtypes = (autocast_dtype(x) or x.dtype, x.dtype, self.weight.dtype)
        keep = (is_tracked(self.weight), needs_grad or is_tracked(x))
        return Call(self.plan, self.route, *dtypes, *keep)


class Kept(NamedTuple):
    """What a layer's backward reads, apart from its input."""

    weight: Tensor | None
    weight_scale: Tensor | None
    x_amax: Tensor | None
    weight_amax: Tensor | None
    x_bins: Tensor | None
    weight_bins: Tensor | None
    grad_bins: Tensor | None


@dataclass(frozen=True)
class Call:
    """What is static about one call of a layer."""

    plan: Plan
    route: Route
    out_dtype: torch.dtype
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    keep_input: bool
    keep_weight: bool

    def output(self, x: Operand, tensors: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        """The result, and the weight's amax."""
        weight, _, bins, _, *ready = tensors
        needs = (self.plan.forward.b, self.plan.grad_input.b)
        operand, amax = self.route.weight(weight, needs, bins, Ready(*ready))
        return self.route.output(self.plan.output(x, operand, self.out_dtype)), amax

    def keep(
        self, tensors: Sequence[Any], x_amax: Tensor | None, weight_amax: Tensor | None
    ) -> Kept:
        weight, x_bins, weight_bins, grad_bins, *ready = tensors
        data, scale = self.route.keep(weight, Ready(*ready)) if self.keep_weight else (None, None)
        return Kept(data, scale, x_amax, weight_amax, x_bins, weight_bins, grad_bins)

    def weight_t(self, kept: Kept, grad: Tensor) -> Callable[[], Operand]:
        """A function that waits for the transpose of W."""
        assert kept.weight is not None
        weight, spec = Operand(kept.weight, kept.weight_scale), self.plan.grad_input.b
        return self.route.weight_t(weight, spec, kept.weight_bins, kept.weight_amax, grad)

    def gradients(
        self,
        grad: Tensor,
        input_t: Operand | None,
        kept: Kept,
        needed: Sequence[bool],
        cast: Any = None,
    ) -> tuple[Tensor | None, ...]:
        """Those `needed` of the gradients of the input, the weight and the three bins."""
        plan, (need_x, _, *observed) = self.plan, needed
        weight_t = self.weight_t(kept, grad) if need_x else None
        users = plan.grad_input if need_x else None, plan.grad_weight if input_t else None
        cast = cast or self.route.grad(grad, *users, kept.grad_bins)
        dtypes = (self.input_dtype, self.weight_dtype)
        grads = plan.gradients(grad, weight_t, input_t, dtypes, None, False, self.route, cast)[:2]
        amax = largest(grad) if observed[2] and cast[2] is None else cast[2]  # no matmul read it
        (seen,) = observations(plan.recipe, [(kept.x_amax, kept.weight_amax, amax)], [observed])
        return *grads, *seen


def observations(
    recipe: Recipe, amaxes: Sequence[Sequence[Tensor | None]], needed: Sequence[Sequence[bool]]
) -> list[list[Tensor | None]]:
    """For each layer, those `needed` of the observations of its input, weight and gradient."""
    dtypes = recipe.input_dtype, recipe.weight_dtype, recipe.grad_dtype
    wanted = {
        (i, j): amax
        for i, layer in enumerate(amaxes)
        for j, amax in enumerate(layer)
        if needed[i][j] and amax is not None
    }
    counts = ops.observe_each(list(wanted.values()), [dtypes[j] for _, j in wanted])
    seen = dict(zip(wanted, counts, strict=True))
    return [[seen.get((i, j)) for j in range(len(dtypes))] for i in range(len(amaxes))]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def padded_gradients(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Some layers' gradients, with None for each of their tensors that has none."""
    padding, starts = (None,) * (TENSORS - DIFFERENTIATED), range(0, len(grads), DIFFERENTIATED)
    return [grad for i in starts for grad in (*grads[i : i + DIFFERENTIATED], *padding)]


def groups(values: Sequence[Any], *sizes: int) -> list[Sequence[Any]]:
    """`values` cut into runs of these sizes, and then the rest."""
    runs = []
    for size in sizes:
        runs.append(values[:size])
        values = values[size:]
    return [*runs, values]
