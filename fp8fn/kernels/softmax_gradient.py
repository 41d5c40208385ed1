"""Each token's cross-entropy, and the gradient of its logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn.kernels.targets import target_of


class Labels(NamedTuple):
    """The class of each token, as contiguous int64, and what the losses are divided by."""

    classes: Tensor
    ignore_index: int
    divisor: Tensor


def softmax_gradient(
    logits: Tensor, bias: Tensor | None, labels: Labels, losses: Tensor, dtype: torch.dtype | None
) -> Tensor | None:
    """Write each row's share of the loss to `losses`. Returns the gradient in `dtype`, if given.

    `logits` is [tokens, classes], and is used up. `bias` has its dtype. A label that is out of
    range raises on a CPU, and makes its row's loss and gradient NaN in the Triton kernel.
    """
    if logits.dtype != torch.float64 and logits.numel() and target_of(logits.device).plain_triton:
        from fp8fn.kernels.triton import softmax_gradient as kernel  # only a GPU needs Triton

        return kernel.softmax_gradient(logits, bias, labels, losses, dtype)
    return reference(logits, bias, labels, losses, dtype)


def reference(
    logits: Tensor, bias: Tensor | None, labels: Labels, losses: Tensor, dtype: torch.dtype | None
) -> Tensor | None:
    """`softmax_gradient` in plain torch."""
    classes, ignore_index, divisor = labels
    share = divisor.clamp_min(1).to(losses.dtype).reciprocal()
    logs = (logits if bias is None else logits.add_(bias)).log_softmax(-1, dtype=losses.dtype)
    each = F.nll_loss(logs, classes, ignore_index=ignore_index, reduction="none")
    torch.mul(each, share, out=losses)
    if dtype is None:
        return None
    counted = (classes != ignore_index).unsqueeze(1)
    probabilities = logs.exp_()
    probabilities.scatter_add_(1, classes.unsqueeze(1) * counted, -counted.to(losses.dtype))
    probabilities.mul_(counted * share)
    reuse = dtype == logits.dtype != losses.dtype
    return logits.copy_(probabilities) if reuse else probabilities.to(dtype)
