"""The casts that a recipe makes of a tensor, and what each of them loses."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8fn._layers.plan import make_plan
from fp8fn._recipe import Recipe
from fp8fn.kernels import blocks
from fp8fn.kernels.cast import emulation
from fp8fn.kernels.formats import FORMATS, Cast, Format
from fp8fn.kernels.scales import BINS, MIN_SCALE
from fp8fn.kernels.targets import CPU

# For each tensor, the matmuls that read it: which operand it is, and whether it is transposed.
_USES = {
    "input": {"forward": ("a", False), "grad_weight": ("b", True)},
    "weight": {"forward": ("b", False), "grad_input": ("b", True)},
    "grad_output": {"grad_input": ("a", False), "grad_weight": ("a", True)},
}


def casts_of(recipe: Recipe, tensor: str) -> dict[str, Cast | None]:
    """For both matmuls that read `tensor`, its cast as the untransposed matrix, if it has one."""
    casts: dict[str, Cast | None] = {}
    for matmul, (operand, transposed) in _USES[tensor].items():
        spec = getattr(getattr(make_plan(recipe, CPU), matmul), operand)
        casts[matmul] = spec and (spec.cast.transposed if transposed else spec.cast)
    return casts


class Matrix:
    """A matrix in fp32, with the statistics that all its casts share."""

    def __init__(self, x: Tensor) -> None:
        self.values = x.detach().reshape(-1, x.shape[-1]).float().contiguous()
        self.amax = largest(self.values)
        self.nonzero = int(self.values.count_nonzero())
        self.energy = _energy(self.values, self.amax)


def largest(x: Tensor) -> float:
    """The largest magnitude. A NaN wins."""
    return abs(float(torch.maximum(x.amax(), -x.amin())))


def squares(x: Tensor, size: float) -> tuple[Tensor, float]:
    """`x**2` as a tensor times a factor, which keeps values near `size` from overflowing fp32."""
    size = max(size, MIN_SCALE)
    return (x / size).square_(), size * size


def _energy(x: Tensor, size: float) -> float:
    squared, factor = squares(x, size)
    return float(squared.sum()) * factor


def _ties(scaled: Tensor, form: Format) -> int:
    """How many magnitudes lie exactly between two normal values of the format."""
    half = 2 ** (22 - form.mantissa_bits)
    halfway = scaled.view(torch.int32) & (2 * half - 1) == half
    return int((halfway & (scaled >= form.min_normal) & (scaled < form.max)).count_nonzero())


@dataclass(eq=False)
class CastStats:
    """What one cast has lost, over all calls of a layer. Without a cast, nothing is lost.

    Bin b of `histogram` counts the values whose magnitude over their scale is from 2^(b - 127) to
    twice that. Zeros are not counted.
    """

    cast: Cast | None
    scale: float = 0.0
    nonzero: int = 0
    flushed: int = 0
    clipped: int = 0
    ties: int = 0
    signal: float = 0.0
    noise: float = 0.0
    histogram: Any = field(default_factory=lambda: np.zeros(BINS, dtype=np.int64))

    def add(self, matrix: Matrix, bins: Tensor | None) -> Tensor | None:
        """Count one more tensor. Returns its rounding error, if it is finite and is cast."""
        if self.cast is None or not math.isfinite(matrix.amax):
            return None
        x, cast = matrix.values, self.cast
        (rounded,), scale, amax = emulation.cast(x, cast, [False], bins, None)
        self.scale = max(self.scale, float(scale.max()))
        self.nonzero += matrix.nonzero
        self.flushed += matrix.nonzero - int(rounded.count_nonzero())

        scaled = (blocks.tile(x, cast.block) / blocks.over_tiles(scale)).abs_()
        top = FORMATS[cast.dtype].max
        if bins is not None and float(amax) > top * float(scale):  # only a state's scale can clip
            self.clipped += int((scaled > top).sum())
        self.ties += _ties(scaled, FORMATS[cast.dtype])
        exponents = scaled.view(torch.int32).bitwise_right_shift_(23).to(torch.uint8)
        counts = exponents.flatten().bincount(minlength=BINS).cpu().numpy()
        counts[0] -= scaled.numel() - matrix.nonzero
        self.histogram += counts

        error = rounded.sub_(x)
        self.signal += matrix.energy
        self.noise += _energy(error, matrix.amax)
        return error

    def figures(self) -> dict[str, Any]:
        """The scale, the three shares and the signal-to-noise ratio in dB."""
        return {
            "scale": self.scale if self.cast else None,
            "flushed": self.flushed / max(self.nonzero, 1),
            "clipped": self.clipped / max(self.nonzero, 1),
            "ties": self.ties / max(self.nonzero, 1),
            "snr": 10 * math.log10(self.signal / self.noise) if self.noise else math.inf,
        }
