"""The differentiable collectives, for the body of `shard_map`. `axis` is as in `mesh["dp"]`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._internals import in_graph, is_tracked
from fp8fn.parallel._comm.linear_maps import (
    Exchange,
    Gather,
    Measure,
    Reduce,
    Scatter,
    Send,
    dim_of,
    find_cut,
)
from fp8fn.parallel._comm.mesh import Axis, AxisConstants, Cut, axes_of, axis_of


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
    constants = axis_of("ppermute", axis)
    _, size, rank, _ = constants
    destinations, sources = {a: b for a, b in pairs}, {b: a for a, b in pairs}  # noqa: C416
    in_range = all(0 <= a < size and 0 <= b < size for a, b in pairs)
    if not in_range or not len(destinations) == len(sources) == len(pairs):
        raise ValueError(
            f"ppermute: pairs must name each of the ranks 0 to {size - 1} at most once as a source "
            f"and once as a destination, not {list(pairs)}."
        )
    return _send(x, constants, destinations.get(rank), sources.get(rank))


def all_gather(x: Tensor, axis: DeviceMesh, *, dim: int = 0, size: int | None = None) -> Tensor:
    """The pieces of `axis` joined along `dim`. Backward: `psum_scatter`.

    `size` is the whole length. Without it the ranks first compare shapes, which costs a round
    trip, and compiled code raises if the pieces are uneven.
    """
    return gather_over(x, axis_of("all_gather", axis), dim, size)


def psum_scatter(x: Tensor, axis: DeviceMesh, *, dim: int = 0) -> Tensor:
    """Sum `x` over `axis` and keep this rank's piece along `dim`. Backward: `all_gather`."""
    return scatter_over(_summable("psum_scatter", x), axis_of("psum_scatter", axis), dim)


def all_to_all(
    x: Tensor, axis: DeviceMesh, *, split_dim: int, concat_dim: int, size: int | None = None
) -> Tensor:
    """A piece along `concat_dim` becomes a piece along `split_dim`. Backward: the other way.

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
def sum_over(x: Tensor, axes: Sequence[AxisConstants]) -> Tensor:
    for axis in axes:
        x = Reduce(Axis(*axis))(x)
    return x


@in_graph
def max_over(x: Tensor, axes: Sequence[AxisConstants]) -> Tensor:
    value = x.detach()
    # NaN travels as a flag beside the values, because gloo's max drops it.
    both = torch.stack([value.masked_fill(value.isnan(), 0), value.isnan().to(x.dtype)])
    for axis in axes:
        both = Reduce(Axis(*axis), "max")(both)
    top = torch.where(both[1] > 0, torch.nan, both[0]) if x.is_floating_point() else both[0]
    if not is_tracked(x):
        return top
    holds = value == top
    zeros = torch.where(holds & value.isfinite(), x - value, 0)
    carrier, count = sum_over(torch.stack([zeros, holds.to(x.dtype)]), axes)
    return top + carrier / count.detach().clamp_min(1)


@in_graph
def _send(x: Tensor, axis: AxisConstants, to: int | None, source: int | None) -> Tensor:
    measure = Measure(
        Axis(*axis), "ppermute: in compiled code, x must have one shape on all ranks."
    )
    x = measure(x)
    return Send(measure.axis, to, source, x.shape if source is None else measure.shapes[source])(x)


@in_graph
def gather_over(x: Tensor, axis: AxisConstants, dim: int, size: int | None) -> Tensor:
    x, cut = find_cut("all_gather", x, Axis(*axis), dim, size)
    return Gather(cut)(x)


@in_graph
def scatter_over(x: Tensor, axis: AxisConstants, dim: int) -> Tensor:
    dim = dim_of("psum_scatter", x, dim)
    return Scatter(Cut(Axis(*axis), dim, x.shape[dim]))(x)


@in_graph
def _exchange(
    x: Tensor, axis: AxisConstants, split_dim: int, concat_dim: int, size: int | None
) -> Tensor:
    split_dim = dim_of("all_to_all", x, split_dim)
    if split_dim == dim_of("all_to_all", x, concat_dim):
        raise ValueError(
            f"all_to_all: split_dim and concat_dim are both {split_dim}. Unflatten that dim into "
            "two, the first with one entry for each rank."
        )
    x, incoming = find_cut("all_to_all", x, Axis(*axis), concat_dim, size)
    return Exchange(Cut(incoming.axis, split_dim, x.shape[split_dim]), incoming)(x)
