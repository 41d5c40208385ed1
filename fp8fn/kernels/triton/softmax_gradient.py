"""The cross-entropy of each row of logits, and its gradient, which is written over them.

A program reads its row twice: for the running maximum and sum, and then for the gradient. If ranks
share the classes, those are two launches, between which the ranks exchange their statistics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.softmax_gradient import Capping, Labels, Shard
from fp8fn.kernels.triton import launch
from fp8fn.kernels.triton.elements import Value
from fp8fn.kernels.triton.launch import Candidate, Launch

# Large programs, so that few rows are in flight and the second read may find them in the L2 cache.
_WIDE, _NARROW = Candidate(1, 16384, 32), Candidate(1, 1024, 4)

_LOWEST = tl.constexpr(-3.4e38)  # not -inf, which would give NaN for a run of masked classes


@triton.jit
def _tanh(x: Value) -> Value:
    """By its series near zero, where the exponential would lose digits that a large cap shows."""
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315))))
    return tl.where(square < 1.0 / 64, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def _load(
    row: Value, bias: Value, columns: Value, mask: Value, scale: Value, softcap: Value
) -> Value:
    """The logits as the softmax sees them, or -inf outside the mask."""
    x = tl.load(row + columns, mask, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, mask, 0.0).to(tl.float32)
        x = x.to(row.dtype.element_ty).to(tl.float32)  # rounded as a linear layer's result is
    if softcap is not None:
        x = _tanh(x * (scale / softcap)) * softcap
    elif scale is not None:
        x *= scale
    return tl.where(mask, x, float("-inf"))


@triton.jit
def _statistics(
    row: Value, bias: Value, label: Value, classes: Value, scale: Value, softcap: Value,
    TILE_COLS: tl.constexpr,
) -> Value:  # fmt: skip
    """The three that `Shard` describes. `label` is -1 if the row does not have it."""
    picked = _load(row, bias, tl.maximum(label, 0), label >= 0, scale, softcap)
    tile = tl.arange(0, TILE_COLS)
    top, sums = tl.full((), _LOWEST, tl.float32), tl.zeros((TILE_COLS,), tl.float32)
    for start in range(0, classes, TILE_COLS):
        x = _load(row, bias, start + tile, start + tile < classes, scale, softcap)
        new_top = tl.maximum(top, tl.max(x))  # drops a NaN, which the sum keeps
        sums = sums * tl.exp(top - new_top) + tl.exp(x - new_top)
        top = new_top
    return top, tl.sum(sums), tl.where(label >= 0, picked, 0.0)


@triton.jit
def _merged(stacked: Value, ranks: Value) -> Value:
    """The statistics of all classes, from each rank's."""
    top = tl.full((), _LOWEST, tl.float32)
    total, picked = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for rank in range(0, ranks):
        theirs = stacked + 3 * (rank * tl.num_programs(0) + tl.program_id(0))
        new_top = tl.maximum(top, tl.load(theirs))
        total *= tl.exp(top - new_top)
        total += tl.load(theirs + 1) * tl.exp(tl.load(theirs) - new_top)
        top, picked = new_top, picked + tl.load(theirs + 2)
    return top, total, picked


@triton.jit
def _local(label: Value, first: Value, classes: Value) -> Value:
    return tl.where((label >= first) & (label - first < classes), label - first, -1).to(tl.int32)


@triton.jit
def softmax_statistics_kernel(
    logits: Value, bias: Value, labels: Value, statistics: Value, classes: Value, first: Value,
    scale: Value, softcap: Value, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row, label = logits + token * classes, _local(tl.load(labels + token), first, classes)
    top, total, picked = _statistics(row, bias, label, classes, scale, softcap, TILE_COLS)
    tl.store(statistics + 3 * token, top)
    tl.store(statistics + 3 * token + 1, total)
    tl.store(statistics + 3 * token + 2, picked)


@triton.jit
def softmax_gradient_kernel(
    logits: Value, bias: Value, labels: Value, count: Value, weights: Value, stacked: Value,
    losses: Value, gradient: Value, classes: Value, first: Value, scale: Value, softcap: Value,
    all_classes: Value, ranks: Value, ignore_index: Value,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """`gradient` may be `logits`, or None. `stacked` has the ranks' statistics, or is None."""
    token = tl.program_id(0).to(tl.int64)
    row, label = logits + token * classes, tl.load(labels + token)
    counted, known = label != ignore_index, (label >= 0) & (label < all_classes)
    label = _local(label, first, classes)
    if stacked is None:
        top, total, picked = _statistics(row, bias, label, classes, scale, softcap, TILE_COLS)
    else:
        top, total, picked = _merged(stacked, ranks)

    share = tl.full((), 1.0, tl.float32)
    if count is not None:
        share = tl.div_rn(1.0, tl.maximum(tl.load(count).to(tl.float32), 1.0))
    if weights is not None:
        share *= tl.load(weights + token)
    share = tl.where(counted, tl.where(known, share, float("nan")), 0.0)
    tl.store(losses + token, tl.where(counted, (top - picked + tl.log(total)) * share, 0.0))
    if gradient is not None:
        tl.debug_barrier()  # every warp has read the label's logit before one overwrites it
        inverse = tl.div_rn(1.0, total)
        if scale is not None:
            share *= scale
        for start in range(0, classes, TILE_COLS):
            columns = start + tl.arange(0, TILE_COLS)
            x = _load(row, bias, columns, columns < classes, scale, softcap)
            result = (tl.exp(x - top) * inverse - tl.where(columns == label, 1.0, 0.0)) * share
            if softcap is not None:
                result *= (softcap - x) * (softcap + x) * (1.0 / (softcap * softcap))
            result = result.to(gradient.dtype.element_ty)
            tl.store(gradient + token * classes + columns, result, columns < classes)


def softmax_gradient(
    logits: Tensor,
    bias: Tensor | None,
    labels: Labels,
    losses: Tensor,
    dtype: torch.dtype | None,
    capping: Capping,
    shard: Shard | None,
) -> Tensor | None:
    """See `kernels.softmax_gradient`."""
    logits, bias = logits.contiguous(), None if bias is None else bias.contiguous()
    (tokens, classes), gradient, stacked = logits.shape, None, None
    scale = None if capping == Capping() else float(capping.scale)
    softcap = None if capping.softcap is None else float(capping.softcap)
    row = (classes, shard.start if shard else 0, scale, softcap)

    def run(name: str, kernel: Any, reads: Any, writes: Any, *rest: int) -> None:
        tile = _WIDE if classes >= _WIDE.cols else _NARROW
        launch.run(
            Launch(name, kernel, (*reads, *writes, *row, *rest), (tokens, 1), (tile,)),
            [x for x in reads if x is not None],
            [x for x in writes if x is not None],
        )

    inputs = (logits, bias, labels.classes)
    if shard is not None:
        statistics = losses.new_empty(tokens, 3)
        run("softmax_statistics", softmax_statistics_kernel, inputs, (statistics,))
        stacked = shard.stack(statistics)
    if dtype is not None:
        gradient = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    run(
        "softmax_gradient",
        softmax_gradient_kernel,
        (*inputs, labels.divisor, labels.weights, stacked),
        (losses, gradient),
        shard.size if shard else classes,
        1 if stacked is None else len(stacked),
        labels.ignore_index,
    )
    return gradient
