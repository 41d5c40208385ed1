"""What the layers of one forward pass share: casts, results made ahead, and how a norm was made."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from fp8fn._internals import version

# Notes by tensor. They go when the tensor is freed.
Table = WeakIdKeyDictionary


class Memo(NamedTuple):
    """The tables of one call of a model. Make one for each call, with `Memo.new`.

    A note holds for one tensor at one version. A write through `.data` changes no version.

    Only tensors enter a compiled graph, so the tables hang on an empty one. A trace or a
    recomputation gets a tensor of its own, and so starts with empty tables.
    """

    token: Tensor

    @staticmethod
    def new(device: torch.device) -> "Memo":
        return Memo(torch.empty(0, device=device))


def table(memo: Memo | None, name: str) -> Table | None:
    """The table with this name. Call it from a function that is marked `in_graph`."""
    if memo is None:
        return None
    tables = vars(memo.token)
    if name not in tables:
        tables[name] = Table()
    return tables[name]


def notes_on(x: Tensor, table: Table | None, *, alone: bool = False) -> dict[Hashable, Any]:
    """What `table` has on `x` since that last changed in place, to read and to add to.

    With `alone`, the notes on other tensors are dropped.
    """
    if table is None or (now := version(x)) is None:
        return {}
    then, notes = table.get(x, (None, {}))
    if then != now:
        if alone:
            table.clear()
        table[x] = now, (notes := {})
    return notes


def stamp(*tensors: Tensor | None) -> Hashable:
    """A key that is equal only for these very tensors, unchanged. It does not keep them alive."""
    return tuple((WeakIdRef(x), version(x)) for x in tensors if x is not None)
