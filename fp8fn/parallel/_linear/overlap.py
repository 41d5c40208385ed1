"""The route of a sequence-parallel layer that multiplies some tokens while others travel."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fp8fn._layers.memo import Table
from fp8fn._layers.route import Route
from fp8fn._recipe import Recipe, quantizes
from fp8fn.kernels.blocks import TENSOR
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.recast import transpose
from fp8fn.kernels.cast.specs import Casts, Operand
from fp8fn.kernels.gemm.matmul import warn_if_emulated
from fp8fn.parallel._linear.rings import Multiply, gather_matmul, matmul_scatter
from fp8fn.parallel._linear.tokens import (
    amax_of,
    can_recast,
    saved_input,
    token_parcel,
    travels_in_fp8,
)


def can_overlap(recipe: Recipe) -> bool:
    """Whether forward can multiply one rank's tokens before it has seen the others."""
    if recipe.forward is None:
        return not quantizes(recipe)
    block = recipe.forward[0] or TENSOR
    return block == TENSOR or block[0] == 1


@dataclass(frozen=True, kw_only=True)
class OverlapRoute(Route):
    """A mixin before `MeshRoute`. Here a column layer's input is this rank's tokens.

    A column layer gathers in forward and scatters in backward, and a row layer the other way round.
    The weight's gradient is one matmul over all tokens, as it is without overlap.
    """

    style: str
    tokens: Any

    @property
    def gathers_input(self) -> bool:
        return self.style == "column"

    def gather_outputs(
        self, x: Tensor, bins: Tensor | None, keep: bool, multiply: Multiply
    ) -> tuple[Sequence[Tensor], Casts]:
        shard, spec = x.view(self.input_shape), self.plan.forward.a
        parcel = token_parcel(shard, self.tokens, spec, bins)
        ys, whole = gather_matmul(parcel, multiply)
        saved = None
        if keep and spec is None:
            saved = Operand(whole().data.mT.detach())
        elif keep:
            saved = saved_input(self.plan, shard, whole, keep)
        return ys, Casts(None, saved, amax_of(parcel))

    def input_t(self, saved: Operand, grad: Tensor, shared: Table | None) -> Operand:
        return saved if self.plan.forward.a is None else super().input_t(saved, grad, shared)

    def output(self, x: Operand, weight: Operand) -> Tensor:
        if self.gathers_input:
            return super().output(x, weight)
        lead, spec = self.input_shape[:-1], self.plan.forward.a
        return matmul_scatter(
            [x], spec, lead, self.tokens, lambda rows: Route.output(self, rows[0], weight)
        )

    def input_term(self, grad: Operand, weight_t: Operand) -> Any:
        return (grad, weight_t, self) if self.gathers_input else super().input_term(grad, weight_t)

    def reduce_grad(self, grad_weight: Tensor) -> Callable[[], Any]:
        """A column layer waits for it in `collect`, behind the input's gradient."""
        wait = super().reduce_grad(grad_weight)
        return (lambda: wait) if self.gathers_input else wait

    def collect(self, terms: Sequence[Any], grad_weights: Sequence[Any]) -> tuple[Any, Any]:
        if not self.gathers_input:
            return super().collect(terms, grad_weights)

        def multiply(grads: Sequence[Operand]) -> Tensor:
            pairs = zip(grads, terms, strict=True)
            products = [Route.input_term(route, grad, w) for grad, (_, w, route) in pairs]
            return functools.reduce(operator.add, products)

        grads, spec, grad_x = [grad for grad, *_ in terms], self.plan.grad_input.a, None
        if grads:
            grad_x = matmul_scatter(grads, spec, self.out_shape[:-1], self.tokens, multiply)
        return grad_x, [None if wait is None else wait() for wait in grad_weights]

    def gradients(
        self,
        grad: Tensor,
        weight_t: Callable[[], Operand] | None,
        input_t: Operand | None,
        bins: Tensor | None,
        casts: Casts | None = None,
    ) -> tuple[Any, Any, Tensor | None]:
        spec, later = self.grad_specs(True, bool(input_t))
        in_fp8 = spec and travels_in_fp8(spec) and (not input_t or can_recast(spec, later))
        by_token = spec is None or spec.cast.block[0] == 1
        if self.gathers_input or weight_t is None or not (in_fp8 or by_token):
            return super().gradients(grad, weight_t, input_t, bins, casts)

        parcel = token_parcel(
            grad.reshape(self.out_shape), self.tokens, spec if in_fp8 else None, bins
        )
        operand = weight_t()
        warn_if_emulated(self.plan.target, self.plan.grad_input)

        def multiply(rows: Operand) -> list[Tensor]:
            rows = rows if in_fp8 else prepare(rows.data, spec, None).straight or rows
            return [self.input_term(rows, operand)]

        (grad_x,), whole = gather_matmul(parcel, multiply)
        transposed, amax = None, amax_of(parcel)
        if input_t and in_fp8 and spec and later:
            transposed = transpose(whole(), spec, later)
        elif input_t:
            values = whole().data
            _, transposed, amax = prepare(values, None, later, bins)
            transposed = transposed or Operand(values.mT)
        rest = super().gradients(grad, None, input_t, bins, Casts(None, transposed, amax))
        return grad_x, rest[1], rest[2]
