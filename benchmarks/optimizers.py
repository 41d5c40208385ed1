"""The time of one update with AdamW, compact AdamW and torchao's AdamW8bit, taken in turns.

    python benchmarks/optimizers.py

The parameters have the shapes of four blocks of SmolLM2-135M. torchao compiles its update.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
from contest import DEVICE, measure
from torchao.optim import AdamW8bit

from fp8fn import optim

SHAPES = ([(576, 576), (192, 576)] * 2 + [(1536, 576)] * 3 + [(576,)] * 2) * 4


def tensors(dtype: torch.dtype) -> list[torch.Tensor]:
    return [0.1 * torch.randn(shape, dtype=dtype, device=DEVICE) for shape in SHAPES]


def ours(dtype: torch.dtype, compact: bool) -> Callable[[], Any]:
    optimizer, params, grads = optim.adamw(compact=compact), tensors(dtype), tensors(dtype)
    opt_state = optimizer.init(params)
    return lambda: optimizer.update(params, grads, opt_state, donate=True)


def theirs(dtype: torch.dtype) -> Callable[[], Any]:
    params = tensors(dtype)
    for param, grad in zip(params, tensors(dtype), strict=True):
        param.grad = grad
    return AdamW8bit(params).step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    runs = {
        ("`adamw()`", "fp32"): ours(torch.float32, compact=False),
        ("`adamw(compact=True)`", "bf16"): ours(torch.bfloat16, compact=True),
        ("torchao's `AdamW8bit`", "bf16"): theirs(torch.bfloat16),
        ("torchao's `AdamW8bit`", "fp32"): theirs(torch.float32),
    }
    print("| Optimizer | Parameters | ms |\n|---|---|--:|")
    for key, seconds in measure(runs, parser.parse_args().rounds).items():
        print(f"| {' | '.join(key)} | {1e3 * statistics.median(seconds):.1f} |")


if __name__ == "__main__":
    main()
