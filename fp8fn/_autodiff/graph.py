"""Walking an autograd graph from its results."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from fp8fn._internals import levels

Node = Any  # of the autograd graph


class Graph(NamedTuple):
    """The nodes that backward would visit. Holding it keeps their residuals alive.

    Attributes:
        inner: the nodes on this side of the border.
        border: the nodes of the border that a gradient reaches.
        leaks: whether a gradient gets round the border, to a leaf that requires one.
    """

    inner: set[Node]
    border: set[Node]
    leaks: bool


def graph_behind(
    tensors: Iterable[Tensor], is_border: Callable[[Node], bool] = lambda node: False
) -> Graph:
    """The graph that leads to `tensors`, as far back as the border."""
    stack = [x.grad_fn for x in tensors if x.requires_grad]
    inner, border, leaks = set(), set(), None in stack
    while stack:
        node: Node = stack.pop()
        if node is None or node in inner:
            continue
        if is_border(node):
            border.add(node)
            continue
        inner.add(node)
        stack += [earlier for earlier, _ in node.next_functions]
        leaks = leaks or (hasattr(node, "variable") and node.variable.requires_grad)
    return Graph(inner, border, leaks)


def all_levels(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors as each function transform sees them. Each transform has a graph of its own."""
    return [level for x in tensors for level in levels(x)]


def nodes_of(tensors: Iterable[Tensor]) -> set[Node]:
    """The nodes that made `tensors`, in the graphs of all transforms."""
    return {level.grad_fn for level in all_levels(tensors)} - {None}
