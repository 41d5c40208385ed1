"""An all-gather and a reduce-scatter of tokens, in steps that each hide behind a matmul.

Left to itself, a compiler would do all the sends and waits first. So each matmul reads something
that was made after its send had started, and each wait is for the matmul's result too.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp8fn.kernels.cast.specs import Operand, OperandSpec
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import ALONE, Sharding, resized, span
from fp8fn.parallel._comm.parcels import Parcel
from fp8fn.parallel._linear.tokens import as_rows

Multiply = Callable[[Operand], Sequence[Tensor]]


def gather_matmul(parcel: Parcel, multiply: Multiply) -> tuple[list[Tensor], Callable[[], Operand]]:
    """`multiply` of all tokens as rows, and a function that gives those rows.

    The shards go round the axis. A rank multiplies each one while it passes that one on.
    """
    tokens, axis = parcel.sharding, parcel.sharding.axis
    one = dataclasses.replace(parcel, sharding=Sharding(ALONE, tokens.dim, tokens.chunk))
    lead = resized(parcel.shard.shape[:-1], tokens.dim, tokens.chunk)  # a short shard is padded
    to, source = (axis.rank + 1) % axis.size, (axis.rank - 1) % axis.size
    message = wire.pinned(torch.cat(parcel.pack()))
    messages: dict[int, Tensor] = {}
    products: dict[int, list[Tensor]] = {}
    for step in range(axis.size):
        owner, arrival = (axis.rank - step) % axis.size, None
        if step < axis.size - 1:
            arrival = wire.start_send(message, axis, to, source, message.shape)
        in_flight = [] if arrival is None else [arrival.buffer]
        results = multiply(_fenced(as_rows(one.unpack(message.unsqueeze(0))), in_flight))
        length = span(tokens.size, axis.size, owner)[1]
        products[owner] = [y.unflatten(0, lead).narrow(tokens.dim, 0, length) for y in results]
        messages[owner] = message
        if arrival is not None:
            message = arrival(results)

    def whole() -> Operand:
        return as_rows(parcel.unpack(torch.stack([messages[r] for r in range(axis.size)])))

    columns = zip(*[products[rank] for rank in range(axis.size)], strict=True)
    return [torch.cat(parts, tokens.dim).flatten(0, -2).detach() for parts in columns], whole


def matmul_scatter(
    operands: Sequence[Operand],
    spec: OperandSpec | None,
    lead: Sequence[int],
    tokens: Sharding,
    multiply: Callable[[Sequence[Operand]], Tensor],
) -> Tensor:
    """This rank's tokens of the sum over the axis of `multiply(operands)`, as rows.

    The operands have a row for each of the tokens `lead`. A rank makes each other rank's term and
    sends it there while it makes the next, and makes its own last. Terms are added in the order of
    the ranks, so no partial sum is rounded on its way.
    """
    axis, dim = tokens.axis, tokens.dim
    extent = 1 if spec is None else spec.cast.block[0]
    if extent not in (1, -1):  # a scale may span the tokens of two ranks
        whole = multiply(operands).unflatten(0, lead)
        return wire.start_scatter(whole, tokens)().flatten(0, -2).detach()
    if spec is not None:
        block = spec.cast.block
        operands = [x if x.scale is None else Operand(x.data, x.grid(block)) for x in operands]

    def term(rank: int, earlier: list[Tensor]) -> Tensor:
        def rows(x: Tensor) -> Tensor:
            bits = wire.sendable(x).unflatten(0, lead)  # Inductor copies FP8 slowly
            part = bits.narrow(dim, *span(tokens.size, axis.size, rank))
            return part.flatten(0, -2).contiguous().view(x.dtype)

        parts = [
            Operand(rows(data), scale if scale is None or extent == -1 else rows(scale))
            for data, scale, _ in operands
        ]
        return multiply([_fenced(part, earlier) for part in parts])

    arrivals: dict[int, wire.Transfer] = {}
    in_flight: list[Tensor] = []
    count = math.prod(resized(lead, dim, tokens.length))
    for step in range(1, axis.size):
        to, source = (axis.rank + step) % axis.size, (axis.rank - step) % axis.size
        theirs = wire.pinned(term(to, in_flight))
        arrivals[source] = wire.start_send(theirs, axis, to, source, (count, theirs.shape[1]))
        in_flight = [*in_flight, arrivals[source].buffer]
    own = term(axis.rank, in_flight)
    terms = [own if rank == axis.rank else arrivals[rank]([own]) for rank in range(axis.size)]
    return terms[0] + terms[1] if axis.size == 2 else torch.stack(terms).sum(0, dtype=own.dtype)


def _fenced(operand: Operand, earlier: list[Tensor]) -> Operand:
    """`wire.fence` of the smallest part that a matmul reads."""
    data, scale, layout = operand
    if scale is None:
        return Operand(wire.fence(data, earlier))
    return Operand(data, wire.fence(scale, earlier), layout)
