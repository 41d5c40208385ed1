"""What is static about a cast: a spec for each operand, and one for the call that makes them."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn.kernels import blocks, layouts
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.layouts import Layout
from fp8fn.kernels.targets import STANDARD, TILE, tiles_hold


class Operand(NamedTuple):
    """A matrix as a matmul reads it. Without `scale`, `data` holds the values themselves.

    `layout` says how the scales lie in memory.
    """

    data: Tensor
    scale: Tensor | None = None
    layout: Layout = layouts.GRID

    def grid(self, block: Block) -> Tensor:
        """The scales as a plain fp32 grid."""
        assert self.scale is not None
        return layouts.to_grid(self.scale, self.data.shape, block, self.layout)


class Casts(NamedTuple):
    """The operands for a matrix and for its transpose, and a grid of its largest magnitudes."""

    straight: Operand | None = None
    transposed: Operand | None = None
    amax: Tensor | None = None


@dataclass(frozen=True)
class OperandSpec:
    """What a matmul wants for one operand: a cast, as FP8 bytes or only as their values.

    With `vendor`, the bytes go to an FP8 GEMM, which is the vendor's if it has a `gemm_block`.
    With `compact`, the scales come in the layout that suits the matmul, and not as an fp32 grid.
    """

    cast: Cast
    stored: bool
    vendor: bool
    triton: bool
    gemm_block: Block | None = None
    compact: bool = False

    @property
    def layout(self) -> Layout:
        if not (self.compact and self.stored):
            return layouts.GRID
        return layouts.choose(self.cast, self.gemm_block if self.vendor else None)

    @functools.cached_property
    def by_triton(self) -> bool:
        """Whether a Triton kernel makes this operand."""
        usual = self.cast.dtype in STANDARD and tiles_hold(self.cast.block)
        return self.triton and self.stored and usual


@dataclass(frozen=True)
class Join:
    """Matrices that lie side by side along `dim`, and which of their operands are made as one."""

    dim: int
    straight: bool
    transposed: bool


class Side(NamedTuple):
    """One result for a tensor: FP8 if `stored`, and otherwise data * scale in fp32.

    The block, the data and a grid of scales are oriented as the tensor is. Flat scales of
    column-major data are those of the transpose.
    """

    cast: Cast
    stored: bool
    column_major: bool
    layout: Layout
    joined: bool

    @property
    def _flips(self) -> bool:
        return self.column_major and self.layout in layouts.FLAT

    def empty(self, like: Tensor, shape: Sequence[int]) -> list[Tensor]:
        """Room for the data and the scales."""
        dtype = self.cast.dtype if self.stored else torch.float32
        if self.column_major:
            data = like.new_empty(shape[::-1], dtype=dtype).mT
        else:
            data = like.new_empty(shape, dtype=dtype)
        shape = shape[::-1] if self._flips else shape
        return [data, layouts.empty(like, shape, self.cast.block, self.layout)]

    def arrange(self, grid: Tensor, shape: Sequence[int]) -> Tensor:
        """The scales, as a new tensor, from their fp32 grid."""
        if self._flips:
            return layouts.arrange(grid.mT, shape[::-1], self.cast.block[::-1], self.layout)
        return layouts.arrange(grid, shape, self.cast.block, self.layout)


@dataclass(frozen=True)
class CastSpec:
    """One call of `ops.cast`, which makes the same operands of `count` matrices.

    Attributes:
        straight, transposed: the operands for each matrix and for its transpose.
        triton: whether Triton does the work. Otherwise there is one plain tensor, of any dims.
        source: how the matrices come from the call's tensors, as in `triton.sources.make`.
        measure: a block whose amaxes are found too.
        given: whether the call has each matrix's amaxes, in the one block of its operands.
        residual: the operand for each of the source's two further matrices.
    """

    straight: OperandSpec | None
    transposed: OperandSpec | None
    triton: bool
    source: str = "plain"
    count: int = 1
    measure: Block | None = None
    given: bool = False
    residual: OperandSpec | None = None
    join: Join | None = None

    @functools.cached_property
    def text(self) -> str:
        """The spec as an operator takes it. It outlives the process, in the compiler's cache."""
        return json.dumps(self, default=_encode, separators=(",", ":"))

    @functools.cached_property
    def pairs(self) -> list[tuple[Side | None, Side | None]]:
        """For each matrix, the side that gives its operand and the one that gives the transpose."""
        join = self.join or Join(0, False, False)
        pair = (
            _side(self.straight, False, join.straight),
            _side(self.transposed, True, join.transposed),
        )
        saved = [(_side(self.residual, False, False), None)] * (2 if self.residual else 0)
        return [*[pair] * self.count, *saved]

    @functools.cached_property
    def sides(self) -> list[list[Side]]:
        """For each matrix, its distinct sides."""
        return [[side for side in dict.fromkeys(pair) if side] for pair in self.pairs]

    @functools.cached_property
    def reported(self) -> Block | None:
        """The block of `Casts.amax`: the one to `measure`, or else that of a single scale."""
        single = (side.cast.block for side in self.sides[0] if set(side.cast.block) == {-1})
        return self.measure or next(single, None)

    @functools.cached_property
    def measured(self) -> list[Block]:
        """The blocks whose amaxes the call writes to memory, with the `reported` one first."""
        wanted = [side.cast.block for side in self.sides[0] if self.triton]
        found = [self.reported, *(block for block in wanted if not fits_a_tile(block))]
        return [] if self.given else [block for block in dict.fromkeys(found) if block]

    def shapes(self, tensors: Sequence[Tensor]) -> list[Sequence[int]]:
        """The shape of each matrix."""
        if self.source == "plain":
            return [x.shape for x in tensors]
        return [tensors[0].shape] * len(self.pairs)

    def joined_shape(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        assert self.join is not None
        shape = list(shapes[0])
        shape[self.join.dim] = sum(part[self.join.dim] for part in shapes)
        return shape

    def grids(self, shapes: Sequence[Sequence[int]]) -> Iterator[tuple[int, Block, list[int], int]]:
        """Each measured grid's matrix, block, shape and start in the one buffer that holds all."""
        start = 0
        for block in self.measured:
            for index, shape in enumerate(shapes[: self.count]):
                yield index, block, (grid := blocks.grid(shape, block)), start
                start += blocks.round_up(math.prod(grid), 4)  # to 16 bytes

    def empty(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Room for the call's results: the grids' buffer if any, then data and scales by side.

        A joined side is listed once, with the first matrix.
        """
        like, shapes, results = tensors[0], self.shapes(tensors), []
        if self.measured:
            *_, (_, _, grid, start) = self.grids(shapes)
            results.append(like.new_empty(start + math.prod(grid), dtype=torch.float32))
        for index, (sides, shape) in enumerate(zip(self.sides, shapes, strict=True)):
            for side in sides:
                if not (side.joined and index):
                    results += side.empty(like, self.joined_shape(shapes) if side.joined else shape)
        return results

    def unpack(self, results: Sequence[Tensor]) -> list[list[tuple[Tensor, Tensor]]]:
        """For each matrix and each of its sides, data and scales from the call's results."""
        remaining = iter(results[bool(self.measured) :])
        found: list[list[tuple[Tensor, Tensor]]] = []
        for sides in self.sides:
            found.append(
                [
                    found[0][i] if side.joined and found else (next(remaining), next(remaining))
                    for i, side in enumerate(sides)
                ]
            )
        return found


def fits_a_tile(block: Block) -> bool:
    """Whether a Triton program sees whole blocks, and so finds their amaxes by itself."""
    return all(0 < extent <= TILE for extent in block)


def _side(spec: OperandSpec | None, transposed: bool, joined: bool) -> Side | None:
    if spec is None:
        return None
    cast = spec.cast.transposed if transposed else spec.cast
    return Side(cast, spec.stored, transposed and spec.vendor and spec.stored, spec.layout, joined)


_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in (Cast, OperandSpec, Join, CastSpec)}


def _encode(value: Any) -> dict[str, Any]:
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    return {type(value).__name__: [getattr(value, field.name) for field in fields(value)]}


def _decode(encoded: dict[str, Any]) -> Any:
    ((kind, value),) = encoded.items()
    if kind == "dtype":
        return getattr(torch, value)
    return _CLASSES[kind](*(tuple(x) if isinstance(x, list) else x for x in value))


@functools.cache
def parse(text: str) -> CastSpec:
    """The inverse of `CastSpec.text`."""
    return json.loads(text, object_hook=_decode)


# Equal arguments give the same object, so that what it derives from them is derived once.
cast_spec = functools.cache(CastSpec)
