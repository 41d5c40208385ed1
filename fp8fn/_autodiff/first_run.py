"""The first eager run of a recomputed function, which is an ordinary call with an ordinary graph.

So a tensor that leaves it by a side door, as an attribute or through a hook, has the right
gradient. The graph is freed when the results are detached, except for what such a tensor holds.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from fp8fn._autodiff.graph import all_levels, graph_behind, nodes_of
from fp8fn._internals import is_tracked, torch_pytree


def call_with(f: Callable[..., Any], arguments: Any, tensors: Sequence[Tensor]) -> Any:
    """Call `f` with `tensors` in place of those in `(args, kwargs)`, in copies of the containers.

    What `f` does to a list or a dict is then done to the caller's too.
    """
    remaining = iter(tensors)
    copies = torch_pytree.tree_map_only(Tensor, lambda _: next(remaining), arguments)
    pairs = list(zip(_nodes(arguments), _nodes(copies), strict=True))
    originals = {id(new): old for old, new in pairs}
    before = [_ids(copy) for _, copy in pairs]
    result = f(*copies[0], **copies[1])
    for (original, copy), ids in zip(pairs, before, strict=True):
        if copy is original or _ids(copy) == ids:
            continue
        if isinstance(copy, dict):
            original.clear()
            original.update({key: originals.get(id(x), x) for key, x in copy.items()})
        elif isinstance(copy, list):
            original[:] = [originals.get(id(x), x) for x in copy]
        else:
            raise ValueError(
                f"remat: the function changed an argument of type {type(copy).__name__}, of "
                "which it gets a copy. Return the new value instead."
            )
    return result


def _children(tree: Any) -> list[Any]:
    if isinstance(tree, Tensor) or torch_pytree.tree_is_leaf(tree):
        return []
    return torch_pytree.tree_leaves(tree, lambda x: x is not tree)


def _nodes(tree: Any) -> Iterator[Any]:
    yield tree
    for child in _children(tree):
        yield from _nodes(child)


def _ids(tree: Any) -> list[Any]:
    keys = list(tree) if isinstance(tree, dict) else None
    return [keys, *map(id, _children(tree))]


def entrances(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors, each differentiated one behind a node that marks where the graph begins."""
    return [t.view_as(t) if is_tracked(t) else t for t in tensors]


class Graph:
    """What is known of the autograd graph from `inputs` to `results`. It does not keep it alive.

    Attributes:
        used: for each input, whether a gradient reaches it.
        closed: whether gradients reach nothing but the inputs.
    """

    def __init__(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        starts = [nodes_of([t]) for t in inputs]
        border = nodes_of(inputs)
        graph = graph_behind(all_levels(results), border.__contains__)
        self.used = [not graph.border.isdisjoint(start) for start in starts]
        self.closed = not graph.leaks
        mark = _Mark()
        self._mark = weakref.ref(mark)
        if self.closed:
            for node in graph.inner if results else border:
                node.metadata["fp8fn"] = mark

    def warn_if_kept(self) -> None:
        """Call it once the results have been let go, if they can be."""
        if not self.closed:
            warnings.warn(
                "remat: the function closes over a tensor that is differentiated, so its "
                "activations are kept. Pass that tensor as an argument.",
                stacklevel=5,
            )
        elif self._mark() is not None:
            warnings.warn(
                "remat: a differentiated tensor leaves the function other than in a pytree of "
                "results, so the activations that lead to it are kept. Return it in a tuple or a "
                "dict, or detach it if it needs no gradient.",
                stacklevel=5,
            )


class _Mark:
    """Lives as long as any node that carries it."""
