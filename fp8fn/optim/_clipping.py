"""The norm of a tree of gradients, and clipping by it."""

from typing import Any

import torch
from torch import Tensor

from fp8fn._floats import floats
from fp8fn.kernels import eager
from fp8fn.kernels.formats import wide
from fp8fn.kernels.sums import euclidean_norm
from fp8fn.optim._where import Tree


def global_norm(grads: Any) -> Tensor:
    """The Euclidean norm of all the leaves together, in fp32 or wider."""
    leaves = [grad for (grad,) in floats("global_norm", {"grads": grads})[0]]
    return euclidean_norm(leaves) if leaves else torch.zeros(())


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What `clip_by_global_norm` multiplies gradients of this `norm` by.

    As the `grad_factor` of an update, it clips without a pass over the gradients or a copy of them.

    >>> clip_factor(global_norm([torch.tensor([3.0, 4.0])]), 1.0)
    tensor(0.2000)
    """
    _check_max_norm("clip_factor", max_norm)
    return (max_norm / norm).clamp_max(1)


def clip_by_global_norm(
    grads: Tree, max_norm: float, *, norm: Tensor | None = None
) -> tuple[Tree, Tensor]:
    """`grads` scaled down to a norm of at most `max_norm`, and their norm before that.

    The norm is not finite if any gradient is not, so it also tells when to skip a step. For
    sharded gradients, pass `norm` from `fp8fn.parallel.global_norm`.
    """
    _check_max_norm("clip_by_global_norm", max_norm)
    rows, rebuild = floats("clip_by_global_norm", {"grads": grads})
    leaves = [grad for (grad,) in rows]
    norm = global_norm(leaves) if norm is None else norm
    factor = clip_factor(norm, max_norm)
    how = eager.choose(factor.device, (factor,))

    def clip(grad: Tensor) -> Tensor:
        if grad.itemsize != 2 or not eager.takes(how, factor.device, (grad,), detached=False):
            return (grad.to(wide(grad.dtype)) * factor).to(grad.dtype)
        if grad.is_cpu:  # multiplies 16-bit floats by a scalar in fp32
            return (grad * factor).to(grad.dtype)
        # A GPU would round a factor without dims to 16 bits.
        return torch.mul(grad, factor.view([1] * grad.ndim), out=torch.empty_like(grad))

    return rebuild([clip(grad) for grad in leaves]), norm


def _check_max_norm(where: str, max_norm: float) -> None:
    if not max_norm > 0:
        raise ValueError(f"{where}: max_norm must be positive, not {max_norm}.")
