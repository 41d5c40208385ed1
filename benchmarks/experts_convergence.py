"""Held-out loss of a small mixture of experts that `fp8fn train` trains under each recipe.

Each run is added to --results as it ends, and runs that are there are skipped.

    python benchmarks/experts_convergence.py
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.01,
}
FLAGS = "--batch-size 8 --seq-len 64 --lr 2e-3 --warmup 30 --schedule cosine"
STEPS, SEEDS, RECIPES = 400, (0, 1, 2), ("none", "rowwise", "blockwise")
LAST = 50  # steps, over which the figures of training are averaged

Run = dict[str, Any]


def train(recipe: str, seed: int, steps: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        own = f"--recipe {recipe} --seed {seed} --steps {steps} --eval-every {steps}"
        command = [sys.executable, "-m", "fp8fn", "train", *FLAGS.split(), *own.split()]
        paths = ["--model", f"{folder}/config.json", "--out", f"{folder}/run"]
        subprocess.run([*command, *paths], check=True, stdout=subprocess.DEVNULL)
        rows = read(Path(folder, "run/metrics.jsonl"))
    means = {
        key: statistics.fmean(row[key] for row in rows[-LAST:]) for key in ("loss", "max_load")
    }
    run = {"recipe": recipe, "seed": seed, "steps": steps, "held_out": rows[-1]["eval_loss"]}
    return run | means | {"skipped": sum(row["skipped"] for row in rows)}


def read(path: Path) -> list[Run]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def table(runs: list[Run]) -> str:
    """A gap is the percent above `none` on the same seed, and the spread is that of `none`."""
    base = {run["seed"]: run["held_out"] for run in runs if run["recipe"] == "none"}
    spread = 100 * statistics.stdev(base.values()) / statistics.fmean(base.values())
    lines = [
        "| Run | Held-out loss | Gap | By seed | Largest load | Target |",
        "|---|--:|--:|---|--:|---|",
    ]
    for recipe in RECIPES:
        own = [run for run in runs if run["recipe"] == recipe]
        losses, load = [run["held_out"] for run in own], [run["max_load"] for run in own]
        gaps = [100 * (run["held_out"] / base[run["seed"]] - 1) for run in own]
        gap, by_seed = statistics.fmean(gaps), ", ".join(f"{gap:+.2f}" for gap in gaps)
        verdict = (
            "within the spread" if abs(gap) <= spread else "lower" if gap < 0 else "**missed**"
        )
        cells = [f"{gap:+.2f}%", by_seed, f"{statistics.fmean(load):.2f}", verdict]
        if recipe == "none":
            cells = ["", "", cells[2], f"a spread of {spread:.2f}%"]
        loss = f"{statistics.fmean(losses):.4f} ± {statistics.stdev(losses):.4f}"
        lines.append(f"| {' | '.join([f'`{recipe}`', loss, *cells])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=Path("runs/experts_convergence.jsonl"))
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    runs = [run for run in read(args.results) if run["steps"] == args.steps]
    done = {(run["recipe"], run["seed"]) for run in runs}
    for recipe, seed in [(r, s) for s in SEEDS for r in RECIPES if (r, s) not in done]:
        runs.append(run := train(recipe, seed, args.steps))
        print(f"{recipe}, seed {seed}: {run['held_out']:.4f}", flush=True)
        with args.results.open("a") as file:
            file.write(json.dumps(run) + "\n")
    print(table(runs))


if __name__ == "__main__":
    main()
