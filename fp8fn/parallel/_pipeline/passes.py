"""The forward and backward passes of one call's microbatches through this rank's stages."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._autodiff.enclosing import enclosing
from fp8fn._model.context import Context
from fp8fn._model.load import token_mask
from fp8fn.parallel._pipeline.microbatches import Microbatch
from fp8fn.parallel._pipeline.tally import Tally

Finish = Callable[[Any, Any, Any, Microbatch], Tensor]  # of a model, params, state and batch


class Call(NamedTuple):
    """The arguments of one call.

    Attributes:
        finish: what the last stage computes from a microbatch.
        weights: the share of each microbatch in the loss.
    """

    params: dict[str, Any]
    state: Any
    buffers: Any
    batches: Sequence[Microbatch]
    finish: Finish
    weights: Tensor
    tally: Tally


class Passes:
    """Those of a model that is one stage. Gradients collect on the leaves among the arguments.

    They follow the rules of `shard_map`, but for the sums over replicas, which come after the last.

    Attributes:
        results: what `finish` gave for each microbatch, on the rank with the last stage.
    """

    def __init__(self, model: Any, call: Call, *, differentiate: bool) -> None:
        self.model, self.call, self.differentiate = model, call, differentiate
        self.results: dict[int, Tensor] = {}
        self._losses: dict[int, Tensor] = {}
        self._casts: dict[Any, Any] = {}
        self._replicas = math.prod(axis.size for axis in model._axes if axis.name != "pp")

    def run(self) -> None:
        for number in range(len(self.call.batches)):
            self.through(self.model, self.call.params, number, {}, None)
            if self.differentiate:
                self.from_loss(number)

    def through(
        self, part: Any, params: dict[str, Any], number: int, sums: Any, visit: Any
    ) -> dict[str, Tensor]:
        """Forward through a `part` of the model. Takes and returns the routers' sums so far."""
        call, batch = self.call, self.call.batches[number]
        sown: dict[str, Any] = dict.fromkeys(call.tally.sowing, ())
        bound = part._bound(call.buffers, stage=visit, sown=sown, mask=batch.mask)
        if casts := self._casts_of(part, params):
            batch = batch._replace(kwargs=batch.kwargs | {"fp8_weights": casts})
        with torch.set_grad_enabled(self.differentiate), _in_body(part._axes):
            # Autocast would cache its copies of leaves.
            params = {name: x.view_as(x) if _is_leaf(x) else x for name, x in params.items()}
            if is_last := visit is None or visit.stage.is_last:
                result = call.finish(bound, params, call.state, batch)
            else:
                bound.apply(params, call.state, *batch.args, **batch.kwargs)
            context = bound._with_tokens(Context(), batch.args, batch.kwargs)
            sums = call.tally.add(sown, token_mask(context, batch.args, batch.kwargs), sums)
            sown.clear()  # recomputed blocks may outlive this call, and with them its context
            if is_last:
                term = call.tally.term(sums, context.total, call.weights[number])
                self.results[number] = result.detach()
                if self.differentiate:
                    self._losses[number] = (result * call.weights[number] + term) / self._replicas
        return sums

    def from_loss(self, number: int) -> None:
        self.backward([self._losses.pop(number)], [None])

    def backward(self, results: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
        if pairs:
            with _without_autocast(results[0].device):
                torch.autograd.backward([x for x, _ in pairs], [grad for _, grad in pairs])  # type: ignore[arg-type]

    def _casts_of(self, part: Any, params: dict[str, Any]) -> Any:
        """Several microbatches share the weights' casts."""
        if len(self.call.batches) == 1 or not part._table.castable(params):
            return None
        if part not in self._casts:
            with torch.no_grad(), _without_autocast(self.call.weights.device):
                self._casts[part] = part.cast_weights(params, self.call.state)
        return self._casts[part]


def _is_leaf(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _without_autocast(device: torch.device) -> Any:
    off = functools.partial(torch.autocast, device.type, enabled=False)
    return contextlib.nullcontext() if device.type == "meta" else off()


@contextlib.contextmanager
def _in_body(axes: Sequence[Any]) -> Iterator[None]:
    """As in the body of `shard_map`."""
    outer = enclosing.axes
    try:
        enclosing.axes = tuple(axis.name for axis in axes)
        yield
    finally:
        enclosing.axes = outer
