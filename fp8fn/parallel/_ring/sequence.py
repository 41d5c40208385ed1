"""Between a whole sequence and this rank's share of it, in the order of ring attention."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.enclosing import mapped_axes
from fp8fn._internals import in_graph
from fp8fn.kernels.attention.zigzag import Share
from fp8fn.parallel._comm.linear_maps import dim_of, gather, keep
from fp8fn.parallel._comm.mesh import Axis, Sharding, axis_of, resized


def shard_sequence(x: Tensor, axis: DeviceMesh, *, dim: int = 1, fill: float = 0) -> Tensor:
    """This rank's share of a sequence that every rank has, as a copy. Nothing is sent.

    `dim` is padded at its end with `fill`, and cut into 2n chunks for n ranks. Rank r gets chunks
    r and 2n - 1 - r, which balances causal attention. A single rank gets `x` without padding.

    Backward: `unshard_sequence`. In the body of `shard_map`, this rank's term of that.
    """
    return shard_sequence_over(x, axis_of("shard_sequence", axis), dim=dim, fill=fill)


def unshard_sequence(x: Tensor, axis: DeviceMesh, length: int, *, dim: int = 1) -> Tensor:
    """The whole sequence of `length` tokens, in order and on every rank, from the ranks' shares.

    Backward: `shard_sequence`. In the body of `shard_map`, the cotangents are summed first.
    """
    return unshard_sequence_over(x, axis_of("unshard_sequence", axis), length, dim=dim)


def shard_sequence_over(x: Tensor, axis: Axis, *, dim: int = 1, fill: float = 0) -> Tensor:
    """`shard_sequence`, for an axis that is given as constants."""
    dim = _sequence_dim("shard_sequence", x, dim)
    _check_fill(fill, x.dtype)
    return _shard(x, axis, dim, fill, axis[0] in mapped_axes())


def unshard_sequence_over(x: Tensor, axis: Axis, length: int, *, dim: int = 1) -> Tensor:
    """`unshard_sequence`, for an axis that is given as constants."""
    dim = _sequence_dim("unshard_sequence", x, dim)
    check_share("unshard_sequence", "x", x, dim, length, axis)
    return _unshard(x, axis, dim, length, axis[0] in mapped_axes())


def is_count(n: Any) -> bool:
    return isinstance(n, (int, torch.SymInt)) and not isinstance(n, bool) and bool(n >= 0)


def check_share(where: str, name: str, x: Tensor, dim: int, length: Any, axis: Axis) -> None:
    """Along `dim`, `x` must be a share of `length` tokens."""
    if not is_count(length):
        raise ValueError(f"{where}: length must be an integer of 0 or more, not {length!r}.")
    _, ranks, rank, _ = axis
    size = Share(length, ranks, rank).size
    if x.shape[dim] != size:
        raise ValueError(
            f"{where}: of {length} tokens, shard_sequence gives each of {ranks} ranks {size}, but "
            f"{name} has {x.shape[dim]} in dim {dim}. `length` is that of the whole sequence, "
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

    def shares(ranks: Iterable[int]) -> Tensor:
        positions = [Share(length, axis.size, rank).positions(x.device) for rank in ranks]
        return _take(padded, dim, torch.cat(positions).clamp_max(length))

    if inside:  # where each rank holds only a term of a replicated cotangent
        return shares([axis.rank])
    whole = shares(range(axis.size))
    mine = keep(whole, Sharding(axis, dim, whole.shape[dim]))
    return mine.clone(memory_format=torch.contiguous_format)


@in_graph
def _unshard(x: Tensor, axis: Axis, dim: int, length: int, inside: bool) -> Tensor:
    if axis.size == 1:
        return x.clone(memory_format=torch.contiguous_format)
    whole = gather(x, Sharding(axis, dim, x.shape[dim] * axis.size), agreed=not inside)
    chunk, position = x.shape[dim] // 2, torch.arange(length, device=x.device)
    index = position // chunk
    slot = torch.where(index < axis.size, 2 * index, 2 * (2 * axis.size - 1 - index) + 1)
    return _take(whole, dim, slot * chunk + position % chunk)


def _take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, whose own backward fails on dynamic shapes under torch.func in torch 2.11."""
    where: list[slice | Tensor] = [*[slice(None)] * dim, index]
    return x[tuple(where)].contiguous()
