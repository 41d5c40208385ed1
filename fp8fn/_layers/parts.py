"""The parts of a linear layer's forward and backward, which `linear` and `gated_mlp` assemble.

A Function takes tensors one by one, so each group of them is a flat tuple.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._checks import check_same_device
from fp8fn._internals import is_tracked
from fp8fn._layers.plan import Plan
from fp8fn._layers.route import GradCasts, Ready, Route
from fp8fn.kernels import ops
from fp8fn.kernels.gemm.matmul import Operand

Bins = tuple[Tensor | None, Tensor | None, Tensor | None]
NO_BINS: Bins = (None, None, None)

# A layer's tensors are its weight, its three bins, and what is `Ready`. The first four have
# gradients.
TENSORS, DIFFERENTIATED = 4 + len(Ready._fields), 4
NO_GRADIENTS = (None,) * (TENSORS - DIFFERENTIATED)


class Layer(NamedTuple):
    """A linear layer without its bias."""

    plan: Plan
    route: Route
    weight: Tensor
    bins: Bins
    ready: Ready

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

    def gradients(
        self,
        grad: Tensor,
        input_t: Operand | None,
        kept: Kept,
        needed: Sequence[bool],
        cast: GradCasts | None = None,
    ) -> tuple[Tensor | None, ...]:
        """Those `needed` of the gradients of the input, the weight and the three bins."""
        need_x, _, observe_x, observe_weight, observe_grad = needed
        plan, weight_t = self.plan, None
        if need_x:
            assert kept.weight is not None
            weight = Operand(kept.weight, kept.weight_scale)
            weight_t = self.route.weight_t(
                weight, plan.grad_input.b, kept.weight_bins, kept.weight_amax, grad
            )
        dtypes = (self.input_dtype, self.weight_dtype)
        grad_x, grad_weight, seen_grad = plan.gradients(
            grad, weight_t, input_t, dtypes, kept.grad_bins, observe_grad, self.route, cast
        )
        seen_x = _observe(kept.x_amax, plan.recipe.input_dtype, observe_x)
        seen_weight = _observe(kept.weight_amax, plan.recipe.weight_dtype, observe_weight)
        return grad_x, grad_weight, seen_x, seen_weight, seen_grad


def _observe(amax: Tensor | None, dtype: torch.dtype, needed: bool) -> Tensor | None:
    return ops.observe(amax, dtype) if needed and amax is not None else None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def groups(values: Sequence[Any], *sizes: int) -> list[Sequence[Any]]:
    """`values` cut into runs of these sizes, and then the rest."""
    runs = []
    for size in sizes:
        runs.append(values[:size])
        values = values[size:]
    return [*runs, values]
