"""Choosing between two trees, and checking the leaves of one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8fn._state import ScaleState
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


def floats(where: str, name: str, tree: Any) -> tuple[list[Tensor], Callable[[list[Any]], Any]]:
    """The leaves, which must be floating-point tensors, and a function that rebuilds the tree."""
    rows, rebuild = align(where, {name: tree}, lambda node: isinstance(node, ScaleState))
    leaves = [leaf for (leaf,) in rows]
    for leaf in leaves:
        if isinstance(leaf, ScaleState):
            raise TypeError(
                f"{where}: {name} holds scale state. Keep it apart from parameters and their "
                "gradients, and advance it with update_state."
            )
        if not isinstance(leaf, Tensor) or not leaf.is_floating_point():
            found = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
            raise TypeError(f"{where}: {name} must hold floating-point tensors, but has {found}.")
    return leaves, rebuild
