"""Specs: which mesh axes shard each dim of a tensor, and matching them to the leaves of a tree."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from fp8fn._checks import some
from fp8fn._internals import torch_pytree
from fp8fn._quantized import Quantized, extents
from fp8fn._tree import Rebuild, by_path, partition
from fp8fn.parallel._comm.mesh import Axis

Entry = str | tuple[str, ...] | None

# For each dim of a tensor, the axes that shard it, outermost first.
Layout = tuple[tuple[Axis, ...], ...]


class P:
    """For each dim of a tensor, the mesh axis that shards it, a tuple of axes, or None.

    Missing dims are not sharded, and the tensor is replicated along every axis that is not named.

    >>> P("dp", None)
    P('dp', None)
    """

    def __init__(self, *dims: Entry) -> None:
        for entry in dims:
            if not all(isinstance(name, str) for name in _names(entry)):
                raise TypeError(
                    f"P: each entry is an axis name, a tuple of names, or None, not {entry!r}."
                )
        self.dims = dims

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.dims)

    def __len__(self) -> int:
        return len(self.dims)

    def __getitem__(self, dim: int) -> Entry:
        return self.dims[dim]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, P) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"P({', '.join([repr(entry) for entry in self.dims])})"

    def _key(self) -> tuple[Any, ...]:
        return tuple((dim, _names(entry)) for dim, entry in enumerate(self.dims) if entry)


def _names(entry: Entry) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


class ShardedLeaf(NamedTuple):
    """A tensor of a tree, with its path and its layout."""

    path: str
    tensor: Tensor
    layout: Layout


def replicated_axes(layout: Layout, axes: list[Axis]) -> tuple[Axis, ...]:
    """The axes of several ranks along which a tensor with this layout is replicated."""
    named = [axis.name for dim in layout for axis in dim]
    return tuple([axis for axis in axes if axis.name not in named and axis.size > 1])


def match(
    where: str, name: str, tree: Any, specs: Any, axes: list[Axis]
) -> tuple[list[ShardedLeaf], Rebuild]:
    """The tensors of `tree`, and a function that rebuilds it from new ones.

    `specs` may be a prefix of `tree`. The tensors are sorted by path, so that ranks agree on their
    order however they built their dicts.
    """
    spec_at = by_path(specs, lambda node: isinstance(node, P))
    unused = dict(spec_at)
    leaves: list[ShardedLeaf] = []
    for keys, node in torch_pytree.tree_flatten_with_path(tree, _ends_path)[0]:
        prefixes = _prefixes(keys)
        found = [prefix for prefix in prefixes if prefix in spec_at]
        if found:
            unused.pop(found[0], None)
        if isinstance(node, (Tensor, Quantized)):
            path = name + prefixes[-1]
            if not found:
                raise ValueError(f"{where}: {path} has no spec. Use P() if it is replicated.")
            layout = layout_of(where, path, len(node.shape), spec_at[found[0]], axes)
            leaves += parts_of(path, node, layout)
    if unused:
        paths = some([name + path for path in unused])
        raise ValueError(f"{where}: there is a spec for {paths}, but no such leaf.")

    order = [index for _, index in sorted([(leaf.path, i) for i, leaf in enumerate(leaves)])]
    _, refill = partition(tree)

    def rebuild(new: Any) -> Any:
        by_index = dict(zip(order, new, strict=True))
        return refill([by_index[index] for index in range(len(order))])

    return [leaves[index] for index in order], rebuild


def only_for(tree: Any, specs: Any) -> Any:
    """A dict of specs without the names that `tree` lacks, such as those of frozen parameters."""
    if isinstance(tree, dict) and isinstance(specs, dict):
        return {name: spec for name, spec in specs.items() if name in tree}
    return specs


def _ends_path(node: Any) -> bool:
    return isinstance(node, Quantized) or (isinstance(node, (dict, list, tuple)) and len(node) == 0)


def _prefixes(keys: Any) -> list[str]:
    prefixes = [""]
    for key in keys:
        prefixes.append(prefixes[-1] + key.__str__())
    return prefixes


def layout_of(where: str, path: str, ndim: int, spec: Any, axes: list[Axis]) -> Layout:
    """The layout that `spec` gives a tensor of `ndim` dims."""
    spec = P() if spec is None else spec
    if not isinstance(spec, P):
        raise TypeError(f"{where}: the spec of {path} must be like P('dp', None), not {spec!r}.")
    by_name = {axis.name: axis for axis in axes}
    names = [name for entry in spec.dims for name in _names(entry)]
    if any(name not in by_name for name in names):
        raise ValueError(
            f"{where}: {path} has spec {spec!r}, but the mesh has axes {tuple(by_name)}. Add the "
            "axis to make_mesh, or take it out of the spec."
        )
    if len(set(names)) != len(names):
        raise ValueError(f"{where}: {path} has spec {spec!r}, which names an axis twice.")
    if any(spec.dims[ndim:]):
        raise ValueError(f"{where}: {path} has spec {spec!r}, but only {ndim} dims.")
    entries = (*spec.dims, *(None,) * ndim)[:ndim]
    return tuple([tuple([by_name[name] for name in _names(entry)]) for entry in entries])


def parts_of(path: str, node: Tensor | Quantized, layout: Layout) -> list[ShardedLeaf]:
    """A node's tensors. Scales are sharded like the data, except where one spans the whole dim."""
    if isinstance(node, Tensor):
        return [ShardedLeaf(path, node, layout)]
    scale = [() if n == -1 else axes for n, axes in zip(extents(node), layout, strict=True)]
    return [
        ShardedLeaf(f"{path}.data", node.data, layout),
        ShardedLeaf(f"{path}.scale", node.scale, tuple(scale[: node.scale.ndim])),
        ShardedLeaf(f"{path}.carrier", node.carrier, layout),
    ]
