"""The loss and the gradient norm of the whole computation, from each rank's shards."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._floats import floats
from fp8fn._internals import in_graph
from fp8fn._layers.cross_entropy import IGNORED
from fp8fn.kernels.formats import wide
from fp8fn.kernels.sums import euclidean_norm
from fp8fn.parallel._comm.collectives import sum_over
from fp8fn.parallel._comm.linear_maps import find_sharding, reduce
from fp8fn.parallel._comm.mesh import ALONE, Axis, axes_of, axis_of
from fp8fn.parallel._sharding.specs import match, only_for, replicas_of


def global_norm(grads: Any, specs: Any, mesh: DeviceMesh) -> Tensor:
    """The Euclidean norm of the whole gradients, on every rank. Replicas count once.

    A dict of `specs` may also name parameters that have no gradient, such as frozen ones.
    """
    floats("global_norm", {"grads": grads})
    axes = axes_of("global_norm", mesh)
    groups: dict[int, list[Tensor]] = {}
    for leaf in match("global_norm", "grads", grads, only_for(grads, specs), axes)[0]:
        copies = math.prod([axis.size for axis in replicas_of(leaf.layout, axes)])
        groups.setdefault(copies, []).append(leaf.tensor)
    squares = [euclidean_norm(group).square() / copies for copies, group in groups.items()]
    return sum_over(torch.stack(squares).sum(), axes).sqrt() if squares else torch.zeros(())


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    tokens: DeviceMesh | None = None,
    vocabulary: DeviceMesh | None = None,
    size: int | None = None,
    ignore_index: int = IGNORED,
) -> Tensor:
    """The mean cross-entropy over the labels of all ranks, or zero if there are none.

    `logits` is [..., classes] and `labels` [...]. `tokens` is the axis or the mesh over which they
    are sharded, and `vocabulary` the axis that shards the classes, with `size` as for `all_gather`.
    The logits are never gathered. Use it in the body of `shard_map`.
    """
    token_axes = [] if tokens is None else axes_of("cross_entropy", tokens)
    axis = ALONE if vocabulary is None else axis_of("cross_entropy", vocabulary)
    return mean_cross_entropy(logits, labels, token_axes, axis, size, ignore_index)


@in_graph
def mean_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    tokens: Sequence[Axis],
    vocabulary: Axis,
    size: int | None,
    ignore_index: int,
) -> Tensor:
    if logits.shape[:-1] != labels.shape or labels.is_floating_point():
        raise ValueError(
            f"cross_entropy: logits are {list(logits.shape)}, so labels must be integers of shape "
            f"{list(logits.shape[:-1])}, not {labels.dtype} {list(labels.shape)}."
        )
    logits = logits.to(wide(logits.dtype))
    labels = labels.long()
    counted = labels != ignore_index
    if vocabulary.size == 1:
        total = torch.nn.functional.cross_entropy(
            logits.reshape(labels.numel(), logits.shape[-1]),
            labels.flatten(),
            ignore_index=ignore_index,
            reduction="sum",
        )
    else:
        losses = _sharded_losses(logits, labels.where(counted, 0), vocabulary, size)
        total = losses.where(counted, 0).sum()
    # fp64 counts any number of tokens exactly.
    both = sum_over(torch.stack([total.double(), counted.sum().double()]), tokens)
    return (both[0] / both[1].detach().clamp_min(1)).to(logits.dtype)


def _sharded_losses(logits: Tensor, labels: Tensor, axis: Axis, size: int | None) -> Tensor:
    logits, vocab = find_sharding("cross_entropy", logits, axis, -1, size)
    if vocab.chunk * (axis.size - 1) >= vocab.size:
        raise ValueError(
            f"cross_entropy: {vocab.size} classes leave some of {axis.size} ranks none."
        )
    index, mine = local_index(labels, vocab.start, vocab.length, vocab.size)
    top = reduce(logits.detach().amax(-1, keepdim=True), axis, "max")
    target = (logits.gather(-1, index.unsqueeze(-1)) - top).squeeze(-1).where(mine, 0)
    total, target = reduce(torch.stack([(logits - top).exp().sum(-1), target]), axis)
    return total.log() - target


def local_index(ids: Tensor, start: int, length: int, size: int) -> tuple[Tensor, Tensor]:
    """Each id's index into this rank's shard of a table, and whether it is there.

    An id that no rank has stays out of range, so that looking it up raises.
    """
    mine = (ids >= start) & (ids < start + length)
    return torch.where(mine, ids - start, torch.where((ids < 0) | (ids >= size), length, 0)), mine
