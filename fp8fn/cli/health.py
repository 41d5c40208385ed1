"""Judging steps by their loss and gradient norm: whether a run still trains, and what jumps."""

import collections
import math
import statistics

MOST_SKIPPED = 5  # in a row, before a run stops

_WINDOW = 10
_LEAST_NORMS = 3  # before one can count as a jump
_JUMP = 5.0  # times the median of the recent norms
# How far a sound loss may lie above the best mean so far. Batches of one dataset differ by less.
_FACTOR, _MARGIN = 1.25, 1.0


def is_finite(loss: float, norm: float) -> bool:
    return math.isfinite(loss) and math.isfinite(norm)


class Health:
    """What the steps so far have shown.

    Attributes:
        skipped: how many of the latest steps, in a row, were not finite.
    """

    def __init__(self) -> None:
        self.skipped, self._best = 0, math.inf
        self._losses: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._norms: collections.deque[float] = collections.deque(maxlen=_WINDOW)

    def is_sound(self, loss: float, norm: float) -> bool:
        """Whether weights that give these figures are still training."""
        level = min(self._best, statistics.fmean(self._losses or [math.inf]))
        return is_finite(loss, norm) and norm > 0 and loss <= _FACTOR * level + _MARGIN

    def jump(self, norm: float) -> float | None:
        """How many times the usual norm this one is, if that is remarkable."""
        if len(self._norms) < _LEAST_NORMS or not math.isfinite(norm):
            return None
        ratio = norm / statistics.median(self._norms)
        return ratio if ratio > _JUMP else None

    def add(self, loss: float, norm: float) -> None:
        self.skipped = 0 if is_finite(loss, norm) else self.skipped + 1
        if self.is_sound(loss, norm):
            self._losses.append(loss)
        if len(self._losses) == _WINDOW:
            self._best = min(self._best, statistics.fmean(self._losses))
        if 0 < norm < math.inf:
            self._norms.append(norm)
