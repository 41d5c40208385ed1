"""Getting at the input of a language model's head, so that its logits need not be made."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8fn._internals import has_hooks
from fp8fn._layers.cross_entropy import as_labels, check_labels, chunked_loss
from fp8fn._layers.weights import Weight
from fp8fn._model.skeleton import mix_in, obstacle
from fp8fn._recipe import Recipe

_HIGH_PRECISION = Recipe.named("none")
_REFUSED = "loss: this model {}. Use apply(..., labels=labels).loss, which holds all the logits."


def is_causal_lm(module: nn.Module) -> bool:
    """Whether this is a transformers model whose labels are its own tokens."""
    names = [cls.__name__ for cls in type(module).__mro__]
    return hasattr(module, "config") and any(
        name.endswith(("ForCausalLM", "LMHeadModel")) for name in names
    )


def find_head(module: nn.Module) -> str | None:
    """The name of the layer that gives a transformers model its logits."""
    asked = (getattr(type(m), "get_output_embeddings", lambda m: None)(m) for m in module.modules())
    head = next((head for head in asked if head is not None), None)
    return next((name for name, layer in module.named_modules() if layer is head), None)


class Target(NamedTuple):
    """Each token's label, and what the sum is divided by if not by the labels' count.

    With `is_own`, the model gets labels too, so that it shows what its own loss is.
    """

    labels: Tensor
    ignore_index: int
    divisor: Tensor | None
    is_own: bool

    @staticmethod
    def of(labels: Any, shift_labels: Any, ignore_index: int, count: Any) -> "Target":
        if (labels is None) == (shift_labels is None):
            raise ValueError("loss: pass either labels= or shift_labels=.")
        given = as_labels("loss", shift_labels if labels is None else labels)
        given = given if labels is None else F.pad(given[..., 1:], (0, 1), value=ignore_index)
        count = None if count is None else torch.as_tensor(count, device=given.device)
        return Target(given, ignore_index, count, labels is not None)


def prepare_head(module: nn.Module, skeleton: nn.Module) -> str | None:
    """Make the head ready for `take_loss` and return its name, if it is a plain linear layer."""
    name = find_head(module)
    head = None if name is None else module.get_submodule(name)
    if not isinstance(head, nn.Linear) or obstacle(head, None) or has_hooks(head):
        return None
    head = skeleton.get_submodule(str(name))
    mix_in(head, _Head)
    for owner in filter(is_causal_lm, list(skeleton.modules())):
        if hasattr(type(owner), "loss_function") and "_loss_function" not in vars(owner):
            # Dynamo cannot reach a property through super().
            standard = cast(Any, type(owner)).loss_function
            vars(owner)["fp8_loss"] = (head, standard.fget, standard.fset)
            mix_in(owner, _Owner)
    return name


class _Head:
    """While it has an `fp8_target`, notes the loss, and returns NaN in place of the logits."""

    fp8_target: Target | None = None

    def forward(self: Any, input: Tensor) -> Tensor:
        if self.fp8_target is None:
            return super().forward(input)  # type: ignore[misc]
        labels, ignore_index, count, _ = self.fp8_target
        check_labels("loss", input, labels)
        if hasattr(self, "fp8_recipe"):
            weight = self.described()
        else:
            weight = Weight.fresh(self.weight, _HIGH_PRECISION)
        loss = chunked_loss(input, weight, self.bias, labels, count, ignore_index)
        # fp32, so that a model's `logits.float()` gives the same tensor.
        nothing = torch.full((), torch.nan, dtype=torch.float32, device=input.device)
        logits = nothing.expand(*input.shape[:-1], self.out_features)
        self.fp8_taken = (loss, logits, torch.zeros_like(loss))
        return logits

    def no_loss(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        """A zero, to which the model may add a router's loss in place."""
        return self.fp8_taken[2]


class _Owner:
    """A causal language model, whose standard loss is left to its head while that takes one."""

    @property
    def loss_function(self: Any) -> Any:
        head, get, _ = self.fp8_loss
        return get(self) if head.fp8_target is None else head.no_loss

    @loss_function.setter
    def loss_function(self: Any, function: Any) -> None:
        self.fp8_loss[2](self, function)


def take_loss(
    skeleton: nn.Module, name: str | None, target: Target, run: Callable[[], Any]
) -> Tensor:
    """The loss at the head during `run()`, which must return the head's result as its logits."""
    if name is None:
        raise NotImplementedError(
            "loss: this needs a transformers model whose head is a plain nn.Linear. For another, "
            "call linear_cross_entropy on the last hidden states."
        )
    head: Any = skeleton.get_submodule(name)
    head.fp8_target, head.fp8_taken = target, (None, None, None)
    try:
        result = run()
        loss, logits, further = head.fp8_taken
    finally:
        head.fp8_target = head.fp8_taken = None
    results = result
    if not isinstance(result, tuple):
        results = (getattr(result, "loss", None), getattr(result, "logits", result))
    if loss is None or not any(x is logits for x in results):
        raise NotImplementedError(_REFUSED.format("changes its logits after its head"))
    if target.is_own and results[0] is not further:
        raise NotImplementedError(_REFUSED.format("has a loss of its own kind"))
    return loss + further
