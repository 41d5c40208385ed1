"""Torch's grouped GEMMs: with row scales on sm90, MX scales on sm100, and in bf16 on both."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fp8fn._internals import scaled_grouped_mm
from fp8fn.kernels import blocks, layouts
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.grouped.groups import Groups
from fp8fn.kernels.targets import BF16_GEMM, GEMMS, TILE, Target

_SCALED = {9: "row", 10: "mx"}  # by the major compute capability
_MULTIPLES = {BF16_GEMM: 8, "row": 16, "mx": 32}  # of each side of a weight
_MOST_GROUPS = 1023  # one block of threads prepares the groups


def gemm_for(target: Target, pair: tuple[Cast, Cast] | None) -> str | None:
    """The GEMM for these casts, or for bf16 values, if there is one."""
    if (name := _SCALED.get(target.sm // 10)) is None or name not in target.gemms:
        return None
    if pair is None:
        return BF16_GEMM
    fits = all(
        cast.dtype == torch.float8_e4m3fn and cast.block == block
        for cast, block in zip(pair, GEMMS[name], strict=True)
    )
    return name if fits and (name != "mx" or all(cast.power_of_two for cast in pair)) else None


def takes(gemm: str, a: Tensor, b: Tensor, groups: Groups) -> bool:
    """Whether the GEMM takes these shapes and layouts."""
    sides = (*a.shape, *b.shape[-2:])
    return (
        len(groups.sizes) <= _MOST_GROUPS
        and all(n > 0 and n % _MULTIPLES[gemm] == 0 for n in sides)
        and all(x.storage_offset() * x.itemsize % 16 == 0 for x in (a, b))
        and all(x.is_contiguous() or (gemm == BF16_GEMM and x.mT.is_contiguous()) for x in (a, b))
    )


def matmul(a: Operand, b: Operand, groups: Groups, gemm: str, fast_accum: bool) -> Tensor:
    """The result in bf16."""
    if a.scale is None or b.scale is None:
        return F.grouped_mm(a.data, b.data.mT, offs=groups.ends)
    along_depth = b.data.ndim == 2
    if gemm == "mx":
        scales = [_swizzled(x, groups if along_depth else None) for x in (a, b)]
    elif along_depth:
        scales = [a.scale.mT.flatten(), b.scale.mT.flatten()]
    else:
        scales = [a.scale.flatten(), b.scale.flatten(1).contiguous()]
    return scaled_grouped_mm(
        *(a.data, b.data.mT, *scales),
        offs=groups.ends,
        out_dtype=torch.bfloat16,
        use_fast_accum=fast_accum and gemm == "row",
    )


def _swizzled(x: Operand, along_depth: Groups | None) -> Tensor:
    """Each group's scales in the layout SWIZZLED, one group after the other."""
    assert x.scale is not None
    *stack, rows, depth = x.data.shape
    down, across = blocks.grid((rows, depth), (TILE, TILE))
    grid = layouts.exponents(x.scale[..., :rows, : depth // 32])
    pattern = "... (down group lane) (across k) -> ... down across (lane group k)"
    padded = blocks.pad_to(grid, (*stack, down * TILE, across * 4))
    tiles = rearrange(padded, pattern, group=4, lane=32, k=4)
    if along_depth is not None:  # a stable sort by group keeps the order of each group's tiles
        order = along_depth.owners[::TILE].expand(down, across).flatten()
        column = torch.arange(across, device=order.device).repeat(down) * TILE
        order = order + (column >= along_depth.ends[-1])  # what no group has goes last
        tiles = tiles.flatten(0, 1).index_select(0, order.argsort(stable=True))
    return tiles.reshape(*stack or [down * TILE], -1).view(torch.float8_e8m0fnu)
