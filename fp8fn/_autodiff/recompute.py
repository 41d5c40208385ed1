"""The autograd behind `remat`.

`torch.utils.checkpoint` rests on saved-tensor hooks, which `torch.func.grad` refuses. Here the
function's results are detached, which frees what it saved. A Function then ties them to the
arguments, and its backward runs the function again under `vjp`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.closures import Surroundings
from fp8fn._autodiff.first_run import Graph, call_with, entrances
from fp8fn._autodiff.functions import seal
from fp8fn._autodiff.replay import Replay
from fp8fn._internals import is_tracked, torch_pytree, version
from fp8fn.kernels.ops import after


class _Region:
    """A call as a function from its tensor arguments to its floating-point results."""

    def __init__(
        self, f: Callable[..., Any], args: Any, kwargs: Any, around: Surroundings | None
    ) -> None:
        leaves, self.structure = torch_pytree.tree_flatten((args, kwargs))
        self.f, self.compiled = f, around is None
        self.replay = Replay(leaves, around)
        self.constants = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        # Which tensors among the results had a gradient. A graph's intermediates are results too,
        # and with gradients on, one that is kept for backward may have another dtype.
        self.tied: list[bool] = []

    def call(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [
            self.constants[i] if i in self.constants else next(remaining)
            for i in range(len(tensors) + len(self.constants))
        ]
        args, kwargs = torch_pytree.tree_unflatten(leaves, self.structure)
        return self.f(*args, **kwargs)

    @torch.compiler.disable  # Dynamo would compile the pullback apart from its forward
    def gradients(
        self, tensors: Sequence[Tensor], wanted: Sequence[bool], cotangents: Sequence[Tensor | None]
    ) -> Sequence[Tensor]:
        """Run again, and pull the cotangents of the results back to the `wanted` tensors."""
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        if self.compiled:  # or the compiler would merge this run with the first, or move it there
            tensors = [after(t, given[0].detach()) if _is_float(t) else t for t in tensors]

        def used_results(*primals: Tensor) -> list[Tensor]:
            remaining = iter(primals)
            merged = [next(remaining) if w else t for t, w in zip(tensors, wanted, strict=True)]
            if self.compiled:  # a graph may update buffers; the compiler drops needless copies
                merged = [t.clone() for t in merged]
            with self.replay.later_run():
                results = list(itertools.compress(_tensors(self.call(merged)), self.tied))
            return [r for r, c in zip(results, cotangents, strict=True) if c is not None]

        with torch.enable_grad():  # or a fused LSTM leaves out what its backward needs
            pullback = torch.func.vjp(used_results, *itertools.compress(tensors, wanted))[1]
        with torch.no_grad():
            return pullback(given, retain_graph=False, create_graph=False)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch_pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def run_region(f: Callable[..., Any], args: Any, kwargs: Any, around: Surroundings) -> Any:
    """`f(*args, **kwargs)`, recomputed in backward in the same surroundings."""
    tensors = _tensors((args, kwargs))
    region = _Region(f, args, kwargs, around)
    versions = [version(t) for t in tensors]
    inputs = entrances(tensors)
    leaves, structure = torch_pytree.tree_flatten(call_with(f, (args, kwargs), inputs))
    _check_unchanged(tensors, versions)
    graph = Graph(inputs, list(filter(_is_float, leaves)))
    del inputs
    if graph.closed and any(graph.used):
        # An unused argument gets no gradient, rather than zeros.
        tensors = [t if used else t.detach() for t, used in zip(tensors, graph.used, strict=True)]
        leaves = _tie(region, leaves, tensors)
    graph.warn_if_kept()
    return torch_pytree.tree_unflatten(leaves, structure)


def run_graph(graph: Callable[..., Any], *args: Any) -> Any:
    """`run_region` for a traced graph, whose only ways in and out are its arguments and results."""
    tensors = _tensors(args)
    tracked = list(filter(is_tracked, tensors))
    if not tracked:
        return graph(*args)
    region = _Region(graph, args, {}, None)
    versions = [version(t) for t in tracked]
    before = [t.clone() for t in tensors]
    with region.replay.first_run():
        leaves, structure = torch_pytree.tree_flatten(region.call([t.detach() for t in tensors]))
    _check_unchanged(tracked, versions)
    assert not any(map(is_tracked, _tensors(leaves))), "the graph holds a differentiated tensor"
    return torch_pytree.tree_unflatten(_tie(region, leaves, before), structure)


def _check_unchanged(tensors: Sequence[Tensor], versions: list[int | None]) -> None:
    if [version(t) for t in tensors] != versions:
        raise ValueError(
            "remat: the function changed an argument in place, so it cannot be run again. "
            "Clone the argument inside it, or use an operation that is not in place."
        )


def _tie(region: _Region, leaves: list[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """The leaves of a result, whose gradients now reach `tensors` by recomputation alone."""
    region.tied = [_is_float(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    results = [leaf.detach() for leaf in leaves if _is_float(leaf)]
    tied = iter(_Recompute.apply(region, len(results), *results, *tensors) if results else ())
    return [next(tied) if _is_float(leaf) else leaf for leaf in leaves]


class _Recompute(torch.autograd.Function):
    """Takes a region's results and then its arguments, and returns the results."""

    generate_vmap_rule = True

    @staticmethod
    def forward(region: _Region, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.region, ctx.count, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[ctx.count :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2 + ctx.count :]
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        grads: Sequence[Tensor] = ()
        if given and any(wanted):
            grads = ctx.region.gradients([t.detach() for t in saved], wanted, cotangents)
        remaining = iter(seal(grads, [*saved, *given]))
        grads_in = (next(remaining, None) if needed else None for needed in wanted)
        return None, None, *(None,) * ctx.count, *grads_in
