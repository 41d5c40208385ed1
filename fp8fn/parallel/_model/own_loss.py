"""The loss that `apply` gives for `labels` on a mesh: that of the whole batch, or an error."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._internals import version
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._sharding.agreement import require_same

OWN_LOSS = (
    "apply: this model's own loss would be that of one rank's labels. Leave labels out, and pass "
    "the logits to model.cross_entropy."
)
COUNTED = "{}: all ranks' labels are counted, so pass no num_items_in_batch."
_TERM = (
    "apply: this model adds a term to its cross-entropy, such as a z-loss, that would be that of "
    "one rank's tokens or logits. Turn it off, or take the cross-entropy alone by shift_labels=."
)


class OwnLoss:
    """For one call, it gives a model the mesh's cross-entropy, and sees what becomes of that."""

    def __init__(self, cross_entropy: Callable[..., Tensor], axes: Sequence[Axis]) -> None:
        self._cross_entropy, self._axes = cross_entropy, axes
        self._given: list[tuple[Tensor, int | None]] = []

    def cross_entropy(
        self, logits: Tensor, labels: Tensor, ignore_index: int, count: Any
    ) -> Tensor:
        if count is not None:
            raise ValueError(COUNTED.format("apply"))
        loss = self._cross_entropy(logits, labels, ignore_index=ignore_index)
        self._given.append((loss, _changes(loss)))
        return loss

    def checked(self, result: Any) -> Any:
        """A loss that the model has changed is right if the ranks still agree on it."""
        if not self._given:
            raise ValueError(OWN_LOSS)
        is_tuple, (given, before) = isinstance(result, tuple), self._given[-1]
        loss = result[0] if is_tuple else getattr(result, "loss", None)
        if not isinstance(loss, Tensor) or loss.ndim > 0:
            return result
        if before is not None and getattr(result, "aux_loss", None) is not None:
            before += 1  # the whole batch's balancing loss is added in place
        if loss is given and _changes(loss) == before:
            return result
        loss = require_same(loss, self._axes, self._axes, _TERM)
        return (loss, *result[1:]) if is_tuple else type(result)(**{**result, "loss": loss})


def _changes(x: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() else version(x)
