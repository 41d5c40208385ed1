"""A pytree as named leaves: what a checkpoint says about each, and the tensors that it stores."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._internals import key_name, torch_pytree
from fp8fn._quantized import Quantized, check_quantized
from fp8fn._state import ScaleState
from fp8fn.checkpoint._manifest import Json
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._sharding.shard import check_blocks
from fp8fn.parallel._sharding.specs import match

_VALUES = (bool, int, float, str, type(None))


class NamedLeaves:
    """A tree by name, which joins the keys on the way to a leaf with slashes.

    A `Quantized` or a `ScaleState` has a record, and so has each of its stored tensors.

    Attributes:
        records: what the manifest says about each name, apart from shapes and shards.
        tensors: the tensors to store, sorted by name.
        entries: the names of the root's children, even of those that have no leaves.
    """

    def __init__(self, where: str, argument: str, tree: Any, specs: Any, axes: list[Axis]) -> None:
        pairs, self._structure = torch_pytree.tree_flatten_with_path(
            tree, lambda x: bool(_parts(x))
        )
        by_path = {leaf.path: leaf for leaf in match(where, argument, tree, specs, axes)[0]}
        self._nodes = {_name(keys): node for keys, node in pairs}
        self.records: dict[str, Json] = {}
        paths = {"__metadata__": "the header of a safetensors file"}
        for keys, node in pairs:
            name, path = _name(keys), argument + torch_pytree.keystr(keys)
            parts = [(f"{name}/{p}", f"{path}.{p}", getattr(node, p)) for p in _parts(node)]
            for key, at, value in [(name, path, node), *parts]:
                if key in paths:
                    raise ValueError(f"{where}: {at} and {paths[key]} would both be named {key!r}.")
                paths[key], self.records[key] = at, _record(where, at, value)
        names = sorted(name for name, record in self.records.items() if record["kind"] == "tensor")
        self.tensors = {name: by_path[paths[name]] for name in names}
        children, _ = torch_pytree.tree_flatten_with_path(tree, lambda node: node is not tree)
        self.entries = {_name(keys) for keys, _ in children}

    def rebuild(self, records: dict[str, Json], tensors: dict[str, Tensor]) -> Any:
        """The tree with these values and tensors."""
        nodes = [_node(name, like, records, tensors) for name, like in self._nodes.items()]
        return self._structure.unflatten(nodes)

    def check_blocks(self, where: str, shapes: dict[str, list[int]]) -> None:
        """With these global shapes, no shard of a `Quantized` may end inside a block."""
        for name, node in self._nodes.items():
            if isinstance(node, Quantized):
                data = torch.empty(shapes[f"{name}/data"], device="meta")
                full = self.tensors[f"{name}/data"]._replace(path=repr(name), tensor=data)
                check_blocks(where, replace(node, data=data), [full])


def map_named(f: Callable[[str, Any], Any], tree: Any) -> Any:
    """`f` of each leaf's name in `NamedLeaves` and the leaf."""
    return torch_pytree.tree_map_with_path(
        lambda keys, node: f(_name(keys), node), tree, is_leaf=lambda x: bool(_parts(x))
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _parts(node: Any) -> tuple[str, ...]:
    """The attributes of a node that are stored as tensors."""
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
