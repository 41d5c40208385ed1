"""Each collective against the same computation on all ranks' tensors in one process."""

import math

import pytest
import torch
from torch.func import grad, vmap

from fp8fn import parallel as par
from tests.ranks import every_rank
from tests.support import assert_same


def piece(x, ranks, rank, dim=0):
    chunks = x.chunk(ranks, dim)
    return chunks[rank] if rank < len(chunks) else x.narrow(dim, 0, 0)


def cases(axis, size):
    """Name: the collective, what rank r gets from every rank's input, and each rank's input."""
    n = axis.size()
    full = list(torch.randn(n, size, 5, dtype=torch.float64))
    rows = [piece(full[0], n, r) for r in range(n)]
    columns = [x.T for x in rows]
    ring, one = [(r, (r + 1) % n) for r in range(n)], [(0, n - 1)]
    return {
        "psum": (lambda x: par.psum(x, axis), lambda xs, r: sum(xs), full),
        "pmean": (lambda x: par.pmean(x, axis), lambda xs, r: sum(xs) / n, full),
        "pmax": (lambda x: par.pmax(x, axis), lambda xs, r: torch.stack(xs).amax(0), full),
        "ring": (lambda x: par.ppermute(x, axis, ring), lambda xs, r: xs[r - 1], full),
        "one pair": (
            lambda x: par.ppermute(x, axis, one),
            lambda xs, r: xs[0] * (r == n - 1),
            full,
        ),
        "all_gather": (
            lambda x: par.all_gather(x, axis, dim=-1, size=size),
            lambda xs, r: torch.cat(xs, 1),
            columns,
        ),
        "psum_scatter": (
            lambda x: par.psum_scatter(x, axis),
            lambda xs, r: piece(sum(xs), n, r),
            full,
        ),
        "all_to_all": (
            lambda x: par.all_to_all(x, axis, split_dim=1, concat_dim=0, size=size),
            lambda xs, r: piece(torch.cat(xs), n, r, 1),
            rows,
        ),
    }


def check(mesh, size, wrap):
    rank, table = mesh.get_local_rank(), cases(mesh["dp"], size)
    weight = torch.tensor(rank + 1.0)  # a tensor, so that ranks can share their compiled kernels

    def loss(xs):
        ys = {name: table[name][0](x) for name, x in xs.items()}
        return sum((y * weight).sin().sum() for y in ys.values()), ys

    grads, ys = wrap(grad(loss, has_aux=True))({name: table[name][2][rank] for name in table})
    for name, (_, reference, xs) in table.items():

        def total(xs, reference=reference):
            return sum((reference(xs, r) * (r + 1)).sin().sum() for r in range(mesh.size()))

        assert_same((ys[name], grads[name]), (reference(xs, rank), grad(total)(xs)[rank]), 1e-12)


@pytest.mark.parametrize("size", [6, 7, 1, 0])
@every_rank({"dp": 1}, {"dp": 2}, {"dp": 3})
def test_values_and_gradients_on_even_uneven_and_empty_pieces(mesh, size):
    check(mesh, size, lambda f: f)


@pytest.mark.slow
@every_rank({"dp": 3})
def test_compiles_as_one_graph_with_an_empty_piece(mesh):
    check(mesh, 4, lambda f: torch.compile(f, fullgraph=True))


@every_rank({"dp": 2, "tp": 2})
def test_reductions_over_several_axes_and_under_vmap(mesh):
    x = torch.full((3,), float(mesh.get_rank()))
    assert par.psum(x, mesh).tolist() == [6] * 3
    assert vmap(lambda x: par.pmean(x, mesh))(x).tolist() == [1.5] * 3
    assert par.pmax(x.long(), mesh["tp"]).tolist() == [mesh.get_rank() | 1] * 3
    with pytest.raises(ValueError, match=r"needs one axis, as in mesh\['dp'\]"):
        par.all_gather(x, mesh)


@every_rank({"dp": 2})
def test_max_keeps_a_nan_from_either_rank(mesh):
    x = torch.tensor([[math.nan, 1, -math.inf], [2, math.nan, -math.inf]])[mesh.get_rank()]
    assert_same(par.pmax(x, mesh), torch.tensor([math.nan, math.nan, -math.inf]))


@every_rank({"dp": 2})
def test_moves_any_dtype(mesh):
    for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.float8_e5m2):
        whole = torch.arange(5).to(dtype)
        mine = piece(whole, 2, mesh.get_rank())
        assert_same(par.all_gather(mine, mesh), whole)
        swapped = par.ppermute(mine, mesh, [(0, 1), (1, 0)])
        assert_same(swapped, piece(whole, 2, 1 - mesh.get_rank()))


@pytest.mark.slow
@every_rank({"dp": 2})
def test_pieces_that_do_not_fit_are_named(mesh):
    rank = mesh.get_rank()
    with pytest.raises(ValueError, match=r"shapes \[\[1\], \[2\]\], which are not"):
        par.all_gather(torch.ones(1 + rank), mesh)
    with pytest.raises(ValueError, match=r"of 9 elements on 2 ranks, rank . holds .*has 2"):
        par.all_gather(torch.ones(2), mesh, size=9)
    gather = torch.compile(lambda x: par.all_gather(x, mesh), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="uneven, so compiled code needs the argument `size`"):
        gather(torch.ones(3 - rank))
    with pytest.raises(ValueError, match="at most once"):
        par.ppermute(torch.ones(1), mesh, [(0, 1), (1, 1)])
    with pytest.raises(ValueError, match="needs 4 ranks, but the job has 2"):
        par.make_mesh(dp=2, tp=2)
