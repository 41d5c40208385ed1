"""What an optimizer is, and what all of them check."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Schedule = Callable[[Tensor], Tensor | float]
Rate = float | Tensor | Schedule


def _unknown_specs(param_specs: Any) -> Any:
    raise NotImplementedError(
        "This optimizer does not say how its state is sharded. Make it with "
        "Optimizer(init, update, specs), where specs maps those of the parameters to the state's."
    )


@dataclass(frozen=True, init=False, repr=False)
class Optimizer:
    """`init(params) -> opt_state` and `update(params, grads, opt_state) -> (params, opt_state)`.

    `specs(param_specs)` gives the specs of `opt_state`, for `shard_map` and checkpoints.
    """

    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]
    specs: Callable[[Any], Any]

    def __init__(
        self,
        init: Callable[[Any], Any],
        update: Callable[..., tuple[Any, Any]],
        specs: Callable[[Any], Any] | None = None,
    ) -> None:
        vars(self).update(init=init, update=update, specs=specs or _unknown_specs)

    def __repr__(self) -> str:
        return "Optimizer(init, update, specs)"


def rate_at(lr: Rate, step: Tensor) -> Tensor | float:
    return lr(step) if callable(lr) else lr


def check_numbers(where: str, **numbers: Any) -> None:
    """Tensors and schedules are not read."""
    for name, number in numbers.items():
        if isinstance(number, (int, float)) and not 0 <= number < math.inf:
            raise ValueError(f"{where}: {name} must be finite and not negative, not {number}.")


def check_update(where: str, opt_state: Any, keys: Sequence[str], **scalars: Any) -> None:
    """`opt_state` must be a dict with these keys."""
    if not isinstance(opt_state, Mapping) or any(key not in opt_state for key in keys):
        raise TypeError(
            f"{where}: opt_state must be a dict of {', '.join([repr(key) for key in keys])}, from "
            "init. The call is update(params, grads, opt_state)."
        )
    if not isinstance(scalars.get("skip"), (Tensor, type(None))):
        raise TypeError(f"{where}: skip must be a tensor, such as ~norm.isfinite(), or None.")
    for name, x in scalars.items():
        if isinstance(x, Tensor) and x.ndim != 0:
            raise ValueError(f"{where}: {name} must be a scalar, not {list(x.shape)}.")


def first_step(params: Sequence[Tensor]) -> Tensor:
    """The count of updates before the first."""
    return torch.zeros((), dtype=torch.int64, device=params[0].device if params else None)


def warn_if_updates_are_lost(where: str, params: Sequence[Tensor]) -> None:
    narrow = [param.dtype for param in params if param.itemsize == 2]
    if narrow and not torch.compiler.is_compiling():
        warnings.warn(
            f"{where}: {narrow[0]} parameters lose every update that is below "
            f"{torch.finfo(narrow[0]).eps / 4:.2%} of their value. Keep them in float32, or train "
            "bfloat16 ones with adamw(compact=True).",
            stacklevel=3,
        )
