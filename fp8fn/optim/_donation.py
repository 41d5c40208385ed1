"""Refusing to write results over tensors that share memory."""

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8fn._internals import in_graph, is_transformed, levels
from fp8fn._tree import by_path

Rows = Sequence[Sequence[Tensor]]  # the leaves of several trees, as `align` gives them


def check_donation(where: str, trees: dict[str, Any], rows: Rows) -> None:
    """No leaf may overlap another, unless both are in "grads", which is only read.

    Compiled code checks only when it is traced.
    """
    names = list(trees)
    if torch.compiler.is_compiling():
        found = tuple(_overlap_as_shape(rows, names.index("grads")).shape[1:])
    else:
        found = _find_overlap(rows, names.index("grads"))
    if found:
        paths = [path for path, x in by_path(trees[names[0]]).items() if x is not None]
        a, b = (names[column] + paths[row] for row, column in (found[:2], found[2:]))
        raise ValueError(
            f"{where}: donate=True would write to memory that {a} shares with "
            f"{'itself' if a == b else b}. Keep a tied weight under one name, clone the tensor, or "
            "leave out donate."
        )


@in_graph
def _overlap_as_shape(rows: Rows, read: int) -> Tensor:
    """Dynamo sees no storages, but it does see the shape of this unused, empty tensor."""
    return torch.empty(0, *_find_overlap(rows, read))


@torch.compiler.disable  # after a graph break Dynamo would trace it, and tell no storages apart
def _find_overlap(rows: Rows, read: int) -> tuple[int, ...]:
    """The row and column of one tensor and then of one that it overlaps, or nothing."""
    if is_transformed():
        rows = [[levels(x)[-1] for x in row] for row in rows]
    by_storage: dict[torch.UntypedStorage, list[tuple[int, int]]] = {}
    for i, row in enumerate(rows):
        for j, x in enumerate(row):
            by_storage.setdefault(x.untyped_storage(), []).append((i, j))
            if j != read and not x.is_contiguous() and _is_expanded(x):
                return i, j, i, j
    for places in by_storage.values():
        if len(places) == 1 or all(j == read for _, j in places):
            continue
        views = sorted((*_extent(rows[i][j]), i, j) for i, j in places)  # by their first bytes
        for n, (_, end, i, j) in enumerate(views):
            for start, _, k, m in views[n + 1 :]:
                if start >= end:
                    break
                if not j == m == read and _overlap(rows[i][j], rows[k][m]):
                    return i, j, k, m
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
