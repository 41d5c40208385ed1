"""The checking mode of `shard_map`: do the ranks agree where the specs say that they do?"""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8fn._checks import some
from fp8fn._internals import in_graph, levels
from fp8fn.kernels.ops import after
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.linear_maps import linear_map
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._sharding.specs import ShardedLeaf, replicated_axes


@in_graph
def checked(name: str, leaves: list[ShardedLeaf], axes: list[Axis], device: str) -> list[Tensor]:
    """The tensors of `leaves`, to use from here on, after every rank has compared them."""
    tensors = [leaf.tensor for leaf in leaves]
    if any(x.is_meta for x in tensors):
        return tensors
    lines = [
        f"{path} {x.dtype} {['*' if c else int(n) for n, c in zip(x.shape, layout, strict=True)]}"
        for path, x, layout, _ in leaves
    ]
    digest = torch.full((), zlib.crc32("\n".join(lines).encode()), device=device)
    complaint = (
        f"shard_map: the ranks disagree on the structure, shapes or dtypes of the {name}. "
        f"This one has {some(lines, most=12)}."
    )
    token = levels(require_same(digest, axes, axes, complaint))[-1]  # plain, for use in a Function
    results = []
    for path, x, layout, _ in leaves:
        x = linear_map(x, lambda x: after(x, token))
        if replicated := replicated_axes(layout, axes):
            complaint = (
                f"shard_map: {path} is declared replicated along "
                f"{tuple(axis.name for axis in replicated)}, but differs between those ranks. "
                "Name the axis in its spec, or reduce it with psum or pmean."
            )
            x = require_same(x, replicated, axes, complaint)
        results.append(x)
    return results


def require_same(
    x: Tensor, replicated: Sequence[Axis], everywhere: Sequence[Axis], complaint: str
) -> Tensor:
    """The identity, which raises on every rank if any differ along the `replicated` axes."""

    def run(x: Tensor) -> Tensor:
        differs = x.new_zeros((), dtype=torch.int32)
        for axis in replicated:
            differs = differs + _differ(wire.stack(x, axis))
        for axis in everywhere:
            differs = wire.reduce(differs, axis, "max")
        return wire.require(differs == 0, complaint, [x])[0]

    return linear_map(x, run)


def _differ(copies: Tensor) -> Tensor:
    if not copies.is_floating_point():
        return (copies != copies[0]).any()
    # Ranks that compiled different graphs may round differently.
    slack = 0 if copies.itemsize == 1 else 4 * torch.finfo(copies.dtype).eps
    copies = copies if copies.itemsize > 2 else copies.float()
    return ~torch.isclose(copies, copies[:1], rtol=slack, atol=0, equal_nan=True).all()
