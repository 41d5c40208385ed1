"""The tensors among a module's arguments or results, by their paths.

Unlike a pytree's map, a change copies only the containers on its own path. Blocks may share others,
and write to them.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


def tensors_in(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(tree, Tensor):
        yield path, tree
    elif isinstance(tree, (dict, list, tuple)):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from tensors_in(child, (*path, key))


def changed_at(tree: Any, path: Path, change: Callable[[Tensor], Tensor]) -> Any:
    """`tree`, with `change` applied to the tensor at `path`, if it has one there."""
    if not path:
        return change(tree) if isinstance(tree, Tensor) else tree
    key, rest = path[0], path[1:]
    if isinstance(tree, dict) and key in tree:
        items = {**tree, key: changed_at(tree[key], rest, change)}
        return items if type(tree) is dict else type(tree)(**items)
    if isinstance(tree, (list, tuple)):
        if not isinstance(key, int):  # a decoder that was asked for a tuple, whose result is first
            key = 0
        if key < len(tree):
            children = [*tree[:key], changed_at(tree[key], rest, change), *tree[key + 1 :]]
            return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return tree
