"""AdamW's parameter and moments in five bytes an element. This is the definition of the format.

| Tensor | Holds |
|---|---|
| param, bf16 | The parameter, rounded to nearest. |
| square, int16, top 12 bits | The second moment v: fp32's exponent, and 4 bits of its mantissa. |
| square, low 4 bits | The correction: the parameter's next 4 bits, signed. None for fp32 ones. |
| mean, int8 | 128 m / (|m| + sqrt(v) / 2), for the first moment m. |

No scale is shared, so any shape and any shard has this form. v has the range of fp32 and m is
relative to it, so one cannot underflow without the other. All three are rounded stochastically,
so changes that are smaller than a step of the format still add up.

m and v are held after Adam's bias correction. So their ratio is within the finer codes from the
first step on, and neither has to climb through many roundings from zero.
"""

import math

import torch
from torch import Tensor

from fp8fn.kernels import noise
from fp8fn.kernels.formats import FP32_MANTISSA

MEAN_DTYPE, SQUARE_DTYPE = torch.int8, torch.int16
PARAM_DTYPES = (torch.bfloat16, torch.float32)

PARAM_DROPPED, SQUARE_DROPPED = 12, 19  # of fp32's low bits
MEAN_CODES = 128
TINY = 2.0**-126  # keeps 0 / 0 out of the mean's code

Three = tuple[Tensor, Tensor, Tensor]  # the parameter, the mean and the square


def init(param: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the square before the first step. Both moments are zero.

    A matrix starts with dithered corrections, so the share of its elements that an update moves in
    bf16 is in proportion to that update from the first step on. Zeros and powers of two, which are
    chosen rather than rounded, start exact.
    """
    mean, square = (torch.zeros_like(param, dtype=dtype) for dtype in (MEAN_DTYPE, SQUARE_DTYPE))
    if param.dtype == torch.bfloat16 and param.ndim > 1 and not param.is_meta:
        values, square, start = param.detach().reshape(-1), square.contiguous(), 0
        for part, out in zip(
            *(x.split(noise.CHUNK) for x in (values, square.view(-1))), strict=True
        ):
            spread = noise.ramp(len(part), noise.DITHER, part.device, start)
            inexact = part.float().view(torch.int32) & FP32_MANTISSA != 0
            out.copy_((spread >> noise.BITS - 4) * inexact)
            start += len(part)
    return mean, square


def decode(param: Tensor, mean: Tensor, square: Tensor) -> Three:
    """The parameter and both moments in fp32."""
    bits, wide = square.int(), param.float()
    if param.dtype == torch.bfloat16:
        # A zero that was put in from outside has no bits to borrow from.
        correction = (bits << 28 >> 16) * wide.view(torch.int32).bitwise_and(2**31 - 1).clamp_max(1)
        wide = (wide.view(torch.int32) + correction).view(torch.float32)
    second = ((bits & 0xFFF0) << 15).view(torch.float32)
    code = mean.float()
    return wide, code / (2 * MEAN_CODES - 2 * code.abs()) * second.sqrt(), second


def encode(values: Three, dtype: torch.dtype, places: Tensor, step: Tensor | int) -> Three:
    """The inverse of `decode`. `places` is the `noise.ramp` of the elements."""
    param, first, second = (x.float() for x in values)

    def draw(stride: int) -> Tensor:
        offset = step * stride & noise.MASK
        return places + (offset.int() if isinstance(offset, Tensor) else offset) & noise.MASK

    def rounded(x: Tensor, stride: int, dropped: int) -> Tensor:
        """The bits of `x` above the `dropped` ones. A GPU's own NaN would carry into the sign."""
        bits = x.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)
        return bits + (draw(stride) >> noise.BITS - dropped) >> dropped

    square = rounded(second, noise.SQUARE_STEPS, SQUARE_DROPPED) << 4
    root = (square << 15).view(torch.float32).sqrt()
    code = first / first.abs().add(root, alpha=0.5).clamp_min(TINY) * MEAN_CODES
    code = code.add(draw(noise.MEAN_STEPS).float(), alpha=2.0**-noise.BITS).floor()
    if dtype == torch.bfloat16:
        bits = rounded(param, noise.PARAM_STEPS, PARAM_DROPPED)
        param, square = (bits + 8 >> 4).short().view(dtype), square | bits & 15
    return param, code.clamp(1 - MEAN_CODES, MEAN_CODES - 1).to(MEAN_DTYPE), square.to(SQUARE_DTYPE)
