"""Learning rates as functions of the number of updates so far."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8fn.optim._optimizer import Schedule, check_numbers


def warmup_cosine(peak: float, warmup: int, steps: int, *, end: float = 0.0) -> Schedule:
    """From 0 up to `peak` at step `warmup`, and along half a cosine down to `end` at `steps`.

    >>> warmup_cosine(1.0, 2, 6)(torch.arange(8))
    tensor([0.0000, 0.5000, 1.0000, 0.8536, 0.5000, 0.1464, 0.0000, 0.0000])
    """
    _check("warmup_cosine", peak, end, warmup, steps)
    return _WarmupAndDecay(peak, end, warmup, steps, steps - warmup, cosine=True)


def warmup_linear(peak: float, warmup: int, steps: int, *, end: float = 0.0) -> Schedule:
    """From 0 up to `peak` at step `warmup`, and in a straight line down to `end` at `steps`."""
    _check("warmup_linear", peak, end, warmup, steps)
    return _WarmupAndDecay(peak, end, warmup, steps, steps - warmup)


def warmup_stable_decay(
    peak: float, warmup: int, steps: int, decay: int, *, end: float = 0.0
) -> Schedule:
    """From 0 up to `peak` at step `warmup`. The last `decay` steps go straight down to `end`.

    >>> warmup_stable_decay(1.0, 1, 6, 2)(torch.arange(7))
    tensor([0.0000, 1.0000, 1.0000, 1.0000, 1.0000, 0.5000, 0.0000])
    """
    _check("warmup_stable_decay", peak, end, warmup, steps, decay)
    return _WarmupAndDecay(peak, end, warmup, steps, decay)


@dataclass(frozen=True)
class _WarmupAndDecay:
    """Unlike a closure, it can be pickled."""

    peak: float
    end: float
    warmup: int
    steps: int
    decay: int
    cosine: bool = False

    def __call__(self, step: Tensor | int) -> Tensor:
        done = torch.as_tensor(step)
        left = ((self.steps - done) / max(self.decay, 1)).clamp(0, 1)
        left = (left * (math.pi / 2)).sin().square() if self.cosine else left
        rising = self.peak * done / max(self.warmup, 1)
        return torch.where(done < self.warmup, rising, self.end + (self.peak - self.end) * left)


def _check(where: str, peak: float, end: float, warmup: int, steps: int, decay: int = 0) -> None:
    check_numbers(where, peak=peak, end=end, warmup=warmup, steps=steps, decay=decay)
    for name, count in (("warmup", warmup), ("steps", steps), ("decay", decay)):
        if count != int(count):
            raise ValueError(f"{where}: {name} is a number of steps, not a share such as {count}.")
    if warmup + decay > steps:
        phases = f"{warmup} steps of warm-up" + (f" and {decay} of decay" if decay else "")
        raise ValueError(f"{where}: {phases} do not fit in {steps} steps.")
