"""Refusing to write results over tensors that share memory."""

import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8fn._internals import in_graph, is_transformed, levels
from fp8fn._tree import by_path

Leaves = dict[str, list[Tensor]]  # by the name of their tree
Place = tuple[str, int]  # the name of a tree, and the index of a leaf


def check_donation(where: str, leaves: Leaves, read: str, like: Any) -> None:
    """No leaf that is written to may overlap another. Those of the tree `read` are only read.

    The trees have the structure of `like`. Compiled code checks only when it is traced.
    """
    if torch.compiler.is_compiling():
        _refuse_overlap(where, leaves, read, [])
    elif _find_overlap(leaves, read):
        _refuse_overlap(where, leaves, read, [p for p, x in by_path(like).items() if x is not None])


@in_graph
def _refuse_overlap(where: str, leaves: Leaves, read: str, paths: list[str]) -> None:
    if found := _find_overlap(leaves, read):
        a, b = (name + paths[i] if paths else f"leaf {i} of {name}" for name, i in found)
        raise ValueError(
            f"{where}: donate=True would write to memory that {a} shares with "
            f"{'itself' if a == b else b}. Keep a tied weight under one name, clone the tensor, or "
            "leave out donate."
        )


def _find_overlap(leaves: Leaves, read: str) -> tuple[Place, Place] | None:
    if is_transformed():
        leaves = {name: [levels(x)[-1] for x in column] for name, column in leaves.items()}
    by_storage: dict[torch.UntypedStorage, list[Place]] = {}
    for name, column in leaves.items():
        for i, x in enumerate(column):
            by_storage.setdefault(x.untyped_storage(), []).append((name, i))
            if name != read and not x.is_contiguous() and _is_expanded(x):
                return (name, i), (name, i)
    for places in by_storage.values():
        if len(places) == 1 or all(name == read for name, _ in places):
            continue
        # Views of one buffer, in the order of their first bytes.
        views = sorted((_extent(leaves[name][i]), (name, i)) for name, i in places)
        for n, ((_, end), a) in enumerate(views):
            for later in range(n + 1, len(views)):
                (start, _), b = views[later]
                if start >= end:
                    break
                if {a[0], b[0]} != {read} and _overlap(leaves[a[0]][a[1]], leaves[b[0]][b[1]]):
                    return a, b
    return None


def _is_expanded(x: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True))


def _extent(x: Tensor) -> tuple[int, int]:
    """The bytes of its storage between which `x` lies."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    start = int(x.storage_offset()) * x.itemsize
    return start, start + (int(last) + 1) * x.itemsize


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Views may interleave, as columns do. NumPy tells from addresses, and reads nothing."""

    def addresses(x: Tensor) -> Any:
        interface = {
            "data": (_extent(x)[0] + 8, True),  # never null
            "shape": tuple(map(int, x.shape)),
            "strides": tuple(int(stride) * x.itemsize for stride in x.stride()),
            "typestr": f"|V{x.itemsize}",
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    return bool(np.shares_memory(addresses(a), addresses(b)))
