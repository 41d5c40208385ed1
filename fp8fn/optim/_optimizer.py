"""What an optimizer is: a pair of pure functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Optimizer:
    """`init(params) -> opt_state` and `update(params, grads, opt_state) -> (params, opt_state)`."""

    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]

    def __repr__(self) -> str:
        return "Optimizer(init, update)"
