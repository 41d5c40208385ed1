"""Print the tables of docs/convergence.md from the results of convergence.py, and draw its picture.

python benchmarks/convergence_report.py --plot convergence.png
"""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

from convergence import CHAT, EXACT_RECIPES, FINETUNE, PRETRAIN, RECIPES, finished
from matplotlib.axes import Axes
from matplotlib.figure import Figure

TARGET = 0.25  # percent
COLORS = ["black", "#e69f00", "#d55e00", "#0072b2", "#56b4e9", "#009e73", "#cc79a7"]

Results = dict[tuple[str, int], dict[str, Any]]
Measure = Callable[[dict[str, Any]], float]


def own(run: dict[str, Any]) -> float:
    return run["own"]


def on_curve(key: str, index: int = -1) -> Measure:
    return lambda run: run["curve"][index][key]


def names(results: Results) -> list[str]:
    """Each recipe, followed by its runs with changes."""
    order, found = RECIPES + EXACT_RECIPES, {name for name, _ in results if seeds(results, name)}
    return sorted(found, key=lambda name: (order.index(name.split("+")[0]), len(name), name))


def seeds(results: Results, name: str) -> list[int]:
    """Those that have run both under `name` and under `none`."""
    return sorted(seed for run, seed in results if run == name and ("none", seed) in results)


def values(results: Results, name: str, measure: Measure) -> list[float]:
    return [measure(results[name, seed]) for seed in seeds(results, name)]


def gaps(results: Results, name: str, measure: Measure) -> list[float]:
    """For each seed, the percent by which `name` is above `none` on the same seed."""
    pairs = ((results[name, seed], results["none", seed]) for seed in seeds(results, name))
    return [100 * (measure(run) / measure(base) - 1) for run, base in pairs]


def spread(results: Results) -> float:
    """The standard deviation of `none` between seeds, in percent."""
    losses = values(results, "none", own)
    return 100 * stdev(losses) / mean(losses) if len(losses) > 1 else 0.0


def verdict(gap: float, between_seeds: float) -> str:
    if abs(gap) <= TARGET:
        return f"within {TARGET}%"
    if abs(gap) <= between_seeds:
        return "within the spread"
    return "lower" if gap < 0 else "**missed**"


def table(results: Results, *, spread_counts: bool = True) -> str:
    rows = [
        "| Run | Held-out loss | Gap | By seed | Gap, evaluated in fp32 | Gap in training loss | Target |",  # noqa: E501
        "|---|--:|--:|---|--:|--:|---|",
    ]
    for name in names(results):
        losses, by_seed = values(results, name, own), gaps(results, name, own)
        cells = [f"{mean(losses):.4f}" + (f" ± {stdev(losses):.4f}" if len(losses) > 1 else "")]
        if name == "none":
            cells += [""] * 5
        else:
            cells += [f"{mean(by_seed):+.2f}%", ", ".join(f"{gap:+.2f}" for gap in by_seed)]
            for key in ("held_out", "training"):
                cells.append(f"{mean(gaps(results, name, on_curve(key))):+.2f}%")
            cells.append(verdict(mean(by_seed), spread(results) if spread_counts else 0))
        rows.append(f"| `{name}` | {' | '.join(cells)} |")
    return "\n".join(rows)


def cosines(results: Results) -> str:
    rows = [
        "| Run | In FP8 | Loss before | Steps 1 to 6 | Median of 15 | Lowest |",
        "|---|--:|--:|---|--:|--:|",
    ]
    for name in names(results):
        if found := (run := results.get((name, 0), {})).get("cosines"):
            before = 100 * (run["before"] / results["none", 0]["before"] - 1)
            first = ", ".join(f"{cosine:.2f}" for cosine in found[:6])
            figures = f"{run['in_fp8']:.0%} | {before:+.2f}% | {first}"
            rows.append(f"| `{name}` | {figures} | {median(found):.2f} | {min(found):.2f} |")
    return "\n".join(rows)


def draw_curves(axes: Axes, results: Results) -> None:
    for name, color in zip(RECIPES, COLORS, strict=True):
        if found := seeds(results, name):
            steps = [point["step"] for point in results[name, found[0]]["curve"]]
            curve = [values(results, name, on_curve("held_out", n)) for n in range(len(steps))]
            axes.plot(steps, [*map(mean, curve)], ".-", color=color, linewidth=1, label=name)
    axes.set(xlabel="step", ylabel="held-out loss, evaluated in fp32")


def draw_gaps(axes: Axes, results: Results) -> None:
    others, colors = names(results)[1:], dict(zip(RECIPES, COLORS, strict=True))
    axes.axvspan(-spread(results), spread(results), color="0.92", label="spread between seeds")
    axes.axvspan(-TARGET, TARGET, color="0.8", label=f"±{TARGET}%")
    axes.axvline(0, color="black", linewidth=0.5)
    for row, name in enumerate(others):
        by_seed = gaps(results, name, own)
        axes.plot(by_seed, [row] * len(by_seed), "o", color=colors.get(name.split("+")[0], "0.4"))
    axes.set_yticks(range(len(others)), others)
    axes.set(xlabel="% above none on the same seed", ylim=(len(others) + 0.5, -0.5))


def picture(results: Results) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_curves(left, results)
    draw_gaps(right, results)
    left.set_title("Mean over the seeds")
    right.set_title("Last held-out loss, under the run's own recipe")
    left.legend()
    right.legend(loc="lower center", ncols=2)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=Path("runs/convergence.jsonl"))
    parser.add_argument("--steps", type=int, default=PRETRAIN.steps, help="those of pretrain")
    parser.add_argument("--plot", type=Path, help="the picture's file")
    args = parser.parse_args()
    new = finished(args.results, dataclasses.replace(PRETRAIN, steps=args.steps))
    tuned = {"finetune": finished(args.results, FINETUNE), "chat": finished(args.results, CHAT)}
    if not any(map(names, [new, *tuned.values()])):
        parser.error(f"{args.results} holds no run of `none` to compare with.")
    for title, results in ({"pretrain": new} | tuned).items():
        if names(results):
            print(f"{title}\n\n{table(results, spread_counts=title not in tuned)}\n")
        if names(results) and title in tuned:
            print(f"{cosines(results)}\n")
    if args.plot:
        picture(new).savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
