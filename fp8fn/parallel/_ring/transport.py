"""How a parallelized model moves tokens along the axis "cp", in the body of `shard_map`."""

import functools

from torch import Tensor

from fp8fn._internals import in_graph
from fp8fn._model.huggingface.context_parallel import Transport
from fp8fn.kernels.attention.zigzag import Shard
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._ring.attention import attend_sharded
from fp8fn.parallel._ring.sequence import take, unshard_sequence


def transport(axis: Axis, fp8: bool) -> Transport:
    ring = functools.partial(attend_sharded, bins=(), axis=axis, fp8=fp8)
    return Transport(functools.partial(_shard, axis), functools.partial(_gather, axis), ring)


@in_graph
def _shard(axis: Axis, x: Tensor, dim: int, length: int) -> Tensor:
    """The last token is repeated as padding, since a model may divide by a row of zeros."""
    positions = Shard(length, axis.size, axis.rank).positions(x.device)
    return take(x, dim % x.ndim, positions.clamp_max(length - 1))


def _gather(axis: Axis, x: Tensor, dim: int, length: int) -> Tensor:
    return unshard_sequence(x, axis, length, dim=dim)
