"""Casts in plain torch: the specification that every faster kernel must match."""

import torch
from torch import Tensor

from fp8fn.kernels import blocks, scales
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.formats import FORMATS, Cast


def encode(x: Tensor, scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """`scaled` rounded to nearest even and saturated; NaN wherever `x` was not finite."""
    top = FORMATS[dtype].max
    keep = x.isfinite() & ~scaled.isnan()
    return torch.where(keep, scaled.clamp(-top, top), torch.nan).to(dtype)


def cast(x: Tensor, how: Cast, bins: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """FP8 data, and the scale and the largest magnitude of each block."""
    tiles = blocks.tile(x.float(), how.block)
    amax = blocks.amax(tiles)
    scale, multiplier = scales.choose(amax, how.dtype, how.power_of_two, bins)
    data = encode(tiles, tiles * blocks.over_tiles(multiplier), how.dtype)
    return blocks.untile(data, x.shape), scale, amax


def cast_at(x: Tensor, scale: Tensor, dtype: torch.dtype, block: Block) -> Tensor:
    """FP8 data for a given grid of scales; NaN where a scale is not positive and finite."""
    tiles = blocks.tile(x.float(), block)
    scale = torch.where((scale > 0) & scale.isfinite(), scale, torch.nan)
    return blocks.untile(encode(tiles, tiles / blocks.over_tiles(scale), dtype), x.shape)
