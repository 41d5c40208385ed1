"""Choosing between two trees, and checking their leaves."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8fn._quantized import Quantized
from fp8fn._state import ScaleState
from fp8fn._tree import Rebuild, align

Tree = TypeVar("Tree")


def where(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """The tree `new` if the scalar `condition` holds, and otherwise `old`, without a branch.

    `where(norm.isfinite(), updated, previous)` skips a step that overflowed.
    """
    if condition.ndim != 0:
        raise ValueError(f"where: condition must be a scalar, not {list(condition.shape)}.")
    rows, rebuild = align("where", {"new": new, "old": old})
    return rebuild([torch.where(condition, a, b) for a, b in rows])


def floats(
    where: str, trees: dict[str, Any], *, observations: bool = False
) -> tuple[list[tuple[Tensor, ...]], Rebuild]:
    """`align`, for trees of floating-point tensors, and perhaps of `observations` too."""
    names = " or ".join(list(trees)[:2])

    def refuse(node: Any) -> bool:
        if isinstance(node, Quantized):
            raise TypeError(
                f"{where}: {names} holds a Quantized, whose parts cannot be updated or summed one "
                "by one. Keep frozen weights apart from those that train, or dequantize it."
            )
        if isinstance(node, ScaleState) and not observations:
            raise TypeError(
                f"{where}: {names} holds scale state. Keep it apart from parameters and their "
                "gradients, and advance it with update_state."
            )
        return False

    rows, rebuild = align(where, trees, refuse)
    for leaf, *_ in rows:
        if not isinstance(leaf, Tensor) or not leaf.is_floating_point():
            found = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
            raise TypeError(f"{where}: {names} must hold floating-point tensors, but has {found}.")
    return rows, rebuild
