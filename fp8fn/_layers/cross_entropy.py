"""A classifier's last layer and its cross-entropy, a few tokens at a time."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn._checks import check_same_device
from fp8fn._layers.cross_entropy_chunks import Settings, cross_entropy
from fp8fn._layers.plan import RecipeConstants, plan_for
from fp8fn._layers.route import autocast_dtype
from fp8fn._layers.weights import Bins, Weight, as_weight, check_layer, linear_bins
from fp8fn._quantized import Quantized
from fp8fn._recipe import Recipe, resolve, to_text
from fp8fn._state import ScaleState

IGNORED = -100
REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor | Quantized,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: str | Recipe = "none",
    state: Mapping[str, ScaleState] | None = None,
    ignore_index: int = IGNORED,
    chunk: int | None = None,
    reduction: str = "mean",
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """The mean cross-entropy of `linear(x, weight, bias)`, or zero if every label is ignored.

    `x` is [..., K] and `labels` [...]. Only the logits of `chunk` tokens exist at a time: by
    default an eighth of them, or a quarter in bf16 on a GPU, and at most 2,048. Under an FP8
    `recipe`, no scale spans two chunks.

    `reduction` may also be "sum", or "none" for each token's loss, which is zero if it is ignored.
    The logits are multiplied by `logit_scale`, and then become `softcap * tanh(logits / softcap)`.

    Backward: the gradients of a mean or a sum are computed along with it, so no matmul runs twice.
    Under "none", backward makes each chunk's logits again.

    >>> linear_cross_entropy(torch.ones(5, 8), torch.ones(2, 8), torch.zeros(5, dtype=torch.int64))
    tensor(0.6931)
    """
    where = "linear_cross_entropy"
    layer, labels = checked_head(where, x, weight, labels, bias, recipe, state)
    options = checked_options(where, ignore_index, chunk, reduction, softcap, logit_scale)
    count = (labels != ignore_index).sum() if reduction == "mean" else None
    return chunked_loss(Classifier.of(x, layer, bias), labels, count, options)


class Classifier(NamedTuple):
    """A last layer with its input x [..., K], and its weight in high precision."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    bins: Bins
    recipe: RecipeConstants

    @staticmethod
    def of(x: Tensor, weight: Weight, bias: Tensor | None) -> "Classifier":
        return Classifier(x, weight.whole(), bias, weight.bins, weight.recipe)


class LossOptions(NamedTuple):
    """A `chunk` of 0 is the default. Unless it is `per_token`, the loss is a sum."""

    ignore_index: int
    chunk: int
    logit_scale: float
    softcap: float | None
    per_token: bool


def checked_head(
    where: str, x: Tensor, weight: Any, labels: Any, bias: Any, recipe: Any, state: Any
) -> tuple[Weight, Tensor]:
    """The `Weight` and the labels for a user's arguments."""
    recipe = resolve(recipe)
    layer = as_weight(where, "weight", weight, recipe, linear_bins(where, "state", recipe, state))
    check_layer(where, x, layer, bias)
    labels = as_labels(where, labels)
    check_labels(where, x.shape[:-1], labels)
    check_same_device(where, x=x, labels=labels)
    return layer, labels


def checked_options(
    where: str, ignore_index: int, chunk: Any, reduction: Any, softcap: Any, logit_scale: Any
) -> LossOptions:
    if chunk is not None and (not isinstance(chunk, int) or chunk < 1):
        raise ValueError(f"{where}: chunk must be a positive integer, not {chunk!r}.")
    check_reduction(where, reduction)
    if softcap is not None and not _is_between(softcap, 0, math.inf):
        raise ValueError(f"{where}: softcap must be a positive number or None, not {softcap!r}.")
    if not _is_between(logit_scale, -math.inf, math.inf):
        raise ValueError(
            f"{where}: logit_scale must be a finite number, not {logit_scale!r}. To train a "
            "scale, multiply x and the bias by it."
        )
    return LossOptions(ignore_index, chunk or 0, logit_scale, softcap, reduction == "none")


def _is_between(number: Any, low: float, high: float) -> bool:
    return isinstance(number, (int, float)) and not isinstance(number, bool) and low < number < high


