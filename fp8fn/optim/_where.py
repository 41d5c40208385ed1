"""Choosing between two trees."""

from typing import TypeVar

import torch
from torch import Tensor

from fp8fn._tree import align

Tree = TypeVar("Tree")


def where(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """The tree `new` if the scalar `condition` holds, and otherwise `old`, without a branch.

    `where(norm.isfinite(), updated, previous)` skips a step that overflowed.
    """
    if condition.ndim != 0:
        raise ValueError(f"where: condition must be a scalar, not {list(condition.shape)}.")
    rows, rebuild = align("where", {"new": new, "old": old})
    return rebuild([torch.where(condition, a, b) for a, b in rows])
