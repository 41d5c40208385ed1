"""The differentiable operations that communicate. Each is linear, and its backward is another.

Call them from a function that is marked `in_graph`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.functions import PerExample
from fp8fn.kernels.cast.fusible import is_traced
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, Sharding, resized, span

Map = Callable[[Tensor], Tensor]


def linear_map(x: Tensor, run: Map, transpose: Map = lambda grad: grad) -> Tensor:
    """`run(x)` on a plain tensor. Backward: `transpose`, which must be differentiable itself."""
    return _LinearMap.apply(x, run, transpose)[0]


class _LinearMap(PerExample):
    @staticmethod
    def forward(x: Tensor, run: Map, transpose: Map) -> tuple[Tensor]:
        return (run(x).detach(),)  # not a view, so that it may be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, _, ctx.transpose = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.transpose(grad), None, None


def reduce(x: Tensor, axis: Axis, op: str = "sum") -> Tensor:
    """The sum over an axis. With `op` "max" it is not linear, so give it a detached tensor."""
    return linear_map(x, lambda x: wire.reduce(x, axis, op), lambda grad: reduce(grad, axis))


def gather(x: Tensor, sharding: Sharding, *, agreed: bool = False, hollow: bool = False) -> Tensor:
    """The whole tensor, or with `hollow` a `stand_in` for it.

    Backward: each rank's gradient is a term of the whole one, or with `agreed`, all of it.
    """
    run, transpose = stand_in if hollow else wire.gather, keep if agreed else scatter
    return linear_map(x, lambda x: run(x, sharding), lambda grad: transpose(grad, sharding))


def stand_in(shard: Tensor, sharding: Sharding, fill: float = 0.0) -> Tensor:
    """A tensor with the shape of the whole, which takes no memory."""
    return shard.new_full((), fill).expand(resized(shard.shape, sharding.dim, sharding.size))


def scatter(x: Tensor, sharding: Sharding) -> Tensor:
    """This rank's shard of the sum."""
    return linear_map(
        x, lambda x: wire.start_scatter(x, sharding)(), lambda grad: gather(grad, sharding)
    )


def keep(x: Tensor, sharding: Sharding) -> Tensor:
    """This rank's shard of a tensor that every rank has."""
    return linear_map(
        x,
        lambda x: x.narrow(sharding.dim, sharding.start, sharding.length),
        lambda grad: gather(grad, sharding, agreed=True),
    )


def exchange(x: Tensor, new: Sharding, old: Sharding) -> Tensor:
    """A tensor that was sharded as `old`, now sharded as `new`."""
    return linear_map(
        x, lambda x: wire.exchange(x, new, old), lambda grad: exchange(grad, old, new)
    )


def send(x: Tensor, axis: Axis, to: int | None, source: int | None, shape: Sequence[int]) -> Tensor:
    """What `source` sent, which has `shape`, while this rank sends `x` to `to`."""
    sent = x.shape
    return linear_map(
        x,
        lambda x: wire.start_send(x, axis, to, source, shape)(),
        lambda grad: send(grad, axis, source, to, sent),
    )


def measure(x: Tensor, axis: Axis, complaint: str) -> tuple[Tensor, list[list[int]]]:
    """`x`, to use from here on, and its shape on each rank.

    A graph cannot learn a shape as it runs. It takes them all to be equal, and raises `complaint`
    if they are not.
    """
    shapes = [list(x.shape)] * axis.size

    def run(x: Tensor) -> Tensor:
        if axis.size == 1 or x.is_meta or x.ndim == 0:
            return x
        mine = torch.stack([x.new_full((), n, dtype=torch.int64) for n in x.shape])
        everyone = wire.stack(mine, axis)
        if is_traced(x):
            return wire.require((everyone == mine).all(), complaint, [x])[0]
        shapes[:] = everyone.tolist()
        return x

    return linear_map(x, run), shapes


def dim_of(where: str, x: Tensor, dim: int) -> int:
    """`dim` counted from the front."""
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"{where}: there is no dim {dim} in a tensor of shape {list(x.shape)}.")
    return dim % x.ndim


def find_sharding(
    where: str, x: Tensor, axis: Axis, dim: int, size: int | None, argument: str = "size"
) -> tuple[Tensor, Sharding]:
    """`x`, to use from here on, and how it is sharded. Without `size`, ranks compare shapes."""
    dim = dim_of(where, x, dim)
    if size is not None:
        sharding = Sharding(axis, dim, size)
        if size < 0 or x.shape[dim] != sharding.length:
            raise ValueError(
                f"{where}: of {size} elements on {axis.size} ranks, rank {axis.rank} holds "
                f"{sharding.length}, but this shard has {x.shape[dim]} in dim {dim}."
            )
        return x, sharding
    advice = f"the shards are uneven, so compiled code needs the argument `{argument}`"
    x, shapes = measure(x, axis, f"{where}: {advice}.")
    size = sum(shape[dim] for shape in shapes)
    shards = [resized(x.shape, dim, span(size, axis.size, r)[1]) for r in range(axis.size)]
    if shapes != shards:
        raise ValueError(
            f"{where}: the ranks of {axis.name!r} hold the shapes {shapes}, which are not "
            f"the shards that torch.chunk makes along dim {dim}."
        )
    return x, Sharding(axis, dim, size)
