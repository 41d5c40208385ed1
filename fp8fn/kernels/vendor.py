"""The vendor's scaled GEMM, with the padding and the layouts that it demands."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fp8fn.kernels import blocks
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.targets import GEMMS

_SCALING = {
    blocks.TENSOR: F.ScalingType.TensorWise,
    blocks.ROW: F.ScalingType.RowWise,
    (1, 128): F.ScalingType.BlockWise1x128,
    (128, 128): F.ScalingType.BlockWise128x128,
    (1, 32): F.ScalingType.BlockWise1x32,
}


def matmul(
    a: tuple[Tensor, Tensor, Block],
    b: tuple[Tensor, Tensor, Block],
    gemm: str,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """A [M, K] times the transpose of B [N, K], each given as data, scales and their block."""
    (m, k), n = a[0].shape, b[0].shape[0]
    if 0 in (m, k, n):
        return a[0].new_zeros((m, n), dtype=out_dtype)
    block_a, block_b = GEMMS[gemm]
    plain = gemm in ("tensor", "row")
    multiple = 16 if plain else 128
    depth = _round_up(k, multiple)
    data_a, scale_a = _arrange(*a, block_a, (m if plain else _round_up(m, multiple), depth))
    data_b, scale_b = _arrange(*b, block_b, (_round_up(n, multiple), depth))
    swizzle = F.SwizzleType.SWIZZLE_32_4_4 if gemm == "mx" else None
    out = F.scaled_mm(
        data_a,
        data_b.mT,
        scale_a,
        _SCALING[block_a],
        scale_b.view(1, -1) if gemm == "row" else scale_b,
        _SCALING[block_b],
        swizzle_a=swizzle,
        swizzle_b=swizzle,
        # bf16 is the one output that every row-scaled kernel has: torch 2.11 lacks fp32.
        output_dtype=torch.bfloat16 if gemm == "row" else out_dtype,
        use_fast_accum=fast_accum and plain,
    )
    return out[:m, :n].to(out_dtype).contiguous()


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def _arrange(
    data: Tensor, scale: Tensor, block: Block, gemm_block: Block, shape: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Row-major data padded to `shape`, and its scales as the GEMM reads them."""
    padded = blocks.pad_to(data.view(torch.uint8), shape).contiguous().view(data.dtype)
    if padded.storage_offset() % 16 or padded.stride() != (shape[1], 1):
        padded = padded.clone(memory_format=torch.contiguous_format)
    scale = blocks.regrid(scale, block, gemm_block, shape)
    if gemm_block == (1, 32):
        return padded, _swizzle(scale)
    if gemm_block == (1, 128):  # [rows, K/128], column-major
        return padded, _dense(scale.mT).mT
    if gemm_block == (128, 128):  # [K/128 rounded up to 4, rows/128], column-major
        return padded, _dense(blocks.pad_to(scale, (len(scale), _round_up(scale.shape[1], 4)))).mT
    return padded, scale if scale.stride() == (1, 1) else _dense(scale)


def _dense(scale: Tensor) -> Tensor:
    """A row-major copy. Unlike `contiguous`, it sets the strides of dims of size 1 as well."""
    return scale.clone(memory_format=torch.contiguous_format)


def _swizzle(scale: Tensor) -> Tensor:
    """Power-of-two scales as e8m0 bytes, in the 128 by 4 tiles that the tensor cores load."""
    exponents = (_dense(scale).view(torch.int32) >> 23).to(torch.uint8)
    tiled = rearrange(exponents, "(r quarter row) (c col) -> (r c row quarter col)",
                      quarter=4, row=32, col=4)  # fmt: skip
    return tiled.view(torch.float8_e8m0fnu)
