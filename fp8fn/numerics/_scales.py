"""Scales over the steps of training."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fp8fn._figure import literal, new_figure, say
from fp8fn._internals import key_name, torch_pytree
from fp8fn._names import fold_name
from fp8fn._state import LINEAR_TENSORS, ScaleState, bins_of
from fp8fn.kernels.scales import NON_FINITE_BIN, highest_bin
from fp8fn.numerics._report import Report
from fp8fn.numerics._table import display_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLORS = 10


def plot_scales(history: Iterable[Any] | Mapping[int, Any]) -> "Figure":
    """Each layer's scales against the step, with a panel for inputs, weights and output gradients.

    `history` has an item for each step, or is a dict from steps to items. An item is a state,
    which may be any pytree of `ScaleState`, or a report, which serves recipes without state. Of
    more than ten layers, those of one kind share a colour, and each panel names the one whose
    scale moved furthest. A layer of experts shows the largest of their scales.
    """
    if not isinstance(history, Iterable):
        raise TypeError(f"plot_scales: needs a list of states, not {type(history).__name__}.")
    pairs = history.items() if isinstance(history, Mapping) else enumerate(history)
    found = {step: _exponents(step, item) for step, item in pairs}
    steps = sorted(found)
    keys = list(dict.fromkeys(key for step in steps for key in found[step]))
    if not keys:
        raise ValueError(
            "plot_scales: history holds no scales. Only a delayed recipe keeps them in its state; "
            "for another, pass a report from each step."
        )
    tensors = list(dict.fromkeys(tensor for _, tensor in keys))
    tensors.sort(key=(*LINEAR_TENSORS, "").index)
    names = list(dict.fromkeys(name for name, _ in keys))
    many = len(names) > _COLORS
    kinds = {name: fold_name(name)[0] if many else name for name in names}
    colors = {kind: f"C{i}" for i, kind in enumerate(list(dict.fromkeys(kinds.values()))[:_COLORS])}

    figure = new_figure("plot_scales", 9, 1 + 1.7 * len(tensors))
    panels = figure.subplots(len(tensors), squeeze=False, sharex=True)[:, 0]
    look = {"drawstyle": "steps-post", "marker": "." if len(steps) < 8 else ""}
    for axes, tensor in zip(panels, tensors, strict=True):
        curves = {
            name: np.array([found[step].get((name, tensor), math.nan) for step in steps])
            for name, mine in keys
            if mine == tensor
        }
        for index, (name, curve) in enumerate(curves.items()):
            # Earlier lines are wider, or equal scales would hide each other.
            width = 0.7 if many else 1.2 + min(1.6, 6 / len(curves)) * (len(curves) - 1 - index)
            color = colors.get(kinds[name], "gray")
            axes.plot(steps, curve, color=color, linewidth=width, markersize=4 + 2 * width, **look)
        axes.set_title(tensor, loc="left", fontsize="medium")
        if many:
            _name_the_furthest(axes, curves)
        low, high = axes.get_ylim()
        axes.set(ylabel="log2 of scale", ylim=(low - 1, high + 1))
        axes.locator_params(integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        if all(np.isnan(curve).all() for curve in curves.values()):
            say(axes, "No scale at any step: the tensor was not seen, all zeros or not finite.")
    panels[-1].set_xlabel("step")
    if names != [""]:
        colors |= {"others": "gray"} if len(set(kinds.values())) > _COLORS else {}
        handles = [panels[0].plot([], [], color=color)[0] for color in colors.values()]
        labels = [literal(display_name(kind)) for kind in colors]
        figure.legend(handles, labels, loc="outside right upper", fontsize="small")
    return figure


def _exponents(step: Any, item: Any) -> dict[tuple[str, str], float]:
    """log2 of the scale of each layer's tensors, and NaN where there is none."""
    if not isinstance(step, (int, np.integer)):
        raise TypeError(
            f"plot_scales: {step!r} is not a step. Pass a list with the state after each step."
        )
    if isinstance(item, Report):
        cast = [r for layer in item._view().values() for r in layer if r["scale"] is not None]
        return {
            (r["layer"], r["tensor"]): math.log2(r["scale"]) if r["amax"] else math.nan
            for r in cast
        }
    exponents = {}
    leaves, _ = torch_pytree.tree_flatten_with_path(item, lambda x: isinstance(x, ScaleState))
    for path, state in leaves:
        if state is not None:
            parts = [key_name(key) for key in path]
            experts = len(state.bins) if getattr(state, "bins", np.empty(0)).ndim == 2 else None
            bins = bins_of("plot_scales", f"each leaf at step {step}", state, experts)
            top = int(highest_bin(bins).max())
            tensor = parts.pop() if parts and parts[-1] in LINEAR_TENSORS else ""
            exponents[".".join(parts), tensor] = top - 127 if 0 < top < NON_FINITE_BIN else math.nan
    return exponents


def _name_the_furthest(axes: Any, curves: Mapping[str, Any]) -> None:
    known = {name: curve[np.isfinite(curve)] for name, curve in curves.items()}
    moves = {name: float(np.ptp(curve)) for name, curve in known.items() if len(curve)}
    if any(moves.values()):
        name = max(moves, key=moves.__getitem__)
        text = f"moved furthest: {display_name(name)}, by 2^{moves[name]:.3g}"
        axes.set_title(literal(text), loc="right", fontsize="small")
