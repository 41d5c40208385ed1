"""Between whole tensors and this rank's shards of them."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.enclosing import mapped_axes
from fp8fn._internals import in_graph, torch_pytree
from fp8fn._quantized import Quantized, extents, refined
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.linear_maps import find_sharding, gather, keep, linear_map
from fp8fn.parallel._comm.mesh import Axis, Sharding, axes_of, span
from fp8fn.parallel._sharding import holders
from fp8fn.parallel._sharding.parts import Parts, Span
from fp8fn.parallel._sharding.specs import Layout, ShardedLeaf, holding_axis, match

Tree = TypeVar("Tree")


def shard(tree: Tree, specs: Any, mesh: DeviceMesh) -> Tree:
    """This rank's shards of whole tensors, as copies on the mesh's device. Nothing is sent.

    Every rank must pass the same values. `specs` may be a prefix of `tree`. Tensors are split as
    `torch.chunk` splits them, and a `Quantized` only between its blocks. Backward: `unshard`.
    """
    leaves, rebuild = match("shard", "tree", tree, specs, axes_of("shard", mesh))
    check_blocks("shard", tree, leaves)
    inside, device = mapped_axes(), mesh.device_type
    return rebuild([_shard(x.tensor, x.layout, x.parts, inside, device) for x in leaves])


def unshard(tree: Tree, specs: Any, mesh: DeviceMesh, *, like: Any = None) -> Tree:
    """The whole tensors, on every rank, from their shards. Backward: `shard`.

    `like` is a tree of the whole shapes, such as meta tensors. Without it the ranks first compare
    shapes, and compiled code raises if the shards are uneven.
    """
    axes = axes_of("unshard", mesh)
    leaves, rebuild = match("unshard", "tree", tree, specs, axes)
    shapes: list[Any] = [None] * len(leaves)
    if like is not None:
        wholes, _ = match("unshard", "tree", like, specs, axes)
        if [(w.path, w.tensor.ndim) for w in wholes] != [(x.path, x.tensor.ndim) for x in leaves]:
            raise ValueError("unshard: `like` must have the structure and the dims of the tree.")
        shapes = [tuple(whole.tensor.shape) for whole in wholes]
    carriers = [q.carrier for q in _quantized(tree)]
    results = []
    for leaf, shape in zip(leaves, shapes, strict=True):
        hollow = any(leaf.tensor is carrier for carrier in carriers)
        where = f"unshard: {leaf.path}"
        whole = _unshard(where, leaf.tensor, leaf.layout, shape, mapped_axes(), hollow)
        results.append(whole if leaf.parts is None else _reordered(whole, leaf.parts, False))
    return rebuild(results)


def region(shape: Any, layout: Layout) -> list[tuple[int, int]]:
    """For each dim of a whole tensor, the start and the length of this rank's shard."""
    spans = []
    for size, axes in zip(shape, layout, strict=True):
        start = 0
        for axis in axes:
            offset, size = (
                (0, size * axis.holds) if axis.holders else span(size, axis.size, axis.rank)
            )
            start += offset
        spans.append((start, size))
    return spans


def boxes(shape: Any, layout: Layout, parts: Parts | None) -> list[tuple[list[Span], Any]]:
    """Each region of the whole that this rank holds, with the index of it in the rank's shard."""
    spans = region(shape, layout)
    if parts is None or not holding_axis(layout).holds:
        return [(spans, ...)]
    dim, found, at = parts.dim, [], 0
    for start, length in parts.spans(shape[dim], parts.axis.rank):
        index = (*[slice(None)] * dim, slice(at, at + length))
        found.append(([*spans[:dim], (start, length), *spans[dim + 1 :]], index))
        at += length
    return found


def own_view(whole: Tensor, layout: Layout, parts: Parts | None) -> Tensor:
    """This rank's shard, which is a view unless there are parts."""
    views = [
        whole[tuple(slice(start, start + n) for start, n in spans)]
        for spans, _ in boxes(whole.shape, layout, parts)
    ]
    return views[0] if parts is None else torch.cat(views, parts.dim)


