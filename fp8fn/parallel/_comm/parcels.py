"""A piece of a tensor as FP8 bytes for the wire, such that the pieces join to the whole's cast.

If every block lies within one piece, each rank finds its own scales and sends them with its data.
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
from fp8fn.parallel._comm.mesh import Axis, Cut, resized


@dataclass(frozen=True)
class Parcel:
    """How `piece` travels: cast as `need` says, or as it is if that is None.

    `bins` is the state of delayed scaling. If `shares_scales`, then `amax` must be set to what
    `agree` makes of `partial_amax` before the parcel is packed.
    """

    piece: Tensor
    cut: Cut
    need: OperandSpec | None
    bins: Tensor | None = None
    amax: Tensor | None = None

    @property
    def how(self) -> Cast:
        assert self.need is not None
        return self.need.cast

    @property
    def shares_scales(self) -> bool:
        if self.need is None:
            return False
        extent = self.how.block[self.cut.dim]
        spans_ranks = self.cut.axis.size > 1 and (extent == -1 or self.cut.chunk % extent != 0)
        return spans_ranks or set(self.how.block) == {-1}

    @property
    def _grid(self) -> list[int]:
        return blocks.grid(resized(self.piece.shape, self.cut.dim, self.cut.size), self.how.block)

    def _aligned(self) -> tuple[Tensor, int, int]:
        """The piece behind zeros back to its first block's start, their count, and that block."""
        extent, dim = self.how.block[self.cut.dim], self.cut.dim
        first, lead = (0, 0) if extent == -1 else divmod(self.cut.start, extent)
        return _pad(self.piece, dim, lead, 0), lead, first

    def partial_amax(self) -> Tensor:
        """For every block of the whole tensor, the largest magnitude within this piece."""
        assert self.need is not None
        (x, _, first), dim = self._aligned(), self.cut.dim
        matrix, block = _as_matrix(x, self.how.block)
        if _is_column_major(matrix):
            mine = ops.amax(matrix.mT, list(block[::-1]), self.need.triton).mT
        else:
            mine = ops.amax(matrix, list(block), self.need.triton)
        mine = mine.reshape(blocks.grid(x.shape, self.how.block))
        return _pad(mine, dim, first, self._grid[dim] - first - mine.shape[dim])

    def agreed(self) -> "Parcel":
        """This parcel, with `amax` set by a collective of its own if it lacks one."""
        if self.amax is not None or not self.shares_scales:
            return self
        (amax,) = agree([self.partial_amax()], self.cut.axis, self.coarse)
        return dataclasses.replace(self, amax=amax)

    @property
    def coarse(self) -> Cast | None:
        """The cast, if only the power of two that an amax leads to matters."""
        return self.how if self.how.power_of_two and self.bins is None else None

    def cast(self) -> Operand:
        """The piece's data, with scales for the blocks that it touches."""
        if self.need is None:
            return Operand(self.piece)
        (x, lead, first), dim, amax = self._aligned(), self.cut.dim, self.amax
        grid, (matrix, block) = blocks.grid(x.shape, self.how.block), _as_matrix(x, self.how.block)
        if amax is not None:
            amax = amax.narrow(dim, first, grid[dim]).reshape(blocks.grid(matrix.shape, block))
        need = dataclasses.replace(
            self.need,
            cast=dataclasses.replace(self.how, block=block),
            stored=self.need.stored or self.cut.axis.size > 1,
            compact=False,
        )
        if _is_column_major(matrix):
            result = prepare(matrix.mT, None, need, self.bins, None if amax is None else amax.mT)[1]
        else:
            result = prepare(matrix, need, None, self.bins, amax)[0]
        assert result is not None
        data = result.data.reshape(x.shape).narrow(dim, lead, self.cut.length)
        return Operand(data, None if result.scale is None else result.scale.reshape(grid))

    def _sections(self) -> list[tuple[torch.dtype, list[int], int]]:
        """For each tensor that is sent: its dtype, a full piece's shape, and the whole length."""
        dim = self.cut.dim
        full = resized(self.piece.shape, dim, self.cut.chunk)
        if self.need is None:
            return [(self.piece.dtype, full, self.cut.size)]
        data = (self.how.dtype, full, self.cut.size)
        if self.shares_scales:
            return [data]
        dtype = torch.uint8 if self.how.power_of_two else torch.float32
        return [data, (dtype, blocks.grid(full, self.how.block), self._grid[dim])]

    @property
    def nbytes(self) -> int:
        """The length of what `pack` returns, which is the same on every rank."""
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape, _ in self._sections())

    def pack(self, earlier: Tensor | None = None) -> list[Tensor]:
        """Bytes, to send end to end. A compiled graph makes them only after `earlier`."""
        cast = dataclasses.replace(self, piece=wire.not_before(self.piece, earlier)).cast()
        return [
            _to_bytes(layouts.exponents(x) if dtype == torch.uint8 else x, shape)
            for x, (dtype, shape, _) in zip(cast, self._sections(), strict=False)
            if x is not None
        ]

    def unpack(self, rows: Tensor) -> Operand:
        """The whole operand, from a row of `nbytes` for each rank."""
        parts = []
        for dtype, shape, size in self._sections():
            count = math.prod(shape) * dtype.itemsize
            parts.append(_from_bytes(rows[:, :count], dtype, shape, self.cut.dim, size))
            rows = rows[:, count:]
        if self.need is None:
            return Operand(parts[0])
        if self.amax is not None:
            scale, _ = scales.choose(self.amax, self.how.dtype, self.how.power_of_two, self.bins)
            return Operand(parts[0], scale)
        return Operand(parts[0], layouts.powers(parts[1]) if self.how.power_of_two else parts[1])

    def start_gather(self, earlier: Tensor | None = None) -> Callable[[], Operand]:
        """A function that waits for the whole operand. `earlier` is as for `pack`."""
        axis = self.cut.axis
        if axis.size == 1:
            return self.cast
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
    """The pieces of `shape` in `rows`, joined along `dim` to a length of `size`."""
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
