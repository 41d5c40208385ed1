"""The casts of `emulation`, written for Inductor to fuse into one CPU loop each.

They give the same values. Inductor vectorises FP8 conversions only for AVX-512, so elsewhere bytes
are converted to and from floats and handled in 32 bits. With AVX-512 it is a float's bits that are
slow: on Intel, the C++ compiler moves them in halves, which stalls the load that follows.
"""

import math

import torch
from torch import Tensor

from fp8fn.kernels import blocks, ops, scales
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.formats import FORMATS, FP32_EXPONENT, Cast, Format
from fp8fn.kernels.gemm import cpu

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_ROWS_AT_ONCE = 16  # for a column's amax


def is_traced(x: Tensor) -> bool:
    """The compiler traces with tensor subclasses. Any other subclass is merely slower for this."""
    return type(x) not in (Tensor, torch.nn.Parameter)


def is_traced_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and is_traced(x)


def supports(x: Tensor, dtype: torch.dtype, *wanted: Block) -> bool:
    """Blocks that need padding are left out, because it would put guards on the sizes."""
    return (
        is_traced_on_cpu(x)
        and x.numel() > 0
        and dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        and all(block in (blocks.TENSOR, blocks.ROW, blocks.COLUMN) for block in wanted)
    )


def amax(x: Tensor, block: Block) -> Tensor:
    """The largest magnitude of each block."""
    if block == blocks.COLUMN:  # Inductor would walk down each whole column, which is slow
        rows, columns = x.shape
        if not isinstance(rows, int) or rows % _ROWS_AT_ONCE:
            return ops.amax(x, list(block), False)
        x = x.float().abs().reshape(-1, _ROWS_AT_ONCE, columns).amax(1)
        return x.amax(0, keepdim=True)
    return x.float().abs().amax(1 if block == blocks.ROW else (0, 1), keepdim=True)


def cast(x: Tensor, how: Cast, amax: Tensor, bins: Tensor | None, stored: bool) -> list[Tensor]:
    """FP8 data if `stored` and otherwise data * scale in fp32, and then the scales."""
    fmt = FORMATS[how.dtype]
    # Stacking makes Inductor compute these once, and not again for each element.
    scale, multiplier = torch.stack(scales.choose(amax, how.dtype, how.power_of_two, bins))
    values = x.float() * multiplier
    if bins is not None:
        values = torch.where(x.float().abs() < math.inf, values.clamp(-fmt.max, fmt.max), math.nan)
    if not stored:
        return [_rounded(values, fmt) * scale, scale]
    data = values.to(how.dtype) if _HAS_AVX512 else _bytes(values, fmt)
    return [_reinterpret(data, how.dtype, None), scale]


def _rounded(values: Tensor, fmt: Format) -> Tensor:
    """To the nearest even value of the format: by Veltkamp's splitting, unless it is subnormal."""
    split, rounder = values * (2.0 ** (23 - fmt.mantissa_bits) + 1), fmt.min_normal * fmt.rounder
    small = values.abs() < fmt.min_normal
    return torch.where(small, (values + rounder) - rounder, split - (split - values))


def _bytes(values: Tensor, fmt: Format) -> Tensor:
    binade = (values.view(torch.int32) & FP32_EXPONENT).view(torch.float32)
    rounder = torch.where(binade < fmt.min_normal, fmt.min_normal, binade) * fmt.rounder
    # This sum's exponent names the binade, and its last bits count the steps from zero.
    bits = (values.abs() + rounder).view(torch.int32)
    lowest = 127 + math.floor(math.log2(fmt.min_normal * fmt.rounder))
    binades = (bits & FP32_EXPONENT).float() * 2.0**-23 - lowest
    magnitude = (bits & 0x1F).float() + binades * 2**fmt.mantissa_bits
    byte = torch.where(magnitude < 0x7F, magnitude, 0x7F) + torch.where(values < 0, 128.0, 0.0)
    return byte.to(torch.uint8)


def decode(data: Tensor, scale: Tensor, after: Tensor) -> Tensor:
    """data * scale in fp32. It waits for `after`, or Inductor would do it in forward already."""
    fmt = FORMATS[data.dtype]
    byte = _reinterpret(data, torch.uint8, after).float()
    magnitude = torch.where(byte < 128, byte, byte - 128)
    bias = 1 - round(math.log2(fmt.min_normal))
    steps = 2**fmt.mantissa_bits
    normal = ((magnitude + (127 - bias) * steps) * (2**23 / steps)).int().view(torch.float32)
    values = torch.where(magnitude < steps, magnitude * (fmt.min_normal / steps), normal)
    values = torch.where(values <= fmt.max, values, math.nan)
    return torch.where(byte < 128, values, -values) * scale


def matmul(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    """fp32 A [M, K] times the transpose of fp32 B [N, K], into a buffer that Inductor reuses."""
    if cpu.suits_onednn(a, b):
        return ops.matmul(a, b, out_dtype, None, None, None, None, [], None, False)
    with torch.autocast("cpu", enabled=False):
        return (a @ b.mT).to(out_dtype)


@torch.library.custom_op("fp8fn::reinterpret", mutates_args=())
def _reinterpret(data: Tensor, dtype: torch.dtype, after: Tensor | None) -> Tensor:
    """The same bytes. Opaque, so that Inductor stores them and does not keep their source."""
    return data.view(dtype).clone()


_reinterpret.register_fake(lambda data, dtype, after: torch.empty_like(data, dtype=dtype))
