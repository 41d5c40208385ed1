"""Collectives on plain tensors, with no gradients. Call them in the forward of a Function.

A function named `start_*` returns at once. Its result must go through `wait` before it is read.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8fn._internals import collectives
from fp8fn.kernels.blocks import pad_to
from fp8fn.kernels.cast.fusible import is_traced
from fp8fn.kernels.ops import after, operator
from fp8fn.parallel._comm.mesh import Axis, Sharding, resized


def wait(x: Tensor, axis: Axis) -> Tensor:
    """The result of a collective over `axis`, once it has arrived."""
    return x if axis.size == 1 else collectives.wait_tensor(x)


def reduce(x: Tensor, axis: Axis, op: str = "sum") -> Tensor:
    """The "sum" or "max" over `axis`. Beware that gloo's max can drop a NaN."""
    if axis.size == 1:
        return x
    return wait(collectives.all_reduce(x.contiguous(), op, axis.group), axis)


def broadcast(x: Tensor, axis: Axis, source: int) -> Tensor:
    """The `x` of one rank. All must pass its shape."""
    if axis.size == 1 or x.numel() == 0:
        return x
    pending = collectives.broadcast(sendable(x.contiguous()), source, axis.group)
    return _restore(wait(pending, axis), x.dtype)


def start_stack(x: Tensor, axis: Axis) -> Tensor:
    """Every rank's `x`, stacked along a new first dim."""
    x = x.unsqueeze(0).contiguous()
    return x if axis.size == 1 else collectives.all_gather_into_tensor(x, axis.size, axis.group)


def stack(x: Tensor, axis: Axis) -> Tensor:
    return _restore(wait(start_stack(sendable(x), axis), axis), x.dtype)


def fill_chunk(shard: Tensor, sharding: Sharding) -> Tensor:
    """`shard` with zeros up to the length of a full one."""
    return pad_to(shard, resized(shard.shape, sharding.dim, sharding.chunk))


def join(shards: Tensor, dim: int, size: int) -> Tensor:
    """The whole tensor, from full shards that are stacked along a new first dim."""
    return shards.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, size).contiguous()


def split(whole: Tensor, sharding: Sharding) -> Tensor:
    """The inverse of `join`."""
    padded = pad_to(whole, resized(whole.shape, sharding.dim, sharding.chunk * sharding.axis.size))
    return (
        padded.unflatten(sharding.dim, (sharding.axis.size, sharding.chunk))
        .movedim(sharding.dim, 0)
        .contiguous()
    )


def gather(shard: Tensor, sharding: Sharding) -> Tensor:
    """The whole tensor."""
    shards = stack(fill_chunk(sendable(shard), sharding), sharding.axis)
    return _restore(join(shards, sharding.dim, sharding.size), shard.dtype)


def start_scatter(whole: Tensor, sharding: Sharding) -> Callable[[], Tensor]:
    """A function that waits for this rank's shard of the sum over the axis."""
    axis = sharding.axis
    if axis.size == 1:
        return lambda: whole
    parts, ones = split(whole, sharding), [1] * axis.size
    if whole.is_cpu:  # gloo's reduce-scatter takes twice as long as sending the terms
        pending = collectives.all_to_all_single(parts, ones, ones, axis.group)
    else:
        pending = collectives.reduce_scatter_tensor(parts, "sum", axis.size, axis.group)

    def finish() -> Tensor:
        terms = wait(pending, axis).narrow(sharding.dim + 1, 0, sharding.length)
        return terms[0].contiguous() if len(terms) == 1 else terms.sum(0, dtype=terms.dtype)

    return finish


def exchange(x: Tensor, new: Sharding, old: Sharding) -> Tensor:
    """Send each rank its shard along one dim, and join the shards that arrive along another."""
    axis, ones = new.axis, [1] * new.axis.size
    parts = split(fill_chunk(sendable(x), old), new)
    if axis.size > 1:
        parts = wait(collectives.all_to_all_single(parts, ones, ones, axis.group), axis)
    mine = parts.narrow(new.dim + 1, 0, new.length)
    return _restore(join(mine, old.dim, old.size), x.dtype)


