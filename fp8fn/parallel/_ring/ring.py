"""The ring: keys and values go round it in forward, and retrace their way in backward.

Forward keeps only the last message that arrived. Backward starts from that one, and each gradient
follows its keys home. A rank's own keys thus come first in forward and last in backward, so every
transfer has a hop's arithmetic to hide behind.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn.kernels.attention.hop import apart, attend, attend_backward, joined
from fp8fn.kernels.attention.sinks import sinks_gradient, with_sinks
from fp8fn.kernels.attention.zigzag import Band, Shard
from fp8fn.kernels.cast.fusible import is_traced
from fp8fn.kernels.ops import after
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._ring.message import decode_message, pack

Ids = tuple[Tensor | None, Tensor | None]  # those of the queries and of the keys, as in a `Mask`


class Hop(NamedTuple):
    """The message of the rank `source`, which is moving on by `steps` ranks as the next arrives."""

    message: Tensor
    source: int
    steps: int
    in_flight: list[Tensor]


@dataclass(frozen=True)
class Ring:
    """What is constant in one call."""

    axis: Axis
    length: int
    band: Band
    scale: float | None
    softcap: float | None
    fp8: bool
    k_shape: Sequence[int]
    v_shape: Sequence[int]

    @property
    def shard(self) -> Shard:
        return Shard(self.length, self.axis.size, self.axis.rank)

    def start_pass(self, x: Tensor, steps: int) -> wire.Transfer:
        """Move every rank's `x` by `steps` ranks. That is 1 or -1, unless a window skips hops."""
        rank, size = self.axis.rank, self.axis.size
        return wire.start_send(x, self.axis, (rank + steps) % size, (rank - steps) % size, x.shape)

    def hops(self, message: Tensor, *, reverse: bool) -> Iterator[Hop]:
        """Each message in turn. The next one is in flight while the caller works on it."""
        distances = self.band.distances(self.shard)[:: -1 if reverse else 1]
        for here, following in zip(distances, [*distances[1:], distances[-1]], strict=True):
            steps = following - here
            arrival = self.start_pass(message, steps) if steps else None
            source = (self.axis.rank - here) % self.axis.size
            yield Hop(message, source, steps, [] if arrival is None else [arrival.buffer])
            if arrival is not None:
                message = arrival()

    def operands(self, q: Tensor, message: Tensor, ids: Ids, source: int) -> tuple[Any, ...]:
        """The arguments that both directions of a hop start with."""
        if self.fp8:
            rows, dims = math.prod(self.k_shape[:3]), (self.k_shape[3], self.v_shape[3])
            message = decode_message(message, rows, *dims, q.dtype)
        k, v = apart(message, self.k_shape, self.v_shape)
        where = [self.length, self.axis.size, self.axis.rank, source]
        return q, k, v, *ids, where, [self.band.before, self.band.after], self.scale, self.softcap


def _forward(
    ring: Ring, wanted: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ids: Ids,
    bins: tuple[Tensor, ...],
) -> tuple[Tensor, dict[str, Any]]:  # fmt: skip
    """This rank's output. `bins` are those of the keys and of the values, or empty."""
    shard, axis = ring.shard, ring.axis
    own, observed = pack(k, v, bins, shard, ids[1], axis) if ring.fp8 else (joined(k, v), [])
    if ids[1] is not None:
        ids = ids[0], wire.stack(ids[1], axis).detach()
    hops, out, lse = ring.hops(own, reverse=False), None, None
    del own  # or it would stay after it has been sent
    for message, source, _, in_flight in hops:
        out, lse = attend(*ring.operands(q, message, ids, source), out, lse, in_flight)  # type: ignore[call-arg]
    assert out is not None
    assert lse is not None
    if sinks is not None:
        out, lse = with_sinks(out, lse, sinks)
    out = out.to(q.dtype)
    residuals = {"q": q, "out": out, "lse": lse, "last": message.detach(), "ids": ids}
    return out, residuals | {"sinks": sinks, "observed": observed}


def _backward(
    ring: Ring, wanted: Any, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, last: Tensor,
    ids: Ids, sinks: Tensor | None, observed: list[Tensor],
) -> tuple[Any, ...]:  # fmt: skip
    observed = [counts.clone() for counts in observed]
    grad_sinks = sinks_gradient(out, lse, sinks, grad) if sinks is not None and wanted[3] else None
    if not any(wanted[:3]):
        return None, None, None, grad_sinks, None, observed
    if is_traced(last) and ring.axis.size > 1:  # or the sends would move into forward
        last = after(last, grad)
    grad_q, arrival = None, None
    for message, source, steps, in_flight in ring.hops(last, reverse=True):
        in_flight = in_flight if arrival is None else [*in_flight, arrival.buffer]
        grad_q, grad_kv = attend_backward(  # type: ignore[call-arg]
            *ring.operands(q, message, ids, source), out, lse, grad, grad_q, in_flight
        )
        if arrival is not None:
            grad_kv += arrival()
        arrival = ring.start_pass(grad_kv, steps) if steps else None
    assert grad_q is not None
    grads = grad_q, *apart(grad_kv, ring.k_shape, ring.v_shape)
    return *(x.to(q.dtype).detach() for x in grads), grad_sinks, None, observed


attend_in_ring = custom_vjp(_forward, _backward)
