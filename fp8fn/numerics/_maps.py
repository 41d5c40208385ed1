"""The pictures of a report: a map of all layers, and the magnitudes of one tensor."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from fp8fn._checks import check_source, nearest
from fp8fn._figure import literal, new_figure, say
from fp8fn._recipe import Recipe, resolve
from fp8fn._state import LINEAR_TENSORS
from fp8fn.kernels.formats import FORMATS
from fp8fn.numerics._advice import loss_noise
from fp8fn.numerics._casts import CastStats, Stack
from fp8fn.numerics._grid import Grid, cover_cells, draw_cells
from fp8fn.numerics._layer import LayerStats
from fp8fn.numerics._report import Report, recipe_label
from fp8fn.numerics._table import display_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FLUSHED = {"color": "firebrick", "linewidth": 0}
_CLIPPED = {"color": "darkorange", "linewidth": 1.5}  # a few values matter, so a thin bar must show


def plot_snr(report: Report) -> "Figure":
    """A map of each layer's tensors by signal-to-noise ratio, with a row of panels for each recipe.

    Outliers keep that ratio high while the other values are lost, so the shares that were flushed
    and clipped cover as much of each cell, from below and from above.

    Layers that repeat, as `layers.7.up` does, are set out by their number and their kind. The last
    panel shows each layer's loss noise. A cross is a tensor that is not finite, and a white cell
    one that did not occur or lost nothing.
    """
    if not isinstance(report, Report):
        raise TypeError(f"plot_snr: needs the result of report(), not {type(report).__name__}.")
    views, grid = report._views(), Grid(list(report._layers))
    width = min(max(0.1 * len(grid.columns), 1.3), 4.5)
    height = max(0.16 * len(grid.rows), 0.6) + 0.6
    margin = 0.075 * max(map(len, grid.rows))
    figure = new_figure("plot_snr", 4 * width + margin + 1.8, len(views) * height + 1.3)
    panels = figure.subplots(len(views), 4, squeeze=False, sharex=True, sharey=True)

    snrs, flushed, clipped = (
        np.array([[[r[key] for r in x] for x in view.values()] for view in views.values()], float)
        for key in ("snr", "flushed", "clipped")
    )
    broken = np.array([[_is_broken(r) for r in layer] for layer in report._view().values()])
    noises = np.array([[100 * loss_noise(x) for x in view.values()] for view in views.values()])
    noises[noises == 0] = np.nan
    low = min([20, *snrs[np.isfinite(snrs)].tolist()])
    most = max(noises[np.isfinite(noises)].tolist(), default=1)
    for n, (row, label) in enumerate(zip(panels, views, strict=True)):
        for index, tensor in enumerate(LINEAR_TENSORS):
            look = {"cmap": "viridis", "vmin": max(low, 0), "vmax": 35}
            cells = draw_cells(row[index], grid, snrs[n, :, index], broken[:, index], **look)
            bars = [
                cover_cells(row[index], grid, flushed[n, :, index], from_top=False, **_FLUSHED),
                cover_cells(row[index], grid, clipped[n, :, index], from_top=True, **_CLIPPED),
            ]
            row[index].set_title(tensor, fontsize="medium")
        look = {"cmap": "magma_r", "norm": "log", "vmin": most / 100, "vmax": most}
        shares = draw_cells(row[3], grid, noises[n], broken.any(1), **look)
        row[3].set_ylabel(literal(textwrap.fill(label, 20)), rotation=0, ha="left", va="center")
        row[3].yaxis.set_label_position("right")
        row[3].set_title("loss noise", fontsize="medium")
    bar: dict[str, Any] = {"location": "bottom", "fraction": 0.14 / (len(views) * height)}
    figure.colorbar(cells, ax=panels[:, :3], label="signal-to-noise, dB", aspect=60, **bar)
    figure.colorbar(shares, ax=panels[:, 3], label="% of the loss", format="%g", **bar)
    labels = ["share flushed to zero, from below", "share clipped, from above"]
    figure.legend(bars, labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _is_broken(record: dict[str, Any]) -> bool:
    return record["calls"] > 0 and not math.isfinite(record["amax"])


def plot_magnitudes(
    source: Report | Tensor,
    layer: str | None = None,
    tensor: str = "input",
    *,
    recipes: Iterable[str | Recipe] | None = None,
) -> "Figure":
    """A tensor's magnitudes over their scales against the format's range, for each of `recipes`.

    `source` is a report, of which `layer` is by default the worst, and `recipes` all that it has.
    Or it is any tensor, which is cast as a layer's `tensor` would be, by default under
    "tensorwise" and "rowwise". Each direction of the cast has its own curve. Zeros are left out.
    """
    if tensor not in LINEAR_TENSORS:
        raise ValueError(f"plot_magnitudes: tensor is {tensor!r}, not one of {LINEAR_TENSORS}.")
    wanted = [recipes] if isinstance(recipes, (str, Recipe)) else recipes or ()
    chosen = [resolve(recipe) for recipe in wanted]
    if isinstance(source, Report):
        layer = source._ranked()[0] if layer is None else layer
        measured, title = _find(source, layer, chosen), f"{display_name(layer)}: {tensor}"
    else:
        measured, title = _measure(source, layer, tensor, chosen), f"{list(source.shape)}"
    amax, seen = measured.amax[tensor].max(), measured.calls[tensor].any()
    if seen:
        title += f", amax {amax:.3g}"
    if measured.experts:
        title += f"\nThe values of all {measured.experts} experts, and the figures of the worst"

    chosen = chosen or list(measured.recipes)
    figure = new_figure("plot_magnitudes", 8, 1.1 + 1.5 * len(chosen))
    panels = figure.subplots(len(chosen), squeeze=False, sharex=True)[:, 0]
    casts = [measured.casts[tensor, recipe] for recipe in chosen]
    used = np.flatnonzero(sum(t.histogram for by_matmul in casts for t in by_matmul.values()))
    span = min(max(used.min(initial=127) - 128, -45), -19), max(used.max(initial=0) - 125, 18)
    for axes, recipe, by_matmul in zip(panels, chosen, casts, strict=True):
        axes.set_title(literal(recipe_label(recipe)), loc="left", fontsize="medium")
        axes.set(xlim=span, ylabel="values")
        if not seen or not 0 < amax < math.inf:
            state = "is all zeros" if amax == 0 else "is not finite"
            say(axes, f"The tensor {state if seen else 'did not occur'}.")
        else:
            _draw_histograms(axes, by_matmul, span)
    panels[-1].set_xlabel("log2 of magnitude / scale")
    figure.suptitle(literal(title), fontsize="medium")
    return figure


def _find(report: Report, name: str, recipes: Sequence[Recipe]) -> LayerStats:
    if name not in report._layers:
        if name in LINEAR_TENSORS:
            raise ValueError(f"plot_magnitudes: {name!r} is not a layer. Pass tensor={name!r}.")
        raise ValueError(
            f"plot_magnitudes: the report has no layer {name!r}. The nearest are "
            f"{nearest(name, report._layers)}."
        )
    for recipe in recipes:
        if recipe not in report._layers[name].recipes:
            raise ValueError(f"plot_magnitudes: the report lacks {recipe}. List it in compare.")
    return report._layers[name]


def _measure(x: Tensor, name: str | None, tensor: str, recipes: Sequence[Recipe]) -> LayerStats:
    check_source("plot_magnitudes", "source", x)
    if name is not None:
        raise ValueError(
            f"plot_magnitudes: layer is {name!r}, but only a report has layers. To say how a "
            f"tensor is cast, pass tensor= with one of {LINEAR_TENSORS}."
        )
    if x.numel() == 0:
        raise ValueError("plot_magnitudes: the tensor has no values.")
    layer = LayerStats(recipes or [Recipe.named("tensorwise"), Recipe.named("rowwise")])
    layer.add(tensor, Stack(x.reshape(1, -1, x.shape[-1] if x.ndim else 1)))
    return layer


def _draw_histograms(axes: Any, by_matmul: dict[str, CastStats], span: tuple[int, int]) -> None:
    casts = {stats.cast: stats for stats in by_matmul.values() if stats.cast}
    if not casts:
        return say(axes, "It stays in high precision.")
    dtype = next(iter(casts)).dtype
    form = FORMATS[dtype]
    normal, top = math.log2(form.min_normal), math.log2(form.max)
    for stats in casts.values():
        counts = stats.histogram[span[0] + 127 :].copy()
        counts[0] += stats.histogram[: span[0] + 127].sum()  # what lies left of the picture
        figures = stats.figures()
        label = " and ".join(matmul for matmul, other in by_matmul.items() if other is stats)
        label += "\n{snr:.1f} dB, {flushed:.1%} flushed, {clipped:.1%} clipped".format(**figures)
        edges = np.arange(len(counts) + 1) + span[0]
        edges = edges if stats.clipped.any() else edges.clip(max=top)  # the range ends inside a bin
        axes.stairs(counts, edges, label=label, linewidth=1.5)
    zero = normal - form.mantissa_bits - 1  # half of the least subnormal
    zones = {
        "flushed": (span[0], zero, "tab:red"),
        "sub-\nnormal": (zero, normal, "gold"),
        str(dtype).removeprefix("torch.float8_"): (normal, top, "tab:green"),
        "clipped": (top, span[1], "tab:red"),
    }
    where = {"transform": axes.get_xaxis_transform(), "ha": "center", "va": "top"}
    for name, (start, end, color) in zones.items():
        axes.axvspan(start, end, color=color, alpha=0.12, linewidth=0)
        axes.text((start + end) / 2, 0.97, name, fontsize="x-small", color="dimgray", **where)
    most = max(stats.histogram.max() for stats in casts.values())
    axes.set(yscale="log", ylim=(0.7, max(float(most), 4) ** 1.4))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
    return None
