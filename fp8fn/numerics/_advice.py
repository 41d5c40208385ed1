"""The limits that a layer's figures should keep, and the recipe for a layer that does not."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fp8fn._recipe import Recipe
from fp8fn._state import LINEAR_TENSORS
from fp8fn.kernels.formats import Cast
from fp8fn.numerics._casts import casts_of

Record = dict[str, Any]

MIN_SNR = 20.0  # well-scaled values have about 31.5 dB in e4m3, and 25.5 dB in e5m2
MAX_FLUSHED = 0.05  # for normal values, about where underflow adds as much noise as rounding
_GRADIENT_LEEWAY = 5  # gradients hold many values near zero, as behind a saturated softmax
_LEAST_LOSS_NOISE = 0.01
_TIMES_THE_MEDIAN = 3
_CLEARLY_BETTER = 0.7  # half the power; less than that may be the luck of one batch


def loss_noise(records: Iterable[Record]) -> float:
    """The loss noise of several tensors together."""
    return math.hypot(*(record["loss_noise"] or 0.0 for record in records))


class Limits:
    """The arguments of `suggest`. The default for the loss noise depends on all the `layers`."""

    def __init__(
        self,
        layers: Iterable[list[Record]],
        min_snr: float = MIN_SNR,
        max_flushed: float = MAX_FLUSHED,
        max_loss_noise: float | None = None,
    ) -> None:
        if max_loss_noise is None:
            noises = [noise for noise in map(loss_noise, layers) if 0 < noise < math.inf]
            max_loss_noise = _TIMES_THE_MEDIAN * statistics.median_low(noises or [0.0])
            max_loss_noise = max(max_loss_noise, _LEAST_LOSS_NOISE)
        if not (min_snr < 1000 and max_flushed > 0 and max_loss_noise > 0):
            raise ValueError(
                "suggest: min_snr must be below 1000 dB, and max_flushed and max_loss_noise above "
                f"0. Got {min_snr}, {max_flushed} and {max_loss_noise}."
            )
        self.min_snr, self.max_flushed, self.max_loss_noise = min_snr, max_flushed, max_loss_noise

    def excess(self, records: list[Record]) -> float:
        """The largest of a layer's errors, as a multiple of its limit."""
        ratios = [loss_noise(records) / self.max_loss_noise]
        for record in (record for record in records if record["calls"]):
            if not math.isfinite(record["amax"]):
                return math.inf
            ratios.append(float(self.of_cast(record["tensor"], record["snr"], record["flushed"])))
        return max((ratio for ratio in ratios if not math.isnan(ratio)), default=0.0)

    def of_cast(self, tensor: str, snr: Any, flushed: Any) -> Any:
        """The `excess` of one cast's figures, which may be arrays."""
        leeway = _GRADIENT_LEEWAY if tensor == "grad_output" else 1
        return np.fmax(10 ** ((self.min_snr - snr) / 20), flushed / (leeway * self.max_flushed))

    def choose(self, own: Recipe, records: Mapping[Recipe, list[list[Record]]]) -> Recipe:
        """The recipe that a module needs, given its layers' records under its own and others."""
        excess = {recipe: max(map(self.excess, layers)) for recipe, layers in records.items()}
        if excess[own] <= 1:
            return own
        goal = min(1, _CLEARLY_BETTER * excess[own])
        good = (r for r in records if is_remedy(r, own) and excess[r] <= goal)
        return next(good, Recipe.named("none"))


def is_remedy(recipe: Recipe, own: Recipe) -> bool:
    """Whether good figures for `recipe` on one batch are reason enough to prefer it to `own`.

    A delayed recipe looks better without its history, and a coarser cast can only be lucky.
    """
    return not recipe.delayed and not any(
        _is_coarser(cast, casts_of(own, tensor)[matmul])
        for tensor in LINEAR_TENSORS
        for matmul, cast in casts_of(recipe, tensor).items()
    )


def _is_coarser(cast: Cast | None, than: Cast | None) -> bool:
    """None is high precision. Of a row and a tile, neither is coarser than the other."""
    if cast is None or than is None:
        return cast is not None
    new, old = ([math.inf if n == -1 else n for n in c.block] for c in (cast, than))
    return new != old and all(a >= b for a, b in zip(new, old, strict=True))
