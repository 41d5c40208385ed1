"""Loading a `Quantized` in other blocks: a mesh repeats scales where a shard ends inside one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8fn.checkpoint._manifest import Json
from fp8fn.kernels import blocks
from fp8fn.kernels.blocks import Block


class Regrid(NamedTuple):
    """The `Quantized` with this name and whole shape goes from blocks `old` to blocks `new`."""

    name: str
    shape: list[int]
    old: Block
    new: Block

    def records(self, saved: dict[str, Json]) -> dict[str, Json]:
        """Its records, had it been saved in the new blocks."""
        scale, grid = f"{self.name}/scale", blocks.grid(self.shape, self.new)
        return {
            self.name: saved[self.name] | {"block": list(self.new)},
            scale: saved[scale] | {"shape": list(grid)},
        }

    def scales(self, stored: Tensor) -> Tensor:
        """The whole grid for the new blocks, with which every element keeps its value."""
        pairs = zip(self.old, self.new, strict=True)
        common = tuple(old if old == new else math.gcd(old, new) for old, new in pairs)
        fine = blocks.regrid(stored, self.old, common, self.shape)
        steps = (new // size for new, size in zip(self.new, common, strict=True))
        scales = fine[tuple(slice(None, None, step) for step in steps)]
        again = blocks.regrid(scales, self.new, common, self.shape)
        if not torch.allclose(again, fine, rtol=0, atol=0, equal_nan=True):
            raise ValueError(
                f"load: {self.name!r} has block {list(self.new)} but was saved with "
                f"{list(self.old)}, whose scales differ within such a block."
            )
        return scales


def regrids(wanted: dict[str, Json], saved: dict[str, Json]) -> dict[str, Regrid]:
    """By the names of their scales, those whose blocks differ only in finite extents."""
    found = {}
    for name, record in wanted.items():
        new, old = record.get("block"), saved.get(name, {}).get("block")
        if not new or not old or new == old:
            continue
        shape = saved[f"{name}/data"]["shape"]
        if len(shape) == len(new) and [n == -1 for n in new] == [n == -1 for n in old]:
            found[f"{name}/scale"] = Regrid(name, shape, tuple(old), tuple(new))
    return found
