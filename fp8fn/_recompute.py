"""The autograd behind `remat`.

`torch.utils.checkpoint` rests on saved-tensor hooks, which `torch.func.grad` refuses. Here the
function runs on detached arguments, so that it saves nothing. A Function then ties its results to
the real arguments, and its backward runs it again under `vjp`.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._autograd import after, seal
from fp8fn._internals import is_tracked, torch_pytree, version
from fp8fn._replay import Replay


class _Region:
    """A call as a function from its tensor arguments to its floating-point results."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any, compiled: bool) -> None:
        leaves, self.structure = torch_pytree.tree_flatten((args, kwargs))
        self.f, self.compiled = f, compiled
        self.replay = Replay(leaves, compiled=compiled)
        self.constants = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}

    def call(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [
            self.constants[i] if i in self.constants else next(remaining)
            for i in range(len(tensors) + len(self.constants))
        ]
        args, kwargs = torch_pytree.tree_unflatten(leaves, self.structure)
        return self.f(*args, **kwargs)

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
                results = [result for result in _tensors(self.call(merged)) if _is_float(result)]
            return [r for r, c in zip(results, cotangents, strict=True) if c is not None]

        with torch.no_grad():
            pullback = torch.func.vjp(used_results, *itertools.compress(tensors, wanted))[1]
            return pullback(given, retain_graph=False, create_graph=False)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch_pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def run_region(f: Callable[..., Any], args: Any, kwargs: Any, *, compiled: bool) -> Any:
    """`f(*args, **kwargs)`, recomputed in backward. With `compiled`, `f` is a traced graph."""
    tensors = _tensors((args, kwargs))
    if not any(map(is_tracked, tensors)) and compiled:
        return f(*args, **kwargs)
    region = _Region(f, args, kwargs, compiled)
    versions = [version(t) for t in tensors]
    before = [t.clone() for t in tensors] if compiled else tensors
    with region.replay.first_run():
        leaves, structure = torch_pytree.tree_flatten(region.call([t.detach() for t in tensors]))
    changed = [version(t) != v for t, v in zip(tensors, versions, strict=True)]
    if any(c and (is_tracked(t) or not compiled) for t, c in zip(tensors, changed, strict=True)):
        raise ValueError(
            "remat: the function changed an argument in place, so it cannot be run again. "
            "Clone the argument inside it, or use an operation that is not in place."
        )
    results = [leaf for leaf in leaves if _is_float(leaf)]
    if any(map(is_tracked, results)):
        warnings.warn(
            "remat: the function closes over a tensor that is differentiated, so the activations "
            "that lead to it are kept. Pass that tensor as an argument.",
            stacklevel=4,
        )
    if not results or not any(map(is_tracked, tensors)):
        return torch_pytree.tree_unflatten(leaves, structure)
    tied = iter(_Recompute.apply(region, len(results), *results, *before))
    leaves = [next(tied) if _is_float(leaf) else leaf for leaf in leaves]
    return torch_pytree.tree_unflatten(leaves, structure)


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
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        closed_over, wanted = needs[: ctx.count], needs[ctx.count :]
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        grads: Sequence[Tensor] = ()
        if given and any(wanted):
            grads = ctx.region.gradients([t.detach() for t in saved], wanted, cotangents)
        remaining = iter(seal(grads, [*saved, *given]))
        return (
            None,
            None,
            *(c if needed else None for c, needed in zip(cotangents, closed_over, strict=True)),
            *(next(remaining, None) if needed else None for needed in wanted),
        )
