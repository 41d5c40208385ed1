"""Shards as DTensors and back, for tools that expect them. Neither way is differentiable."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._internals import torch_pytree
from fp8fn.parallel._comm.mesh import axes_of
from fp8fn.parallel._sharding.shard import whole_shapes
from fp8fn.parallel._sharding.specs import P, holding_axis, match


def to_dtensor(tree: Any, specs: Any, mesh: DeviceMesh) -> Any:
    """`tree` with each shard as a DTensor that shares its memory. All ranks must call it."""
    from torch.distributed.tensor import DTensor, Replicate, Shard  # slow to import

    axes = axes_of("to_dtensor", mesh)
    leaves, rebuild = match("to_dtensor", "tree", tree, specs, axes)
    results = []
    for leaf, shape in zip(leaves, whole_shapes("to_dtensor", leaves, mesh), strict=True):
        if holding_axis(leaf.layout).holders:
            raise ValueError(
                f"to_dtensor: only some ranks hold {leaf.path}, which no placement describes. "
                "Call unshard on it."
            )
        if any(list(named) != [axis for axis in axes if axis in named] for named in leaf.layout):
            raise ValueError(
                f"to_dtensor: a DTensor shards a dim in the order of the mesh's axes, "
                f"{mesh.mesh_dim_names}, but the spec of {leaf.path} has another."
            )
        if leaf.parts is not None:
            raise ValueError(
                f"to_dtensor: {leaf.path} is sharded part by part, which no placement describes. "
                "Call unshard on it, and shard the result with a spec that has no parts."
            )
        dims = {axis: dim for dim, named in enumerate(leaf.layout) for axis in named}
        placements = [Shard(dims[axis]) if axis in dims else Replicate() for axis in axes]
        whole = torch.empty(shape, device="meta")
        results.append(
            DTensor.from_local(
                leaf.tensor.detach(), mesh, placements, shape=whole.shape, stride=whole.stride()
            )
        )
    return rebuild(results)


def from_dtensor(tree: Any) -> tuple[Any, Any]:
    """The shards of a tree of DTensors, and their specs. Other leaves count as replicated."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def spec(x: Any) -> P:
        if not isinstance(x, DTensor):
            return P()
        names = x.device_mesh.mesh_dim_names
        if names is None or any(type(p) not in (Shard, Replicate) for p in x.placements):
            raise ValueError(
                "from_dtensor: needs a mesh with named axes, and only Shard and Replicate. Got "
                f"the axes {names} and {x.placements}. Redistribute the tensor first."
            )
        pairs = list(zip(names, x.placements, strict=True))
        entries = [tuple(name for name, p in pairs if p.is_shard(dim)) for dim in range(x.ndim)]
        return P(*(axes[0] if len(axes) == 1 else axes or None for axes in entries))

    specs = torch_pytree.tree_map(spec, tree)
    return torch_pytree.tree_map_only(DTensor, lambda x: x.detach().to_local(), tree), specs
