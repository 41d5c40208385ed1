"""How the scales of an operand [rows, K] lie in memory.

An `Operand` names its layout, and whatever takes an operand takes every layout.

- GRID: fp32, with an entry for each block.
- EXPONENTS: that grid as e8m0 bytes, for powers of two. Neighbouring rows are adjacent in memory.

The others are flat, and exactly what one of the vendor's GEMMs reads, padding included:

- ROWS: a single fp32 scale, repeated for each row.
- RUNS: fp32 for 1x128 blocks, as [K / 128, rows].
- TILES: fp32 for 128x128 blocks, as [rows / 128, K / 128 rounded up to 4].
- SWIZZLED: an e8m0 byte for each run of 32, in the 128 by 4 tiles that the tensor cores load.
"""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

from fp8fn.kernels import blocks
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.formats import Cast

# Strings, because torch.compile may take an integer for a dynamic size.
Layout = str | None
GRID = None
EXPONENTS, ROWS, RUNS, TILES, SWIZZLED = "exponents", "rows", "runs", "tiles", "swizzled"
FLAT = (ROWS, RUNS, TILES, SWIZZLED)
ALL = (GRID, EXPONENTS, *FLAT)

# The flat layout for each block of a vendor's GEMM.
OF_GEMM = {blocks.ROW: ROWS, (1, 128): RUNS, (128, 128): TILES, (1, 32): SWIZZLED}


def choose(cast: Cast, gemm_block: Block | None) -> Layout:
    """The layout for a cast that a vendor's GEMM reads in `gemm_block`, or that none reads."""
    if gemm_block == blocks.ROW:
        return ROWS if cast.block == blocks.TENSOR else GRID
    is_coarse = cast.block in (blocks.TENSOR, blocks.ROW)
    if gemm_block == (1, 32) and (is_coarse or blocks.refines(cast.block, (128, 128))):
        return SWIZZLED
    if -1 in cast.block:
        return GRID
    if gemm_block == cast.block:
        return OF_GEMM[gemm_block]
    return EXPONENTS if cast.power_of_two else GRID


def empty(like: Tensor, shape: Sequence[int], block: Block, layout: Layout) -> Tensor:
    """Room for the scales of a tensor of `shape`. A flat layout needs it to be the operand's."""
    dtype = torch.uint8 if layout in (EXPONENTS, SWIZZLED) else torch.float32
    if layout in FLAT:
        outer, inner = _flat_grid(shape, layout)
        return like.new_empty(outer * inner, dtype=dtype)
    grid = blocks.grid(shape, block)
    if layout == EXPONENTS and block[0] < block[1]:
        return like.new_empty(grid[::-1], dtype=dtype).mT
    return like.new_empty(grid, dtype=dtype)


def arrange(grid: Tensor, shape: Sequence[int], block: Block, layout: Layout) -> Tensor:
    """An fp32 grid as a new tensor in `layout`. A flat one may have finer blocks than `block`."""
    result = empty(grid, shape, block, layout)
    if layout not in FLAT:
        return result.copy_(exponents(grid) if layout == EXPONENTS else grid)
    fine = next(b for b, found in OF_GEMM.items() if found == layout)
    padded = [blocks.round_up(n, 16 if layout == ROWS else 128) for n in shape]
    grid = blocks.regrid(grid, block, fine, padded)
    if layout == SWIZZLED:
        target = _unswizzled(result, shape)
        target.copy_(exponents(grid).reshape(target.shape))
    else:
        counts = _flat_grid(shape, layout)
        result.view(counts).copy_(grid.mT if layout == RUNS else blocks.pad_to(grid, counts))
    return result


def to_grid(scale: Tensor, shape: Sequence[int], block: Block, layout: Layout) -> Tensor:
    """The fp32 grid of an operand of `shape`: the inverse of `arrange`."""
    if layout in FLAT:
        rows, cols = blocks.grid(shape, block)
        if scale.numel() == 0:
            return scale.new_ones((rows, cols), dtype=torch.float32)
        if layout == SWIZZLED:
            scale = _unswizzled(scale, shape).reshape(_flat_grid(shape, SWIZZLED))
            scale = scale[:: max(block[0], 1), :: max(block[1] // 32, 1)]
        else:
            scale = scale.view(_flat_grid(shape, layout))
            scale = scale.mT if layout == RUNS else scale
        scale = scale[:rows, :cols]
    grid = powers(scale) if layout in (EXPONENTS, SWIZZLED) else scale
    assert (grid.dtype, grid.ndim) == (torch.float32, len(shape)), "the scales have another layout"
    return grid


def join(
    scales: Sequence[Tensor], shapes: Sequence[Sequence[int]], layout: Layout, dim: int
) -> Tensor:
    """The scales of operands that are concatenated along `dim`, from their own.

    Along `dim`, each operand must have whole blocks, and in a flat layout whole multiples of 128.
    """
    tiles = [[(n + 127) // 128 for n in shape] for shape in shapes]
    if layout not in FLAT:
        return torch.cat(list(scales), dim)
    if layout == SWIZZLED:
        return torch.cat(
            [x.view(*n, 512) for x, n in zip(scales, tiles, strict=True)], dim
        ).flatten()
    parts = [x.view(_flat_grid(shape, layout)) for x, shape in zip(scales, shapes, strict=True)]
    if layout == RUNS:
        return torch.cat(parts, 1 - dim).flatten()
    whole = torch.cat([x[:, :depth] for x, (_, depth) in zip(parts, tiles, strict=True)], dim)
    return blocks.pad_to(whole, (len(whole), blocks.round_up(whole.shape[1], 4))).flatten()


def exponents(scale: Tensor) -> Tensor:
    """Powers of two as e8m0 bytes, with 255 for NaN."""
    return ((scale.view(torch.int32) >> 23) & 0xFF).to(torch.uint8)


def powers(exponents: Tensor) -> Tensor:
    """The inverse of `exponents`."""
    return torch.where(exponents == 0xFF, torch.nan, (exponents.int() << 23).view(torch.float32))


def _flat_grid(shape: Sequence[int], layout: Layout) -> tuple[int, int]:
    rows, depth = ((n + 127) // 128 for n in shape)
    if layout == ROWS:
        return blocks.round_up(shape[0], 16), 1
    if layout == RUNS:
        return depth, rows * 128
    return (rows, blocks.round_up(depth, 4)) if layout == TILES else (rows * 128, depth * 4)


def _unswizzled(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of SWIZZLED bytes in the order of a grid, whose rows are the first three dims."""
    rows, depth = ((n + 127) // 128 for n in shape)
    pattern = "(down across lane group k) -> down group lane across k"
    return rearrange(scale, pattern, down=rows, across=depth, lane=32, group=4, k=4)
