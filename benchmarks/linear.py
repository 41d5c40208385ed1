"""Time forward and backward of one linear layer: fp8fn, torchao and no FP8, in turn in one run.

On a CPU the baseline is fp32 and torchao emulates. On a GPU the baseline is bf16.

    python benchmarks/linear.py
"""

import argparse
import copy
import dataclasses
import importlib.metadata
import platform
import random
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8fn

SHAPES = ["2048x128x512", "256x576x1536", "1024x576x1536", "1024x1536x576", "2048x1024x2048"]

Run = Callable[[], tuple[Tensor, ...]]


def contenders(shape: str, recipe: str, compiled: bool, device: torch.device) -> dict[str, Run]:
    """For each library, a function that returns the gradients of the input and the weight."""
    m, k, n = map(int, shape.split("x"))
    like = {"device": device, "dtype": torch.float32 if device.type == "cpu" else torch.bfloat16}
    torch.manual_seed(0)
    plain = nn.Linear(k, n, bias=False, **like)
    x = torch.randn(m, k, requires_grad=True, **like)
    cotangent = torch.randn(m, n, **like)

    config = Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, emulate=device.type == "cpu")
    theirs = convert_to_float8_training(copy.deepcopy(plain), config=config)

    def ours(x: Tensor) -> Tensor:
        return fp8fn.linear(x, plain.weight, recipe=recipe)

    def differentiate(forward: Callable[[Tensor], Tensor], owner: nn.Module) -> Run:
        forward = torch.compile(forward, fullgraph=True, dynamic=False) if compiled else forward
        return lambda: torch.autograd.grad(forward(x), [x, *owner.parameters()], cotangent)

    torch.compiler.reset()
    return {
        "plain": differentiate(plain, plain),
        "torchao": differentiate(theirs, theirs),
        "fp8fn": differentiate(ours, plain),
    }


def measure(runs: dict[str, Run], rounds: int, device: torch.device) -> dict[str, list[float]]:
    """Seconds for each run in each round. The order is shuffled, so none always follows another."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(3 + rounds):
        for name in random.sample(list(runs), len(runs)):
            start = time.perf_counter()
            runs[name]()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: seconds[3:] for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="each as MxKxN")
    parser.add_argument("--recipes", nargs="+", default=["tensorwise", "rowwise"])
    parser.add_argument("--modes", nargs="+", default=["eager", "compiled"])
    parser.add_argument("--rounds", type=int, default=31)
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    hardware = torch.cuda.get_device_name() if device.type == "cuda" else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, ", end="")
    print(f"torchao {importlib.metadata.version('torchao')}, medians of {args.rounds} rounds\n")
    print("| Shape | Recipe | Mode | plain ms | torchao ms | fp8fn ms | torchao / fp8fn | fp8fn / plain |")  # fmt: skip # noqa: E501
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for shape in args.shapes:
        for recipe in args.recipes:
            for mode in args.modes:
                runs = contenders(shape, recipe, mode == "compiled", device)
                for ours, theirs in zip(runs["fp8fn"](), runs["torchao"](), strict=True):
                    error = (ours - theirs).float().norm() / theirs.float().norm()
                    assert error < 2e-3, f"the gradients differ from torchao's by {error:.3f}"
                times = measure(runs, args.rounds, device)
                cells = [f"{1e3 * statistics.median(seconds):.1f}" for seconds in times.values()]
                for over, under in (("torchao", "fp8fn"), ("fp8fn", "plain")):
                    ratios = (a / b for a, b in zip(times[over], times[under], strict=True))
                    cells.append(f"{statistics.median(ratios):.2f}")
                print(f"| {' | '.join([shape, recipe, mode, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
