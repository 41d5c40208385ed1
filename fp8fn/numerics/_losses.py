"""Loss curves from the metrics.jsonl of training runs."""

import json
import math
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fp8fn._checks import some
from fp8fn._figure import literal, new_figure
from fp8fn._text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Runs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_FILE_NAME = "metrics.jsonl"
_NOT_FINITE = ("nan", "inf", "infinity")  # as numbers or as strings
_STYLES = ("-", "--", ":", "-.")  # for when the ten colours run out


def plot_losses(
    runs: Runs | Mapping[str, Runs], *, metric: str = "loss", smooth: int = 1
) -> "Figure":
    """`metric` against the step, with a curve for each metrics.jsonl or folder that holds one.

    `runs` is a path, several, or a dict from labels to either. Runs with one label, such as the
    seeds of a recipe, have one colour. Each point is the mean of the last `smooth` points.

    A value that is not finite leaves a gap, with a cross at the top. Where a run went back to an
    earlier step, its later attempt counts, and a warning says how many points that discards. Lines
    without a step, such as a header, and a last line that was cut short are left out.
    """
    if not isinstance(smooth, int) or smooth < 1:
        raise ValueError(f"plot_losses: smooth must be a positive integer, not {smooth!r}.")
    if isinstance(runs, Mapping):
        groups = [(str(label), _files(paths)) for label, paths in runs.items()]
    else:
        files = _files(runs)
        groups = [(label, [file]) for label, file in zip(_labels(files), files, strict=True)]
    if not groups or not all(files for _, files in groups):
        raise ValueError("plot_losses: there is no run to plot, or none under one of the labels.")

    figure = new_figure("plot_losses", 8, 4.2)
    axes = figure.subplots()
    legend, crosses, finite = [], None, []
    for index, (label, files) in enumerate(groups):
        color, style = f"C{index % 10}", _STYLES[index // 10 % len(_STYLES)]
        for file in files:
            steps, values = _read(file, metric)
            missing = np.isnan(values)
            finite += values[~missing].tolist()
            gaps = np.pad(missing, 1, constant_values=True)
            alone = (gaps[:-2] & gaps[2:] & ~missing).tolist()  # no line would show these
            look: dict[str, Any] = {"marker": ".", "markevery": alone} if any(alone) else {}
            curve = _smoothed(values, smooth)
            (line,) = axes.plot(steps, curve, style, color=color, linewidth=1.1, **look)
            if missing.any():
                top, where = np.full(missing.sum(), 0.98), axes.get_xaxis_transform()
                (crosses,) = axes.plot(steps[missing], top, "x", color=color, transform=where)
        legend.append((line, literal(label)))
    if crosses is not None:
        legend += [(axes.plot([], [], "x", color="gray")[0], "not finite")]
    if finite and 0 < 30 * min(finite) < max(finite):  # or one spike would flatten the rest
        axes.set_yscale("log")
    averaged = f", mean of {smooth} points" if smooth > 1 else ""
    axes.set(xlabel="step", ylabel=literal(metric) + averaged)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    handles, labels = zip(*legend, strict=True)
    columns = math.ceil(len(legend) / 18)
    figure.legend(handles, labels, loc="outside right upper", fontsize="small", ncols=columns)
    return figure


def _files(runs: Runs) -> list[Path]:
    paths = [Path(runs)] if isinstance(runs, (str, os.PathLike)) else map(Path, runs)
    return [path / _FILE_NAME if path.is_dir() else path for path in paths]


def _labels(files: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    absolute = [file.absolute() for file in files]
    parts = [(file.parent if file.name == _FILE_NAME else file).parts for file in absolute]
    length = 1
    while len({part[-length:] for part in parts}) < len(set(parts)):
        length += 1
    return [str(Path(*part[-length:])) for part in parts]


def _read(file: Path, metric: str) -> tuple[Any, Any]:
    """The steps in order, and the value at each, with NaN for any that is not finite."""
    numbered = [(n, x) for n, x in enumerate(file.read_bytes().splitlines(), 1) if x.strip()]
    name = printable(file)
    points: list[tuple[float, float]] = []
    keys: dict[str, None] = {}
    discarded: list[str] = []  # the reason for each
    for number, line in numbered:
        try:
            record = json.loads(line)
        except ValueError:
            if number == numbered[-1][0]:
                break
            raise ValueError(f"plot_losses: {name}, line {number}, is not JSON.") from None
        if not isinstance(record, dict):
            continue
        if "step" not in record:
            discarded += [f'line {number} has no "step"'] if metric in record else []
            continue
        if not isinstance(step := record["step"], (int, float)):
            raise ValueError(f'plot_losses: {name}, line {number}, has no number for "step".')
        keys |= dict.fromkeys(record)
        if metric not in record:
            continue
        value = record[metric]
        if value is None or str(value).lower().lstrip("+-") in _NOT_FINITE:
            value = math.nan
        if not isinstance(value, (int, float)):
            raise ValueError(f"plot_losses: {name}, line {number}, has {value!r} for {metric!r}.")
        while points and points[-1][0] >= step:
            discarded.append(f"line {number} goes back to step {step}")
            points.pop()
        points.append((step, value))
    if not points:
        known = f" Its keys are {some(map(repr, keys), 20)}." if keys else ""
        raise ValueError(
            f"plot_losses: {name} has no whole line with {metric!r} and a step.{known}"
        )
    if discarded:
        warnings.warn(
            f"plot_losses: left out {len(discarded)} of the {len(discarded) + len(points)} points "
            f"of {name}: {some(dict.fromkeys(discarded), 2)}.",
            stacklevel=3,
        )
    return tuple(np.array(points, dtype=float).T)


def _smoothed(values: Any, window: int) -> Any:
    """The mean of the finite ones among each value and those before it. Gaps stay."""
    finite, kernel = ~np.isnan(values), np.ones(min(window, len(values)))
    total, count = (np.convolve(x, kernel)[: len(values)] for x in (np.nan_to_num(values), finite))
    return np.where(finite, total / np.maximum(count, 1), np.nan)
