"""FP8 operands on a GPU that has no GEMM for them. Every FP8 value is exact in bf16."""

import torch
from torch import Tensor

from fp8fn.kernels import blocks
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.formats import Cast


def is_exact(cast: Cast) -> bool:
    """Whether the scales can be applied without rounding the operand: to it, or to the product."""
    return cast.power_of_two or cast.block[1] == -1


def matmul(
    a: Operand, block_a: Block, b: Operand, block_b: Block, out_dtype: torch.dtype
) -> Tensor:
    """A [M, K] times the transpose of B [N, K]."""
    (x, of_rows), (y, of_columns) = _widened(a, block_a), _widened(b, block_b)
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        out = x.float() @ y.float().mT if x.is_cpu else torch.mm(x, y.mT, out_dtype=torch.float32)
    if of_rows is not None:
        out.mul_(of_rows)
    if of_columns is not None:
        out.mul_(of_columns.mT)
    return out.to(out_dtype)


def _widened(operand: Operand, block: Block) -> tuple[Tensor, Tensor | None]:
    """The operand in bf16, and the scale of each row if that is still to be applied."""
    grid, values = operand.grid(block), operand.data.to(torch.bfloat16)
    if block[1] == -1:
        return values, blocks.regrid(grid, block, blocks.ROW, values.shape)
    tiles = blocks.tile(values, block).mul_(blocks.over_tiles(grid))
    return blocks.untile(tiles, values.shape), None
