"""A classifier's last layer and its cross-entropy, a few tokens at a time."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn._checks import check_same_device
from fp8fn._layers.cross_entropy_chunks import cross_entropy
from fp8fn._layers.plan import RecipeConstants, plan_for
from fp8fn._layers.route import autocast_dtype
from fp8fn._layers.weights import Bins, Weight, as_weight, check_layer, linear_bins
from fp8fn._quantized import Quantized
from fp8fn._recipe import Recipe, resolve, to_text
from fp8fn._state import ScaleState

IGNORED = -100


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
) -> Tensor:
    """The mean cross-entropy of `linear(x, weight, bias)`, or zero if every label is ignored.

    `x` is [..., K] and `labels` [...]. Only the logits of `chunk` tokens exist at a time: by
    default an eighth of them, or a quarter in bf16 on a GPU, and at most 2,048. Under an FP8
    `recipe`, no scale spans two chunks.

    Backward: the gradients are computed along with the loss, so no matmul runs twice.

    >>> linear_cross_entropy(torch.ones(5, 8), torch.ones(2, 8), torch.zeros(5, dtype=torch.int64))
    tensor(0.6931)
    """
    recipe = resolve(recipe)
    bins = linear_bins("linear_cross_entropy", "state", recipe, state)
    layer = as_weight("linear_cross_entropy", "weight", weight, recipe, bins)
    check_layer("linear_cross_entropy", x, layer, bias)
    if chunk is not None and (not isinstance(chunk, int) or chunk < 1):
        raise ValueError(f"linear_cross_entropy: chunk must be a positive integer, not {chunk!r}.")
    labels = as_labels("linear_cross_entropy", labels)
    check_labels("linear_cross_entropy", x, labels)
    return chunked_loss(x, layer, bias, labels, None, ignore_index, chunk or 0)


def as_labels(where: str, labels: Any) -> Tensor:
    """As int64, since a narrower type would wrap `ignore_index` onto a real label."""
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        found = labels.dtype if isinstance(labels, Tensor) else type(labels).__name__
        raise TypeError(f"{where}: labels must be a tensor of integers, not {found}.")
    return labels.long()


def check_labels(where: str, x: Tensor, labels: Tensor) -> None:
    if labels.shape != x.shape[:-1]:
        raise ValueError(
            f"{where}: the tokens are {list(x.shape[:-1])}, so labels must be integers of that "
            f"shape, not {labels.dtype} {list(labels.shape)}."
        )
    check_same_device(where, x=x, labels=labels)


def chunked_loss(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    labels: Tensor,
    count: Tensor | None = None,
    ignore_index: int = IGNORED,
    chunk: int = 0,
) -> Tensor:
    """The sum of the tokens' losses, over `count` or the labels'. A `chunk` of 0 is the default."""
    count = (labels != ignore_index).sum() if count is None else count
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    static = (weight.recipe, ignore_index, chunk)
    return _loss(static, rows, weight.whole(), bias, weight.bins, labels.reshape(-1), count)


_as_text = functools.cache(to_text)


def _forward(
    static: tuple[RecipeConstants, int, int],
    wanted: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    bins: Bins,
    labels: Tensor,
    count: Tensor,
) -> Any:
    (recipe, ignore_index, chunk), (for_x, for_weight, for_bias, for_bins, *_) = static, wanted
    check_same_device("linear_cross_entropy", x=x, state=bins[0])
    dtype = torch.float64 if x.dtype == torch.float64 else autocast_dtype(x) or x.dtype
    needed = [bool(flag) for flag in (for_x, for_weight, for_bias, *for_bins)]
    text = _as_text(plan_for(recipe, x).recipe)
    loss, *found = cross_entropy(
        x, weight, bias, *bins, labels, count, text, dtype, ignore_index, chunk, needed
    )
    grad_x, grad_weight, grad_bias, *observed = (found.pop(0) if flag else None for flag in needed)
    dtypes = [None if t is None else t.dtype for t in (x, weight, bias)]
    return loss, {"grads": [grad_x, grad_weight, grad_bias], "dtypes": dtypes, "observed": observed}


def _backward(_: Any, wanted: Any, factor: Tensor, grads: Any, dtypes: Any, observed: Any) -> Any:
    pairs = zip(grads, dtypes, strict=True)
    scaled = [None if grad is None else _scaled(grad, factor, dtype) for grad, dtype in pairs]
    return *scaled, [None if seen is None else seen.clone() for seen in observed], None, None


_loss = custom_vjp(_forward, _backward)


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """grad * factor in `dtype`, which on a GPU is one kernel."""
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))