def whole_shapes(where: str, leaves: list[ShardedLeaf], mesh: DeviceMesh) -> list[list[int]]:
    """The whole shape of each shard. Ranks exchange their shapes once for each axis."""
    shapes = [list(leaf.tensor.shape) for leaf in leaves]
    places = [(i, dim) for i, x in enumerate(leaves) for dim, axes in enumerate(x.layout) if axes]
    lengths = torch.tensor([shapes[i][dim] for i, dim in places], device=mesh.device_type).long()
    for axis in axes_of(where, mesh) if places else ():
        # Over how many ranks each entry of the dim is summed, or 0 if the axis does not shard it.
        found = [[a for a in leaves[i].layout[dim] if a.name == axis.name] for i, dim in places]
        times = lengths.new_tensor([sum(len(a.holders) or 1 for a in own) for own in found])
        lengths = torch.where(times > 0, wire.reduce(lengths, axis) // times.clamp_min(1), lengths)
    for (i, dim), length in zip(places, lengths.tolist(), strict=True):
        shapes[i][dim] = length
    for leaf, shape in zip(leaves, shapes, strict=True):
        if list(leaf.tensor.shape) != [length for _, length in region(shape, leaf.layout)]:
            raise ValueError(
                f"{where}: the shards of {leaf.path} add up to {shape}, but this rank's, "
                f"{list(leaf.tensor.shape)}, is not the one that torch.chunk makes."
            )
    return shapes


def _quantized(tree: Any) -> list[Quantized]:
    nodes = torch_pytree.tree_leaves(tree, lambda node: isinstance(node, Quantized))
    return [node for node in nodes if isinstance(node, Quantized)]


def _splitting(axes: tuple[Axis, ...]) -> list[Axis]:
    return [axis for axis in axes if axis.size > 1 and not axis.holders]


def shardable(q: Quantized, layout: Layout, parts: Parts | None) -> Quantized:
    """The values of a whole `q`, with scales repeated where a shard would end inside a block."""
    steps = []
    for size, axes in zip(q.shape, layout, strict=True):
        chunks = [size := span(size, axis.size, 0)[1] for axis in _splitting(axes)]
        steps.append(math.gcd(*chunks))
    if parts is not None:
        steps[parts.dim] = parts.unit(q.shape[parts.dim])
    return refined(q, steps)


def check_blocks(where: str, tree: Any, leaves: list[ShardedLeaf]) -> None:
    """No shard of a whole `Quantized` in `tree` may end inside a block."""
    for q in _quantized(tree):
        for leaf in [leaf for leaf in leaves if leaf.tensor is q.data]:
            for dim, (size, extent) in enumerate(zip(q.shape, extents(q), strict=True)):
                for axis in _splitting(leaf.layout[dim]) if extent > 1 else ():
                    if leaf.parts and leaf.parts.dim == dim:
                        size = leaf.parts.unit(size)
                    else:
                        size = span(size, axis.size, 0)[1]
                    if size % extent:
                        raise ValueError(
                            f"{where}: shards of {size} would split the blocks of {extent} "
                            f"in {leaf.path}. Shard the tensor before it is quantized."
                        )


@in_graph
def _reordered(x: Tensor, parts: Parts, by_rank: bool) -> Tensor:
    forward, back = (parts.by_rank, parts.by_part) if by_rank else (parts.by_part, parts.by_rank)
    # A carrier has no order, though its gradient has.
    return forward(x) if any(x.stride()) else linear_map(x, lambda x: x, back)


@in_graph
def _shard(
    x: Tensor, layout: Layout, parts: Parts | None, inside: tuple[str, ...], device: str
) -> Tensor:
    x = x if parts is None else _reordered(x, parts, True)
    for dim, axes in enumerate(layout):
        for axis in axes:
            sharding = Sharding(axis, dim, x.shape[dim])
            if axis.holders:
                x = holders.keep(x, axis)
            elif axis.name in inside:  # where each rank holds only a term of a replicated cotangent
                x = x.narrow(dim, sharding.start, sharding.length)
            else:
                x = keep(x, sharding)
    device = "meta" if x.is_meta else device
    if x.numel() > 1 and not any(x.stride()) and x.device.type == device:
        return x  # a carrier, which must go on taking no memory
    return x.to(device, copy=True, memory_format=torch.contiguous_format)


@in_graph
def _unshard(
    where: str, x: Tensor, layout: Layout, shape: Any, inside: tuple[str, ...], hollow: bool
) -> Tensor:
    for dim, axes in enumerate(layout):
        for depth in reversed(range(len(axes))):
            size = None if shape is None else region([shape[dim]], (axes[:depth],))[0][1]
            if axes[depth].holders:
                x = holders.spread(where, x, axes[depth], size, hollow)
                continue
            x, sharding = find_sharding(where, x, axes[depth], dim, size, "like")
            x = gather(x, sharding, agreed=sharding.axis.name not in inside, hollow=hollow)
    return x
