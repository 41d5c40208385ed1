"""A shard of a tensor as FP8 bytes for the wire, such that the shards join to the whole's cast.

If every block lies within one shard, each rank finds its own scales and sends them with its data.
Otherwise the ranks first agree on every block's largest magnitude, and send data alone.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn.kernels import blocks, layouts, ops, scales
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.specs import Operand, OperandSpec
from fp8fn.kernels.formats import FORMATS, Cast
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, Sharding, resized


@dataclass(frozen=True)
class Parcel:
    """How `shard` travels: cast as `spec` says, or as it is if that is None.

    `bins` is the state of delayed scaling. If `shares_scales`, then `amax` must be set to what
    `agree` makes of `partial_amax` before the parcel is packed. With `scale`, the shard has been
    cast already, and no block is split.
    """

    shard: Tensor
    sharding: Sharding
    spec: OperandSpec | None
    bins: Tensor | None = None
    amax: Tensor | None = None
    scale: Tensor | None = None

    @property
    def cast(self) -> Cast:
        assert self.spec is not None
        return self.spec.cast

    @property
    def shares_scales(self) -> bool:
        if self.spec is None:
            return False
        extent = self.cast.block[self.sharding.dim]
        spans_ranks = self.sharding.axis.size > 1 and (
            extent == -1 or self.sharding.chunk % extent != 0
        )
        return spans_ranks or set(self.cast.block) == {-1}

    @property
    def _grid(self) -> list[int]:
        return blocks.grid(
            resized(self.shard.shape, self.sharding.dim, self.sharding.size), self.cast.block
        )

    def _aligned(self) -> tuple[Tensor, int, int]:
        """The shard padded at the front to a block's edge, the padding, and that block's index."""
        extent, dim = self.cast.block[self.sharding.dim], self.sharding.dim
        first, padding = (0, 0) if extent == -1 else divmod(self.sharding.start, extent)
        return _pad(self.shard, dim, padding, 0), padding, first

    def partial_amax(self) -> Tensor:
        """For every block of the whole tensor, the largest magnitude within this shard."""
        assert self.spec is not None
        (x, _, first), dim = self._aligned(), self.sharding.dim
        matrix, block = _as_matrix(x, self.cast.block)
        if _is_column_major(matrix):
            mine = ops.amax(matrix.mT, list(block[::-1]), self.spec.triton).mT
        else:
            mine = ops.amax(matrix, list(block), self.spec.triton)
        mine = mine.reshape(blocks.grid(x.shape, self.cast.block))
        return _pad(mine, dim, first, self._grid[dim] - first - mine.shape[dim])

    def agreed(self) -> "Parcel":
        """This parcel, with `amax` set by a collective of its own if it lacks one."""
        if self.amax is not None or not self.shares_scales:
            return self
        (amax,) = agree([self.partial_amax()], self.sharding.axis, self.coarse)
        return dataclasses.replace(self, amax=amax)

    @property
    def coarse(self) -> Cast | None:
        """The cast, if only the power of two that an amax leads to matters."""
        return self.cast if self.cast.power_of_two and self.bins is None else None

    def quantize(self) -> Operand:
        """The shard's data, with scales for the blocks that it touches."""
        if self.spec is None or self.scale is not None:
            return Operand(self.shard, self.scale)
        (x, padding, first), dim, amax = self._aligned(), self.sharding.dim, self.amax
        grid, (matrix, block) = (
            blocks.grid(x.shape, self.cast.block),
            _as_matrix(x, self.cast.block),
        )
        if amax is not None:
            amax = amax.narrow(dim, first, grid[dim]).reshape(blocks.grid(matrix.shape, block))
        spec = dataclasses.replace(
            self.spec,
            cast=dataclasses.replace(self.cast, block=block),
            stored=self.spec.stored or self.sharding.axis.size > 1,
            compact=False,
        )
        if _is_column_major(matrix):
            result = prepare(matrix.mT, None, spec, self.bins, None if amax is None else amax.mT)[1]
        else:
            result = prepare(matrix, spec, None, self.bins, amax)[0]
        assert result is not None
        data = result.data.reshape(x.shape).narrow(dim, padding, self.sharding.length)
        return Operand(data, None if result.scale is None else result.scale.reshape(grid))

    def _sections(self) -> list[tuple[torch.dtype, list[int], int]]:
        """For each tensor that is sent: its dtype, a full shard's shape, and the whole length."""
        dim = self.sharding.dim
        full = resized(self.shard.shape, dim, self.sharding.chunk)
        if self.spec is None:
            return [(self.shard.dtype, full, self.sharding.size)]
        data = (self.cast.dtype, full, self.sharding.size)
        if self.shares_scales:
            return [data]
        dtype = torch.uint8 if self.cast.power_of_two else torch.float32
        return [data, (dtype, blocks.grid(full, self.cast.block), self._grid[dim])]

    @property
    def nbytes(self) -> int:
        """The length of what `pack` returns, which is the same on every rank."""
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape, _ in self._sections())

    def pack(self, earlier: Tensor | None = None) -> list[Tensor]:
        """Bytes, to send end to end. A compiled graph makes them only after `earlier`."""
        operand = dataclasses.replace(self, shard=wire.not_before(self.shard, earlier)).quantize()
        return [
            _to_bytes(layouts.exponents(x) if dtype == torch.uint8 else x, shape)
            for x, (dtype, shape, _) in zip(operand[:2], self._sections(), strict=False)
            if x is not None
        ]

    def unpack(self, rows: Tensor) -> Operand:
        """The whole operand, from a row of `nbytes` for each rank."""
        parts = []
        for dtype, shape, size in self._sections():
            count = math.prod(shape) * dtype.itemsize
            parts.append(_from_bytes(rows[:, :count], dtype, shape, self.sharding.dim, size))
            rows = rows[:, count:]
        if self.spec is None or (self.scale is not None and self.shares_scales):
            return Operand(parts[0], self.scale)
        if self.amax is not None:
            scale, _ = scales.choose(self.amax, self.cast.dtype, self.cast.power_of_two, self.bins)
            return Operand(parts[0], scale)
        return Operand(parts[0], layouts.powers(parts[1]) if self.cast.power_of_two else parts[1])

    def start_gather(self, earlier: Tensor | None = None) -> Callable[[], Operand]:
        """A function that waits for the whole operand. `earlier` is as for `pack`."""
        axis = self.sharding.axis
        if axis.size == 1:
            return self.quantize
        pending = wire.start_stack(torch.cat(self.pack(earlier)), axis)
        return lambda: self.unpack(wire.wait(pending, axis))


