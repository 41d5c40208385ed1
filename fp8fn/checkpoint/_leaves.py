"""A pytree as named leaves: what a checkpoint says about each, and the tensors that it stores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._internals import key_name, torch_pytree
from fp8fn._quantized import Quantized, check_quantized
from fp8fn._state import ScaleState
from fp8fn.parallel._comm.mesh import AxisConstants
from fp8fn.parallel._sharding.shard import check_blocks
from fp8fn.parallel._sharding.specs import Leaf, match

Json = dict[str, Any]

_VALUES = (bool, int, float, str, type(None))
_RESERVED = "__metadata__"  # by safetensors


@dataclass(frozen=True)
class Flat:
    """A tree by name. A `Quantized` or a `ScaleState` has a record, and so has each stored part.

    Attributes:
        records: what the manifest says about each name, apart from shapes and pieces.
        tensors: the tensors to store, sorted by name.
        nodes: the leaves of the tree, in its order.
        entries: the names of the root's children, even of those that have no leaves.
    """

    records: dict[str, Json]
    tensors: dict[str, Leaf]
    nodes: dict[str, Any]
    entries: set[str]
    unflatten: Callable[[list[Any]], Any]

    def rebuild(self, records: dict[str, Json], tensors: dict[str, Tensor]) -> Any:
        """The tree with these values and tensors."""
        return self.unflatten([_node(*item, records, tensors) for item in self.nodes.items()])

    def check_blocks(self, where: str, shapes: dict[str, list[int]]) -> None:
        """With these whole shapes, no piece of a `Quantized` may end inside a block."""
        for name, node in self.nodes.items():
            if isinstance(node, Quantized):
                data = torch.empty(shapes[f"{name}/data"], device="meta")
                whole = Leaf(repr(name), data, self.tensors[f"{name}/data"].layout)
                check_blocks(where, replace(node, data=data), [whole])


def flatten(where: str, argument: str, tree: Any, specs: Any, axes: list[AxisConstants]) -> Flat:
    """`tree` by name. A name joins the keys on the way to a leaf with slashes."""
    pairs, structure = torch_pytree.tree_flatten_with_path(tree, _is_leaf)
    by_path = {leaf.path: leaf for leaf in match(where, argument, tree, specs, axes)[0]}
    records: dict[str, Json] = {}
    tensors, nodes, paths = {}, {}, {_RESERVED: "the header of a safetensors file"}

    def add(name: str, path: str, node: Any) -> None:
        if name in paths:
            raise ValueError(f"{where}: {path} and {paths[name]} would both be named {name!r}.")
        paths[name], records[name] = path, _record(where, path, node)
        if isinstance(node, Tensor):
            tensors[name] = by_path[path]
        for part in _parts(node):
            add(f"{name}/{part}", f"{path}.{part}", getattr(node, part))

    for keys, node in pairs:
        name = _name(keys)
        add(name, argument + torch_pytree.keystr(keys), node)
        nodes[name] = node
    children, _ = torch_pytree.tree_flatten_with_path(tree, lambda node: node is not tree)
    entries = {_name(keys) for keys, _ in children}
    return Flat(records, dict(sorted(tensors.items())), nodes, entries, structure.unflatten)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_leaf(node: Any) -> bool:
    return isinstance(node, (Quantized, ScaleState))


def _parts(node: Any) -> tuple[str, ...]:
    if isinstance(node, Quantized):
        return "data", "scale"
    return ("bins",) if isinstance(node, ScaleState) else ()


def _name(keys: Any) -> str:
    return "/".join(map(key_name, keys)) if keys else "tree"


def _record(where: str, path: str, node: Any) -> Json:
    if isinstance(node, Quantized):
        check_quantized(where, path, node)
        return {
            "kind": "Quantized",
            "source": dtype_name(node.carrier.dtype),
            "block": None if node.block is None else list(node.block),
            "power_of_two": node.power_of_two,
        }
    if isinstance(node, ScaleState):
        return {"kind": "ScaleState", "history": node.history, "margin": node.margin}
    if type(node) in (Tensor, nn.Parameter):
        if node.layout != torch.strided or node.is_quantized or node.is_nested:
            raise TypeError(f"{where}: {path} is not a dense tensor. Convert it to one.")
        return {"kind": "tensor", "dtype": dtype_name(node.dtype)}
    if type(node) is float:  # as text, because JSON has no inf and no NaN
        return {"kind": "value", "float": repr(node)}
    if type(node) in _VALUES:
        return {"kind": "value", "value": node}
    raise TypeError(
        f"{where}: {path} has type {type(node).__name__}, but a checkpoint holds only plain "
        "tensors, Quantized, ScaleState, bool, int, float, str and None. Convert it"
        + (", as fp8fn.parallel.from_dtensor does." if hasattr(node, "to_local") else ".")
    )


def _node(name: str, like: Any, records: dict[str, Json], tensors: dict[str, Tensor]) -> Any:
    if isinstance(like, Tensor):
        return tensors[name]
    parts = {part: tensors[f"{name}/{part}"] for part in _parts(like)}
    if isinstance(like, Quantized):
        zero = parts["data"].new_zeros((), dtype=like.carrier.dtype)
        parts["carrier"] = zero.expand(parts["data"].shape)
    if parts:
        return replace(like, **parts)
    return float(records[name]["float"]) if "float" in records[name] else records[name]["value"]
