import pytest
import torch
from torch.func import grad

from fp8fn.parallel import P, psum, shard_map, shard_sequence, unshard_sequence
from tests.attention import mine
from tests.ranks import every_rank, mesh_of, on_ranks
from tests.support import assert_same


@pytest.mark.slow
@pytest.mark.ranks
def test_each_rank_gets_an_early_and_a_late_chunk():
    def positions(length):
        return shard_sequence(torch.arange(length), mesh_of(cp=2), dim=0, fill=-1).tolist()

    assert on_ranks(2, positions, 8) == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert on_ranks(2, positions, 5) == [[0, 1, -1, -1], [2, 3, 4, -1]]
    assert on_ranks(2, positions, 1) == [[0, -1], [-1, -1]]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.bool, torch.bfloat16])
@every_rank({"cp": 1}, {"cp": 2}, {"cp": 3})
def test_every_token_comes_back_in_order(mesh, dtype):
    for length in 0, 1, 2, 6, 7, 24:
        x = torch.randint(2 if dtype == torch.bool else 200, (2, 3, length)).to(dtype)
        for whole, dim in (x, -1), (x.mT, 1):
            share = shard_sequence(whole, mesh, dim=dim, fill=1)
            assert_same(share, mine(whole, mesh, dim % 3, fill=1))
            assert share.is_contiguous()
            assert_same(unshard_sequence(share, mesh, length, dim=dim), whole)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
@every_rank({"cp": 2})
def test_labels_that_are_shifted_first_keep_every_target(mesh, compiled):
    def targets(tokens):
        labels = shard_sequence(tokens[:, 1:], mesh, fill=-100)
        return psum((labels != -100).sum(), mesh), unshard_sequence(labels, mesh, 7)

    run = torch.compile(targets, fullgraph=True, backend="aot_eager") if compiled else targets
    assert_same(run(torch.arange(8)[None]), (torch.tensor(7), torch.arange(1, 8)[None]))


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
@every_rank({"cp": 1}, {"cp": 3})
def test_gradients_match_one_process(mesh, inside, compiled):
    x, weight = torch.randn(2, 2, 7, dtype=torch.float64)

    def loss(x, weight):
        y = unshard_sequence(shard_sequence(x, mesh).sin(), mesh, 7)
        return (y * weight).sum() + x.square().sum()

    run = grad(shard_map(loss, mesh, P(), P()) if inside else loss, (0, 1))
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    assert_same(run(x, weight), (x.cos() * weight + 2 * x, x.sin()), 1e-14)


@every_rank({"cp": 2})
def test_bad_input_is_refused_with_its_cause(mesh):
    x = torch.zeros(2, 4, dtype=torch.uint8)
    with pytest.raises(ValueError, match="uint8, which cannot hold the fill -100"):
        shard_sequence(x, mesh, fill=-100)
    with pytest.raises(ValueError, match=r"cannot hold the fill 0\.5"):
        shard_sequence(x, mesh, fill=0.5)
    with pytest.raises(ValueError, match="no dim 1"):
        shard_sequence(x[0], mesh)
    with pytest.raises(TypeError, match="must be a tensor"):
        shard_sequence([[1, 2]], mesh)
    with pytest.raises(ValueError, match=r"of 4 tokens.*each of 2 ranks 2, but x has 4"):
        unshard_sequence(x, mesh, 4)
