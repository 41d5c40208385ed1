"""A tensor that only some ranks of an axis hold. On the others, its first dim is empty."""

from typing import NoReturn

from torch import Tensor

from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.linear_maps import linear_map, measure
from fp8fn.parallel._comm.mesh import Axis


def keep(x: Tensor, axis: Axis) -> Tensor:
    """What this rank holds of a tensor that every rank has."""
    return linear_map(x, lambda x: x if axis.holds else x[:0], refuse_gradient)


def spread(where: str, x: Tensor, axis: Axis, rows: int | None, hollow: bool) -> Tensor:
    """The holders' tensor on every rank, or with `hollow` zeros that take no memory."""
    source = axis.holders[0]
    if rows is None:
        x, shapes = measure(x, axis, f"{where}: in compiled code, it needs `like`.")
        rows = shapes[source][0]
    shape = (rows, *x.shape[1:])
    if len(x) != rows * axis.holds:
        raise ValueError(f"{where} has {len(x)} rows here, but should have {rows * axis.holds}.")

    def run(x: Tensor) -> Tensor:
        if hollow:
            return x.new_zeros(()).expand(shape)
        return wire.broadcast(x if axis.holds else x.new_empty(shape), axis, source)

    return linear_map(x, run, refuse_gradient)


def refuse_gradient(*_: object) -> NoReturn:
    raise ValueError(
        "a tensor that only some ranks hold cannot be differentiated through shard_map, shard or "
        "unshard. On the axis 'pp', call model.value_and_grad(params, state, tokens, labels=...)."
    )
