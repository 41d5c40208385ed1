"""The linear operations that communicate, each with its transpose, and their one Function."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.functions import PerExample
from fp8fn.kernels.cast.fusible import is_traced
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, Cut, resized, span


class LinearMap:
    """`run` works on plain tensors, and calling the map is differentiable. By default, identity."""

    def run(self, x: Tensor) -> Tensor:
        return x

    def transpose(self, shape: Sequence[int]) -> "LinearMap":
        """The backward, for an input that had `shape`."""
        return LinearMap()

    def __call__(self, x: Tensor) -> Tensor:
        return _Apply.apply(self, x)[0]


class _Apply(PerExample):
    @staticmethod
    def forward(op: LinearMap, x: Tensor) -> tuple[Tensor]:
        return (op.run(x).detach(),)  # not a view, so that it may be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        op, x = inputs
        ctx.transpose = op.transpose(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, ctx.transpose(grad)


@dataclass(frozen=True)
class Reduce(LinearMap):
    """The sum over an axis. With `op` "max" it is not linear, so give it a detached tensor."""

    axis: Axis
    op: str = "sum"

    def run(self, x: Tensor) -> Tensor:
        return wire.reduce(x, self.axis, self.op)

    def transpose(self, shape: Sequence[int]) -> LinearMap:
        return self


@dataclass(frozen=True)
class Gather(LinearMap):
    """The whole tensor. Each rank's cotangent is a term of the whole one, or with `agreed`, it."""

    cut: Cut
    agreed: bool = False

    def run(self, x: Tensor) -> Tensor:
        return wire.gather(x, self.cut)

    def transpose(self, shape: Sequence[int]) -> LinearMap:
        return Keep(self.cut) if self.agreed else Scatter(self.cut)


@dataclass(frozen=True)
class Carry(Gather):
    """A stand-in for the whole tensor that takes no memory and has the gather's gradient."""

    fill: float = 0.0

    def run(self, x: Tensor) -> Tensor:
        return x.new_full((), self.fill).expand(resized(x.shape, self.cut.dim, self.cut.size))


@dataclass(frozen=True)
class Scatter(LinearMap):
    """This rank's piece of the sum."""

    cut: Cut

    def run(self, x: Tensor) -> Tensor:
        return wire.start_scatter(x, self.cut)()

    def transpose(self, shape: Sequence[int]) -> LinearMap:
        return Gather(self.cut)


@dataclass(frozen=True)
class Keep(LinearMap):
    """This rank's piece of a tensor that every rank has."""

    cut: Cut

    def run(self, x: Tensor) -> Tensor:
        return x.narrow(self.cut.dim, self.cut.start, self.cut.length)

    def transpose(self, shape: Sequence[int]) -> LinearMap:
        return Gather(self.cut, agreed=True)


@dataclass(frozen=True)
class Exchange(LinearMap):
    """A tensor that was cut as `incoming`, now cut as `outgoing`."""

    outgoing: Cut
    incoming: Cut

    def run(self, x: Tensor) -> Tensor:
        return wire.exchange(x, self.outgoing, self.incoming)

    def transpose(self, shape: Sequence[int]) -> LinearMap:
        return Exchange(self.incoming, self.outgoing)


@dataclass(frozen=True)
class Send(LinearMap):
    """What `source` sent, which has `shape`, while this rank sends to `to`."""

    axis: Axis
    to: int | None
    source: int | None
    shape: Sequence[int]

    def run(self, x: Tensor) -> Tensor:
        return wire.start_send(x, self.axis, self.to, self.source, self.shape)()

    def transpose(self, shape: Sequence[int]) -> LinearMap:
        return Send(self.axis, self.source, self.to, shape)


@dataclass(frozen=True)
class Measure(LinearMap):
    """The identity, which notes each rank's shape in `shapes`.

    A graph cannot learn a shape as it runs. It takes them all to be equal, and raises `complaint`
    if they are not.
    """

    axis: Axis
    complaint: str
    shapes: list[list[int]] = field(default_factory=list)

    def run(self, x: Tensor) -> Tensor:
        self.shapes[:] = [list(x.shape)] * self.axis.size
        if self.axis.size == 1 or x.is_meta or x.ndim == 0:
            return x
        mine = torch.stack([x.new_full((), n, dtype=torch.int64) for n in x.shape])
        everyone = wire.stack(mine, self.axis)
        if is_traced(x):
            return wire.require((everyone == mine).all(), self.complaint, [x])[0]
        self.shapes[:] = everyone.tolist()
        return x


def dim_of(where: str, x: Tensor, dim: int) -> int:
    """`dim` counted from the front."""
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"{where}: there is no dim {dim} in a tensor of shape {list(x.shape)}.")
    return dim % x.ndim


def find_cut(
    where: str, x: Tensor, axis: Axis, dim: int, size: int | None, argument: str = "size"
) -> tuple[Tensor, Cut]:
    """`x`, to use from here on, and the cut of which it is a piece. Without `size`, ranks ask."""
    dim = dim_of(where, x, dim)
    if size is not None:
        cut = Cut(axis, dim, size)
        if size < 0 or x.shape[dim] != cut.length:
            raise ValueError(
                f"{where}: of {size} elements on {axis.size} ranks, rank {axis.rank} holds "
                f"{cut.length}, but this piece has {x.shape[dim]} in dim {dim}."
            )
        return x, cut
    measure = Measure(
        axis, f"{where}: the pieces are uneven, so compiled code needs the argument `{argument}`."
    )
    x = measure(x)
    size = sum(shape[dim] for shape in measure.shapes)
    pieces = [resized(x.shape, dim, span(size, axis.size, r)[1]) for r in range(axis.size)]
    if measure.shapes != pieces:
        raise ValueError(
            f"{where}: the ranks of {axis.name!r} hold the shapes {measure.shapes}, which are not "
            f"the pieces that torch.chunk makes along dim {dim}."
        )
    return x, Cut(axis, dim, size)
