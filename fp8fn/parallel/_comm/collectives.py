"""The differentiable collectives, for the body of `shard_map`. `axis` is as in `mesh["dp"]`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._internals import in_graph, is_tracked
from fp8fn.parallel._comm import linear_maps
from fp8fn.parallel._comm.linear_maps import dim_of, find_sharding
from fp8fn.parallel._comm.mesh import Axis, Sharding, axes_of, axis_of


def psum(x: Tensor, axis: DeviceMesh) -> Tensor:
    """The sum of `x` over `axis`, which may be a mesh of several. Backward: `psum`."""
    return sum_over(_summable("psum", x), axes_of("psum", axis))


def pmean(x: Tensor, axis: DeviceMesh) -> Tensor:
    """The mean of `x` over `axis`, which may be a mesh of several. Backward: `pmean`."""
    return sum_over(_summable("pmean", x), axes_of("pmean", axis)) / axis.size()


def pmax(x: Tensor, axis: DeviceMesh) -> Tensor:
    """The maximum of `x` over `axis`, which may be a mesh of several. A NaN on any rank wins.

    Backward: the summed gradient is shared among the ranks that hold the maximum.
    """
    return max_over(_summable("pmax", x), axes_of("pmax", axis))


def ppermute(x: Tensor, axis: DeviceMesh, pairs: Sequence[tuple[int, int]]) -> Tensor:
    """What arrives when each (source, destination) in `pairs` sends `x`, or else zeros.

    In compiled code, `x` must have one shape on all ranks. Backward: the pairs reversed.
    """
    ranks = axis_of("ppermute", axis)
    size, rank = ranks.size, ranks.rank
    destinations, sources = {a: b for a, b in pairs}, {b: a for a, b in pairs}  # noqa: C416
    in_range = all(0 <= a < size and 0 <= b < size for a, b in pairs)
    if not in_range or not len(destinations) == len(sources) == len(pairs):
        raise ValueError(
            f"ppermute: pairs must name each of the ranks 0 to {size - 1} at most once as a source "
            f"and once as a destination, not {list(pairs)}."
        )
    return _send(x, ranks, destinations.get(rank), sources.get(rank))


def all_gather(x: Tensor, axis: DeviceMesh, *, dim: int = 0, size: int | None = None) -> Tensor:
    """The shards of `axis` joined along `dim`. Backward: `psum_scatter`.

    `size` is the whole length. Without it the ranks first compare shapes, which costs a round
    trip, and compiled code raises if the shards are uneven.
    """
    return gather_over(x, axis_of("all_gather", axis), dim, size)


def psum_scatter(x: Tensor, axis: DeviceMesh, *, dim: int = 0) -> Tensor:
    """Sum `x` over `axis` and keep this rank's shard along `dim`. Backward: `all_gather`."""
    return scatter_over(_summable("psum_scatter", x), axis_of("psum_scatter", axis), dim)


def all_to_all(
    x: Tensor, axis: DeviceMesh, *, split_dim: int, concat_dim: int, size: int | None = None
) -> Tensor:
    """A shard along `concat_dim` becomes a shard along `split_dim`. Backward: the other way.

    `size` is the whole length along `concat_dim`, as for `all_gather`.
    """
    return _exchange(x, axis_of("all_to_all", axis), split_dim, concat_dim, size)


def _summable(where: str, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{where}: x must be a tensor, not {type(x).__name__}.")
    if x.dtype in (torch.bool, torch.int16) or (x.is_floating_point() and x.itemsize == 1):
        raise TypeError(f"{where}: cannot reduce {x.dtype}. Convert it to a wider type.")
    return x


@in_graph
def sum_over(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    for axis in axes:
        x = linear_maps.reduce(x, axis)
    return x


@in_graph
def max_over(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    value = x.detach()
    # NaN travels as a flag beside the values, because gloo's max drops it.
    both = torch.stack([value.masked_fill(value.isnan(), 0), value.isnan().to(x.dtype)])
    for axis in axes:
        both = linear_maps.reduce(both, axis, "max")
    top = torch.where(both[1] > 0, torch.nan, both[0]) if x.is_floating_point() else both[0]
    if not is_tracked(x):
        return top
    holds = value == top
    zeros = torch.where(holds & value.isfinite(), x - value, 0)
    carrier, count = sum_over(torch.stack([zeros, holds.to(x.dtype)]), axes)
    return top + carrier / count.detach().clamp_min(1)


@in_graph
def _send(x: Tensor, axis: Axis, to: int | None, source: int | None) -> Tensor:
    complaint = "ppermute: in compiled code, x must have one shape on all ranks."
    x, shapes = linear_maps.measure(x, axis, complaint)
    return linear_maps.send(x, axis, to, source, x.shape if source is None else shapes[source])


@in_graph
def gather_over(x: Tensor, axis: Axis, dim: int, size: int | None) -> Tensor:
    return linear_maps.gather(*find_sharding("all_gather", x, axis, dim, size))


@in_graph
def scatter_over(x: Tensor, axis: Axis, dim: int) -> Tensor:
    dim = dim_of("psum_scatter", x, dim)
    return linear_maps.scatter(x, Sharding(axis, dim, x.shape[dim]))


@in_graph
def _exchange(x: Tensor, axis: Axis, split_dim: int, concat_dim: int, size: int | None) -> Tensor:
    split_dim = dim_of("all_to_all", x, split_dim)
    if split_dim == dim_of("all_to_all", x, concat_dim):
        raise ValueError(
            f"all_to_all: split_dim and concat_dim are both {split_dim}. Unflatten that dim into "
            "two, the first with one entry for each rank."
        )
    x, old = find_sharding("all_to_all", x, axis, concat_dim, size)
    return linear_maps.exchange(x, Sharding(axis, split_dim, x.shape[split_dim]), old)
