"""The vendor's scaled GEMM, with the padding and the layouts that it demands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn.kernels import blocks, layouts
from fp8fn.kernels.blocks import Block, round_up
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
    block_a, block_b = GEMMS[gemm]
    plain = gemm in ("tensor", "row")
    multiple = 16 if plain else 128
    depth = round_up(k, multiple)
    shape_a, shape_b = (
        (m if plain else round_up(m, multiple), depth),
        (round_up(n, multiple), depth),
    )
    scale_a, scale_b = _scales(*a, block_a, shape_a), _scales(*b, block_b, shape_b)
    swizzle = F.SwizzleType.SWIZZLE_32_4_4 if gemm == "mx" else None
    out = F.scaled_mm(
        padded(a[0], shape_a),
        padded(b[0], shape_b).mT,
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


def padded(data: Tensor, shape: tuple[int, int]) -> Tensor:
    """Aligned row-major data, padded to `shape`."""
    data = blocks.pad_to(data.view(torch.uint8), shape).contiguous().view(data.dtype)
    if data.storage_offset() % 16 or data.stride() != (shape[1], 1):
        data = data.clone(memory_format=torch.contiguous_format)
    return data


def _scales(
    data: Tensor, scale: Tensor, block: Block, gemm_block: Block, shape: tuple[int, int]
) -> Tensor:
    """The scales as the GEMM reads them for data that is padded to `shape`.

    For what `prepare` made for this GEMM, that is a view.
    """
    if gemm_block == blocks.TENSOR or (block == blocks.ROW == gemm_block and shape[0] == len(data)):
        return scale.contiguous().view(-1).view(-1, 1)  # this sets the strides of dims of size 1
    layout = layouts.OF_GEMM[gemm_block]
    if layouts.of(scale, block) != layout:
        scale = layouts.arrange(layouts.to_grid(scale, data.shape, block), shape, block, layout)
    if layout == layouts.SWIZZLED:
        return scale.view(torch.float8_e8m0fnu)
    if layout == layouts.ROWS:
        return scale[: shape[0]].view(-1, 1)
    return (
        scale.view(-1, shape[0]).mT
        if layout == layouts.RUNS
        else scale.view(shape[0] // 128, -1).mT
    )
