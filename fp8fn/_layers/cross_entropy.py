"""A classifier's last layer and its cross-entropy, a few tokens at a time."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.functions import Final, PerExample, mark_constant
from fp8fn._checks import check_same_device
from fp8fn._internals import in_graph, is_tracked
from fp8fn._layers.cross_entropy_chunks import cross_entropy
from fp8fn._layers.linear import check_layer, linear_bins
from fp8fn._layers.parts import Bins, autocast_dtype
from fp8fn._quantized import Quantized, dequantize
from fp8fn._recipe import Recipe, from_constants, resolve, to_constants, to_text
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
    check_layer("linear_cross_entropy", x, weight, bias, recipe)
    if chunk is not None and (not isinstance(chunk, int) or chunk < 1):
        raise ValueError(f"linear_cross_entropy: chunk must be a positive integer, not {chunk!r}.")
    labels = as_labels("linear_cross_entropy", labels)
    check_labels("linear_cross_entropy", x, labels)
    weight = dequantize(weight) if isinstance(weight, Quantized) else weight
    options = (to_constants(recipe), ignore_index, chunk or 0)
    return chunked_loss(x, weight, bias, bins, labels, None, *options)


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


@in_graph
def chunked_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    bins: Bins,
    labels: Tensor,
    count: Tensor | None,
    recipe: tuple[Any, ...],
    ignore_index: int,
    chunk: int,
) -> Tensor:
    """The sum of the tokens' losses, over `count` or the labels'. A `chunk` of 0 is the default."""
    count = (labels != ignore_index).sum() if count is None else count
    check_same_device("linear_cross_entropy", x=x, state=bins[0])
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    inputs = (rows, weight, bias, *bins)
    needed = [t is not None and is_tracked(t) for t in inputs]
    dtype = torch.float64 if x.dtype == torch.float64 else autocast_dtype(x) or x.dtype
    options = (_as_text(_hashable(recipe)), dtype, ignore_index, chunk, needed)
    return _Loss.apply(options, *inputs, labels.reshape(-1), count)[0]


def _hashable(constants: Any) -> Any:
    """A compiled graph may hand tuples back as lists."""
    return tuple(map(_hashable, constants)) if isinstance(constants, (tuple, list)) else constants


@functools.cache
def _as_text(recipe: tuple[Any, ...]) -> str:
    return to_text(from_constants(recipe))


class _Loss(PerExample):
    """Returns the loss, and then the gradients of its first six tensors."""

    @staticmethod
    def forward(options: Any, *tensors: Any) -> tuple[Tensor | None, ...]:
        loss, *grads = cross_entropy(*tensors, *options)
        remaining = iter(grads)
        return loss, *(next(remaining) if needed else None for needed in options[-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.dtypes = [None if x is None else x.dtype for x in inputs[1:4]]
        mark_constant(ctx, output[1:])
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        if grad is None:
            return (None,) * 9
        return None, *_LossGradients.apply(ctx.dtypes, grad, *ctx.saved_tensors), None, None


class _LossGradients(Final):
    @staticmethod
    def forward(dtypes: Any, factor: Tensor, anchor: Tensor, *grads: Any) -> tuple[Any, ...]:
        pairs = zip(grads, dtypes, strict=False)
        scaled = [None if grad is None else _scaled(grad, factor, dtype) for grad, dtype in pairs]
        return *scaled, *(None if seen is None else seen.clone() for seen in grads[3:])


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """grad * factor in `dtype`, which on a GPU is one kernel."""
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))