@dataclass(frozen=True)
class Transfer:
    """Call it to wait for a tensor that is under way. Until then, `buffer` must not be read.

    A compiled graph waits only once the tensors in `earlier` exist, at the cost of a copy. What
    was sent must then be `pinned`, or the result of an earlier such wait.
    """

    buffer: Tensor
    finish: Callable[[Sequence[Tensor]], Tensor]

    def __call__(self, earlier: Sequence[Tensor] = ()) -> Tensor:
        return self.finish(earlier)


def _arrived(buffer: Tensor, sent: Tensor, axis: Axis, earlier: Sequence[Tensor]) -> Tensor:
    if earlier and axis.size > 1 and is_traced(buffer):
        return wait_after(buffer, [sent, *earlier])  # or the memory of `sent` would be used again
    return wait(buffer, axis)


@operator(lambda buffer, earlier: torch.empty_like(buffer))
def wait_after(buffer: Tensor, earlier: list[Tensor]) -> Tensor:
    """torch's own wait depends on nothing but the buffer, so Inductor moves it up to the send."""
    return collectives.wait_tensor(buffer).clone()


def start_send(
    x: Tensor, axis: Axis, to: int | None, source: int | None, shape: Sequence[int]
) -> Transfer:
    """Send `x` to one rank. Returns a function that waits for a tensor of `shape` from `source`.

    Every rank must call it, even one with nothing to do. Without a source, the result is zeros.
    """
    dtype, device = x.dtype, x.device
    pending = outgoing = sendable(x).reshape(-1)[: 0 if to is None else None].contiguous()
    if axis.size > 1:
        sent = [x.numel() if rank == to else 0 for rank in range(axis.size)]
        received = [math.prod(shape) if rank == source else 0 for rank in range(axis.size)]
        pending = collectives.all_to_all_single(pending, received, sent, axis.group)

    def finish(earlier: Sequence[Tensor]) -> Tensor:
        arrived = _arrived(pending, outgoing, axis, earlier)
        if source is None:
            return torch.zeros(shape, dtype=dtype, device=device)
        return _restore(arrived.view(*shape) if shape else arrived[0], dtype)

    return Transfer(pending, finish)


def start_uneven(x: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]) -> Transfer:
    """Send each rank in turn its number of the rows of `x`, and join the rows that they send."""
    x = outgoing = x.contiguous()
    if axis.size > 1:
        x = collectives.all_to_all_single(x, list(received), list(sent), axis.group)
    return Transfer(x, lambda earlier: _arrived(x, outgoing, axis, earlier))


def sendable(x: Tensor) -> Tensor:
    """gloo refuses FP8, so it travels as bytes. Neither gloo nor NCCL has int16."""
    if x.dtype == torch.int16:
        return x.int()
    return x.view(torch.uint8) if x.is_floating_point() and x.itemsize == 1 else x


def _restore(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.view(dtype) if x.dtype != dtype and x.dtype == torch.uint8 else x.to(dtype)


def not_before(x: Tensor, earlier: Tensor | None) -> Tensor:
    """`x`, which a compiled graph has only after `earlier`. The compiler keeps no other order."""
    return after(x, earlier) if earlier is not None and is_traced(x) else x


def fence(x: Tensor, earlier: Sequence[Tensor]) -> Tensor:
    """`not_before` for several tensors, which may be buffers in flight. It waits for none."""
    return after_all(x, list(earlier)) if earlier and is_traced(x) else x


def pinned(x: Tensor) -> Tensor:
    """`x` in one buffer for all its readers. Inductor may otherwise compute it anew for each."""
    return after_all(x.contiguous(), []) if is_traced(x) else x


@operator(lambda x, earlier: torch.empty_like(x))
def after_all(x: Tensor, earlier: list[Tensor]) -> Tensor:
    return x.clone()


@torch.library.custom_op("fp8fn::require", mutates_args=())
def require(condition: Tensor, message: str, tensors: list[Tensor]) -> list[Tensor]:
    """Copies of `tensors`, if `condition` holds. So a compiled graph checks before it goes on."""
    if not condition:
        raise ValueError(message)
    return [x.clone() for x in tensors]


require.register_fake(lambda condition, message, tensors: [torch.empty_like(x) for x in tensors])
