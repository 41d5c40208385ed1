"""Layers that multiply one input, such as q, k and v, or gate and up.

On a GPU their casts share launches. In each direction where no scale would span two of them, they
also share one GEMM.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fp8fn._layers.parts import Call, Kept, observations
from fp8fn._layers.route import LOCAL, Ready
from fp8fn.kernels.cast.prepare import by_triton, prepare_by_triton
from fp8fn.kernels.cast.specs import Casts, Join, Operand
from fp8fn.kernels.gemm import matmul

# For a layer: whether the gradients of its weight and of its three bins are needed.
Needed = Sequence[bool]
Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Siblings:
    """The calls of one or more layers, and the output features of each.

    Unless they run `together`, each does what it would do alone.
    """

    calls: tuple[Call, ...]
    sizes: tuple[int, ...]
    together: bool

    @staticmethod
    def of(x: Tensor, calls: Sequence[Call], sizes: Sequence[int]) -> "Siblings":
        """For the matrix `x`."""
        first, plan = calls[0], calls[0].plan
        together = (
            len(calls) > 1
            and all(call.plan is plan and call.weight_dtype == first.weight_dtype for call in calls)
            and all(product.gemm for product in (plan.forward, plan.grad_input))
            and by_triton(x, *plan.operands)
            and all(sizes)
            and first.route.whole_amax("grad", plan.grad_input.a) is None
            and first.route.whole_amax("grad", plan.grad_weight.a) is None
        )
        return Siblings(tuple(calls), tuple(sizes), together)

    @property
    def joins_forward(self) -> bool:
        """Whether the results are columns of one matrix."""
        return self.together and self.calls[0].plan.forward.can_join("n", self.sizes)

    @property
    def _has_fresh_weights(self) -> bool:
        return all(call.route is LOCAL for call in self.calls)

    def outputs(
        self, x: Operand, layers: Sequence[Sequence[Any]]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor | None]]:
        """Each layer's result, and its weight's amax."""
        if not self.together:
            pairs = [call.output(x, one) for call, one in zip(self.calls, layers, strict=True)]
            return [y for y, _ in pairs], [amax for _, amax in pairs]
        plan, dtype = self.calls[0].plan, self.calls[0].out_dtype
        spec, later = plan.forward.b, plan.grad_input.b
        joined = self.joins_forward
        weights: Sequence[Any]
        if self._has_fresh_weights:
            join, (whole, _, bins, *_) = Join(0, joined, False), zip(*layers, strict=True)
            casts = prepare_by_triton(whole, spec, None, bins, later=later, join=join)
            weights, _, amaxes = zip(*casts, strict=True)
        else:
            made = [
                call.route.weight(weight, (spec, later), bins, Ready(*ready))
                for call, (weight, _, bins, _, *ready) in zip(self.calls, layers, strict=True)
            ]
            weights, amaxes = zip(*made, strict=True)
            weights = [matmul.join(weights, spec, 0)] if joined and spec else weights
        if joined:
            return plan.output(x, weights[0], dtype).split(list(self.sizes), 1), amaxes
        return [plan.output(x, weight, dtype) for weight in weights], amaxes

    def join_for(self, need_x: bool, needed: Sequence[Needed]) -> Join | None:
        """How to cast the results' gradients for `gradients`, or None if each is cast alone."""
        plan, for_weights = self.calls[0].plan, {layer[0] for layer in needed}
        if not self.together or len(for_weights) > 1 or not (need_x or True in for_weights):
            return None
        straight = need_x and plan.grad_input.can_join("k", self.sizes)
        return Join(1, straight, True in for_weights and plan.grad_weight.can_join("m", self.sizes))

    def gradients(
        self,
        grads: Sequence[Tensor | None],
        input_t: Operand | None,
        kept: Sequence[Kept],
        need_x: bool,
        needed: Sequence[Needed],
        casts: Sequence[Casts] = (),
    ) -> tuple[Tensor | None, list[Gradients]]:
        """The input's gradient, and for each layer those of its weight and its three bins.

        With `casts`, which are made as `join_for` says, `grads` only order a compiled graph.
        """
        given = [grad for grad in grads if grad is not None]
        join = self.join_for(need_x, needed)
        if join is not None and len(given) == len(grads):
            return self._together(given, input_t, kept, need_x, needed, casts, join)
        each: list[Gradients] = []
        for i, (call, grad) in enumerate(zip(self.calls, grads, strict=True)):
            if grad is None:
                each.append((None,) * (1 + len(needed[i])))
                continue
            operand, cast = input_t if needed[i][0] else None, casts[i] if casts else None
            each.append(call.gradients(grad, operand, kept[i], (need_x, *needed[i]), cast))
        return _sum([layer[0] for layer in each]), [layer[1:] for layer in each]

    def _together(
        self,
        grads: Sequence[Tensor],
        input_t: Operand | None,
        kept: Sequence[Kept],
        need_x: bool,
        needed: Sequence[Needed],
        casts: Sequence[Any],
        join: Join,
    ) -> tuple[Tensor | None, list[Gradients]]:
        first, plan = self.calls[0], self.calls[0].plan
        weights_t = self._weights_t(kept, join.straight, grads[0]) if need_x else list
        if not casts:
            specs = plan.grad_input.a if need_x else None, plan.grad_weight.a if input_t else None
            casts = prepare_by_triton(grads, *specs, [one.grad_bins for one in kept], join=join)

        pending: Sequence[Callable[[], Tensor | None]] = [lambda: None] * len(grads)
        if input_t:
            parts = [
                plan.grad_weight(cast.transposed or Operand(grad.mT), input_t, first.weight_dtype)
                for cast, grad in zip(casts[: 1 if join.transposed else None], grads, strict=False)
            ]
            if join.transposed:
                parts = [part.detach() for part in parts[0].split(list(self.sizes))]
            pending = [c.route.grad_weight(g) for c, g in zip(self.calls, parts, strict=True)]
        pairs: Any = zip(casts, weights_t(), strict=False)
        grad_x = _sum([plan.grad_input(cast.straight, w, first.input_dtype) for cast, w in pairs])

        amaxes = [(k.x_amax, k.weight_amax, c.amax) for k, c in zip(kept, casts, strict=True)]
        seen = observations(plan.recipe, amaxes, [layer[1:] for layer in needed])
        return grad_x, [(wait(), *layer) for wait, layer in zip(pending, seen, strict=True)]

    def _weights_t(
        self, kept: Sequence[Any], joined: bool, grad: Tensor
    ) -> Callable[[], Sequence[Any]]:
        """A function that gives the weights' transposes, or the one that joins them."""
        spec = self.calls[0].plan.grad_input.b
        assert spec is not None
        if self._has_fresh_weights:
            weights, bins = [one.weight for one in kept], [one.weight_bins for one in kept]
            amaxes, join = [one.weight_amax for one in kept], Join(0, False, joined)
            return lambda: [
                casts.transposed
                for casts in prepare_by_triton(
                    weights, None, spec, bins, amaxes, join=join, earlier=grad
                )
            ][: 1 if joined else None]
        started = [call.weight_t(one, grad) for call, one in zip(self.calls, kept, strict=True)]
        if joined:
            return lambda: [matmul.join([wait() for wait in started], spec, 1)]
        return lambda: [wait() for wait in started]


def _sum(terms: Sequence[Tensor | None]) -> Tensor | None:
    given = [term for term in terms if term is not None]
    return sum(given[1:], given[0]) if given else None
