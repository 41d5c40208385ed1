"""Taking a language model's loss at the input of its head, so that its logits need not be made."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8fn._checks import check_same_device
from fp8fn._internals import has_hooks
from fp8fn._layers.cross_entropy import (
    IGNORED,
    Classifier,
    LossOptions,
    as_labels,
    check_labels,
    check_reduction,
    chunked_loss,
)
from fp8fn._layers.route import autocast_dtype
from fp8fn._layers.weights import check_layer
from fp8fn._model.context import Context, Converted, mix_in
from fp8fn._model.huggingface.adapters import trained_copy
from fp8fn._model.huggingface.deferred import Logits, Loss, refuse
from fp8fn._model.huggingface.modules import find_head, has_causal_loss
from fp8fn._model.linear import is_plain_linear, weight_of


class LossLabels(NamedTuple):
    """The labels, and what the sum of the losses is divided by if not by their count.

    If they are `given_to_model`, its own code says which token predicts which. Otherwise `ids` has
    each token's own.
    """

    ids: Tensor
    ignore_index: int
    divisor: Tensor | None
    given_to_model: bool
    reduction: str = "mean"

    @staticmethod
    def of(
        labels: Any, shift_labels: Any, ignore_index: int, count: Any, reduction: str = "mean"
    ) -> "LossLabels":
        if (labels is None) == (shift_labels is None):
            raise ValueError("loss: pass either labels= or shift_labels=.")
        check_reduction("loss", reduction)
        if count is not None and reduction != "mean":
            raise ValueError(
                f"loss: num_items_in_batch is for a mean, but reduction is {reduction!r}."
            )
        ids = as_labels("loss", shift_labels if labels is None else labels)
        if labels is not None and ignore_index != IGNORED:  # the only one that every model knows
            ids, ignore_index = ids.masked_fill(ids == ignore_index, IGNORED), IGNORED
        count = None if count is None else torch.as_tensor(count, device=ids.device)
        return LossLabels(ids, ignore_index, count, labels is not None, reduction)

    def added_to(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The model's keyword arguments."""
        return kwargs | {"labels": self.ids} if self.given_to_model else kwargs


def shifted(labels: Tensor, shift: int, ignore_index: int) -> Tensor:
    """For each token, the label that is `shift` places ahead of it."""
    return F.pad(labels[..., shift:], (0, shift), value=ignore_index)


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


def has_standard_loss(module: nn.Module) -> bool:
    """Whether its `loss_function` is transformers' own for a causal language model."""
    is_replaced = "_loss_function" in vars(module)
    return has_loss_function(module) and has_causal_loss(module) and not is_replaced


def open_loss(module: nn.Module, head: str | None) -> None:
    """Let a call's context replace the head's matmul and the standard loss."""
    if head is not None:
        mix_in(module.get_submodule(head), Head)
    for owner in filter(has_loss_function, module.modules()):
        if vars(owner).get("loss_type", "") is None:  # its default, without a warning in the graph
            vars(owner)["loss_type"] = "ForCausalLM"
        if has_standard_loss(owner):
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
        ids = shifted(labels, 1, ignore_index) if shift_labels is None else shift_labels
        return cross_entropy(logits, ids, ignore_index, num_items_in_batch)

    return loss_function


class Losses:
    """How one process gets from a head's input to the loss. A mesh overrides each step."""

    def logits(self, layer: Any, x: Tensor) -> Logits:
        """What the head returns."""
        weight = weight_of(layer)
        check_layer("loss", x, weight, layer.bias)
        head = Classifier.of(x, weight, layer.bias)
        return Logits(head, autocast_dtype(x) or x.dtype, 0, layer.out_features)

    def cross_entropy(
        self, logits: Logits, ids: Tensor, labels: LossLabels, options: LossOptions
    ) -> Tensor:
        """For `ids`, the labels of `logits`. A loss for each token is for each of the head's."""
        ids, count = labels_at_head(logits, ids, options.ignore_index), labels.divisor
        if count is None and labels.reduction == "mean":
            count = (ids != options.ignore_index).sum()
        return chunked_loss(logits.head, ids, count, options)

    def check_terms(self) -> None:
        """Raise unless what the model adds to its loss is that of the whole batch."""


def labels_at_head(logits: Logits, ids: Tensor, ignore_index: int) -> Tensor:
    """The label of each of the head's tokens. Those that the model left out are ignored."""
    check_labels("loss", logits.lead, ids)
    check_same_device("loss", x=logits.head.x, labels=ids)
    shape = logits.head.x.shape[:-1]
    if logits.tokens is not None:
        ignored = ids.new_full((math.prod(shape),), ignore_index)
        ids = ignored.scatter(0, logits.tokens.flatten(), ids.flatten())
    return ids.reshape(shape)


def take_loss(
    run: Callable[[Context], Any], labels: LossLabels, context: Context, losses: Losses
) -> Tensor:
    """The loss of `run`, during which the head returns a stand-in for its logits."""
    result = run(replace(context, head=losses.logits))
    if isinstance(result, (tuple, list)):
        found = result[0]
    elif labels.given_to_model:
        found = getattr(result, "loss", None)
    else:
        found = getattr(result, "logits", result)
    if not labels.given_to_model:
        if not isinstance(found, Logits):
            refuse("does not return the result of its head as its logits")
        found = Loss(found.copy(), labels.ids, labels.ignore_index)
    elif not isinstance(found, Loss):
        refuse("returns no loss, or one that does not come from the result of its head")

    logits, per_token = found.logits, labels.reduction == "none"
    options = LossOptions(found.ignore_index, 0, *logits.capping, per_token)
    loss = losses.cross_entropy(logits, as_labels("loss", found.labels), labels, options)
    if per_token and not labels.given_to_model:
        loss = loss if logits.tokens is None else loss.flatten()[logits.tokens]
        return loss.reshape(labels.ids.shape)
    if found.terms and labels.reduction == "mean":
        losses.check_terms()
        return sum(found.terms, loss)
    return loss
