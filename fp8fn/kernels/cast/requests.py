"""What is asked of one cast, and that as the plain arguments which an operator can take."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8fn.kernels import layouts
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.targets import STANDARD, tiles_hold

# The forms of a cast's result: FP8 in either layout, or data * scale in fp32.
ROW_MAJOR, COLUMN_MAJOR, VALUES = range(3)


class Request(NamedTuple):
    """One result for a tensor `x`. Its block and a grid of scales are oriented as `x` is.

    Flat scales of COLUMN_MAJOR data are those of the operand `x.mT`.
    """

    block: Block
    form: int
    layout: int = layouts.GRID

    @property
    def _flips(self) -> bool:
        return self.form == COLUMN_MAJOR and self.layout in layouts.FLAT

    def empty(self, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Room for the data and the scales."""
        if self.form == COLUMN_MAJOR:
            data = x.new_empty(x.mT.shape, dtype=dtype).mT
        else:
            data = x.new_empty(x.shape, dtype=torch.float32 if self.form == VALUES else dtype)
        shape = x.mT.shape if self._flips else x.shape
        return [data, layouts.empty(x, shape, self.block, self.layout)]

    def arrange(self, x: Tensor, grid: Tensor) -> Tensor:
        """The scales, as a new tensor, from their fp32 grid."""
        if self._flips:
            return layouts.arrange(grid.mT, x.mT.shape, self.block[::-1], self.layout)
        return layouts.arrange(grid, x.shape, self.block, self.layout)


class Order(NamedTuple):
    """One or two distinct requests for one tensor. If they have one block, `amax` may be given."""

    dtype: torch.dtype
    power_of_two: bool
    requests: Sequence[Request]
    bins: Tensor | None = None
    amax: Tensor | None = None

    @property
    def suits_triton(self) -> bool:
        return self.dtype in STANDARD and all(
            request.form != VALUES and tiles_hold(request.block) for request in self.requests
        )

    def empty(self, x: Tensor) -> list[Tensor]:
        """Room for the whole tensor's amax, and for each request's data and scales.

        That amax is empty unless a request has a single scale.
        """
        single = any(set(request.block) == {-1} for request in self.requests)
        amax = x.new_empty((1,) * x.ndim if single else 0, dtype=torch.float32)
        return [amax, *(t for request in self.requests for t in request.empty(x, self.dtype))]


def flatten(requests: Sequence[Request]) -> tuple[list[int], list[int], list[int]]:
    """The blocks end to end, the forms, and the layouts."""
    extents = [extent for request in requests for extent in request.block]
    return extents, [r.form for r in requests], [r.layout for r in requests]


def unflatten(extents: list[int], forms: list[int], arranged: list[int] | None) -> list[Request]:
    ndim = len(extents) // len(forms)
    return [
        Request(tuple(extents[i * ndim : (i + 1) * ndim]), form, arranged[i] if arranged else 0)
        for i, form in enumerate(forms)
    ]
