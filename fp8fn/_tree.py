"""Walking several pytrees side by side.

This uses torch's pytrees, which `torch.func` uses and Dynamo traces on every version. They tell
dicts apart by the order of their keys, which users do not, so leaves are matched by path.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp8fn._checks import some
from fp8fn._internals import torch_pytree

IsLeaf = Callable[[Any], bool] | None


def align(
    where: str, trees: dict[str, Any], is_leaf: IsLeaf = None
) -> tuple[list[tuple[Any, ...]], Callable[[list[Any]], Any]]:
    """The leaves at each path of the named `trees`, and a function that rebuilds the first tree.

    The trees must have the same paths, and their tensors the same shapes. None is not a leaf.
    """
    names = list(trees)
    leaves, structure = torch_pytree.tree_flatten(trees[names[0]], is_leaf)
    columns = [leaves]
    for name in names[1:]:
        others, other_structure = torch_pytree.tree_flatten(trees[name], is_leaf)
        if other_structure != structure or not all(map(_fits, leaves, others)):
            others = _by_path(where, names[0], name, trees, is_leaf)
        columns.append(others)

    def rebuild(new: list[Any]) -> Any:
        remaining = iter(new)
        filled = [None if leaf is None else next(remaining) for leaf in leaves]
        return torch_pytree.tree_unflatten(filled, structure)

    return [row for row in zip(*columns, strict=True) if row[0] is not None], rebuild


def _fits(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return isinstance(b, Tensor) and a.shape == b.shape
    return type(a) is type(b)


def _by_path(where: str, first: str, second: str, trees: Any, is_leaf: IsLeaf) -> list[Any]:
    """The leaves of the second tree in the order of the first's."""
    a, b = (_paths(trees[name], is_leaf) for name in (first, second))
    missing, extra = [p for p in a if p not in b], [p for p in b if p not in a]
    if missing or extra:
        raise ValueError(
            f"{where}: {second} must have the structure of {first}. It lacks "
            f"{some(first + p for p in missing)} and adds {some(second + p for p in extra)}."
        )
    for path in a:
        if not _fits(a[path], b[path]):
            raise ValueError(
                f"{where}: {first}{path} is {_describe(a[path])}, but {second}{path} is "
                f"{_describe(b[path])}."
            )
    return [b[path] for path in a]


def _paths(tree: Any, is_leaf: IsLeaf) -> dict[str, Any]:
    pairs, _ = torch_pytree.tree_flatten_with_path(tree, is_leaf)
    return {"".join([key.__str__() for key in path]): leaf for path, leaf in pairs}


def _describe(leaf: Any) -> str:
    return f"of shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__
