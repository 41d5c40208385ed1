"""From a largest magnitude to a scale, and between scales and the bins of delayed scaling.

Bin b stands for the scale 2^(b - 127), so b is the scale's fp32 exponent field. Bin 0 is never
used, and the last bin marks a tensor that was not finite.
"""

import torch
from torch import Tensor

from fp8fn.kernels.formats import FORMATS, FP32_EXPONENT, FP32_MANTISSA

BINS = 256
NON_FINITE_BIN = BINS - 1
MIN_SCALE = 2.0**-126  # the smallest normal fp32 number; its reciprocal is finite too


def round_up_to_power_of_two(scale: Tensor) -> Tensor:
    """Done on the bits, because a floating log2 is off by one near powers of two. Keeps NaN."""
    rounded = ((scale.view(torch.int32) + FP32_MANTISSA) & FP32_EXPONENT).view(torch.float32)
    return torch.maximum(rounded, scale)


def highest_bin(bins: Tensor) -> Tensor:
    """The index of the highest occupied bin along the last dim, or 0 if none is."""
    index = torch.arange(BINS, dtype=torch.int32, device=bins.device)
    return torch.where(bins != 0, index, 0).amax(-1)


def choose(
    amax: Tensor, dtype: torch.dtype, power_of_two: bool, bins: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The scale for each `amax`, and the multiplier that brings data into the format's range.

    Both are NaN where `amax` is not finite. Occupied `bins` overrule `amax`.
    """
    # A tensor, because a division by or of a Python number goes through a rounded reciprocal.
    top = amax.new_full((), FORMATS[dtype].max)
    amax = torch.where(amax < torch.inf, amax.clamp_min(FORMATS[dtype].max * MIN_SCALE), torch.nan)
    if not power_of_two:
        return amax / top, top / amax
    scale = round_up_to_power_of_two(amax / top)
    if bins is not None:
        remembered = highest_bin(bins)
        scale = torch.where(remembered > 0, (remembered << 23).view(torch.float32), scale)
    return scale, scale.reciprocal()


def observe(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """A count over the bins, with 1 at the scale that a tensor with this `amax` needs.

    The amaxes [E, 1] of several tensors give counts [E, 256].

    A tensor of zeros needs no scale and counts nowhere: remembering a tiny scale for it would
    saturate the first real values that follow.
    """
    scale, _ = choose(amax, dtype, power_of_two=True)
    needed = (scale.view(torch.int32) & FP32_EXPONENT) >> 23
    hit = torch.arange(BINS, dtype=torch.int32, device=amax.device) == needed
    return (hit & (amax != 0)).float()
