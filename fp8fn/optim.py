"""A pure AdamW, and the operations on trees of gradients that a training step needs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor

from fp8fn._checks import check_same_structure
from fp8fn._state import ScaleState

__all__ = ["Optimizer", "accumulate", "adamw", "clip_by_global_norm", "global_norm", "where"]

Tree = TypeVar("Tree")
Batch = TypeVar("Batch")


@dataclass(frozen=True)
class Optimizer:
    """`init(params) -> opt_state` and `update(params, grads, opt_state) -> (params, opt_state)`."""

    init: Callable[[Any], Any]
    update: Callable[[Any, Any, Any], tuple[Any, Any]]


def adamw(
    lr: float | Tensor | Callable[[Tensor], Tensor | float] = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    decay: Callable[[Tensor], bool] | None = None,
) -> Optimizer:
    """AdamW with the arithmetic and the defaults of `torch.optim.AdamW`, over any pytree.

    `lr` may be a schedule: a function of the number of updates so far, given as a tensor. `decay`
    picks the parameters that are decayed, as in `lambda p: p.ndim > 1`; by default all are.

    The state is a dict of "step", "mean" and "square". The moments of 16-bit parameters are fp32.

    >>> optimizer, params = adamw(0.1, weight_decay=0), {"w": torch.ones(2)}
    >>> grads = {"w": torch.tensor([1.0, -1.0])}
    >>> optimizer.update(params, grads, optimizer.init(params))[0]
    {'w': tensor([0.9000, 1.1000])}
    """
    beta1, beta2 = betas
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"adamw: betas must be at least 0 and below 1, not {betas}.")
    for name, number in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
        if isinstance(number, (int, float)) and not 0 <= number < math.inf:
            raise ValueError(f"adamw: {name} must be finite and not negative, not {number}.")

    def init(params: Any) -> dict[str, Any]:
        leaves = _float_leaves("adamw", "params", params)
        device = leaves[0].device if leaves else None
        return {
            "step": torch.zeros((), dtype=torch.int64, device=device),
            "mean": optree.tree_map(lambda p: torch.zeros_like(p, dtype=_wide(p)), params),
            "square": optree.tree_map(lambda p: torch.zeros_like(p, dtype=_wide(p)), params),
        }

    def update(params: Any, grads: Any, opt_state: Any) -> tuple[Any, dict[str, Any]]:
        check_same_structure("adamw", params=params, grads=grads, opt_state=opt_state["mean"])
        rate = lr(opt_state["step"]) if callable(lr) else lr
        step = opt_state["step"] + 1
        shrink = 1 - rate * weight_decay
        step_size = rate / (1 - beta1 ** step.double())
        correction = (1 - beta2 ** step.double()).sqrt()

        def new_mean(mean: Tensor, grad: Tensor) -> Tensor:
            return mean.lerp(grad.detach().to(mean.dtype), 1 - beta1)

        def new_square(square: Tensor, grad: Tensor) -> Tensor:
            grad = grad.detach().to(square.dtype)
            return (square * beta2).addcmul(grad, grad, value=1 - beta2)

        def new_param(param: Tensor, mean: Tensor, square: Tensor) -> Tensor:
            wide = param.detach().to(mean.dtype)
            if weight_decay and (decay is None or decay(param)):
                wide = wide * shrink
            size, root = step_size.to(mean.dtype), correction.to(mean.dtype)
            return (wide - size * mean / (square.sqrt() / root + eps)).to(param.dtype)

        mean = optree.tree_map(new_mean, opt_state["mean"], grads)
        square = optree.tree_map(new_square, opt_state["square"], grads)
        params = optree.tree_map(new_param, params, mean, square)
        return params, {"step": step, "mean": mean, "square": square}

    return Optimizer(init, update)


def global_norm(grads: Any) -> Tensor:
    """The Euclidean norm of all the leaves together, in fp32 or wider."""
    leaves = _float_leaves("global_norm", "grads", grads)
    if not leaves:
        return torch.zeros(())
    return torch.stack([leaf.to(_wide(leaf)).square().sum() for leaf in leaves]).sum().sqrt()


def clip_by_global_norm(grads: Tree, max_norm: float) -> tuple[Tree, Tensor]:
    """`grads` scaled down to a norm of at most `max_norm`, and their norm before that.

    The norm is not finite if any gradient is not, so it also tells when to skip a step.
    """
    if not max_norm > 0:
        raise ValueError(f"clip_by_global_norm: max_norm must be positive, not {max_norm}.")
    norm = global_norm(grads)
    factor = (max_norm / norm).clamp_max(1)
    return _map(lambda grad: (grad.to(_wide(grad)) * factor).to(grad.dtype), grads), norm


def accumulate(
    f: Callable[[Batch], Tree],
    microbatches: Iterable[Batch],
    *,
    weights: Sequence[float] | Tensor | None = None,
) -> Tree:
    """The mean of `f(microbatch)`, leaf by leaf, with one microbatch's activations at a time.

    `f` usually returns a loss, gradients and observations. Sums are kept in fp32 or wider. If
    microbatches differ in size, give their sizes as `weights`; one of weight 0 is left out.

    >>> from fp8fn import value_and_grad
    >>> w, grad_fn = torch.tensor(2.0), value_and_grad(lambda w, x: (w * x).mean())
    >>> accumulate(lambda x: grad_fn(w, x), torch.arange(4.0).chunk(2))
    (tensor(3.), tensor(1.5000))
    """
    microbatches = list(microbatches)
    if not microbatches or (weights is not None and len(weights) != len(microbatches)):
        raise ValueError(
            f"accumulate: needs at least one microbatch, and one weight for each. Got "
            f"{len(microbatches)} microbatches and {'no' if weights is None else len(weights)} "
            "weights."
        )
    sums: list[Tensor] = []
    for index, microbatch in enumerate(microbatches):
        leaves, structure = optree.tree_flatten(f(microbatch))  # type: ignore[arg-type]
        dtypes = [leaf.dtype for leaf in _float_leaves("accumulate", "the result", leaves)]
        leaves = [leaf.to(_wide(leaf)) for leaf in leaves]
        if weights is not None:
            leaves = [_weigh(leaf, weights[index]) for leaf in leaves]
        sums = [a + b for a, b in zip(sums, leaves, strict=True)] if index else leaves
        del leaves  # or they would live through the next microbatch
    total = len(microbatches) if weights is None else sum(weights)
    total = total + (total == 0)
    means = [(leaf / total).to(dtype) for leaf, dtype in zip(sums, dtypes, strict=True)]
    return optree.tree_unflatten(structure, means)  # type: ignore[return-value]


def where(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """The tree `new` if the scalar `condition` holds, and otherwise `old`, without a branch.

    `where(norm.isfinite(), updated, previous)` skips a step that overflowed.
    """
    if condition.ndim != 0:
        raise ValueError(f"where: condition must be a scalar, not {list(condition.shape)}.")
    check_same_structure("where", new=new, old=old)
    return _map(lambda a, b: torch.where(condition, a, b), new, old)


def _map(f: Callable[..., Tensor], tree: Any, *rest: Any) -> Any:
    return optree.tree_map(f, tree, *rest)


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _weigh(x: Tensor, weight: float | Tensor) -> Tensor:
    """x * weight, and 0 at weight 0 even for NaN, which a mean over no tokens gives."""
    if isinstance(weight, Tensor):
        return torch.where(weight == 0, 0, x * weight)
    return x * weight if weight else torch.zeros_like(x)


def _float_leaves(where: str, name: str, tree: Any) -> list[Tensor]:
    leaves = optree.tree_leaves(tree, is_leaf=lambda node: isinstance(node, ScaleState))
    for leaf in leaves:
        if isinstance(leaf, ScaleState):
            raise TypeError(
                f"{where}: {name} holds scale state. Keep it apart from parameters and their "
                "gradients, and advance it with update_state."
            )
        if not isinstance(leaf, Tensor) or not leaf.is_floating_point():
            found = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
            raise TypeError(f"{where}: {name} must hold floating-point tensors, but has {found}.")
    return leaves
