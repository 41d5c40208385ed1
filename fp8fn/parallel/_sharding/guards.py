"""Refusing gradients that `shard_map` would not make right."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fp8fn._autodiff.replay import is_later_run
from fp8fn._internals import in_graph, is_tracked, levels


def reaches_a_leaf(tensors: Sequence[Tensor], is_border: Callable[[Any], bool]) -> bool:
    """Whether autograd can get from `tensors` to a leaf without passing a border node."""
    nodes: list[Any] = [x.grad_fn for x in tensors if x.requires_grad]
    if None in nodes:
        return True
    seen = {None}
    while nodes:
        node = nodes.pop()
        if node not in seen and not is_border(node):
            seen.add(node)
            if not node.next_functions:
                return True
            nodes += [earlier for earlier, _ in node.next_functions]
    return False


@in_graph
def check_differentiation(tensors: list[Tensor], in_body: bool) -> Tensor:
    """Whatever is differentiated among `tensors` must have come in through `shard_map`."""
    tracked = list(filter(is_tracked, tensors))
    if tracked and not in_body:
        raise ValueError(
            "apply: on a mesh, gradients are right only through shard_map. Differentiate "
            "shard_map(loss_fn, mesh, (model.specs, P(), model.batch_spec), P())."
        )
    # Plain leaves prove nothing: a compiled function's inputs are leaves.
    transformed = [x for x in tracked if len(levels(x)) > 1]
    if not is_later_run() and reaches_a_leaf(transformed, lambda n: "_Enter" in n.name()):
        raise ValueError(
            "apply: a differentiated tensor did not come in through shard_map. Pass it as an "
            "argument, and differentiate shard_map(loss_fn, ...) from outside, not within its body."
        )
    return tensors[0].detach()
