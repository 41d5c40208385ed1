"""A dim that holds several parts end to end, such as q, k and v, each of which is sharded.

A rank's shard is its chunk of the first part, then its chunk of the second, and so on. All chunks
are even, so the shard has the shape that it would have without parts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8fn.parallel._comm.mesh import Axis

Span = tuple[int, int]  # a start and a length


class Parts(NamedTuple):
    """The dim, its axis, and the parts' sizes in lowest terms, which so hold for scales too."""

    dim: int
    axis: Axis
    shares: tuple[int, ...]

    def unit(self, size: int) -> int:
        """The length of a rank's chunk of a part whose share is 1, if the whole dim has `size`."""
        unit, rest = divmod(size, sum(self.shares) * self.axis.size)
        if rest:
            raise ValueError(
                f"a spec has parts in the proportions {self.shares}, but {size} entries do not "
                f"make such parts that {self.axis.name}={self.axis.size} divides evenly."
            )
        return unit

    def spans(self, size: int, rank: int) -> list[Span]:
        """Where a rank's chunks lie in the whole dim."""
        spans, start = [], 0
        for share in self.shares:
            length = share * self.unit(size)
            spans.append((start + rank * length, length))
            start += self.axis.size * length
        return spans

    def by_rank(self, x: Tensor) -> Tensor:
        """All ranks' shards end to end, from the whole tensor."""
        size, ranks = x.shape[self.dim], range(self.axis.size)
        return take(x, self.dim, [span for rank in ranks for span in self.spans(size, rank)])

    def by_part(self, x: Tensor) -> Tensor:
        """The inverse of `by_rank`."""
        unit = self.unit(x.shape[self.dim])
        shards = x.unflatten(self.dim, (self.axis.size, sum(self.shares) * unit))
        parts = shards.split([share * unit for share in self.shares], self.dim + 1)
        return torch.cat([part.flatten(self.dim, self.dim + 1) for part in parts], self.dim)


def take(x: Tensor, dim: int, spans: Sequence[Span]) -> Tensor:
    """These spans of a dim, end to end. One span gives a view."""
    views = [x.narrow(dim, start, length) for start, length in spans]
    return views[0] if len(views) == 1 else torch.cat(views, dim)
