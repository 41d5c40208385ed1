"""The cross-entropy of each row of logits, and its gradient, which is written over them.

A program reads its row twice: for the running maximum and sum, and then for the gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.softmax_gradient import Labels
from fp8fn.kernels.triton import launch
from fp8fn.kernels.triton.elements import Value
from fp8fn.kernels.triton.launch import Candidate, Launch

# Large programs, so that few rows are in flight and the second read may find them in the L2 cache.
_WIDE, _NARROW = Candidate(1, 16384, 32), Candidate(1, 1024, 4)

_LOWEST = tl.constexpr(-3.4e38)  # not -inf, which would give NaN for a run of masked classes


@triton.jit
def _load(row: Value, bias: Value, columns: Value, mask: Value) -> Value:
    x = tl.load(row + columns, mask, float("-inf")).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, mask, 0.0).to(tl.float32)
        x = x.to(row.dtype.element_ty).to(tl.float32)  # rounded as a linear layer's result is
    return x


@triton.jit
def softmax_gradient_kernel(
    logits: Value, bias: Value, labels: Value, count: Value, losses: Value, gradient: Value,
    classes: Value, ignore_index: Value, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """`gradient` may be `logits`, or None."""
    token = tl.program_id(0).to(tl.int64)
    row, tile = logits + token * classes, tl.arange(0, TILE_COLS)
    label = tl.load(labels + token)
    counted, known = label != ignore_index, (label >= 0) & (label < classes)
    label = tl.where(known, label, 0).to(tl.int32)
    picked = _load(row, bias, label, known)

    top, sums = tl.full((), _LOWEST, tl.float32), tl.zeros((TILE_COLS,), tl.float32)
    for start in range(0, classes, TILE_COLS):
        x = _load(row, bias, start + tile, start + tile < classes)
        new_top = tl.maximum(top, tl.max(x))  # drops a NaN, which the sum keeps
        sums = sums * tl.exp(top - new_top) + tl.exp(x - new_top)
        top = new_top
    total = tl.sum(sums)

    share = tl.div_rn(1.0, tl.maximum(tl.load(count).to(tl.float32), 1.0))
    share = tl.where(counted, tl.where(known, share, float("nan")), 0.0)
    tl.store(losses + token, tl.where(counted, (top - picked + tl.log(total)) * share, 0.0))
    if gradient is not None:
        tl.debug_barrier()  # every warp has read the label's logit before one overwrites it
        inverse = tl.div_rn(1.0, total)
        for start in range(0, classes, TILE_COLS):
            columns = start + tile
            probabilities = tl.exp(_load(row, bias, columns, columns < classes) - top) * inverse
            result = (probabilities - tl.where(columns == label, 1.0, 0.0)) * share
            result = result.to(gradient.dtype.element_ty)
            tl.store(gradient + token * classes + columns, result, columns < classes)


def softmax_gradient(
    logits: Tensor, bias: Tensor | None, labels: Labels, losses: Tensor, dtype: torch.dtype | None
) -> Tensor | None:
    """See `kernels.softmax_gradient`."""
    logits, bias = logits.contiguous(), None if bias is None else bias.contiguous()
    (tokens, classes), gradient = logits.shape, None
    if dtype is not None:
        gradient = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    inputs, outputs = (logits, bias, labels.classes, labels.divisor), (losses, gradient)
    args = (*inputs, *outputs, classes, labels.ignore_index)
    tile = _WIDE if classes >= _WIDE.cols else _NARROW
    launch.run(
        Launch("softmax_gradient", softmax_gradient_kernel, args, (tokens, 1), (tile,)),
        [x for x in inputs if x is not None],
        [x for x in outputs if x is not None],
    )
    return gradient
