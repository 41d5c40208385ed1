"""Which keys each query sees, described without a matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8fn.kernels.attention.zigzag import Band, Shard


class Mask(NamedTuple):
    """A query sees the keys in its band whose id is its own and is not negative.

    The ids are [batch, tokens]. Both are None where the band alone decides.
    """

    queries: Shard
    keys: Shard
    band: Band
    query_ids: Tensor | None = None
    key_ids: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it is at most causal, which every fused kernel can do."""
        return self.query_ids is None and self.band.before >= self.queries.length - 1

    def pairs(self) -> int:
        """The number of pairs of a query and a key in the band, whatever their ids."""
        cpu, band = torch.device("cpu"), self.band
        queries, keys = (x.positions(cpu)[: x.tokens] for x in (self.queries, self.keys))
        first = torch.searchsorted(keys, queries - band.before)
        return int((torch.searchsorted(keys, queries + band.after, right=True) - first).sum())
