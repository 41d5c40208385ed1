"""Geometry of blocks: which elements share a scale.

A block has one extent for each dim, with -1 for the whole dim. The scales of a tensor form a grid
with one entry per block. The last block along a dim may be short.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Block = tuple[int, ...]

TENSOR: Block = (-1, -1)
ROW: Block = (1, -1)
COLUMN: Block = (-1, 1)


def grid(shape: Sequence[int], block: Block) -> list[int]:
    """The shape of the scales."""
    return [1 if b == -1 else (n + b - 1) // b for n, b in zip(shape, block, strict=True)]


def round_up(n: int, multiple: int) -> int:
    return (n + multiple - 1) // multiple * multiple


def pad_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` with zeros appended along each dim; `x` itself if it has that shape already."""
    missing = [goal - n for n, goal in zip(x.shape, shape, strict=True)]
    return F.pad(x, [side for n in reversed(missing) for side in (0, n)]) if any(missing) else x


def tile(x: Tensor, block: Block) -> Tensor:
    """`x` as [blocks0, extent0, blocks1, extent1, ...], with short blocks filled by zeros."""
    extents = [max(n if b == -1 else min(n, b), 1) for n, b in zip(x.shape, block, strict=True)]
    pairs = list(zip(grid(x.shape, block), extents, strict=True))
    padded = pad_to(x, [count * extent for count, extent in pairs])
    return padded.reshape([n for pair in pairs for n in pair])


def untile(tiles: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `tile`, as a contiguous tensor."""
    sizes = tiles.shape
    padded = tiles.reshape([n * b for n, b in zip(sizes[::2], sizes[1::2], strict=True)])
    if padded.shape != tuple(shape):
        padded = padded[tuple(slice(n) for n in shape)]
    return padded.contiguous()


def over_tiles(scale: Tensor) -> Tensor:
    """A grid of scales as [blocks0, 1, blocks1, 1, ...], which broadcasts against tiles."""
    return scale.reshape([n for count in scale.shape for n in (count, 1)])


def amax(tiles: Tensor) -> Tensor:
    """The largest magnitude of each block as an fp32 grid. A NaN wins."""
    inside = tuple(range(1, tiles.ndim, 2))
    if tiles.is_cpu and tiles.itemsize == 2:  # their bits compare four times as fast
        return (tiles.view(torch.int16) & 0x7FFF).amax(inside).view(tiles.dtype).float()
    # Two reductions are cheaper than writing out the magnitudes.
    return torch.maximum(tiles.amax(inside), -tiles.amin(inside)).abs().float()


def refines(fine: Block, coarse: Block) -> bool:
    """Whether every block of `fine` lies inside one block of `coarse`."""
    return all(c == -1 or (f != -1 and c % f == 0) for f, c in zip(fine, coarse, strict=True))


def regrid(scale: Tensor, coarse: Block, fine: Block, shape: Sequence[int]) -> Tensor:
    """The scales of `coarse` blocks, repeated for the `fine` blocks of a tensor of `shape`."""
    for dim, (c, f, n) in enumerate(zip(coarse, fine, grid(shape, fine), strict=True)):
        if c not in (-1, f):
            scale = scale.repeat_interleave(c // f, dim)
            scale = scale.narrow(dim, 0, min(n, scale.shape[dim]))
    counts = grid(shape, fine)
    unexpanded = [1 if c == -1 else n for c, n in zip(coarse, counts, strict=True)]
    return pad_to(scale, unexpanded).expand(counts)