def agree(amaxes: Sequence[Tensor], axis: Axis, coarse: Cast | None = None) -> list[Tensor]:
    """The largest of each over `axis`, in one all-reduce. Integers travel, so a NaN wins.

    With `coarse`, an amax travels as one byte. It comes back as the largest amax that gives the
    same scale under that cast.
    """
    if axis.size == 1 or not amaxes:
        return list(amaxes)
    flat = torch.cat([amax.reshape(-1) for amax in amaxes])
    if coarse is None:
        flat = wire.reduce(flat.view(torch.int32), axis, "max").view(torch.float32)
    else:
        exponents = wire.reduce(
            layouts.exponents(scales.choose(flat, coarse.dtype, True)[0]), axis, "max"
        )
        flat = layouts.powers(exponents) * FORMATS[coarse.dtype].max
        flat = flat.clamp_max(torch.finfo(torch.float32).max)
    parts = flat.split([amax.numel() for amax in amaxes])
    return [part.view(amax.shape) for part, amax in zip(parts, amaxes, strict=True)]


def _as_matrix(x: Tensor, block: Block) -> tuple[Tensor, Block]:
    """`x` with its leading dims flattened if the blocks allow it, for the kernels that are fast."""
    if x.ndim > 2 and (set(block) == {-1} or set(block[:-1]) == {1}):
        return x.flatten(0, -2), block[-2:]
    return x, block


def _is_column_major(x: Tensor) -> bool:
    return x.ndim == 2 and not x.is_contiguous() and x.stride(0) == 1


def _pad(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    return F.pad(x, [0, 0] * (x.ndim - 1 - dim) + [before, after]) if before or after else x


# Operators, because Inductor handles FP8 and views across widths one element at a time.
@torch.library.custom_op("fp8fn::to_bytes", mutates_args=())
def _to_bytes(x: Tensor, shape: list[int]) -> Tensor:
    """`x`, padded with zeros to `shape`."""
    make = x.new_empty if list(x.shape) == shape else x.new_zeros
    flat = make(math.prod(shape) * x.itemsize, dtype=torch.uint8)
    bits = _INTEGERS[x.itemsize]
    flat.view(bits).view(shape)[tuple(slice(n) for n in x.shape)] = x.view(bits)
    return flat


@torch.library.custom_op("fp8fn::from_bytes", mutates_args=())
def _from_bytes(rows: Tensor, dtype: torch.dtype, shape: list[int], dim: int, size: int) -> Tensor:
    """The shards of `shape` in `rows`, joined along `dim` to a length of `size`."""
    whole = rows.new_empty(resized(shape, dim, len(rows) * shape[dim]), dtype=dtype)
    if whole.numel():
        # Seen as bytes, the whole is [what comes before dim, rank, the rest].
        target = whole.view(-1).view(torch.uint8).view(math.prod(shape[:dim]), len(rows), -1)
        target.copy_(rows.unflatten(1, (len(target), -1)).transpose(0, 1))
    if whole.shape[dim] == size:
        return whole
    return whole.narrow(dim, 0, size).clone(memory_format=torch.contiguous_format)


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_to_bytes.register_fake(
    lambda x, shape: x.new_empty(math.prod(shape) * x.itemsize, dtype=torch.uint8)
)
_from_bytes.register_fake(
    lambda rows, dtype, shape, dim, size: rows.new_empty(resized(shape, dim, size), dtype=dtype)
)
