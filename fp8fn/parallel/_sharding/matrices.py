"""A function of whole matrices on their shards. Each matrix is computed once, by one rank."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, Sharding
from fp8fn.parallel._sharding.shard import region
from fp8fn.parallel._sharding.specs import Layout, holding_axis, replicated_axes


class Exchange(NamedTuple):
    """An axis whose ranks share out a stack of matrices. It shards `dim` of `size`, or none."""

    axis: Axis
    dim: int | None = None
    size: int = 0


def exchanges_for(shape: Sequence[int], layout: Layout, axes: list[Axis]) -> tuple[Exchange, ...]:
    """The way from the shards of a tensor [..., rows, columns] of this whole shape to matrices.

    An axis that shards a leading dim is no part of it: its ranks have different matrices already.
    """
    if not holding_axis(layout).holds:
        return ()
    exchanges = [Exchange(axis) for axis in replicated_axes(layout, axes)]
    for dim, size, nested in zip((1, 2), shape[-2:], layout[-2:], strict=True):
        for depth in reversed(range(len(nested))):
            exchanges.append(Exchange(nested[depth], dim, region([size], (nested[:depth],))[0][1]))
    return tuple(
        [exchange for exchange in exchanges if exchange.axis.size > 1 and not exchange.axis.holders]
    )


def rounds(keys: Sequence[tuple[Any, tuple[Exchange, ...]]]) -> list[list[int]]:
    """The indices of tensors with these shapes and exchanges, in groups that give each rank one."""
    alike: dict[Any, list[int]] = {}
    for index, key in enumerate(keys):
        alike.setdefault(key, []).append(index)
    groups = []
    for (_, exchanges), indices in alike.items():
        ranks = math.prod([exchange.axis.size for exchange in exchanges])
        groups += [indices[start : start + ranks] for start in range(0, len(indices), ranks)]
    return groups


def map_matrices(
    f: Callable[[Tensor], Tensor], shards: Sequence[Tensor], exchanges: Sequence[Exchange]
) -> list[Tensor]:
    """The shards of `f` of the whole tensors of one round. `f` takes a stack of matrices."""
    stack = shards[0].unsqueeze(0) if len(shards) == 1 else torch.stack(list(shards))
    return list(_map(f, stack.flatten(0, -3), exchanges).reshape(stack.shape).unbind())


def _map(f: Callable[[Tensor], Tensor], stack: Tensor, exchanges: Sequence[Exchange]) -> Tensor:
    if len(stack) == 0 or not (
        exchanges or stack.numel()
    ):  # and so it is on all the ranks that the remaining exchanges reach
        return stack
    if not exchanges:
        return f(stack)
    (axis, dim, size), *rest = exchanges
    share = Sharding(axis, 0, len(stack))
    if dim is None:
        return wire.gather(_map(f, stack.narrow(0, share.start, share.length), rest), share)
    stored = Sharding(axis, dim, size)
    return wire.exchange(_map(f, wire.exchange(stack, share, stored), rest), stored, share)
