"""The three matmuls of one call of a linear layer, and how they come by their operands."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fp8fn._layers.memo import Table
from fp8fn._layers.plan import Plan
from fp8fn.kernels.cast.prepare import WholeAmax, prepare
from fp8fn.kernels.cast.specs import Casts, Operand, OperandSpec
from fp8fn.kernels.gemm.matmul import warn_if_emulated

if TYPE_CHECKING:
    from fp8fn._layers.weights import Weight


@dataclass(frozen=True)
class Route:
    """Y = X W.mT and its gradients, on one device. It holds no tensors.

    Subclasses read a stored weight, or communicate over a mesh. A method that returns a function
    may have started a transfer, which that function waits for.
    """

    plan: Plan
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    out_dtype: torch.dtype
    input_shape: Sequence[int] = ()
    out_shape: Sequence[int] = ()

    def output(self, x: Operand, weight: Operand) -> Tensor:
        """The forward matmul."""
        warn_if_emulated(self.plan.target, self.plan.forward)
        return self.plan.forward(x, weight, self.out_dtype, fast_accum=True)

    def gradients(
        self,
        grad: Tensor,
        weight_t: Callable[[], Operand] | None,
        input_t: Operand | None,
        bins: Tensor | None,
        casts: Casts | None = None,
    ) -> tuple[Any, Any, Tensor | None]:
        """The backward matmuls: grad_x if `weight_t` is given, and grad_weight if `input_t` is.

        The third result is the amax of `grad`, which is there if `bins` are. With `casts`, which
        are what `cast_grad` would give, `grad` is not read.
        """
        plan, grad_x, grad_weight = self.plan, None, None
        straight, transposed, amax = casts or self.cast_grad(
            grad, bool(weight_t), bool(input_t), bins
        )
        # In this order, W can arrive during the first matmul and its gradient leave in the second.
        if input_t:
            warn_if_emulated(plan.target, plan.grad_weight)
            grad_t = transposed or Operand(grad.mT)
            grad_weight = self.reduce_grad(plan.grad_weight(grad_t, input_t, self.weight_dtype))
        if weight_t:
            warn_if_emulated(plan.target, plan.grad_input)
            grad_x = self.input_term(straight or Operand(grad), weight_t())
        if bins is not None and amax is None:  # no matmul read `grad`, which may be empty
            amax = torch.cat([grad.flatten(), grad.new_zeros(1)]).abs().amax().float()
        return grad_x, grad_weight() if grad_weight else None, amax

    def input_term(self, grad: Operand, weight_t: Operand) -> Any:
        """This layer's term of grad_x."""
        return self.plan.grad_input(grad, weight_t, self.input_dtype)

    def collect(self, terms: Sequence[Any], grad_weights: Sequence[Any]) -> tuple[Any, Any]:
        """grad_x and the weights' gradients, from what `gradients` gave for layers with one input.

        A route that `gathers_input` leaves its matmuls and its waits until here.
        """
        return functools.reduce(operator.add, terms) if terms else None, grad_weights

    @property
    def gathers_input(self) -> bool:
        """Whether the input is a shard of the tokens, so that forward is `gather_outputs`."""
        return False

    def gather_outputs(
        self,
        x: Tensor,
        bins: Tensor | None,
        keep: bool,
        multiply: Callable[[Operand], Sequence[Tensor]],
    ) -> tuple[Sequence[Tensor], Casts]:
        """`multiply` of all tokens, and with `keep` what `input_t` takes of them."""
        raise NotImplementedError

    def weight(self, weight: Weight) -> tuple[Operand, Tensor | None]:
        """W for forward, and the amax for its transpose if that is known."""
        (precast, _, amax), spec, later = weight.casts, self.plan.forward.b, self.plan.grad_input.b
        if precast:
            return laid_out(precast, spec), amax
        operand, _, amax = prepare(weight.values, spec, None, weight.bins[1], later=later)
        return operand or Operand(weight.values), amax

    def weight_t(self, weight: Weight, grad: Tensor) -> Callable[[], Operand]:
        """W.mT for backward, from `Weight.residual`. A compiled graph makes it after `grad`."""
        values, (_, precast, amax), spec = weight.values, weight.casts, self.plan.grad_input.b
        if precast:
            return lambda: laid_out(precast, spec)
        return lambda: (
            prepare(values, None, spec, weight.bins[1], amax, earlier=grad).transposed
            or Operand(values.mT)
        )

    def input_t(self, saved: Operand, grad: Tensor, shared: Table | None) -> Operand:
        """X.mT for backward, from what forward saved of it."""
        return saved

    def grad_specs(self, for_x: bool, for_weight: bool) -> tuple[OperandSpec | None, ...]:
        """The specs of G and G.mT, for those of the backward matmuls that run."""
        plan = self.plan
        return plan.grad_input.a if for_x else None, plan.grad_weight.a if for_weight else None

    def cast_grad(self, grad: Tensor, for_x: bool, for_weight: bool, bins: Tensor | None) -> Casts:
        straight, transposed = self.grad_specs(for_x, for_weight)
        whole_amax = self.whole_amax("grad", straight, transposed)
        return prepare(grad, straight, transposed, bins, whole_amax=whole_amax)

    @property
    def casts_grad_alone(self) -> bool:
        """Whether `cast_grad` needs nothing from other ranks."""
        return True

    def whole_amax(self, name: str, *specs: OperandSpec | None) -> WholeAmax:
        """How to find the amax for "x", "weight" or "grad", if a larger tensor's must be used."""
        return None

    def reduce_grad(self, grad_weight: Tensor) -> Callable[[], Tensor]:
        """The gradient of `Weight.values`, from the product G.mT X."""
        return lambda: grad_weight

    def finish(self, y: Tensor) -> Tensor:
        """The layer's result from the matrix that `output` gave, in differentiable operations."""
        return y.view(self.out_shape)


def laid_out(precast: Operand, spec: OperandSpec | None) -> Operand:
    return precast if spec is None else precast._replace(layout=spec.layout)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None
