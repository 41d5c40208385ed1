"""Specs: which mesh axes shard each dim of a tensor, and matching them to the leaves of a tree."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fp8fn._checks import some
from fp8fn._internals import torch_pytree
from fp8fn._quantized import Quantized, extents
from fp8fn._tree import Rebuild, by_path, partition
from fp8fn.parallel._comm.mesh import ALONE, Axis
from fp8fn.parallel._sharding.parts import Parts

Entry = str | tuple[str, ...] | None

# For each dim of a tensor, the axes that shard it, outermost first.
Layout = tuple[tuple[Axis, ...], ...]


class P:
    """For each dim of a tensor, the mesh axis that shards it, a tuple of axes, or None.

    Missing dims are not sharded, and the tensor is replicated along every axis that is not named.

    `parts` says that one dim holds several parts end to end, by their sizes or proportions. Each
    is then sharded on its own, and a rank's shard is its chunks of all, end to end.

    `only` says that along one axis only some ranks hold the tensor, as a pipeline's stages do. On
    the others its first dim is empty.

    >>> P("dp", None)
    P('dp', None)
    >>> P("tp", parts={0: (64, 16, 16)})
    P('tp', parts={0: (4, 1, 1)})
    >>> P("dp", only={"pp": [3, 0]})
    P('dp', only={'pp': (0, 3)})
    """

    parts: Mapping[int, tuple[int, ...]] = {}  # for a spec that was pickled without any
    only: Mapping[str, tuple[int, ...]] = {}

    def __init__(
        self,
        *dims: Entry,
        parts: Mapping[int, Sequence[int]] | None = None,
        only: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        for entry in dims:
            if not all(isinstance(name, str) for name in _names(entry)):
                raise TypeError(
                    f"P: each entry is an axis name, a tuple of names, or None, not {entry!r}."
                )
        self.dims, self.parts = dims, {} if parts is None else _in_lowest_terms(parts, dims)
        self.only = {} if only is None else _sorted_ranks(only)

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
        parts = [f"parts={self.parts}"] if self.parts else []
        parts += [f"only={self.only}"] if self.only else []
        return f"P({', '.join([repr(entry) for entry in self.dims] + parts)})"

    def _key(self) -> tuple[Any, ...]:
        named = [(dim, _names(entry)) for dim, entry in enumerate(self.dims) if entry]
        return *named, *self.parts.items(), *self.only.items()


def _in_lowest_terms(parts: Any, dims: tuple[Entry, ...]) -> dict[int, tuple[int, ...]]:
    if not isinstance(parts, Mapping) or len(parts) > 1:
        raise TypeError(f"P: parts is for one dim, as in {{0: (4, 1, 1)}}, not {parts!r}.")
    result = {}
    for dim, sizes in parts.items():
        if dim not in range(len(dims)) or len(_names(dims[dim])) != 1:
            raise ValueError(f"P: dim {dim!r} has parts, so exactly one axis must shard it.")
        if not isinstance(sizes, Sequence) or not all(isinstance(n, int) and n > 0 for n in sizes):
            raise ValueError(f"P: the sizes of parts are positive integers, not {sizes!r}.")
        if len(sizes) > 1:
            result[dim] = tuple([size // math.gcd(*sizes) for size in sizes])
    return result


def _sorted_ranks(only: Any) -> dict[str, tuple[int, ...]]:
    valid = isinstance(only, Mapping) and len(only) <= 1
    if not valid or not all(
        isinstance(ranks, Sequence) and ranks and all(type(n) is int and n >= 0 for n in ranks)
        for ranks in only.values()
    ):
        raise TypeError(f"P: only takes ranks of one axis, as in {{'pp': [0]}}, not {only!r}.")
    return {name: tuple(sorted(set(ranks))) for name, ranks in only.items()}


def _names(entry: Entry) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


class ShardedLeaf(NamedTuple):
    """A tensor of a tree, with its path and its layout."""

    path: str
    tensor: Tensor
    layout: Layout
    parts: Parts | None = None


def replicated_axes(layout: Layout, axes: list[Axis]) -> tuple[Axis, ...]:
    """The axes of several ranks along which a tensor with this layout is replicated."""
    named = [axis.name for dim in layout for axis in dim]
    return tuple([axis for axis in axes if axis.name not in named and axis.size > 1])


def holding_axis(layout: Layout) -> Axis:
    """The axis along which only some ranks hold the tensor, or else `ALONE`."""
    return layout[0][-1] if layout and layout[0] and layout[0][-1].holders else ALONE


def replicas_of(layout: Layout, axes: list[Axis]) -> list[Axis]:
    """The `replicated_axes`, and the holders as if they were an axis."""
    held = holding_axis(layout)
    place = len([rank for rank in held.holders if rank < held.rank])
    return [*replicated_axes(layout, axes), Axis(held.name, max(len(held.holders), 1), place)]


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
            spec = spec_at[found[0]]
            layout = layout_of(where, path, len(node.shape), spec, axes)
            leaves += leaves_of(path, node, layout, _parts_of(spec, layout))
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
    names = [name for entry in spec.dims for name in _names(entry)] + list(spec.only)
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
    layout = [tuple([by_name[name] for name in _names(entry)]) for entry in entries]
    for name, ranks in spec.only.items():
        axis = by_name[name]
        if not ndim or ranks[-1] >= axis.size:
            found = f"{name} has {axis.size} ranks" if ndim else "no dim that could be empty"
            raise ValueError(f"{where}: {path} has spec {spec!r}, but {found}.")
        layout[0] = (*layout[0], Axis(name, axis.size, axis.rank, axis.group, ranks))
    return tuple(layout)


def _parts_of(spec: P | None, layout: Layout) -> Parts | None:
    if spec is None or not spec.parts:
        return None
    ((dim, shares),) = spec.parts.items()
    return Parts(dim, layout[dim][0], shares) if layout[dim][0].size > 1 else None


def leaves_of(
    path: str, node: Tensor | Quantized, layout: Layout, parts: Parts | None
) -> list[ShardedLeaf]:
    """A node's tensors. Scales are sharded like the data, except where one spans the whole dim."""
    if isinstance(node, Tensor):
        return [ShardedLeaf(path, node, layout, parts)]
    scale = [() if n == -1 else axes for n, axes in zip(extents(node), layout, strict=True)]
    scale_parts = parts if parts and scale[parts.dim] else None
    return [
        ShardedLeaf(f"{path}.data", node.data, layout, parts),
        ShardedLeaf(f"{path}.scale", node.scale, tuple(scale[: node.scale.ndim]), scale_parts),
        ShardedLeaf(f"{path}.carrier", node.carrier, layout, parts),
    ]
