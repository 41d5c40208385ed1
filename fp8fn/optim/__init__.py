"""A pure AdamW, and the operations on trees of gradients that a training step needs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8fn._state import ScaleState
from fp8fn._tree import align

__all__ = ["Optimizer", "accumulate", "adamw", "clip_by_global_norm", "global_norm", "where"]

Tree = TypeVar("Tree")
Batch = TypeVar("Batch")

_STATE_KEYS = ("step", "mean", "square")


@dataclass(frozen=True, repr=False)
class Optimizer:
    """`init(params) -> opt_state` and `update(params, grads, opt_state) -> (params, opt_state)`."""

    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]

    def __repr__(self) -> str:
        return "Optimizer(init, update)"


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

    `update` has two options. If the scalar tensor `skip` is true, nothing changes. With `donate`,
    the results take the memory of `params` and `opt_state`, whose old values are lost. That saves a
    second copy of them, and is the one way in which the library changes an argument.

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
        leaves, rebuild = _floats("adamw", "params", params)
        return {
            "step": torch.zeros((), dtype=torch.int64, device=leaves[0].device if leaves else None),
            "mean": rebuild([torch.zeros_like(p, dtype=_wide(p)) for p in leaves]),
            "square": rebuild([torch.zeros_like(p, dtype=_wide(p)) for p in leaves]),
        }

    def update(
        params: Any, grads: Any, opt_state: Any, *, skip: Tensor | None = None, donate: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        def replace(old: Tensor, new: Tensor) -> Tensor:
            new = new if skip is None else torch.where(skip, old.detach(), new)
            return old.detach().copy_(new) if donate else new

        if not isinstance(opt_state, Mapping) or any(key not in opt_state for key in _STATE_KEYS):
            raise TypeError(
                'adamw: opt_state must be a dict of "step", "mean" and "square", from init. '
                "The call is update(params, grads, opt_state)."
            )
        moments = {f"opt_state['{name}']": opt_state[name] for name in ("mean", "square")}
        rows, rebuild = align("adamw", {"params": params, "grads": grads, **moments})
        rate = lr(opt_state["step"]) if callable(lr) else lr
        step = opt_state["step"] + 1
        step_size = rate / (1 - beta1 ** step.double())
        correction = (1 - beta2 ** step.double()).sqrt()
        shrink = 1 - rate * weight_decay

        new_params, means, squares = [], [], []
        for param, grad, mean, square in rows:
            wide, grad = param.detach().to(mean.dtype), grad.detach().to(mean.dtype)
            if weight_decay and (decay is None or decay(param)):
                wide = wide * shrink
            new_mean = mean.lerp(grad, 1 - beta1)
            new_square = (square * beta2).addcmul(grad, grad, value=1 - beta2)
            wide = wide - step_size * new_mean / (new_square.sqrt() / correction + eps)
            new_params.append(replace(param, wide.to(param.dtype)))
            means.append(replace(mean, new_mean))
            squares.append(replace(square, new_square))
        return rebuild(new_params), {
            "step": replace(opt_state["step"], step),
            "mean": rebuild(means),
            "square": rebuild(squares),
        }

    return Optimizer(init, update)


def global_norm(grads: Any) -> Tensor:
    """The Euclidean norm of all the leaves together, in fp32 or wider."""
    leaves, _ = _floats("global_norm", "grads", grads)
    if not leaves:
        return torch.zeros(())
    return torch.stack([leaf.to(_wide(leaf)).square().sum() for leaf in leaves]).sum().sqrt()


def clip_by_global_norm(
    grads: Tree, max_norm: float, *, norm: Tensor | None = None
) -> tuple[Tree, Tensor]:
    """`grads` scaled down to a norm of at most `max_norm`, and their norm before that.

    The norm is not finite if any gradient is not, so it also tells when to skip a step. For
    the pieces of sharded gradients, pass `norm` from `fp8fn.parallel.global_norm`.
    """
    if not max_norm > 0:
        raise ValueError(f"clip_by_global_norm: max_norm must be positive, not {max_norm}.")
    leaves, rebuild = _floats("clip_by_global_norm", "grads", grads)
    norm = global_norm(leaves) if norm is None else norm
    factor = (max_norm / norm).clamp_max(1)
    return rebuild([(grad.to(_wide(grad)) * factor).to(grad.dtype) for grad in leaves]), norm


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
    sums: Any = None
    for index, microbatch in enumerate(microbatches):
        sums, dtypes = _add(sums, f(microbatch), None if weights is None else weights[index])
    total = len(microbatches) if weights is None else sum(weights)
    total = total + (total == 0)
    rows, rebuild = align("accumulate", {"sums": sums})
    return rebuild([(leaf / total).to(dtype) for (leaf,), dtype in zip(rows, dtypes, strict=True)])


def _add(sums: Any, result: Any, weight: float | Tensor | None) -> tuple[Any, list[torch.dtype]]:
    """sums + weight * result in fp32 or wider, and the dtypes of `result`."""
    trees = {"result": result} if sums is None else {"result": result, "earlier results": sums}
    rows, rebuild = align("accumulate", trees)
    leaves, _ = _floats("accumulate", "the result", [row[0] for row in rows])
    added = []
    for leaf, *earlier in rows:
        term = leaf.to(_wide(leaf)) if weight is None else _weigh(leaf.to(_wide(leaf)), weight)
        added.append(earlier[0] + term if earlier else term)
    return rebuild(added), [leaf.dtype for leaf in leaves]


def where(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """The tree `new` if the scalar `condition` holds, and otherwise `old`, without a branch.

    `where(norm.isfinite(), updated, previous)` skips a step that overflowed.
    """
    if condition.ndim != 0:
        raise ValueError(f"where: condition must be a scalar, not {list(condition.shape)}.")
    rows, rebuild = align("where", {"new": new, "old": old})
    return rebuild([torch.where(condition, a, b) for a, b in rows])


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _weigh(x: Tensor, weight: float | Tensor) -> Tensor:
    """x * weight, and 0 at weight 0 even for NaN, which a mean over no tokens gives."""
    if isinstance(weight, Tensor):
        return torch.where(weight == 0, 0, x * weight)
    return x * weight if weight else torch.zeros_like(x)


def _floats(where: str, name: str, tree: Any) -> tuple[list[Tensor], Callable[[list[Any]], Any]]:
    """The leaves, which must be floating-point tensors, and a function that rebuilds the tree."""
    rows, rebuild = align(where, {name: tree}, lambda node: isinstance(node, ScaleState))
    leaves = [leaf for (leaf,) in rows]
    for leaf in leaves:
        if isinstance(leaf, ScaleState):
            raise TypeError(
                f"{where}: {name} holds scale state. Keep it apart from parameters and their "
                "gradients, and advance it with update_state."
            )
        if not isinstance(leaf, Tensor) or not leaf.is_floating_point():
            found = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
            raise TypeError(f"{where}: {name} must hold floating-point tensors, but has {found}.")
    return leaves, rebuild
