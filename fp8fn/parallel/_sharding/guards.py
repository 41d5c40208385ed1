"""Refusing gradients that `shard_map` would not make right."""

from torch import Tensor

from fp8fn._autodiff.enclosing import is_recomputing
from fp8fn._autodiff.graph import graph_behind
from fp8fn._internals import in_graph, is_tracked, levels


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
    if not is_recomputing() and graph_behind(transformed, lambda n: "_Enter" in n.name()).leaks:
        raise ValueError(
            "apply: a differentiated tensor did not come in through shard_map. Pass it as an "
            "argument, and differentiate shard_map(loss_fn, ...) from outside, not within its body."
        )
    return tensors[0].detach()
