"""Each token's cross-entropy, and the gradient of its logits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn.kernels.targets import target_of


class Labels(NamedTuple):
    """The class of each token, as contiguous int64.

    The losses are divided by `divisor`, and each is multiplied by its entry of `weights`.
    """

    classes: Tensor
    ignore_index: int
    divisor: Tensor | None = None
    weights: Tensor | None = None


class Capping(NamedTuple):
    """The logits become `scale * logits`, and then with a cap `softcap * tanh(that / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None


class Shard(NamedTuple):
    """The logits are those of `size` classes from `start` on, and other ranks have the rest.

    `stack` gives every rank's statistics [tokens, 3] along a new first dim. Those of a token are
    its largest logit, the sum of the exponentials relative to that, and its label's logit or zero.
    """

    start: int
    size: int
    stack: Callable[[Tensor], Tensor]


UNCHANGED = Capping()


def softmax_gradient(
    logits: Tensor,
    bias: Tensor | None,
    labels: Labels,
    losses: Tensor,
    dtype: torch.dtype | None,
    capping: Capping = UNCHANGED,
    shard: Shard | None = None,
) -> Tensor | None:
    """Write each row's share of the loss to `losses`. Returns the gradient in `dtype`, if given.

    `logits` is [tokens, classes], and is used up. `bias` has its dtype. A label that is out of
    range raises on a CPU, and makes its row's loss and gradient NaN in the Triton kernel.
    """
    if logits.dtype != torch.float64 and len(logits) and target_of(logits.device).plain_triton:
        from fp8fn.kernels.triton import softmax_gradient as kernel  # only a GPU needs Triton

        return kernel.softmax_gradient(logits, bias, labels, losses, dtype, capping, shard)
    return reference(logits, bias, labels, losses, dtype, capping, shard)


def reference(
    logits: Tensor,
    bias: Tensor | None,
    labels: Labels,
    losses: Tensor,
    dtype: torch.dtype | None,
    capping: Capping = UNCHANGED,
    shard: Shard | None = None,
) -> Tensor | None:
    """`softmax_gradient` in plain torch."""
    (classes, ignore_index, divisor, weights), (scale, softcap) = labels, capping
    counted, share = classes != ignore_index, losses.new_ones(()) if weights is None else weights
    if divisor is not None:
        share = share * divisor.clamp_min(1).to(losses.dtype).reciprocal()
    share = torch.where(counted, share, 0)

    values, tanh = logits if bias is None else logits.add_(bias), None
    if softcap is not None:
        tanh = values.to(losses.dtype).mul_(scale / softcap).tanh_()
        values = tanh * softcap
    elif scale != 1:
        values = values.to(losses.dtype).mul_(scale)

    if shard is None:
        logs, index, here = values.log_softmax(-1, dtype=losses.dtype), classes, counted
        each = F.nll_loss(logs, classes, ignore_index=ignore_index, reduction="none")
    else:
        index = classes - shard.start
        here = counted & (index >= 0) & (index < logits.shape[1])
        logs, each = _sharded_log_softmax(values.to(losses.dtype), index, here, shard)
        # For its check of the labels' range, which every rank then makes.
        zeros = each.new_zeros(()).expand(len(each), shard.size)
        each = (each + zeros.gather(1, (classes * counted).unsqueeze(1))[:, 0]).where(counted, 0)
    del values
    torch.mul(each, share, out=losses)
    if dtype is None:
        return None

    probabilities = logs.exp_()
    if logits.shape[1]:
        probabilities.scatter_add_(1, (index * here)[:, None], -here[:, None].to(losses.dtype))
    probabilities.mul_((share * scale).unsqueeze(1))
    if tanh is not None:
        probabilities.mul_(tanh.square_().neg_().add_(1))
    reuse = dtype == logits.dtype != losses.dtype
    return logits.copy_(probabilities) if reuse else probabilities.to(dtype)


def _sharded_log_softmax(
    values: Tensor, index: Tensor, here: Tensor, shard: Shard
) -> tuple[Tensor, Tensor]:
    """This rank's log-probabilities, written over `values`, and each token's whole loss."""
    lowest = torch.finfo(values.dtype).min  # not -inf, which would give NaN if all here are masked
    top, picked = values.new_full((len(values),), lowest), values.new_zeros(len(values))
    if values.shape[1]:
        top = values.amax(1).clamp_min(lowest)
        picked = values.gather(1, (index * here).unsqueeze(1))[:, 0].where(here, 0)
    total = (values - top.unsqueeze(1)).exp_().sum(1)
    tops, totals, picks = shard.stack(torch.stack([top, total, picked], 1)).unbind(2)
    top = tops.amax(0)
    log_total = (totals * (tops - top).exp()).sum(0).log()
    logs = values.sub_(top.unsqueeze(1)).sub_(log_total.unsqueeze(1))
    return logs, top - picks.sum(0) + log_total
