import itertools

import pytest
import torch

from fp8fn.kernels.attention.zigzag import Band, Shard
from tests.attention import mask, positions


def tiles_of(band, length, ranks, rank, rows):
    """Each tile of a rank on its way round the ring, with the rank that its keys are from."""
    queries = Shard(length, ranks, rank)
    for distance in band.distances(queries):
        keys = Shard(length, ranks, (rank - distance) % ranks)
        yield from ((tile, keys.rank) for tile in band.tiles(queries, keys, rows, small=False))


@pytest.mark.parametrize("ranks", [1, 2, 5, 8])
def test_tiles_cover_each_visible_score_once_and_none_is_wasted(ranks):
    for length, causal, window in itertools.product((1, 7, 33, 48), (True, False), (1, 4, 5, 99)):
        band, visible = (
            Band(window - 1, 0 if causal else window - 1),
            mask(length, causal, None, window)[0, 0],
        )
        covered = torch.zeros(length, length)
        for rank in range(ranks):
            for tile, source in tiles_of(band, length, ranks, rank, rows=2):
                queries = positions(length, ranks, rank)[tile.queries]
                where = queries[:, None], positions(length, ranks, source)[tile.keys]
                seen = visible[where]
                assert seen.any(0).all()
                assert not tile.banded or len(queries) <= 2
                full = torch.ones_like(seen)
                covered[where] += seen if tile.banded else full.tril() if tile.causal else full
        assert torch.equal(covered, visible.float())


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_causal_work_is_the_same_on_every_rank_in_every_hop(ranks):
    length, chunk = 2 * ranks * 10, 10
    for rank in range(ranks):
        work = [0] * ranks
        for tile, source in tiles_of(Band(length, 0), length, ranks, rank, rows=4):
            area = (tile.queries.stop - tile.queries.start) * (tile.keys.stop - tile.keys.start)
            work[source] += area / 2 if tile.causal else area
        assert work == [2 * chunk**2] * ranks
