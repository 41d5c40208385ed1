"""The vendor's scaled GEMM, with the padding and the layouts that it demands."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn.kernels import blocks, layouts
from fp8fn.kernels.blocks import Block, round_up
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.layouts import Layout
from fp8fn.kernels.targets import GEMMS

_SCALING = {
    blocks.TENSOR: F.ScalingType.TensorWise,
    blocks.ROW: F.ScalingType.RowWise,
    (1, 128): F.ScalingType.BlockWise1x128,
    (128, 128): F.ScalingType.BlockWise128x128,
    (1, 32): F.ScalingType.BlockWise1x32,
}


def matmul(
    a: Operand,
    block_a: Block,
    b: Operand,
    block_b: Block,
    gemm: str,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """A [M, K] times the transpose of B [N, K]."""
    tensors: Any = (a.data, a.scale, b.data, b.scale)
    strided = tuple([(x.shape, x.stride(), x.dtype, x.storage_offset() % 16) for x in tensors])
    views = _plan(strided, a.layout, block_a, b.layout, block_b, gemm)
    if views is None:
        data_a, scale_a, data_b, scale_b = _arguments(a, block_a, b, block_b, gemm)
    else:
        data_a, scale_a, data_b, scale_b = (view(x) for view, x in zip(views, tensors, strict=True))
    scaling_a, scaling_b = (_SCALING[block] for block in GEMMS[gemm])
    swizzle = F.SwizzleType.SWIZZLE_32_4_4 if gemm == "mx" else None
    out = F.scaled_mm(
        *(data_a, data_b, scale_a, scaling_a, scale_b, scaling_b),
        swizzle_a=swizzle,
        swizzle_b=swizzle,
        output_dtype=out_dtype,
        use_fast_accum=fast_accum and gemm in ("tensor", "row"),
    )
    return out if views else out[: len(a.data), : len(b.data)].contiguous()


@functools.lru_cache(maxsize=4096)
def _plan(
    strided: Any, layout_a: Layout, block_a: Block, layout_b: Layout, block_b: Block, gemm: str
) -> list[Callable[[Tensor], Tensor]] | None:
    """How to view each tensor as the GEMM's argument, or None if one of them must be copied."""
    tensors = []
    for shape, strides, dtype, offset in strided:
        room = torch.empty(2**40, dtype=dtype, device="meta")
        tensors.append(room.as_strided(shape, strides, offset))
    data_a, scale_a, data_b, scale_b = tensors
    a, b = Operand(data_a, scale_a, layout_a), Operand(data_b, scale_b, layout_b)
    wanted = _arguments(a, block_a, b, block_b, gemm)
    pairs = list(zip(tensors, wanted, strict=True))
    if any(x.untyped_storage() is not view.untyped_storage() for x, view in pairs):
        return None
    return [_viewer(x, view) for x, view in pairs]


def _viewer(x: Tensor, view: Tensor) -> Callable[[Tensor], Tensor]:
    shape, strides, dtype = view.shape, view.stride(), view.dtype
    if dtype != x.dtype:
        return lambda x: x.view(dtype).as_strided(shape, strides)
    if (shape, strides) != (x.shape, x.stride()):
        return lambda x: x.as_strided(shape, strides)
    return lambda x: x


def _arguments(
    a: Operand, block_a: Block, b: Operand, block_b: Block, gemm: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A, its scales, the transpose of B, and its scales."""
    (m, k), n = a.data.shape, len(b.data)
    gemm_a, gemm_b = GEMMS[gemm]
    multiple = 16 if gemm in ("tensor", "row") else 128
    depth = round_up(k, multiple)
    shape_a = (m if multiple == 16 else round_up(m, multiple), depth)
    shape_b = (round_up(n, multiple), depth)
    scale_a, scale_b = _scales(a, block_a, gemm_a, shape_a), _scales(b, block_b, gemm_b, shape_b)
    scale_b = scale_b.view(1, -1) if gemm == "row" else scale_b
    return padded(a.data, shape_a), _aligned(scale_a), padded(b.data, shape_b).mT, _aligned(scale_b)


def _aligned(x: Tensor) -> Tensor:
    """cuBLASLt refuses a pointer that is off 16 bytes, as a view's may be."""
    if x.storage_offset() * x.itemsize % 16 == 0:
        return x
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def padded(data: Tensor, shape: tuple[int, int]) -> Tensor:
    """Aligned row-major data, padded to `shape`."""
    if data.shape == shape and data.stride() == (shape[1], 1) and data.storage_offset() % 16 == 0:
        return data
    data = blocks.pad_to(data.view(torch.uint8), shape).contiguous().view(data.dtype)
    if data.storage_offset() % 16 or data.stride() != (shape[1], 1):
        data = data.clone(memory_format=torch.contiguous_format)
    return data


def _scales(operand: Operand, block: Block, gemm_block: Block, shape: tuple[int, int]) -> Tensor:
    """The scales as the GEMM reads them for data that is padded to `shape`.

    For what `prepare` made for this GEMM, that is a view.
    """
    data, scale, _ = operand
    assert scale is not None
    if gemm_block == blocks.TENSOR or (block == blocks.ROW == gemm_block and shape[0] == len(data)):
        return scale.contiguous().view(-1).view(-1, 1)  # this sets the strides of dims of size 1
    layout = layouts.OF_GEMM[gemm_block]
    if operand.layout != layout:
        scale = layouts.arrange(operand.grid(block), shape, block, layout)
    if layout == layouts.SWIZZLED:
        return scale.view(torch.float8_e8m0fnu)
    if layout == layouts.ROWS:
        return scale[: shape[0]].view(-1, 1)
    return (
        scale.view(-1, shape[0]).mT
        if layout == layouts.RUNS
        else scale.view(shape[0] // 128, -1).mT
    )
