"""Running a function on each rank's pieces, with the gradient of the whole computation.

For each mesh axis of n ranks, three rules give that gradient:

- An input that is replicated along the axis is the identity forward, and `psum` backward.
- In the body, each collective's backward is its transpose.
- An output that is replicated along the axis is the identity forward, and divided by n backward.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.enclosing import enclosing
from fp8fn._autodiff.functions import PerExample
from fp8fn._autodiff.graph import all_levels, graph_behind, nodes_of
from fp8fn._internals import in_graph, is_tracked
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, axes_of
from fp8fn.parallel._sharding import agreement
from fp8fn.parallel._sharding.specs import match, omitted

Omitted = Sequence[tuple[Axis, ...]]

# Gradients are copied into a bucket, so its size is a cost in memory.
_BUCKET_BYTES = 2**27


def shard_map(
    f: Callable[..., Any], mesh: DeviceMesh, in_specs: Any, out_specs: Any, *, check: bool = False
) -> Callable[..., Any]:
    """`f` as a function from this rank's pieces to this rank's pieces, to differentiate outside.

    `in_specs` has a spec or a tree of specs for each argument, and `out_specs` one for the result.
    Gradients are this rank's pieces of the ones that a single process would get. Those of
    replicated inputs are summed in buckets. Every tensor that is differentiated must be an
    argument; one that `f` closes over is refused.

    With `check`, ranks compare the structure of arguments and results, and the values of whatever
    is declared replicated. That is slow, and meant for tests.
    """
    axes = axes_of("shard_map", mesh)
    names = [name for name, _, _, _ in axes]

    def mapped(*args: Any, **kwargs: Any) -> Any:
        if kwargs or isinstance(in_specs, dict):
            raise TypeError(
                "shard_map: arguments go by position, and in_specs is one spec for all or a tuple "
                "with an entry for each, as in (specs,)."
            )
        outer = enclosing.axes
        if any(name in outer for name in names):
            raise ValueError(f"shard_map: called inside another one over {outer}.")
        if isinstance(in_specs, (tuple, list)) and len(in_specs) != len(args):
            raise ValueError(
                f"shard_map: in_specs has {len(in_specs)} entries, but the call has {len(args)} "
                "arguments."
            )
        entered, args = cross("args", args, in_specs, _enter)
        # After a graph break inside `try`, Dynamo leaves the rest of this frame to Python. So
        # `_leave` always sees the autograd graph from end to end.
        try:
            enclosing.axes = (*outer, *names)
            result = f(*args)
        finally:
            enclosing.axes = outer
        leave = cross if torch.compiler.is_compiling() else torch.compiler.disable(cross)
        return leave("result", result, out_specs, _leave, entered[-1])[1]

    def cross(name: str, tree: Any, specs: Any, rule: Any, *token: Tensor) -> Any:
        leaves, rebuild = match("shard_map", name, tree, specs, axes)
        tensors = [leaf.tensor for leaf in leaves]
        if check:
            tensors = agreement.checked(name, leaves, axes, mesh.device_type)
        tensors = rule(tensors, [omitted(leaf.layout, axes) for leaf in leaves], *token)
        return tensors, rebuild(tensors)

    return mapped if torch.compiler.is_compiling() else functools.wraps(f, updated=())(mapped)


def _replace(tensors: Sequence[Tensor], at: Sequence[int], new: Sequence[Tensor]) -> list[Tensor]:
    changed = dict(zip(at, new, strict=True))
    return [changed.get(index, x) for index, x in enumerate(tensors)]


@in_graph
def _enter(tensors: Sequence[Tensor], axes: Omitted) -> list[Tensor]:
    """The inputs of the body, and then a token for `_leave`."""
    at = [index for index, x in enumerate(tensors) if is_tracked(x)]
    if not at:
        return [*tensors, torch.zeros(())]
    *entered, token = _Enter.apply(_Axes([axes[i] for i in at]), *(tensors[i] for i in at))
    return [*_replace(tensors, at, entered), token]


@in_graph
def _leave(tensors: Sequence[Tensor], axes: Omitted, token: Tensor) -> list[Tensor]:
    at = [index for index, x in enumerate(tensors) if is_tracked(x)]
    if not at:
        return list(tensors)
    if graph_behind(all_levels(tensors), nodes_of([token]).__contains__).leaks:
        raise ValueError(
            "shard_map: the function closes over a tensor that is differentiated, whose gradient "
            "would not be summed over the mesh. Pass it as an argument with a spec, or detach it."
        )
    copies = [math.prod(size for _, size, _, _ in axes[i]) for i in at]
    return _replace(tensors, at, _Leave.apply(_Axes(copies), token, *(tensors[i] for i in at)))


class _Axes:
    """Something for each tensor, in a box that torch.func does not look into."""

    def __init__(self, each: Sequence[Any]) -> None:
        self.each = each


class _Enter(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(axes: _Axes, *tensors: Tensor) -> tuple[Tensor, ...]:
        return *(x.detach() for x in tensors), tensors[0].new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.axes = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *_SumInBuckets.apply(ctx.axes, *grads[:-1])


class _Leave(torch.autograd.Function):
    """The token makes a rank join the sums even if its result used no input."""

    generate_vmap_rule = True

    @staticmethod
    def forward(copies: _Axes, token: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.copies = inputs[0].each
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        shares = (
            g if g is None or n == 1 else g / n for g, n in zip(grads, ctx.copies, strict=True)
        )
        return None, torch.zeros_like(ctx.saved_tensors[0]), *shares


class _SumInBuckets(PerExample):
    @staticmethod
    def forward(axes: _Axes, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = list(tensors)
        for axis in sorted({axis for each in axes.each for axis in each}):
            for bucket in _buckets(results, [axis in each for each in axes.each]):
                flat = torch.cat([results[i].reshape(-1) for i in bucket])
                parts = wire.reduce(flat, axis).split([results[i].numel() for i in bucket])
                for i, part in zip(bucket, parts, strict=True):
                    results[i] = part.view(results[i].shape)
        return tuple(x.detach() for x in results)

    setup_context = _Enter.setup_context

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError("shard_map has no second derivatives.")


def _buckets(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[list[int]]:
    """The indices of the wanted tensors, in groups of one dtype and of bounded size."""
    buckets: list[list[int]] = []
    open_buckets: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, x in enumerate(tensors):
        if wanted[index]:
            bucket, used = open_buckets.get(x.dtype, ([], 0))
            if not bucket or used + x.numel() * x.itemsize > _BUCKET_BYTES:
                bucket, used = [], 0
                buckets.append(bucket)
            bucket.append(index)
            open_buckets[x.dtype] = bucket, used + x.numel() * x.itemsize
    return buckets
