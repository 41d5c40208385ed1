"""Refusing to write results over tensors that share memory."""

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8fn._internals import in_graph, is_transformed, levels
from fp8fn._tree import by_path, partition


def check_donation(where: str, params: Any, grads: Any, opt_state: Any) -> None:
    """No tensor may overlap another, unless both are gradients, which are only read.

    Compiled code checks only when it is traced.
    """
    trees = {"params": params, "opt_state": opt_state, "grads": grads}
    groups = [partition(tree)[0] for tree in trees.values()]
    tensors, written = [x for group in groups for x in group], len(groups[0]) + len(groups[1])
    if torch.compiler.is_compiling():
        found = tuple(_overlap_as_shape(tensors, written).shape[1:])
    else:
        found = _find_overlap(tensors, written)
    if found:
        paths = [
            name + path
            for name, tree in trees.items()
            for path, x in by_path(tree).items()
            if isinstance(x, Tensor)
        ]
        a, b = paths[min(found)], paths[max(found)]
        raise ValueError(
            f"{where}: donate=True would write to memory that {a} shares with "
            f"{'itself' if a == b else b}. Keep a tied weight under one name, clone the tensor, or "
            "leave out donate."
        )


@in_graph
def _overlap_as_shape(tensors: Sequence[Tensor], written: int) -> Tensor:
    """Dynamo sees no storages, but it does see the shape of this unused, empty tensor."""
    return torch.empty(0, *_find_overlap(tensors, written))


@torch.compiler.disable  # after a graph break Dynamo would trace it, and tell no storages apart
def _find_overlap(tensors: Sequence[Tensor], written: int) -> tuple[int, ...]:
    """The indices of two tensors that overlap, one among the first `written`, or nothing."""
    if is_transformed():
        tensors = [levels(x)[-1] for x in tensors]
    by_storage: dict[torch.UntypedStorage, list[int]] = {}
    for i, x in enumerate(tensors):
        by_storage.setdefault(x.untyped_storage(), []).append(i)
        if i < written and not x.is_contiguous() and _is_expanded(x):
            return i, i
    for places in by_storage.values():
        if len(places) == 1 or places[0] >= written:
            continue
        views = sorted((*_extent(tensors[i]), i) for i in places)  # by their first bytes
        for n, (_, end, i) in enumerate(views):
            for start, _, j in views[n + 1 :]:
                if start >= end:
                    break
                if min(i, j) < written and _overlap(tensors[i], tensors[j]):
                    return i, j
    return ()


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
