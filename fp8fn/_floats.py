"""Trees of parameters and gradients, whose leaves can be updated and summed one by one."""

from typing import Any

from torch import Tensor

from fp8fn._quantized import Quantized
from fp8fn._state import ScaleState
from fp8fn._tree import Rebuild, align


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
