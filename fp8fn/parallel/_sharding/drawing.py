"""A picture of which rank holds which shard of a tensor."""

import itertools
import math
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._figure import literal, new_figure
from fp8fn._quantized import Quantized
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._sharding.parts import Span
from fp8fn.parallel._sharding.shard import boxes, check_blocks
from fp8fn.parallel._sharding.specs import P, match

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Holders = dict[tuple[Span, ...], list[int]]

_CELL = (1.25, 0.6)  # inches


def plot_pieces(
    whole: Tensor | Quantized | Sequence[int], spec: P, mesh: DeviceMesh | Mapping[str, int]
) -> "Figure":
    """Which ranks hold each shard of a tensor, or of a shape. It needs matplotlib.

    `mesh` may be only the sizes of the axes, as in `{"dp": 2, "tp": 4}`, so no rank has to run.
    Each shard is a cell with its ranks and its shape. Where more than two dims are sharded, the
    first ones are spread over panels.
    """
    names, ranks = _ranks(mesh)
    if not isinstance(whole, (Tensor, Quantized)):
        if not isinstance(whole, Sequence) or not all(isinstance(n, int) and n >= 0 for n in whole):
            numbers = isinstance(whole, Sequence) and all(isinstance(n, Number) for n in whole)
            found = repr(whole) if numbers else type(whole).__name__
            raise TypeError(f"plot_pieces: whole must be one tensor or a shape, not {found}.")
        whole = torch.empty(tuple(whole), device="meta")
    shape = list(whole.shape)
    holders: Holders = {}
    for place in itertools.product(*map(range, ranks.shape)):
        axes = [Axis(name, n, i) for name, n, i in zip(names, ranks.shape, place, strict=True)]
        leaves, _ = match("plot_pieces", "the tensor", whole, spec, axes)
        check_blocks("plot_pieces", whole, leaves)
        for spans, _ in boxes(shape, leaves[0].layout, leaves[0].parts):
            holders.setdefault(tuple(spans), []).append(int(ranks[place]))
    sharded_by = [", ".join(axis.name for axis in dim) for dim in leaves[0].layout]
    held = {shard: who for shard, who in holders.items() if all(n for _, n in shard)}

    figure = _draw(held, sharded_by)
    sizes = ", ".join(f"{name}={n}" for name, n in zip(names, ranks.shape, strict=True))
    figure.suptitle(literal(f"{shape} as {spec!r} on {sizes}"), fontsize="medium", wrap=True)
    if idle := [rank for shard, who in holders.items() if shard not in held for rank in who]:
        figure.supxlabel(f"empty shards: {_listed(idle)}", fontsize="small", wrap=True)
    return figure


def _ranks(mesh: Any) -> tuple[list[str], Tensor]:
    """The names of the axes, and the rank at each place of the mesh."""
    if isinstance(mesh, DeviceMesh):
        return list(mesh.mesh_dim_names or map(str, range(mesh.ndim))), mesh.mesh
    if not isinstance(mesh, Mapping) or not all(
        isinstance(n, int) and n > 0 for n in mesh.values()
    ):
        raise ValueError(
            f"plot_pieces: needs a mesh, or positive sizes as in {{'dp': 2}}, not {mesh!r}."
        )
    return list(mesh), torch.arange(math.prod(mesh.values())).reshape(list(mesh.values()))


def _draw(held: Holders, sharded_by: list[str]) -> "Figure":
    spans = [sorted({shard[dim] for shard in held}) for dim in range(len(sharded_by))]
    shown = sorted(sorted(range(len(sharded_by)), key=lambda dim: bool(sharded_by[dim]))[-2:])
    down, across = [None, None, *shown][-2:]
    others = [dim for dim, names in enumerate(sharded_by) if names and dim not in shown]
    slabs = list(itertools.product(*(spans[dim] for dim in others))) or [()]
    rows, columns = (1 if dim is None else max(len(spans[dim]), 1) for dim in (down, across))

    wide = min(len(slabs), 4)
    tall = math.ceil(len(slabs) / wide)
    labels = {shard: f"{_listed(who)}\n{[n for _, n in shard]}" for shard, who in held.items()}
    letters = max((len(line) for text in labels.values() for line in text.split("\n")), default=0)
    width = wide * (max(_CELL[0], 0.075 * letters) * columns + 0.8)
    figure = new_figure("plot_pieces", max(width, 4.5), tall * (_CELL[1] * rows + 0.7) + 0.6)
    panels = {slab: figure.add_subplot(tall, wide, i + 1) for i, slab in enumerate(slabs)}
    for slab, axes in panels.items():
        axes.set(xlim=(0, columns), ylim=(rows, 0), xticks=[], yticks=[])
        ranges = (f"dim {d}: {a} to {a + n}" for d, (a, n) in zip(others, slab, strict=False))
        axes.set_title(", ".join(ranges), fontsize="small")
        for axis, dim in ((axes.yaxis, down), (axes.xaxis, across)):
            if dim is not None and held:
                edges = [0, *(start + length for start, length in spans[dim])]
                axis.set_ticks(range(len(edges)), list(map(str, edges)))
                axis.set_label_text(literal(f"dim {dim}: {sharded_by[dim]}".removesuffix(": ")))
    for index, (shard, label) in enumerate(labels.items()):
        axes = panels[tuple(shard[dim] for dim in others)]
        y, x = (0 if dim is None else spans[dim].index(shard[dim]) for dim in (down, across))
        axes.bar(x + 0.5, 1, 1, y, color=f"C{index % 10}", alpha=0.35, edgecolor="black")
        axes.text(x + 0.5, y + 0.5, label, ha="center", va="center", fontsize="small")
    return figure


def _listed(ranks: list[int]) -> str:
    """As "rank 3" or "ranks 0, 2", with the middle of a long, even run left out."""
    ranks = sorted(ranks)
    words = list(map(str, ranks))
    if len(ranks) > 4 and len({b - a for a, b in itertools.pairwise(ranks)}) == 1:
        words[2:-1] = ["..."]
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(words)}"
