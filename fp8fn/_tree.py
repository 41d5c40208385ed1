"""Taking the tensors out of pytrees, and putting others back.

These are torch's pytrees, which `torch.func` uses. Dynamo cannot trace optree on torch 2.11, so
optree is only for code that is never compiled.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from fp8fn._checks import some
from fp8fn._internals import torch_pytree

Predicate = Callable[[Any], bool]
Rebuild = Callable[[Iterable[Any]], Any]


def partition(
    tree: Any,
    select: Predicate = lambda leaf: isinstance(leaf, Tensor),
    is_leaf: Predicate | None = None,
) -> tuple[list[Any], Rebuild]:
    """The selected leaves, and a function that rebuilds the tree with others in their place.

    The function does not keep the selected leaves alive.

    >>> numbers, rebuild = partition({"a": 1, "b": ["text", 2]}, lambda x: isinstance(x, int))
    >>> rebuild(-n for n in numbers)
    {'a': -1, 'b': ['text', -2]}
    """
    leaves, structure = torch_pytree.tree_flatten(tree, is_leaf)
    return _partition(leaves, structure, select)


def align(
    where: str, trees: dict[str, Any], is_leaf: Predicate | None = None
) -> tuple[list[tuple[Any, ...]], Rebuild]:
    """The leaves at each path of the named `trees`, and a function that rebuilds the first tree.

    The trees must have the same paths, and their tensors the same shapes. None is not a leaf, and
    the order of a dict's keys does not matter.
    """
    first, *others = trees
    leaves, structure = torch_pytree.tree_flatten(trees[first], is_leaf)
    columns = [leaves]
    for name in others:
        column, other_structure = torch_pytree.tree_flatten(trees[name], is_leaf)
        if other_structure != structure or not all(map(_fits, leaves, column)):
            column = _reordered(where, {n: by_path(trees[n], is_leaf) for n in (first, name)})
        columns.append(column)
    rows = [row for row in zip(*columns, strict=True) if row[0] is not None]
    return rows, _partition(leaves, structure, lambda leaf: leaf is not None)[1]


def _partition(leaves: list[Any], structure: Any, select: Predicate) -> tuple[list[Any], Rebuild]:
    rest, count = {i: leaf for i, leaf in enumerate(leaves) if not select(leaf)}, len(leaves)

    def rebuild(new: Iterable[Any]) -> Any:
        remaining = iter(new)
        filled = [rest[i] if i in rest else next(remaining) for i in range(count)]
        return torch_pytree.tree_unflatten(filled, structure)

    return [leaf for i, leaf in enumerate(leaves) if i not in rest], rebuild


def _fits(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return isinstance(b, Tensor) and a.shape == b.shape
    return type(a) is type(b)


def _reordered(where: str, trees: dict[str, dict[str, Any]]) -> list[Any]:
    """The leaves of the second tree in the order of the first's."""
    (first, a), (second, b) = trees.items()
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


def by_path(tree: Any, is_leaf: Predicate | None = None) -> dict[str, Any]:
    """The leaves by their paths, such as "['layers'][0]". Dynamo cannot trace `keystr`."""
    pairs, _ = torch_pytree.tree_flatten_with_path(tree, is_leaf)
    return {"".join([key.__str__() for key in path]): leaf for path, leaf in pairs}


def _describe(leaf: Any) -> str:
    return f"of shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__
