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

from fp8fn._autodiff.functions import Final, PerExample
from fp8fn.kernels.attention.hop import attend, attend_backward
from fp8fn.kernels.attention.zigzag import Band, Share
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
    under_way: list[Tensor]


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
    def share(self) -> Share:
        return Share(self.length, self.axis.size, self.axis.rank)

    def start_pass(self, x: Tensor, steps: int) -> wire.Transfer:
        """Move every rank's `x` by `steps` ranks. That is 1 or -1, unless a window skips hops."""
        rank, size = self.axis.rank, self.axis.size
        return wire.start_send(x, self.axis, (rank + steps) % size, (rank - steps) % size, x.shape)

    def hops(self, message: Tensor, *, reverse: bool) -> Iterator[Hop]:
        """Each message in turn. The next one is under way while the caller works on it."""
        distances = self.band.distances(self.share)[:: -1 if reverse else 1]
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


class RingAttention(PerExample):
    """Returns the output, and then what backward needs."""

    @staticmethod
    def forward(
        ring: Ring, q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, *bins: Tensor
    ) -> Any:
        own = torch.stack([k, v])
        own, observed = pack(own, bins, ring.share, documents, ring.axis) if ring.fp8 else (own, [])
        if documents is not None:
            documents = wire.stack(documents, ring.axis).detach()
        hops, out, lse = ring.hops(own, reverse=False), None, None
        del own  # or it would stay after it has been sent
        for message, source, _, under_way in hops:
            out, lse = attend(*ring.operands(q, message, documents, source), out, lse, under_way)
        assert out is not None
        return out.to(q.dtype), lse, message.detach(), documents, *observed

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.ring = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t in output[1:] if t is not None))
        ctx.save_for_backward(inputs[1], *output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        q, out, lse, message, documents, *observed = ctx.saved_tensors
        grads = None, None, None
        if any(ctx.needs_input_grad[1:4]):
            # Even without a cotangent, since the other ranks wait for this one.
            grad = torch.zeros_like(out) if grad is None else grad
            grads = _RingGradients.apply(ctx.ring, q, out, lse, message, documents, grad)
        return None, *grads, None, *(counts.clone() for counts in observed)


class _RingGradients(Final):
    """The gradients of q, k and v. `out` is the anchor."""

    @staticmethod
    def forward(
        ring: Ring, q: Tensor, out: Tensor, lse: Tensor, last: Tensor, documents: Tensor | None,
        grad: Tensor,
    ) -> Any:  # fmt: skip
        if is_traced(last) and ring.axis.size > 1:  # or the sends would move into forward
            last = after(last, grad)
        dq, arrival = None, None
        for message, source, steps, under_way in ring.hops(last, reverse=True):
            under_way = under_way if arrival is None else [*under_way, arrival.buffer]
            dq, dkv = attend_backward(
                *ring.operands(q, message, documents, source), out, lse, grad, dq, under_way
            )
            if arrival is not None:
                dkv += arrival()
            arrival = ring.start_pass(dkv, steps) if steps else None
        assert dq is not None
        return tuple(x.to(q.dtype).detach() for x in (dq, *dkv))
