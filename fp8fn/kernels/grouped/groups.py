"""Where each group's rows lie in a grouped matrix, worked out without leaving the device.

The groups follow one another. For the GPU kernels each is padded to whole tiles, and to at least
one, so that no tile spans two groups and no GEMM meets an empty one. The matrix has room for the
most padding that any routing needs. Rows behind the last group are never written or read.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8fn._internals import check_on_device
from fp8fn.kernels.formats import wide
from fp8fn.kernels.ops import operator
from fp8fn.kernels.targets import TILE


class Groups(NamedTuple):
    """E groups of A rows in all, in a grouped matrix of P rows. All are int32.

    Attributes:
        sizes, starts, ends: [E]. A group's padding lies between its last row and its end.
        owners: [P], the group of each place.
        sources: [P], the row that each place holds, and -1 for padding.
        places: [A], the place of each row.
    """

    sizes: Tensor
    starts: Tensor
    ends: Tensor
    owners: Tensor
    sources: Tensor
    places: Tensor


def _room(rows: int, count: int, padded: bool) -> int:
    return (rows // TILE + count) * TILE if padded else rows


def _empty(like: Tensor, rows: int, count: int, padded: bool) -> list[Tensor]:
    room = _room(rows, count, padded)
    return [like.new_empty(n, dtype=torch.int32) for n in (count, count, count, room, room, rows)]


@operator(lambda sizes, rows, padded: _empty(sizes, rows, sizes.shape[0], padded))
def groups_of_sizes(sizes: Tensor, rows: int, padded: bool) -> list[Tensor]:
    """The `Groups` of rows that are sorted already."""
    require(
        (sizes.sum() == rows) & (sizes >= 0).all(),
        f"grouped_linear: sizes must be at least 0, and add up to the {rows} rows of x.",
    )
    return list(_arrange(sizes.to(torch.int32, copy=True), rows, padded))


@operator(lambda experts, count, padded: _empty(experts, experts.shape[0], count, padded))
def groups_of_experts(experts: Tensor, count: int, padded: bool) -> list[Tensor]:
    """The `Groups` of rows that each go to one of `count` experts. Rows keep their order."""
    ids, order = experts.long().sort(stable=True)
    edges = torch.searchsorted(ids, torch.arange(count + 1, device=ids.device), out_int32=True)
    require(edges[-1] - edges[0] == len(ids), f"experts must hold indices from 0 to {count - 1}.")
    return list(_arrange(edges.diff(), len(ids), padded, order))


def require(condition: Tensor, message: str) -> None:
    if not condition.is_cpu:
        check_on_device(condition, message)
    elif not condition:
        raise ValueError(message)


def _arrange(sizes: Tensor, rows: int, padded: bool, order: Tensor | None = None) -> Groups:
    """For rows that are sorted by group once they are taken in `order`."""
    lengths = (sizes.clamp_min(1) + (TILE - 1)) & -TILE if padded else sizes
    ends, unpadded = (x.cumsum(0, dtype=torch.int32) for x in (lengths, sizes))
    starts = ends - lengths
    index = torch.arange(_room(rows, len(sizes), padded), dtype=torch.int32, device=sizes.device)
    owners = torch.searchsorted(ends[:-1], index, right=True, out_int32=True)
    of_rows = torch.searchsorted(unpadded[:-1], index[:rows], right=True)
    places = index[:rows] + (starts + sizes - unpadded).index_select(0, of_rows)
    places = places if order is None else torch.empty_like(places).scatter_(0, order, places)
    sources = torch.full_like(index, -1).scatter_(0, places.long(), index[:rows])
    return Groups(sizes, starts, ends, owners, sources, places)


@operator(lambda x, places, _, dtype, __: x.new_empty((places.shape[0], x.shape[1]), dtype=dtype))
def sum_rows(
    x: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype, triton: bool
) -> Tensor:
    """For each token, the sum in fp32 of its rows `places` [T, k] of `x`, times `weights`.

    For Triton, the place -1 stands for zeros.
    """
    if triton and places.numel() and x.shape[1]:
        from fp8fn.kernels.triton import grouped_sum

        return grouped_sum.sum_rows(x, places, weights, dtype)
    total = x.new_zeros((len(places), x.shape[1]), dtype=wide(x.dtype))
    for j in range(places.shape[1]):
        rows = x.index_select(0, places[:, j])
        total.add_(rows) if weights is None else total.addcmul_(rows, weights[:, j, None])
    return total.to(dtype)
