"""The casts that a recipe makes of a tensor, and what each of them loses."""

from collections.abc import Sequence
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


class Stack:
    """Matrices [B, R, C] in fp32, with the statistics that all their casts share.

    They belong to the `experts` of a layer. A linear layer counts as the one expert 0.
    In `finite`, a matrix that is not finite is all zeros, so that no cast counts it.
    """

    def __init__(self, x: Tensor, experts: Sequence[int] = (0,)) -> None:
        self.experts = list(experts)
        self.values = self.finite = x.detach().float().contiguous()
        self.amax = largest(self.values)
        if not self.amax.isfinite().all():
            self.finite = self.values.where(self.amax.isfinite()[:, None, None], 0)
        self.nonzero = _count(self.finite)
        self.energy = _energy(self.finite, self.amax)


def largest(x: Tensor) -> Tensor:
    """The largest magnitude of each matrix. A NaN wins."""
    return torch.maximum(x.amax((1, 2)), -x.amin((1, 2))).abs()


def squares(x: Tensor, sizes: Tensor) -> tuple[Tensor, Any]:
    """`x**2` as matrices times factors, which keep values near `sizes` from overflowing fp32."""
    sizes = sizes.clamp_min(MIN_SCALE).nan_to_num(1, 1)
    return (x / sizes[:, None, None]).square_(), on_host(sizes) ** 2


def on_host(x: Tensor) -> Any:
    return x.cpu().double().numpy()


def _energy(x: Tensor, sizes: Tensor) -> Any:
    squared, factors = squares(x, sizes)
    return on_host(squared.sum((1, 2))) * factors


def _count(x: Tensor) -> Any:
    """The nonzero values of each matrix. With dims, `count_nonzero` is ten times as slow."""
    return on_host(torch.stack([matrix.count_nonzero() for matrix in x.unbind()]))


def _is_tie(scaled: Tensor, form: Format) -> Tensor:
    """Which magnitudes lie exactly between two normal values of the format."""
    half = 2 ** (22 - form.mantissa_bits)
    halfway = scaled.view(torch.int32) & (2 * half - 1) == half
    return halfway & (scaled >= form.min_normal) & (scaled < form.max)


class CastStats:
    """What one cast has lost in each expert, over all calls. Without a cast, nothing is lost.

    Bin b of `histogram` counts the values of all experts whose magnitude over their scale is from
    2^(b - 127) to twice that. Zeros are not counted.
    """

    def __init__(self, cast: Cast | None, experts: int) -> None:
        self.cast, self.histogram = cast, np.zeros(BINS, dtype=np.int64)
        self.nonzero, self.flushed, self.clipped, self.ties = np.zeros((4, experts))
        self.scale, self.signal, self.noise = np.zeros((3, experts))

    def add(self, stack: Stack, bins: Tensor | None) -> Tensor | None:
        """Count more matrices, each with scales of its own. Returns their rounding error."""
        if self.cast is None:
            return None
        x, at, form = stack.finite, stack.experts, FORMATS[self.cast.dtype]
        cast = Cast(self.cast.dtype, (1, *self.cast.block), self.cast.power_of_two)
        bins = None if bins is None else bins.reshape(-1, 1, 1, BINS)[at]
        (rounded,), scale, _ = emulation.cast(x, cast, [False], bins, None)
        self.scale[at] = np.maximum(self.scale[at], on_host(scale.amax((1, 2))))
        self.nonzero[at] += stack.nonzero
        self.flushed[at] += stack.nonzero - _count(rounded)

        scaled = (blocks.tile(x, cast.block) / blocks.over_tiles(scale)).abs_()
        if bins is not None:  # only a state's scale can clip
            self.clipped[at] += _count(scaled > form.max)
        self.ties[at] += _count(_is_tie(scaled, form))
        exponents = scaled.view(torch.int32).bitwise_right_shift_(23).to(torch.uint8)
        counts = exponents.flatten().bincount(minlength=BINS).cpu().numpy()
        counts[0] -= scaled.numel() - int(stack.nonzero.sum())
        self.histogram += counts

        error = rounded.sub_(x)
        self.signal[at] += stack.energy
        self.noise[at] += _energy(error, stack.amax)
        return error

    def shares(self, counts: Any) -> Any:
        return counts / np.maximum(self.nonzero, 1)

    def snrs(self) -> Any:
        """Each expert's signal-to-noise ratio in dB."""
        ratios = np.full_like(self.noise, np.inf)
        return 10 * np.log10(np.divide(self.signal, self.noise, out=ratios, where=self.noise > 0))

    def figures(self, experts: slice = slice(None)) -> dict[str, Any]:
        """The scale, the three shares and the ratio, each for the worst of these experts."""
        return {
            "scale": float(self.scale[experts].max()) if self.cast else None,
            "flushed": float(self.shares(self.flushed)[experts].max()),
            "clipped": float(self.shares(self.clipped)[experts].max()),
            "ties": float(self.shares(self.ties)[experts].max()),
            "snr": float(self.snrs()[experts].min()),
        }
