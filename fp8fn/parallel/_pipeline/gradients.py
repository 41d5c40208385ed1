"""The gradients of a call's arguments: summed over microbatches, and then over their replicas."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._tree import partition
from fp8fn.kernels.formats import wide
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._sharding.shard_map import sum_in_buckets
from fp8fn.parallel._sharding.specs import P, match, replicated_axes


class Leaves:
    """Aliases of the trained parameters and of the state, on which backward leaves gradients.

    Attributes:
        params: all of them, with the trained ones replaced.
        state: likewise.
    """

    def __init__(self, params: Mapping[str, Any], state: Any, frozen: Collection[str]) -> None:
        self._trained = {
            name: x.detach().requires_grad_()
            for name, x in params.items()
            if name not in frozen and isinstance(x, Tensor)
        }
        rest = {name: x for name, x in params.items() if name not in self._trained}
        tensors, rebuild = partition(rest)
        self.params = rebuild([x.detach() for x in tensors]) | self._trained
        bins, self._rebuild = partition(state)
        self._bins = [x.detach().requires_grad_() for x in bins]
        self.state = self._rebuild(self._bins)
        self._sums: dict[str, Tensor] = {}

    def widen(self) -> None:
        """From now on, gradients of 16 bits are summed in fp32."""
        sums = self._sums
        for name, x in self._trained.items():

            def add(x: Tensor, name: str = name) -> None:
                assert x.grad is not None
                sums[name] = sums[name].add_(x.grad) if name in sums else x.grad.to(wide(x.dtype))
                x.grad = None

            if x.dtype != wide(x.dtype):
                x.register_post_accumulate_grad_hook(add)

    def gradients(self, specs: Mapping[str, P], axes: list[Axis]) -> tuple[dict[str, Tensor], Any]:
        """This rank's shards of those of the parameters, and the observations. Call it once."""
        grads = {
            name: self._sums.pop(name).to(x.dtype) if name in self._sums else _take_grad(x)
            for name, x in self._trained.items()
        }
        tree = grads, self._rebuild(map(_take_grad, self._bins))
        own = {name: specs[name] for name in grads} or P()
        leaves, rebuild = match("value_and_grad", "grads", tree, (own, P()), axes)
        replicas = [replicated_axes(leaf.layout, axes) for leaf in leaves]
        sums = sum_in_buckets(replicas, [leaf.tensor for leaf in leaves])
        return rebuild(
            [_over_holders(x, leaf.layout) for x, leaf in zip(sums, leaves, strict=True)]
        )


def _take_grad(x: Tensor) -> Tensor:
    grad, x.grad = x.grad, None
    return torch.zeros_like(x) if grad is None else grad


def _over_holders(grad: Tensor, layout: Sequence[Sequence[Axis]]) -> Tensor:
    """The sum over the stages that share a parameter. They add in one order, and so stay equal."""
    for axis in [axis for dim in layout for axis in dim if len(axis.holders) > 1]:
        counts = [int(axis.holds and rank in axis.holders) for rank in range(axis.size)]
        copies = grad.reshape(1, -1).expand(sum(counts), -1).flatten()
        sizes = [count * grad.numel() for count in counts]
        terms = wire.start_uneven(copies, axis, sizes, sizes)()
        grad = terms.view(len(axis.holders), *grad.shape).sum(0, dtype=grad.dtype)
    return grad
