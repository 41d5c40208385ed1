"""The autograd behind `remat`, for functions of a list of tensors.

`torch.utils.checkpoint` rests on saved-tensor hooks, which `torch.func.grad` refuses. Here the
function's results are detached, which frees its residuals. A Function then ties them to the
arguments, and its backward runs the function again.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.functions import seal
from fp8fn._autodiff.graph import all_levels, graph_behind, nodes_of
from fp8fn._autodiff.replay import Replay
from fp8fn._internals import is_tracked, is_transformed, version
from fp8fn._tree import partition
from fp8fn.kernels.ops import after

Run = Callable[[list[Tensor]], Any]


def run_eagerly(
    first: Run, again: Run, tensors: list[Tensor], generators: list[torch.Generator]
) -> Any:
    """`first(tensors)`, with the gradient of `again(tensors)`, which runs in backward.

    The first run builds an ordinary graph. So a tensor that comes in or leaves by another way, as
    an attribute or through a hook, has the right gradient, and keeps what it needs of that graph.
    """
    recomputation = _Recomputation(again, Replay(tensors, generators), traced=False)
    inputs = [x.view_as(x) if is_tracked(x) else x for x in tensors]  # the graph's border
    results, rebuild = partition(_unchanged(tensors, first, inputs))
    graph = graph_behind(all_levels(results), nodes_of(inputs).__contains__)
    if graph.leaks:
        warnings.warn(
            "remat: the function closes over a tensor that is differentiated, so its "
            "activations are kept. Pass that tensor as an argument.",
            stacklevel=6,
        )
        return rebuild(results)
    # This lives as long as the graph, which should end here.
    marked = graph.inner if any(map(_is_float, results)) else nodes_of(inputs)
    mark = weakref.ref(_Mark(marked))
    if graph.border:
        # An unused argument gets no gradient, rather than zeros.
        unused = [is_tracked(x) and graph.border.isdisjoint(nodes_of([x])) for x in inputs]
        tensors = [x.detach() if idle else x for x, idle in zip(tensors, unused, strict=True)]
        results = recomputation.tie(results, tensors)
    del inputs, graph, marked
    if mark() is not None:
        warnings.warn(
            "remat: a differentiated tensor leaves the function other than in a pytree of "
            "results, so the activations that lead to it are kept. Return it in a tuple or a "
            "dict, or detach it if it needs no gradient.",
            stacklevel=6,
        )
    return rebuild(results)


def run_traced(run: Run, tensors: list[Tensor]) -> Any:
    """`run_eagerly` for a traced graph, whose only ways in and out are arguments and results."""
    tracked = list(filter(is_tracked, tensors))
    if not tracked:
        return run(tensors)
    replay, before = Replay(tensors, None), [x.clone() for x in tensors]
    with replay.draws:
        results, rebuild = partition(_unchanged(tracked, run, [x.detach() for x in tensors]))
    assert not any(map(is_tracked, results)), "the graph holds a differentiated tensor"
    return rebuild(_Recomputation(run, replay, traced=True).tie(results, before))


def _unchanged(watched: list[Tensor], run: Run, inputs: list[Tensor]) -> Any:
    """`run(inputs)`, which must not write to the `watched` tensors."""
    versions = [version(x) for x in watched]
    result = run(inputs)
    if [version(x) for x in watched] != versions:
        raise ValueError(
            "remat: the function changed an argument in place, so it cannot be run again. "
            "Clone the argument inside it, or use an operation that is not in place."
        )
    return result


def _is_float(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _detached(x: Tensor, wanted: bool) -> Tensor:
    """A frozen tensor stays the object that it is, since a quantized weight may have attributes."""
    return x.detach() if wanted or any(level.requires_grad for level in all_levels([x])) else x


class _Mark:
    """Lives as long as any of these nodes."""

    def __init__(self, nodes: set[Any]) -> None:
        for node in nodes:
            node.metadata["fp8fn"] = self


class _Recomputation:
    """The gradients of a function, from running it again."""

    def __init__(self, run: Run, replay: Replay, *, traced: bool) -> None:
        self.run, self.replay, self.traced = run, replay, traced
        self.needs_vjp = traced or is_transformed()
        self.tied: list[bool] = []  # with gradients on, a graph's results may have other dtypes

    def tie(self, results: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        """`results`, whose gradients now reach `tensors` by recomputation alone."""
        self.tied = list(map(_is_float, results))
        floats, rebuild = partition(results, _is_float)
        floats = [x.detach() for x in floats]
        return rebuild(_Recompute.apply(self, len(floats), *floats, *tensors) if floats else ())

    @torch.compiler.disable  # Dynamo would compile the pullback apart from its forward
    def gradients(
        self, tensors: list[Tensor], wanted: Sequence[bool], cotangents: Sequence[Tensor | None]
    ) -> Sequence[Tensor]:
        """Run again, and pull the cotangents of the results back to the `wanted` tensors."""
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        if self.traced:  # or the compiler would merge this run with the first, or move it there
            tensors = [after(x, given[0].detach()) if _is_float(x) else x for x in tensors]

        def used_results(*primals: Tensor) -> list[Tensor]:
            remaining = iter(primals)
            inputs = [next(remaining) if w else x for x, w in zip(tensors, wanted, strict=True)]
            if self.traced:  # a graph may update buffers; the compiler drops needless copies
                inputs = [x.clone() for x in inputs]
            with self.replay.again():
                results = compress(partition(self.run(inputs))[0], self.tied)
            return [x for x, c in zip(results, cotangents, strict=True) if c is not None]

        primals = list(compress(tensors, wanted))
        with torch.enable_grad():  # for vjp too, or a fused LSTM leaves out its residuals
            if not (self.needs_vjp or is_transformed()):
                return _by_autograd(used_results, primals, given)
            pullback = torch.func.vjp(used_results, *primals)[1]
        with torch.no_grad():
            return pullback(given, retain_graph=False, create_graph=False)


def _by_autograd(
    f: Callable[..., list[Tensor]], primals: list[Tensor], cotangents: list[Tensor]
) -> Sequence[Tensor]:
    """Unlike `vjp`, ordinary autograd takes compiled code and Functions without `setup_context`."""
    results = f(*(x.requires_grad_().view_as(x) for x in primals))
    live = [x.requires_grad for x in results]
    if not any(live):
        return [torch.zeros_like(x) for x in primals]
    results, cotangents = list(compress(results, live)), list(compress(cotangents, live))
    return torch.autograd.grad(results, primals, cotangents, materialize_grads=True)


class _Recompute(torch.autograd.Function):
    """Takes `count` results and then the function's arguments, and returns the results."""

    generate_vmap_rule = True

    @staticmethod
    def forward(recomputation: _Recomputation, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.recomputation, ctx.count, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[ctx.count :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2 + ctx.count :]
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        grads: Sequence[Tensor] = ()
        if given and any(wanted):
            tensors = [_detached(x, w) for x, w in zip(saved, wanted, strict=True)]
            grads = ctx.recomputation.gradients(tensors, wanted, cotangents)
        remaining = iter(seal(grads, [*saved, *given]))
        grads_in = (next(remaining, None) if needed else None for needed in wanted)
        return None, None, *(None,) * ctx.count, *grads_in
