"""Hundreds of layers on a small grid: a row for each kind, and a column for each block."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fp8fn._figure import literal
from fp8fn._names import fold_name
from fp8fn.numerics._table import display_name

_MOST_ROW_LABELS = 60


class Grid:
    """The labels, and each layer's row and column. Layers without a number share a last column."""

    def __init__(self, names: Sequence[str]) -> None:
        pairs = [fold_name(name) for name in names]
        if len(names) <= 8 or len(set(pairs)) < len(pairs):
            pairs = [(name, "") for name in names]
        rows = {kind: index for index, kind in enumerate(dict.fromkeys(kind for kind, _ in pairs))}
        self.rows = [display_name(kind) for kind in rows]
        self.columns = sorted({n for _, n in pairs}, key=lambda n: int(n) if n else math.inf)
        self.places = [(rows[kind], self.columns.index(number)) for kind, number in pairs]


def draw_cells(axes: Any, grid: Grid, values: Any, crossed: Any, **look: Any) -> Any:
    """An image with a cell for each layer's value, which is white where that is not finite."""
    cells = np.full((len(grid.rows), len(grid.columns)), np.nan)
    rows, columns = np.array(grid.places).T
    cells[rows, columns] = values
    image = axes.imshow(np.ma.masked_invalid(cells), aspect="auto", interpolation="nearest", **look)
    axes.plot(columns[crossed], rows[crossed], "x", color="tab:red", markersize=5)
    for axis, labels, most in (
        (axes.yaxis, grid.rows, _MOST_ROW_LABELS),
        (axes.xaxis, grid.columns, 8),
    ):
        ticks = range(0, len(labels), math.ceil(len(labels) / most))
        axis.set_ticks(ticks, [literal(labels[tick]) for tick in ticks])
    axes.tick_params(labelsize="small", length=0)
    return image


def cover_cells(axes: Any, grid: Grid, shares: Any, *, from_top: bool, **look: Any) -> Any:
    """Bars over each layer's cell, which cover that share of it."""
    from matplotlib.collections import PolyCollection

    bars, inwards = [], 1 if from_top else -1  # rows count downwards
    for (row, column), share in zip(grid.places, shares, strict=True):
        if share > 0:
            left, right, start = column - 0.5, column + 0.5, row - inwards / 2
            end = start + inwards * share
            bars.append([(left, start), (right, start), (right, end), (left, end)])
    # Snapped to pixels, a small share would be a whole line in one row and nothing in the next.
    return axes.add_collection(PolyCollection(bars, snap=False, **look), autolim=False)
