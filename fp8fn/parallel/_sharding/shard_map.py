"""Running a function on each rank's shards, with the gradient of the whole computation.

For each mesh axis of n ranks, three rules give that gradient:

- An input that is replicated along the axis is the identity forward, and `psum` backward.
- In the body, each collective's backward is its transpose.
- An output that is replicated along the axis is the identity forward, and divided by n backward.
"""

from __future__ import annotations  # Dynamo cannot evaluate those of inner functions

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.enclosing import enclosing, is_recomputing
from fp8fn._autodiff.functions import PerExample
from fp8fn._autodiff.graph import all_levels, graph_behind, nodes_of
from fp8fn._internals import in_graph, is_tracked, levels
from fp8fn._tree import Rebuild
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, axes_of
from fp8fn.parallel._sharding import agreement, holders
from fp8fn.parallel._sharding.specs import holding_axis, match, replicated_axes

Replicas = Sequence[tuple[Axis, ...]]  # for each tensor, the axes along which it is replicated

# Gradients are copied into a bucket, so its size is a cost in memory.
_BUCKET_BYTES = 2**27


def shard_map(
    f: Callable[..., Any], mesh: DeviceMesh, in_specs: Any, out_specs: Any, *, check: bool = False
) -> Callable[..., Any]:
    """`f` as a function from this rank's shards to this rank's shards, to differentiate outside.

    `in_specs` has a spec or a tree of specs for each argument, and `out_specs` one for the result.
    Gradients are this rank's shards of the ones that a single process would get. Those of
    replicated inputs are summed in buckets. Every tensor that is differentiated must be an
    argument; one that `f` closes over is refused.

    With `check`, ranks compare the structure of arguments and results, and the values of whatever
    is declared replicated. That is slow, and meant for tests.
    """
    axes = axes_of("shard_map", mesh)
    names = [axis.name for axis in axes]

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
        tensors, replicas, rebuild = flatten("args", args, in_specs)
        *tensors, token = _enter(tensors, replicas)
        args = rebuild(tensors)
        # After a graph break inside `try`, Dynamo leaves the rest of this frame to Python. So
        # `_leave` always sees the autograd graph from end to end.
        try:
            enclosing.axes = (*outer, *names)
            result = f(*args)
        finally:
            enclosing.axes = outer
        finish = leave if torch.compiler.is_compiling() else torch.compiler.disable(leave)
        return finish(result, token)

    def leave(result: Any, token: Tensor) -> Any:
        tensors, replicas, rebuild = flatten("result", result, out_specs)
        return rebuild(_leave(tensors, replicas, token))

    def flatten(name: str, tree: Any, specs: Any) -> tuple[list[Tensor], Replicas, Rebuild]:
        leaves, rebuild = match("shard_map", name, tree, specs, axes)
        tensors = [leaf.tensor for leaf in leaves]
        if any(holding_axis(leaf.layout).holders and is_tracked(leaf.tensor) for leaf in leaves):
            holders.refuse_gradient()
        if check:
            tensors = agreement.checked(name, leaves, axes, mesh.device_type)
        return tensors, [replicated_axes(leaf.layout, axes) for leaf in leaves], rebuild

    return mapped if torch.compiler.is_compiling() else functools.wraps(f, updated=())(mapped)


@in_graph
def check_differentiation(tensors: list[Tensor], in_body: bool) -> None:
    """A model's differentiated `tensors` must have come in through `shard_map`."""
    tracked = list(filter(is_tracked, tensors))
    if tracked and not in_body:
        raise ValueError(
            "apply: on a mesh, gradients are right only through shard_map. Differentiate "
            "shard_map(loss_fn, mesh, (model.specs, P(), model.batch_spec), P())."
        )
    # Plain leaves prove nothing: a compiled function's inputs are leaves.
    transformed = [x for x in tracked if len(levels(x)) > 1 and not is_recomputing()]
    if graph_behind(transformed, lambda node: _Enter.__name__ in node.name()).leaks:
        raise ValueError(
            "apply: a differentiated tensor did not come in through shard_map. Pass it as an "
            "argument, and differentiate shard_map(loss_fn, ...) from outside, not within its body."
        )


@in_graph
def _enter(tensors: Sequence[Tensor], replicas: Replicas) -> list[Tensor]:
    """The inputs of the body, and then a token for `_leave`."""
    at = [i for i, x in enumerate(tensors) if is_tracked(x)]
    if not at:
        return [*tensors, torch.zeros(())]
    total = functools.partial(sum_in_buckets, [replicas[i] for i in at])
    *entered, token = _Enter.apply(total, *(tensors[i] for i in at))
    return [*_replace(tensors, at, entered), token]


@in_graph
def _leave(tensors: Sequence[Tensor], replicas: Replicas, token: Tensor) -> list[Tensor]:
    at = [i for i, x in enumerate(tensors) if is_tracked(x)]
    if not at:
        return list(tensors)
    if graph_behind(all_levels(tensors), nodes_of([token]).__contains__).leaks:
        raise ValueError(
            "shard_map: the function closes over a tensor that is differentiated, whose gradient "
            "would not be summed over the mesh. Pass it as an argument with a spec, or detach it."
        )
    copies = [math.prod(axis.size for axis in replicas[i]) for i in at]

    def divide(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [g if g is None or n == 1 else g / n for g, n in zip(grads, copies, strict=True)]

    return _replace(tensors, at, _Leave.apply(divide, token, *(tensors[i] for i in at)))


def _replace(tensors: Sequence[Tensor], at: Sequence[int], new: Sequence[Tensor]) -> list[Tensor]:
    changed = dict(zip(at, new, strict=True))
    return [changed.get(i, x) for i, x in enumerate(tensors)]


class _Enter(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Callable[..., Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        return *(x.detach() for x in tensors), tensors[0].new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.rule = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *_Communicate.apply(ctx.rule, *grads[:-1])


class _Leave(torch.autograd.Function):
    """The token makes a rank join the sums even if its result used no input."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Callable[..., Any], token: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.rule = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, torch.zeros_like(ctx.saved_tensors[0]), *ctx.rule(grads)


class _Communicate(PerExample):
    """`rule` on plain gradients: a collective runs only in the forward of a Function."""

    @staticmethod
    def forward(rule: Callable[..., Any], *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in rule(grads))

    setup_context = _Enter.setup_context

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError("shard_map has no second derivatives.")


def sum_in_buckets(replicas: Replicas, grads: Sequence[Tensor]) -> list[Tensor]:
    sums = list(grads)
    for axis in sorted({axis for axes in replicas for axis in axes}):
        for bucket in _buckets({i: x for i, x in enumerate(sums) if axis in replicas[i]}):
            flat = wire.reduce(torch.cat([sums[i].reshape(-1) for i in bucket]), axis)
            for i, part in zip(bucket, flat.split([sums[i].numel() for i in bucket]), strict=True):
                sums[i] = part.view(sums[i].shape)
    return sums


def _buckets(tensors: dict[int, Tensor]) -> list[list[int]]:
    """The keys of `tensors`, in groups of one dtype and of bounded size."""
    buckets: list[list[int]] = []
    open_buckets: dict[torch.dtype, tuple[list[int], int]] = {}
    for i, x in tensors.items():
        bucket, used = open_buckets.get(x.dtype, ([], 0))
        if not bucket or used + x.numel() * x.itemsize > _BUCKET_BYTES:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(i)
        open_buckets[x.dtype] = bucket, used + x.numel() * x.itemsize
    return buckets
