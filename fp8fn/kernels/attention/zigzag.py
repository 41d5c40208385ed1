"""Which tokens a rank holds, and which tiles of two ranks' scores a mask leaves.

A sequence is padded at its end and split into two chunks for each of n ranks. Rank r holds chunks r
and 2n - 1 - r, an early and a late one, so that causal attention gives all ranks the same work.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """A rank's part of `length` tokens. Its positions rise, so its padding comes last."""

    length: int
    ranks: int
    rank: int

    @property
    def chunk(self) -> int:
        return (self.length + 2 * self.ranks - 1) // (2 * self.ranks)

    @property
    def size(self) -> int:
        """The number of tokens with padding, which is the same on all ranks. One rank has none."""
        return self.length if self.ranks == 1 else 2 * self.chunk

    @property
    def starts(self) -> tuple[int, int]:
        """The position at which each chunk starts."""
        return self.rank * self.chunk, (2 * self.ranks - 1 - self.rank) * self.chunk

    @property
    def tokens(self) -> int:
        """The number of tokens without padding."""
        return self.count(self.length)

    def count(self, position: int) -> int:
        """The number of tokens before `position`."""
        end = min(position, self.length)
        return sum(min(max(end - start, 0), self.chunk) for start in self.starts)

    def position(self, index: int) -> int:
        return self.starts[index // self.chunk] + index % self.chunk

    def positions(self, device: torch.device) -> Tensor:
        chunks = [torch.arange(start, start + self.chunk, device=device) for start in self.starts]
        return torch.cat(chunks)[: self.size]


@dataclass(frozen=True)
class Tile:
    """Some of one shard's queries and some of another's keys.

    Positions hide some of its scores: if `causal` those above the diagonal, and if `banded` any.
    """

    queries: slice
    keys: slice
    causal: bool = False
    banded: bool = False


@dataclass(frozen=True)
class Band:
    """Each query sees the key at its own position, the `before` before it and the `after` after."""

    before: int
    after: int

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """For these positions, bool [queries, keys]."""
        queries = queries.unsqueeze(-1)
        return (keys >= queries - self.before) & (keys <= queries + self.after)

    def distances(self, shard: Shard) -> list[int]:
        """How far back round the ring the keys may be that some rank's queries see."""
        # Ranks that are d apart hold chunks with at least d - 1 others between them.
        reach, ranks = self.before, shard.ranks
        return [0, *(d for d in range(1, ranks) if (min(d, ranks - d) - 1) * shard.chunk < reach)]

    def tiles(self, queries: Shard, keys: Shard, rows: int, *, small: bool) -> Iterator[Tile]:
        """Tiles that cover each visible score once, and no padding.

        One that is banded has at most `rows` queries. With `small`, so has every other.
        """
        tokens, chunk = queries.tokens, queries.chunk
        if tokens and queries == keys and not small and self.before >= queries.length - 1:
            yield Tile(slice(0, tokens), slice(0, tokens), causal=self.after == 0)
            return
        for start, stop in (0, min(chunk, tokens)), (chunk, tokens):
            if start >= stop:
                continue
            step = rows if small or self._tile(queries, keys, start, stop).banded else chunk
            for first in range(start, stop, step):
                tile = self._tile(queries, keys, first, min(first + step, stop))
                if tile.keys.start < tile.keys.stop:
                    yield tile

    def _tile(self, queries: Shard, keys: Shard, start: int, stop: int) -> Tile:
        first, last = (
            (keys.count(position - self.before), keys.count(position + self.after + 1))
            for position in (queries.position(start), queries.position(stop - 1))
        )
        return Tile(slice(start, stop), slice(first[0], last[1]), banded=first != last)
