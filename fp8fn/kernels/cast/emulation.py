"""FP8 without FP8 hardware: the same values, held in fp32 and multiplied there.

On a CPU, torch converts to and from FP8 one element at a time, at five to twenty times the cost
of a copy. These kernels use only operations that it vectorises, in place where they can, and write
FP8 bytes only for a tensor that is stored.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8fn.kernels import blocks, scales
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.formats import FORMATS, FP32_EXPONENT, Cast

# An e4m3 value times this has the fp16 bits of the same exponent and mantissa fields.
_E4M3_TO_FP16 = 2.0**-8

# Elements rounded at a time. A temporary of 2 MiB is reused by the allocator, where a tensor-sized
# one is paged in anew, which took longer than the arithmetic. Smaller chunks lose to overhead.
_CHUNK = 2**19


def cast(
    x: Tensor, how: Cast, forms: Sequence[bool], bins: Tensor | None, amax: Tensor | None
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Like `reference.cast`, with one result for each of `forms`.

    The result for True is FP8 data, and the one for False is data * scale in fp32.
    """
    tiles = blocks.tile(x.contiguous(), how.block)
    if amax is None:
        amax = blocks.amax(tiles)
    scale, multiplier = scales.choose(amax, how.dtype, how.power_of_two, bins)
    values = tiles * blocks.over_tiles(multiplier)
    if bins is not None:  # a scale taken from the data cannot overflow
        top = FORMATS[how.dtype].max
        values.clamp_(-top, top).add_(tiles, alpha=0)  # 0 * inf keeps an overflow visible
    results = {}
    if True in forms:
        results[True] = values.to(how.dtype)
    if False in forms:
        results[False] = _round_(values, how.dtype).mul_(blocks.over_tiles(scale))
    return [blocks.untile(results[form], x.shape) for form in forms], scale, amax


def decode(data: Tensor, scale: Tensor, block: Block) -> Tensor:
    """data * scale in fp32."""
    values = blocks.tile(_widen(data), block).mul_(blocks.over_tiles(scale))
    return blocks.untile(values, data.shape)


def values_of(operand: Operand, block: Block) -> Tensor:
    """The operand decoded. A column-major one stays column-major, which saves a transposition."""
    if operand.scale is None:
        return operand.data
    data, grid = operand.data, operand.grid(block)
    if data.is_contiguous():
        return decode(data, grid, block)
    return decode(data.mT, grid.mT, block[::-1]).mT


def _round_(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round in-range fp32 `values` to the nearest even value of `dtype`, in place."""
    fmt = FORMATS[dtype]
    flat = values.view(-1)
    for part in flat.split(_CHUNK) if values.is_cpu else [flat]:
        binade = (part.view(torch.int32) & FP32_EXPONENT).view(torch.float32)
        binade.clamp_min_(fmt.min_normal)
        part.add_(binade, alpha=fmt.rounder).sub_(binade, alpha=fmt.rounder)
    return values


def _widen(data: Tensor) -> Tensor:
    """`data.float()`, by moving the bits into an fp16."""
    if not data.is_cpu or data.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        return data.float()
    bits = data.view(torch.int8).to(torch.int16)
    if data.dtype == torch.float8_e5m2:
        return bits.mul_(1 << 8).view(torch.float16).float()
    # Bit 14 now repeats the sign, and must be set for NaN alone. Only NaN's seven ones carry
    # into it when one is added.
    bits.mul_(1 << 7)
    bits.bitwise_xor_((bits + (1 << 7)).bitwise_and_(1 << 14))
    return bits.view(torch.float16).float().mul_(1 / _E4M3_TO_FP16)
