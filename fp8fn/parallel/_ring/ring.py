"""The ring: keys and values go round it in forward, and retrace their way in backward.

Forward keeps only the last message that arrived. Backward starts from that one, and each gradient
follows its keys home. A rank's own keys thus come first in forward and last in backward, so every
transfer has a hop's arithmetic to hide behind.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn.kernels.attention.hop import attend, attend_backward
from fp8fn.kernels.attention.zigzag import Band, Shard
from fp8fn.kernels.cast.fusible import is_traced
from fp8fn.kernels.ops import after
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._ring.message import decode_message, pack


class Hop(NamedTuple):
    """The message of the rank `source`, which is moving on by `steps` ranks as the next arrives."""

    message: Tensor
    source: int
    steps: int
    in_flight: list[Tensor]


@dataclass(frozen=True)
class Ring:
    """What is constant in one call. `kv_shape` is that of the keys stacked on the values."""

    axis: Axis
    length: int
    band: Band
    scale: float | None
    fp8: bool
    kv_shape: Sequence[int]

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

    def operands(
        self, q: Tensor, message: Tensor, documents: Tensor | None, source: int
    ) -> tuple[Tensor, Tensor, Tensor | None, list[int], list[int], float | None]:
        """The arguments that both directions of a hop start with."""
        kv = decode_message(message, list(self.kv_shape), q.dtype) if self.fp8 else message
        where = [self.length, self.axis.size, self.axis.rank, source]
        return q, kv, documents, where, [self.band.before, self.band.after], self.scale


def _forward(
    ring: Ring, wanted: Any, q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None,
    bins: tuple[Tensor, ...],
) -> tuple[Tensor, dict[str, Any]]:  # fmt: skip
    """This rank's output. `bins` are those of the keys and of the values, or empty."""
    own = torch.stack([k, v])
    own, observed = pack(own, bins, ring.shard, documents, ring.axis) if ring.fp8 else (own, [])
    if documents is not None:
        documents = wire.stack(documents, ring.axis).detach()
    hops, out, lse = ring.hops(own, reverse=False), None, None
    del own  # or it would stay after it has been sent
    for message, source, _, in_flight in hops:
        out, lse = attend(*ring.operands(q, message, documents, source), out, lse, in_flight)
    assert out is not None
    out = out.to(q.dtype)
    residuals = {"q": q, "out": out, "lse": lse, "last": message.detach(), "documents": documents}
    return out, residuals | {"observed": observed}


def _backward(
    ring: Ring, wanted: Any, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, last: Tensor,
    documents: Tensor | None, observed: list[Tensor],
) -> tuple[Any, ...]:  # fmt: skip
    observed = [counts.clone() for counts in observed]
    if not any(wanted[:3]):
        return None, None, None, None, observed
    if is_traced(last) and ring.axis.size > 1:  # or the sends would move into forward
        last = after(last, grad)
    grad_q, arrival = None, None
    for message, source, steps, in_flight in ring.hops(last, reverse=True):
        in_flight = in_flight if arrival is None else [*in_flight, arrival.buffer]
        grad_q, grad_kv = attend_backward(
            *ring.operands(q, message, documents, source), out, lse, grad, grad_q, in_flight
        )
        if arrival is not None:
            grad_kv += arrival()
        arrival = ring.start_pass(grad_kv, steps) if steps else None
    assert grad_q is not None
    return *(x.to(q.dtype).detach() for x in (grad_q, *grad_kv)), None, observed


attend_in_ring = custom_vjp(_forward, _backward)