def check_reduction(where: str, reduction: Any) -> None:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"{where}: reduction must be one of {REDUCTIONS}, not {reduction!r}.")


def as_labels(where: str, labels: Any) -> Tensor:
    """As int64, since a narrower type would wrap `ignore_index` onto a real label."""
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        found = labels.dtype if isinstance(labels, Tensor) else type(labels).__name__
        raise TypeError(f"{where}: labels must be a tensor of integers, not {found}.")
    return labels.long()


def check_labels(where: str, tokens: Sequence[int], labels: Tensor) -> None:
    if list(labels.shape) != list(tokens):
        raise ValueError(
            f"{where}: the tokens are {list(tokens)}, so labels must be integers of that "
            f"shape, not {labels.dtype} {list(labels.shape)}."
        )


def differentiable(loop: Callable[..., list[Tensor]]) -> Callable[..., Tensor]:
    """`chunked_loss` by another `loop`, which gets any further arguments after its own."""
    vjp = custom_vjp(functools.partial(_forward, loop), functools.partial(_backward, loop))

    def loss(
        layer: Classifier, labels: Tensor, divisor: Tensor | None, options: LossOptions, *more: Any
    ) -> Tensor:
        """The tokens' losses over `divisor`: their sum, or each in the shape of `labels`."""
        x, weight, bias, bins, recipe = layer
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        result = vjp((recipe, options, more), rows, weight, bias, bins, labels.reshape(-1), divisor)
        return result.view(labels.shape) if options.per_token else result

    return loss


_Static = tuple[RecipeConstants, LossOptions, Sequence[Any]]
_as_text = functools.cache(to_text)


def _run(
    loop: Any, static: _Static, wanted: Any, args: Any, dtype: torch.dtype, weights: Tensor | None
) -> tuple[Tensor, list[Any]]:
    """Each token's share, and the six gradients of their sum, or None where one is not wanted."""
    (recipe, options, more), (x, weight, bias, bins, labels, divisor) = static, args
    needed = [bool(flag) for flag in (*wanted[:3], *wanted[3])] if wanted else [False] * 6
    softcap = None if options.softcap is None else float(options.softcap)
    text, scale = _as_text(plan_for(recipe, x).recipe), float(options.logit_scale)
    settings = Settings(text, dtype, needed, options.ignore_index, options.chunk, scale, softcap)
    losses, *found = loop(x, weight, [bias, *bins, labels, divisor, weights], *settings, *more)
    return losses, [found.pop(0) if flag else None for flag in needed]


def _forward(loop: Any, static: _Static, wanted: Any, *args: Any) -> Any:
    x, weight, bias, bins, _, _ = args
    check_same_device("linear_cross_entropy", x=x, state=bins[0])
    dtype = torch.float64 if x.dtype == torch.float64 else autocast_dtype(x) or x.dtype
    dtypes = [None if t is None else t.dtype for t in (x, weight, bias)]
    if static[1].per_token:  # the gradients depend on each token's cotangent
        losses, _ = _run(loop, static, None, args, dtype, None)
        return losses, {"dtypes": dtypes, "again": (args, dtype), "found": None}
    losses, found = _run(loop, static, wanted, args, dtype, None)
    return losses.sum(), {"dtypes": dtypes, "again": None, "found": found}


def _backward(
    loop: Any, static: _Static, wanted: Any, cotangent: Tensor, dtypes: Any, again: Any, found: Any
) -> Any:
    if again is None:
        convert = functools.partial(_scaled, cotangent)
        observed = [None if seen is None else seen.clone() for seen in found[3:]]
    else:
        _, found = _run(loop, static, wanted, again[0], again[1], cotangent)
        convert, observed = functools.partial(Tensor.to), found[3:]
    pairs = zip(found, dtypes, strict=False)
    grads = [None if grad is None else convert(grad, dtype) for grad, dtype in pairs]
    return *grads, observed, None, None


def _scaled(factor: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """grad * factor in `dtype`, which on a GPU is one kernel."""
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))


chunked_loss = differentiable(cross_entropy)
