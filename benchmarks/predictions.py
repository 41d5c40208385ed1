"""Print the tables of predictions in docs/performance.md. Nothing is timed, and no GPU is needed.

python benchmarks/predictions.py           # print them
python benchmarks/predictions.py --write   # and put them into the page
"""

import argparse
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from fp8fn import costs
from fp8fn.cli.estimate import weightless
from fp8fn.costs import _workloads
from fp8fn.costs._workloads import BLOCK_TARGET, CAST_TARGET, LINEAR_TARGETS, LLAMA_3_8B, Problem

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
META = torch.device("meta")
RECIPES = ["delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]

H100 = costs.GPU.named("h100")
GRAND_TETON = dataclasses.replace(H100, memory=96 * 2**30, bandwidth=2.4e12)

# For each system: the model, the arguments of `estimate`, the tokens a second that a GPU did in
# bf16, and the speed-up under each recipe. The page gives the sources.
STEPS = {
    "torchao, 8B, 8 GPUs": (
        *("llama-3-8b", {"dp": 8, "batch_size": 8}),
        *(6150, {"tensorwise": 1.25, "rowwise": 1.10}),
    ),
    "torchao, 70B, 512 GPUs": (
        *("llama-3-70b", {"dp": 512, "batch_size": 512, "remat": "model.layers"}),
        *(960, {"tensorwise": 1.51}),
    ),
    "torchtitan, 70B, `dp=32, tp=8`": (
        "llama-3-70b",
        {"dp": 32, "tp": 8, "batch_size": 32 * 16, "remat": "model.layers", "gpu": GRAND_TETON},
        *(597, {"tensorwise": 1.36, "rowwise": 1.00}),
    ),
    "torchtitan, 8B, `dp=8, tp=8`": (
        *("llama-3-8b", {"dp": 8, "tp": 8, "batch_size": 8 * 12, "gpu": GRAND_TETON}),
        *(4378, {"tensorwise": 1.16, "rowwise": 0.85}),
    ),
    "COAT, Llama-2": (
        *("llama-2-7b", {"dp": 4, "batch_size": 16, "seq_len": 2048}),
        *(None, {"tensorwise": 1.43}),
    ),
}
ENGINE_TOKENS = 31 * 512
ENGINE_LINEARS = [(4096, 12288), (4096, 4096), (4096, 16384), (16384, 4096)]
ENGINE_SPEEDUPS = {"delayed": 1.69, "tensorwise": 1.57, "blockwise": 1.41}


def layer_cost(problem: Problem, recipe: str, gpu: costs.GPU = H100) -> costs.Cost:
    if recipe == "none":
        return costs.trace(problem.layer(problem.module), gpu=gpu)
    return costs.trace(_workloads.in_fp8(problem, recipe), gpu=gpu)


def published() -> Iterator[list[str]]:
    yield [
        *("System", "Recipe", "Published", "Predicted", "Error"),
        "bf16 tokens a second and GPU: published, predicted",
    ]

    def compare(theirs: float, ours: float) -> list[str]:
        return [f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs - 1:+z.0%}"]

    card = costs.GPU.named("h200-nvl")
    problems = [_workloads.linear_problem(ENGINE_TOKENS, k, n, META) for k, n in ENGINE_LINEARS]
    layers = {r: [layer_cost(p, r, card) for p in problems] for r in ("none", *ENGINE_SPEEDUPS)}
    bf16 = sum(cost.seconds for cost in layers["none"])
    for recipe, theirs in ENGINE_SPEEDUPS.items():
        ours = bf16 / sum(cost.seconds for cost in layers[recipe])
        yield ["Transformer Engine, linear layers", recipe, *compare(theirs, ours), ""]
    bare = bf16 / sum(cost.times["matmuls"] for cost in layers["tensorwise"])
    yield ["Transformer Engine, matmuls alone", "tensorwise", *compare(1.92, bare), ""]

    for system, (name, options, rate, speedups) in STEPS.items():
        module, options = weightless(name, torch.float32), {"seq_len": 8192} | options
        tokens = options["batch_size"] * options["seq_len"] / options["dp"] / options.get("tp", 1)
        for recipe, theirs in speedups.items():
            found = costs.estimate(module, recipe, skip="lm_head", **options)
            rates = f"{rate:,}, {tokens / found.bf16.seconds:,.0f}" if rate else ""
            yield [system, recipe, *compare(theirs, found.speedup), rates]
            rate = None


def least_for_linear(recipe: str, k: int, n: int, *, casts_input: bool = True) -> int:
    """Three matmuls that read their operands and write bf16, and the casts that feed them."""
    m = LLAMA_3_8B.tokens
    x, weight, grad = (
        torch.empty(s, dtype=torch.bfloat16, device=META) for s in ((m, k), (n, k), (m, n))
    )
    elements = m * k + n * k + m * n
    if recipe == "none":
        return (2 * 2 + 2) * elements
    if recipe == "rowwise_with_gw_hp":  # X and G also serve in bf16, and W has one scale as well
        matmuls = 3 * (m * k + m * n) + 2 * n * k + 2 * elements
        casts = _workloads.least_cast_bytes(weight, "tensorwise")
    else:
        matmuls, casts = (2 + 2) * elements, _workloads.least_cast_bytes(weight, recipe)
    return (
        matmuls
        + casts
        + sum(_workloads.least_cast_bytes(t, recipe) for t in [grad, x][: 1 + casts_input])
    )


def least_for_block(recipe: str) -> int:
    """Its linear layers and its attention. Norms, rotations, SwiGLU and residuals are free."""
    tokens, width, hidden, heads, shared_heads, *_ = LLAMA_3_8B
    shared = width * shared_heads // heads
    first = [(width, width), (width, width), (width, hidden), (hidden, width)]
    following = [(width, shared), (width, shared), (width, hidden)]  # their input is cast already
    linears = sum(least_for_linear(recipe, *sizes) for sizes in first)
    linears += sum(least_for_linear(recipe, *sizes, casts_input=False) for sizes in following)
    # Forward touches q, k, v and the result. Backward touches those and their gradients.
    return linears + 3 * 2 * tokens * (2 * width + 2 * shared)


def traffic() -> Iterator[list[str]]:
    yield [
        *("Work", "Recipe", "Traced MiB", "Least MiB", "Traced / least"),
        *("Predicted", "At the least bytes", "Target", "Measured"),
    ]

    def row(
        work: str, recipe: str, cost: costs.Cost, least: int, baseline: float, target: float | None
    ) -> list[str]:
        """The figures are `baseline` seconds over the work's."""
        sizes = [f"{n / 2**20:,.0f}" for n in (cost.traffic, least)]
        waste = (cost.traffic - least) / (H100.bandwidth * H100.memory_efficiency)
        figures = [cost.traffic / least, baseline / cost.seconds, baseline / (cost.seconds - waste)]
        goal = [f"{target:.2f}", "not measured"] if recipe in LINEAR_TARGETS else ["", ""]
        cells = [*sizes, *(f"{figure:.2f}" for figure in figures), *goal]
        return (
            [work, "bf16", *cells[:3], "", "", "", ""]
            if recipe == "none"
            else [work, recipe, *cells]
        )

    tokens, width, hidden, *_ = LLAMA_3_8B
    x = torch.empty(tokens, hidden, dtype=torch.bfloat16, device=META)
    copy = 2 * x.nbytes / costs.trace(torch.clone, x).seconds
    for recipe in RECIPES:
        cost = costs.trace(_workloads.cast(x, recipe))
        least = _workloads.least_cast_bytes(x, recipe)
        yield row(f"Cast {tokens}x{hidden}", recipe, cost, least, least / copy, CAST_TARGET)

    for k, n in ((width, width), (width, hidden)):
        work, problem = f"Linear {tokens}x{k}x{n}", _workloads.linear_problem(tokens, k, n, META)
        found = {recipe: layer_cost(problem, recipe) for recipe in ("none", *RECIPES)}
        for recipe, cost in found.items():
            least, target = least_for_linear(recipe, k, n), LINEAR_TARGETS.get(recipe)
            yield row(work, recipe, cost, least, found["none"].seconds, target)

    problem = _workloads.block_problem(LLAMA_3_8B, META)
    found = {recipe: layer_cost(problem, recipe) for recipe in ("none", *RECIPES)}
    for recipe, cost in found.items():
        least = least_for_block(recipe)
        yield row("Block", recipe, cost, least, found["none"].seconds, BLOCK_TARGET)


def markdown(rows: Iterator[list[str]]) -> str:
    """A table whose first two columns are text. The first is left empty where it repeats."""
    header = next(rows)
    lines, last = [f"| {' | '.join(header)} |", "|---|---|" + "--:|" * (len(header) - 2)], ""
    for first, *cells in rows:
        line = f"| {' | '.join(['' if first == last else first, *cells])} |"
        lines.append(re.sub(" +", " ", line))
        last = first
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help=f"replace the tables in {PAGE.name}")
    args = parser.parse_args()
    for table in (traffic, published):
        text = markdown(table())
        print(text, flush=True)
        if args.write:  # the old table is the one with the same header
            old = re.escape(text.splitlines()[0]) + r"\n(\|.*\n)*"
            page, count = re.subn(old, text, PAGE.read_text())
            assert count == 1, f"{PAGE.name} has {count} tables with this header"
            PAGE.write_text(page)


if __name__ == "__main__":
    main()
