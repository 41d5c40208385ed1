"""AdamW over any pytree."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8fn.kernels import adamw as kernel
from fp8fn.kernels.formats import wide
from fp8fn.optim._donation import check_donation
from fp8fn.optim._optimizer import Optimizer
from fp8fn.optim._trees import floats

Schedule = Callable[[Tensor], Tensor | float]

_STATE_KEYS = ("step", "mean", "square")


def adamw(
    lr: float | Tensor | Schedule = 1e-3,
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

    `update` has three options. Gradients are multiplied by the scalar `grad_factor`, such as
    `clip_factor` gives. If the scalar tensor `skip` is true, nothing changes. With `donate`, the
    results take the memory of `params` and `opt_state`, whose old values are lost. That saves a
    second copy of them, and is the one way in which the library changes an argument. No two of
    those tensors, or one and a gradient, may then share memory. With all three options, an update
    is one pass over memory, compiled or not.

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
    rule = _AdamW(lr, (beta1, beta2), eps, weight_decay, decay)
    return Optimizer(rule.init, rule.update)


@dataclass(frozen=True)
class _AdamW:
    """Methods, unlike closures, can be pickled."""

    lr: float | Tensor | Schedule
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decay: Callable[[Tensor], bool] | None

    def init(self, params: Any) -> dict[str, Any]:
        rows, rebuild = floats("adamw", {"params": params})
        return {
            "step": torch.zeros((), dtype=torch.int64, device=rows[0][0].device if rows else None),
            "mean": rebuild([torch.zeros_like(p, dtype=wide(p.dtype)) for (p,) in rows]),
            "square": rebuild([torch.zeros_like(p, dtype=wide(p.dtype)) for (p,) in rows]),
        }

    def update(
        self,
        params: Any,
        grads: Any,
        opt_state: Any,
        *,
        grad_factor: float | Tensor | None = None,
        skip: Tensor | None = None,
        donate: bool = False,
    ) -> tuple[Any, dict[str, Any]]:
        if not isinstance(opt_state, Mapping) or any(key not in opt_state for key in _STATE_KEYS):
            raise TypeError(
                'adamw: opt_state must be a dict of "step", "mean" and "square", from init. '
                "The call is update(params, grads, opt_state)."
            )
        if isinstance(grad_factor, Tensor) and grad_factor.ndim != 0:
            raise ValueError(f"adamw: grad_factor must be a scalar, not {list(grad_factor.shape)}.")
        moments = {f"opt_state['{name}']": opt_state[name] for name in ("mean", "square")}
        trees = {"params": params, "grads": grads, **moments}
        rows, rebuild = floats("adamw", trees)
        if donate:
            check_donation("adamw", trees, rows)
        step = opt_state["step"]
        rate = self.lr(step) if callable(self.lr) else self.lr
        settings = kernel.Settings(
            step, rate, self.betas, self.eps, self.weight_decay, grad_factor, skip, donate
        )
        leaves = [kernel.Leaf(p, g, mean, square, self._decays(p)) for p, g, mean, square in rows]
        results, step = kernel.update(leaves, settings)
        params, mean, square = (rebuild([result[i] for result in results]) for i in range(3))
        return params, {"step": step, "mean": mean, "square": square}

    def _decays(self, param: Tensor) -> bool:
        return bool(self.weight_decay != 0 and (self.decay is None or self.decay(param)))
