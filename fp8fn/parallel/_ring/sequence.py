"""Between a whole sequence and this rank's shard of it, in the order of ring attention."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.enclosing import mapped_axes
from fp8fn._internals import in_graph
from fp8fn.kernels.attention.zigzag import Shard
from fp8fn.parallel._comm.linear_maps import dim_of, gather, keep
from fp8fn.parallel._comm.mesh import Axis, Sharding, axis_of, resized


def shard_sequence(x: Tensor, axis: DeviceMesh | Axis, *, dim: int = 1, fill: float = 0) -> Tensor:
    """This rank's shard of a sequence that every rank has, as a copy. Nothing is sent.

    `dim` is padded at its end with `fill`, and split into 2n chunks for n ranks. Rank r gets chunks
    r and 2n - 1 - r, which balances causal attention. A single rank gets `x` without padding.

    Backward: `unshard_sequence`. In the body of `shard_map`, this rank's term of that.
    """
    axis, dim = as_axis("shard_sequence", axis), _sequence_dim("shard_sequence", x, dim)
    _check_fill(fill, x.dtype)
    return _shard(x, axis, dim, fill, axis.name in mapped_axes())


def unshard_sequence(x: Tensor, axis: DeviceMesh | Axis, length: int, *, dim: int = 1) -> Tensor:
    """The whole sequence of `length` tokens, in order and on every rank, from the ranks' shards.

    Backward: `shard_sequence`. In the body of `shard_map`, the cotangents are summed first.
    """
    axis, dim = as_axis("unshard_sequence", axis), _sequence_dim("unshard_sequence", x, dim)
    check_shard("unshard_sequence", "x", x, dim, length, axis)
    return _unshard(x, axis, dim, length, axis.name in mapped_axes())


def as_axis(where: str, axis: DeviceMesh | Axis) -> Axis:
    """A parallelized model has looked its axis up already."""
    return axis if isinstance(axis, Axis) else axis_of(where, axis)


def check_shard(where: str, name: str, x: Tensor, dim: int, length: Any, axis: Axis) -> None:
    """Along `dim`, `x` must be a shard of `length` tokens."""
    is_integer = isinstance(length, (int, torch.SymInt)) and not isinstance(length, bool)
    if not is_integer or length < 0:
        raise ValueError(f"{where}: length must be an integer of 0 or more, not {length!r}.")
    size = Shard(length, axis.size, axis.rank).size
    if x.shape[dim] != size:
        raise ValueError(
            f"{where}: of {length} tokens, shard_sequence gives each of {axis.size} ranks {size}, "
            f"but {name} has {x.shape[dim]} in dim {dim}. `length` is that of the whole sequence, "
            "before padding."
        )


def _sequence_dim(where: str, x: Any, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"{where}: x must be a tensor, not {type(x).__name__}.")
    return dim_of(where, x, dim)


def _check_fill(fill: Any, dtype: torch.dtype) -> None:
    """torch would wrap or truncate a fill that integers cannot hold."""
    if not isinstance(fill, (int, float)):
        raise TypeError(f"shard_sequence: fill must be a number, not {type(fill).__name__}.")
    if dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not low <= fill <= high or fill != int(fill):
        raise ValueError(f"shard_sequence: x is {dtype}, which cannot hold the fill {fill}.")


@in_graph
def _shard(x: Tensor, axis: Axis, dim: int, fill: float, inside: bool) -> Tensor:
    length = x.shape[dim]
    if axis.size == 1:
        return x.clone(memory_format=torch.contiguous_format)
    # One token stands for all the padding, so a compiled graph has no guard on how much there is.
    padded = torch.cat([x, x.new_full(resized(x.shape, dim, 1), fill)], dim)

    def shards(ranks: Iterable[int]) -> Tensor:
        positions = [Shard(length, axis.size, rank).positions(x.device) for rank in ranks]
        return take(padded, dim, torch.cat(positions).clamp_max(length))

    if inside:  # where each rank holds only a term of a replicated cotangent
        return shards([axis.rank])
    whole = shards(range(axis.size))
    mine = keep(whole, Sharding(axis, dim, whole.shape[dim]))
    return mine.clone(memory_format=torch.contiguous_format)


@in_graph
def _unshard(x: Tensor, axis: Axis, dim: int, length: int, inside: bool) -> Tensor:
    if axis.size == 1:
        return x.clone(memory_format=torch.contiguous_format)
    whole = gather(x, Sharding(axis, dim, x.shape[dim] * axis.size), agreed=not inside)
    # The chunks arrive in zigzag order: 0, 2n - 1, 1, 2n - 2 and so on.
    chunk, position = x.shape[dim] // 2, torch.arange(length, device=x.device)
    index = position // chunk
    slot = torch.where(index < axis.size, 2 * index, 2 * (2 * axis.size - 1 - index) + 1)
    return take(whole, dim, slot * chunk + position % chunk)


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, whose own backward fails on dynamic shapes under torch.func in torch 2.11."""
    where: list[slice | Tensor] = [*[slice(None)] * dim, index]
    return x[tuple(where)].contiguous()
