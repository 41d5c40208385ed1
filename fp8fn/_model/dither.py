"""Giving weights back the low bits that they lost when they were stored.

A bf16 value has four more mantissa bits than e4m3, so under a power-of-two scale one in 16 lies
exactly between two FP8 values. The smallest update then tips all of those by a whole step. Weights
that came from FP8 have the opposite fault: no small update reaches the matmul at all.
"""

import warnings
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from fp8fn._checks import some
from fp8fn._quantized import Quantized, dequantize, extents
from fp8fn.kernels import blocks, noise
from fp8fn.kernels.formats import FORMATS

_FP32_BITS, _FP16_BITS, _BF16_BITS, _FP8_BITS = 23, 10, 7, 3  # of the mantissa


def dithered(name: str, weight: Tensor, *, maybe_fp8: bool = True) -> Tensor:
    """A copy of `weight`, moved within the rounding intervals of the format that its values fit.

    Each move depends on `name` and the element's place alone. Zeros stay. Values that are known
    to have been stored in 16 bits are not taken for FP8, however coarse they are.
    """
    values = weight.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if (
        weight.is_meta
        or (bits := _stored_bits(values, maybe_fp8)) is None
        or not _has_room(weight, bits)
    ):
        return weight.detach().clone()
    moved = _move_(name, values, bits).to(weight.dtype)
    return moved if weight.itemsize > 2 else moved.where(_is_within(moved, weight, bits), weight)


def dithered_fp8(name: str, weight: Quantized, dtype: torch.dtype) -> Tensor:
    """The values of `weight`, moved within the rounding intervals of its FP8 data."""
    form, block, data = FORMATS[weight.data.dtype], extents(weight), weight.data.float()
    grid = weight.scale.reshape(blocks.grid(data.shape, block))
    scale = blocks.regrid(grid, block, (1,) * data.ndim, data.shape)
    moved = (_move_(name, data.clone(), form.mantissa_bits) * scale).to(dtype)
    # A block's largest value stays, so that an exact scale comes out as it was stored.
    moves = _is_within(moved / scale, data, form.mantissa_bits) & (data.abs() < form.max)
    return moved.where(moves, dequantize(weight, dtype))


def warn_if_narrow(where: str, weights: Mapping[str, Tensor]) -> None:
    """16 bits have no room between the values of a 16-bit format."""
    if names := [repr(name) for name, weight in weights.items() if weight.itemsize == 2]:
        warnings.warn(
            f"{where}: dither=True cannot move a 16-bit value that is held in 16 bits, as in "
            f"{some(names)}. Make the module float32, or leave out dither and train with "
            "optim.adamw(compact=True), which dithers by itself.",
            stacklevel=3,
        )


def _stored_bits(values: Tensor, maybe_fp8: bool) -> int | None:
    """The mantissa bits of the narrowest format that holds all of fp32 `values`, if any does."""

    def fit(bits: int) -> bool:
        return not (values.view(torch.int32) & (2 ** (_FP32_BITS - bits) - 1)).any()

    if not fit(_BF16_BITS):
        return _FP16_BITS if fit(_FP16_BITS) else None
    # Values that are coarser still, such as all ones, were chosen and not rounded.
    return _FP8_BITS if maybe_fp8 and fit(_FP8_BITS) and not fit(1) else _BF16_BITS


def _has_room(weight: Tensor, bits: int) -> bool:
    return weight.dtype == torch.float32 or (weight.itemsize == 2 and bits == _FP8_BITS)


def _move_(name: str, values: Tensor, bits: int) -> Tensor:
    """Done on the bits of fp32 `values`, in which every rounding interval has one width."""
    width, start = 2 ** (_FP32_BITS - bits), zlib.crc32(name.encode(errors="replace"))
    for part in values.view(-1).split(noise.CHUNK):
        spread = noise.ramp(len(part), noise.DITHER, part.device, start).long()
        offset = (spread * (width - 1) >> noise.BITS).int() - (width // 2 - 1)
        part.view(torch.int32).add_(offset * (part.isfinite() & (part != 0)))
        start += len(part)
    return values


def _is_within(moved: Tensor, stored: Tensor, bits: int) -> Tensor:
    """Whether a value that has been rounded again still lies inside its interval."""
    distance = moved.float().view(torch.int32) - stored.float().view(torch.int32)
    return distance.abs() < 2 ** (_FP32_BITS - bits - 1)
