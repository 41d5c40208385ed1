import re

import pytest
import torch

import fp8fn
from fp8fn.parallel import P, make_mesh, plot_pieces, shard
from tests.ranks import on_ranks

CASES = [
    ((5, 6), P("dp", "tp")),
    ((5, 6), P("tp", "dp")),
    ((2, 3), P(("tp", "dp"))),
    ((7,), P("tp")),
    ((3, 2, 5), P("dp", None, "tp")),
    ((4, 4), P()),
]


def cells(figure):
    """Each drawn rank's shape, and its local's first index along the dims that are drawn."""
    found = {}
    for axes in figure.axes:
        for text in axes.texts:
            ranks, shape = (
                list(map(int, re.findall(r"\d+", x))) for x in text.get_text().split("\n")
            )
            start = [0] * len(shape)
            for axis, place in zip((axes.xaxis, axes.yaxis), text.get_position(), strict=True):
                if dim := re.match(r"dim (\d)", axis.get_label_text()):
                    start[int(dim[1])] = int(axis.get_ticklabels()[int(place)].get_text())
            found |= dict.fromkeys(ranks, (shape, start))
    return found


def numbered(shape):
    return torch.arange(torch.Size(shape).numel()).view(shape)


@pytest.mark.slow
@pytest.mark.ranks
def test_the_picture_agrees_with_shard():
    def shards():
        mesh = make_mesh(dp=2, tp=2)
        return [shard(numbered(shape), spec, mesh) for shape, spec in CASES]

    for (shape, spec), *held in zip(CASES, *on_ranks(4, shards), strict=True):
        figure = plot_pieces(shape, spec, {"dp": 2, "tp": 2})
        drawn = cells(figure)
        empty = [rank for rank, local in enumerate(held) if local.numel() == 0]
        assert list(map(int, re.findall(r"\d+", figure.get_supxlabel()))) == empty
        assert sorted([*drawn, *empty]) == [0, 1, 2, 3]
        for rank, (size, start) in drawn.items():
            index = tuple(slice(a, a + n) for a, n in zip(start, size, strict=True))
            assert torch.equal(numbered(shape)[index], held[rank])


def test_three_cut_dims_a_scalar_and_a_real_mesh():
    figure = plot_pieces((2, 4, 6), P("a", "b", "c"), {"a": 2, "b": 2, "c": 2})
    assert [axes.get_title() for axes in figure.axes] == ["dim 0: 0 to 1", "dim 0: 1 to 2"]
    assert cells(figure)[7] == ([1, 2, 3], [0, 2, 3])
    assert cells(plot_pieces(torch.ones(()), P(), make_mesh(dp=1))) == {0: ([], [])}


def test_what_shard_refuses_is_refused():
    with pytest.raises(ValueError, match="the mesh has axes"):
        plot_pieces((4, 4), P("tp"), {"dp": 2})
    with pytest.raises(ValueError, match="would split the blocks"):
        plot_pieces(fp8fn.quantize(torch.ones(6, 4), block=(4, 4)), P("dp"), {"dp": 2})
    with pytest.raises(TypeError, match=r"one tensor or a shape, not dict\.$"):
        plot_pieces({"w": torch.ones(4, 4)}, {"w": P("dp")}, {"dp": 2})
