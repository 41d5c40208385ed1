"""Taking a language model's loss at the input of its head, so that its logits need not be made."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8fn._internals import has_hooks
from fp8fn._layers.cross_entropy import IGNORED, as_labels, check_labels, chunked_loss
from fp8fn._model.context import Context, Converted, mix_in
from fp8fn._model.huggingface.adapters import trained_copy
from fp8fn._model.huggingface.modules import find_head, is_causal_lm
from fp8fn._model.linear import is_plain_linear, weight_of
from fp8fn._model.load import Total

_REFUSED = "loss: this model {}. Use apply(..., labels=labels).loss, which holds all the logits."


class LossLabels(NamedTuple):
    """Each token's label, and what the sum of the losses is divided by if not by their count.

    With `given_to_model`, the model gets labels too, so that it shows what its own loss is.
    """

    ids: Tensor
    ignore_index: int
    divisor: Tensor | None
    given_to_model: bool

    @staticmethod
    def of(labels: Any, shift_labels: Any, ignore_index: int, count: Any) -> "LossLabels":
        if (labels is None) == (shift_labels is None):
            raise ValueError("loss: pass either labels= or shift_labels=.")
        ids = as_labels("loss", shift_labels if labels is None else labels)
        ids = ids if labels is None else _shifted(ids, ignore_index)
        count = None if count is None else torch.as_tensor(count, device=ids.device)
        return LossLabels(ids, ignore_index, count, labels is not None)


def _shifted(labels: Tensor, ignore_index: int) -> Tensor:
    """For each token, the next one's label."""
    return F.pad(labels[..., 1:], (0, 1), value=ignore_index)


def plain_head(module: nn.Module) -> str | None:
    """The name of the head, if it is an `nn.Linear` that does nothing else."""
    if (name := find_head(module)) is None:
        return None
    head = trained_copy(module.get_submodule(name))
    if not isinstance(head, nn.Linear) or not is_plain_linear(head) or has_hooks(head):
        return None
    return next(name for name, layer in module.named_modules() if layer is head)


def has_loss_function(module: nn.Module) -> bool:
    return hasattr(type(module), "loss_function")


def open_loss(module: nn.Module, head: str | None) -> None:
    """Let a call's context replace the head's matmul and the standard loss."""
    if head is not None:
        mix_in(module.get_submodule(head), Head)
    for owner in [m for m in module.modules() if is_causal_lm(m) and has_loss_function(m)]:
        if "_loss_function" not in vars(owner):
            mix_in(owner, CausalLM)


class Head(Converted):
    def forward(self, input: Tensor) -> Tensor:
        replacement = self.fp8_context.head
        return super().forward(input) if replacement is None else replacement(self, input)


class CausalLM(Converted):
    @property
    def loss_function(self) -> Any:
        from transformers.modeling_utils import PreTrainedModel

        replacement = self.fp8_context.loss_function
        # Dynamo cannot reach a property through super().
        return PreTrainedModel.loss_function.fget(self) if replacement is None else replacement


def as_loss_function(cross_entropy: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`cross_entropy(logits, labels, ignore_index, count)` with the signature of transformers'."""

    def loss_function(
        logits: Tensor,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = IGNORED,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        ids = _shifted(labels, ignore_index) if shift_labels is None else shift_labels
        return cross_entropy(logits, ids, ignore_index, num_items_in_batch)

    return loss_function


def take_loss(
    run: Callable[[Context], Any], labels: LossLabels, context: Context, total: Total
) -> Tensor:
    """The loss at the head during `run`, which must return the head's result as its logits.

    `total` sums it over ranks. What the model adds to it must be that of the whole batch already.
    """
    taken: dict[str, Tensor] = {}

    def head(layer: Any, x: Tensor) -> Tensor:
        """Notes the loss, and returns NaN in place of the logits."""
        check_labels("loss", x, labels.ids)
        weight = weight_of(layer)
        loss = chunked_loss(x, weight, layer.bias, labels.ids, labels.divisor, labels.ignore_index)
        # fp32, so that a model's `logits.float()` gives the same tensor.
        nan = torch.full((), torch.nan, dtype=torch.float32, device=x.device)
        logits = nan.expand(*x.shape[:-1], layer.out_features)
        # The model gets a zero as its own loss, and may add a router's loss to that in place.
        taken.update(loss=loss, logits=logits, auxiliary=torch.zeros_like(loss))
        return logits

    result = run(replace(context, head=head, loss_function=lambda *_, **__: taken["auxiliary"]))
    # Left in the dict, the loss would be kept alive by its own recomputed blocks.
    loss, logits, auxiliary = [taken.pop(key, None) for key in ("loss", "logits", "auxiliary")]
    if not isinstance(result, tuple):
        result = (getattr(result, "loss", None), getattr(result, "logits", result))
    if loss is None or auxiliary is None or not any(x is logits for x in result):
        raise NotImplementedError(_REFUSED.format("changes its logits after its head"))
    if labels.given_to_model and result[0] is not auxiliary:
        raise NotImplementedError(_REFUSED.format("has a loss of its own kind"))
    return (loss if total is None else total(loss)) + auxiliary
