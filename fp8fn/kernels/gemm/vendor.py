"""The vendor's scaled GEMM, with the padding and the layouts that it demands."""

import functools
from collections.abc import Callable
from typing import Any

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
    tensors = (*a[:2], *b[:2])
    layout = tuple([(x.shape, x.stride(), x.dtype, x.storage_offset() % 16) for x in tensors])
    views = _plan(layout, a[2], b[2], gemm)
    if views is None:
        data_a, scale_a, data_b, scale_b = _arguments(a, b, gemm)
    else:
        data_a, scale_a, data_b, scale_b = (view(x) for view, x in zip(views, tensors, strict=True))
    block_a, block_b = GEMMS[gemm]
    swizzle = F.SwizzleType.SWIZZLE_32_4_4 if gemm == "mx" else None
    out = F.scaled_mm(
        *(data_a, data_b, scale_a, _SCALING[block_a], scale_b, _SCALING[block_b]),
        swizzle_a=swizzle,
        swizzle_b=swizzle,
        output_dtype=out_dtype,
        use_fast_accum=fast_accum and gemm in ("tensor", "row"),
    )
    return out if views else out[: len(a[0]), : len(b[0])].contiguous()


@functools.lru_cache(maxsize=4096)
def _plan(
    layout: tuple[Any, ...], block_a: Block, block_b: Block, gemm: str
) -> list[Callable[[Tensor], Tensor]] | None:
    """How to view each tensor as the GEMM's argument, or None if one of them must be copied."""
    tensors = []
    for shape, strides, dtype, offset in layout:
        room = torch.empty(2**40, dtype=dtype, device="meta")
        tensors.append(room.as_strided(shape, strides, offset))
    wanted = _arguments((*tensors[:2], block_a), (*tensors[2:], block_b), gemm)  # type: ignore[arg-type]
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
    a: tuple[Tensor, Tensor, Block], b: tuple[Tensor, Tensor, Block], gemm: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A, its scales, the transpose of B, and its scales."""
    (m, k), n = a[0].shape, b[0].shape[0]
    block_a, block_b = GEMMS[gemm]
    multiple = 16 if gemm in ("tensor", "row") else 128
    depth = round_up(k, multiple)
    shape_a = (m if multiple == 16 else round_up(m, multiple), depth)
    shape_b = (round_up(n, multiple), depth)
    scale_a, scale_b = _scales(*a, block_a, shape_a), _scales(*b, block_b, shape_b)
    scale_b = scale_b.view(1, -1) if gemm == "row" else scale_b
    return padded(a[0], shape_a), _aligned(scale_a), padded(b[0], shape_b).mT, _aligned(scale_b)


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
