"""Attention sinks: for each head, one more logit in the softmax, whose value is zero.

No kernel knows of them. They are merged into a finished result as one more hop would be, and a
kernel's backward is right as it is, given the merged output and log-sum-exp.
"""

import math

from torch import Tensor


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """`out` and `lse` over the keys and the sinks. A query that sees no key stays as it is."""
    blind, logits = lse == -math.inf, sinks.to(lse.dtype)[:, None, None]
    share = (lse - logits).sigmoid().masked_fill(blind, 0)
    return (out * share).to(out.dtype), lse.logaddexp(logits).masked_fill(blind, -math.inf)


def sinks_gradient(out: Tensor, lse: Tensor, sinks: Tensor, grad: Tensor) -> Tensor:
    """The term of these queries, from the results of `with_sinks`."""
    probabilities = (sinks.to(lse.dtype)[:, None, None] - lse).exp()
    terms = probabilities * (out.to(lse.dtype) * grad).sum(-1, keepdim=True)
    return -terms.masked_fill(lse == -math.inf, 0).sum((0, 2, 3)).to(sinks.dtype)
