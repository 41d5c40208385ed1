"""The chunked loss, with its tokens and its classes sharded."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._internals import in_graph
from fp8fn._layers.cross_entropy import (
    IGNORED,
    Classifier,
    LossOptions,
    checked_head,
    checked_options,
    chunked_loss,
    differentiable,
)
from fp8fn._layers.cross_entropy_chunks import Settings, fake, over_chunks
from fp8fn._quantized import Quantized
from fp8fn._recipe import Recipe
from fp8fn._state import ScaleState
from fp8fn.kernels import ops
from fp8fn.kernels.cast.fusible import is_traced
from fp8fn.kernels.softmax_gradient import Shard
from fp8fn.parallel._comm import linear_maps, wire
from fp8fn.parallel._comm.collectives import sum_over
from fp8fn.parallel._comm.mesh import ALONE, Axis, Sharding, axes_of, axis_of
from fp8fn.parallel._linear.route import MeshRoute


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor | Quantized,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    tokens: DeviceMesh | None = None,
    vocabulary: DeviceMesh | None = None,
    size: int | None = None,
    recipe: str | Recipe = "none",
    state: Mapping[str, ScaleState] | None = None,
    ignore_index: int = IGNORED,
    chunk: int | None = None,
    reduction: str = "mean",
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """`fp8fn.linear_cross_entropy` over the labels of all ranks, for the body of `shard_map`.

    `tokens` is the axis or the mesh over which `x` and `labels` are sharded. `vocabulary` is the
    axis that shards the rows of `weight` and `bias`, with `size` as for `all_gather`. Its ranks
    have the same tokens, and exchange three numbers for each.

    The mean and the sum are those of all tokens. Under "none", the result has this rank's.
    """
    where = "linear_cross_entropy"
    layer, labels = checked_head(where, x, weight, labels, bias, recipe, state)
    options = checked_options(where, ignore_index, chunk, reduction, softcap, logit_scale)
    token_axes = [] if tokens is None else axes_of(where, tokens)
    axis = ALONE if vocabulary is None else axis_of(where, vocabulary)
    if axis.size > 1 and axis.group in [one.group for one in token_axes]:
        raise ValueError(
            f"{where}: the axis {axis.name!r} cannot shard both the tokens and the vocabulary. "
            "Gather x and labels over it with all_gather, and leave it out of tokens."
        )
    whole, start, size = _find_classes(layer.whole(), axis, size)
    head = Classifier(x, whole, bias, layer.bins, layer.recipe)
    return sharded_loss(head, labels, options, reduction == "mean", token_axes, axis, start, size)


@in_graph
def _find_classes(weight: Tensor, axis: Axis, size: int | None) -> tuple[Tensor, int, int]:
    """`weight`, to use from here on, its first class, and the number of classes on all ranks."""
    weight, rows = linear_maps.find_sharding("linear_cross_entropy", weight, axis, 0, size)
    return weight, rows.start, rows.size


def sharded_loss(
    head: Classifier,
    labels: Tensor,
    options: LossOptions,
    mean: bool,
    tokens: Sequence[Axis],
    vocabulary: Axis,
    start: int,
    size: int,
) -> Tensor:
    """`linear_cross_entropy` for a head that has, of `size` classes, some from `start` on."""
    count = sum_over((labels != options.ignore_index).sum(), tokens) if mean else None
    if vocabulary.size == 1:
        loss = chunked_loss(head, labels, count, options)
    else:
        loss = _from_all(_loss(head, labels, count, options, vocabulary, start, size), vocabulary)
    return loss if options.per_token else sum_over(loss, tokens)


@in_graph
def _from_all(loss: Tensor, axis: Axis) -> Tensor:
    """Each rank's classes enter every rank's loss, so backward sums the cotangents."""
    return linear_maps.linear_map(loss, torch.clone, lambda grad: linear_maps.reduce(grad, axis))


@ops.operator(fake)
def sharded_cross_entropy(
    x: Tensor,
    weight: Tensor,
    others: Sequence[Tensor | None],
    recipe: str,
    dtype: torch.dtype,
    needed: list[bool],
    ignore_index: int,
    chunk: int,
    logit_scale: float,
    softcap: float | None,
    group: str,
    ranks: int,
    start: int,
    size: int,
    earlier: Tensor | None,
) -> list[Tensor]:
    """`over_chunks` on the ranks of `group`, with one small gather for each chunk."""
    settings = Settings(recipe, dtype, needed, ignore_index, chunk, logit_scale, softcap)
    axis, whole = Axis(size=ranks, group=group), Sharding(ALONE, 0, len(weight))
    route = functools.partial(MeshRoute, stored=whole, tp=axis, style="column", tokens=None)
    shard = Shard(start, size, functools.partial(wire.stack, axis=axis))
    return over_chunks(x, weight, others, settings, route, shard)


def _loop(x: Tensor, *args: Any) -> list[Tensor]:
    """In a compiled graph, the operator lies between two collectives that the compiler can see.

    It keeps those in one order on all ranks, and could otherwise move others past the operator's.
    """
    *first, axis, start, size = args
    run: Any = sharded_cross_entropy
    run = functools.partial(run, x, *first, axis.group, axis.size, start, size)
    if not is_traced(x):
        return run(None)
    cotangent = args[1][-1]  # which keeps backward's collectives out of forward
    before = wire.reduce(ops.after(x.new_zeros(1), x if cotangent is None else cotangent), axis)
    results = run(before)
    behind = wire.reduce(ops.after(before, results[0]), axis)
    used = int(cotangent is not None)  # backward drops the losses
    return [ops.after(r, behind) if i == used else r for i, r in enumerate(results)]


_loss = differentiable(_loop)
