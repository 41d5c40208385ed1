"""AdamW over any pytree."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8fn._floats import floats
from fp8fn.kernels import adamw as kernel
from fp8fn.kernels import compact as compact_format
from fp8fn.kernels.formats import wide
from fp8fn.optim import _optimizer
from fp8fn.optim._donation import check_donation
from fp8fn.optim._globs import Decay, Decayed, as_decayed, which_decay
from fp8fn.optim._optimizer import Optimizer, Rate
from fp8fn.parallel._sharding.specs import P


def adamw(
    lr: Rate = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    decay: Decay = None,
    compact: bool = False,
) -> Optimizer:
    """AdamW with the arithmetic and the defaults of `torch.optim.AdamW`, over any pytree.

    `lr` may be a schedule: a function of the number of updates so far, given as a tensor. `decay`
    picks the parameters that are decayed, by globs on their names or as in `lambda p: p.ndim > 1`.
    By default all are.

    The state is a dict of "step", "mean" and "square". The moments are fp32 or wider, and 16-bit
    parameters lose small updates. With `compact`, the state takes 3 bytes for each parameter in
    place of 8, and holds a correction with which bf16 parameters keep small updates.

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
    _optimizer.check_numbers("adamw", lr=lr, eps=eps, weight_decay=weight_decay)
    rule = _AdamW(lr, (beta1, beta2), eps, weight_decay, as_decayed("adamw", decay), compact)
    return Optimizer(rule.init, rule.update, rule.specs)


@dataclass(frozen=True)
class _AdamW:
    """Methods, unlike closures, can be pickled."""

    lr: Rate
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decay: Decayed
    compact: bool = False

    def init(self, params: Any) -> dict[str, Any]:
        rows, rebuild = floats("adamw", {"params": params})
        leaves = [param for (param,) in rows]
        self._decays(params, leaves)
        if self.compact:
            moments = [compact_format.init(_compactable(param)) for param in leaves]
        else:
            _optimizer.warn_if_updates_are_lost("adamw", leaves)
            moments = [(_zeros(param), _zeros(param)) for param in leaves]
        mean, square = (rebuild([pair[i] for pair in moments]) for i in range(2))
        return {"step": _optimizer.first_step(leaves), "mean": mean, "square": square}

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
        keys = ("step", "mean", "square")
        _optimizer.check_update("adamw", opt_state, keys, grad_factor=grad_factor, skip=skip)
        moments = {f"opt_state['{name}']": opt_state[name] for name in ("mean", "square")}
        rows, rebuild = floats("adamw", {"params": params, "grads": grads, **moments})
        for param, _, mean, square in rows:
            self._check_dtypes(param, mean, square)
        if donate:
            check_donation("adamw", params, grads, {key: opt_state[key] for key in keys})
        step = opt_state["step"]
        rate = _optimizer.rate_at(self.lr, step)
        settings = kernel.Settings(
            step, rate, self.betas, self.eps, self.weight_decay, grad_factor, skip, donate
        )
        decays = self._decays(params, [row[0] for row in rows])
        leaves = [
            kernel.Leaf(p, g, m, v, on) for (p, g, m, v), on in zip(rows, decays, strict=True)
        ]
        results, step = kernel.update(leaves, settings)
        params, mean, square = (rebuild([result[i] for result in results]) for i in range(3))
        return params, {"step": step, "mean": mean, "square": square}

    def specs(self, param_specs: Any) -> dict[str, Any]:
        return {"step": P(), "mean": param_specs, "square": param_specs}

    def _decays(self, params: Any, leaves: list[Tensor]) -> list[bool]:
        return which_decay("adamw", self.decay if self.weight_decay != 0 else (), params, leaves)

    def _check_dtypes(self, param: Tensor, mean: Tensor, square: Tensor) -> None:
        if self.compact:
            _compactable(param)
        packed = (compact_format.MEAN_DTYPE, compact_format.SQUARE_DTYPE)
        if not ((mean.dtype, square.dtype) == packed if self.compact else mean.is_floating_point()):
            raise TypeError(
                f"adamw: opt_state holds {mean.dtype} and {square.dtype}, which is not the state "
                f"of an optimizer with compact={self.compact}. Use the one whose init made it."
            )


def _zeros(param: Tensor) -> Tensor:
    return torch.zeros_like(param, dtype=wide(param.dtype))


def _compactable(param: Tensor) -> Tensor:
    if param.dtype not in compact_format.PARAM_DTYPES:
        raise TypeError(f"adamw: compact=True takes bfloat16 or float32, not {param.dtype}.")
    return param
