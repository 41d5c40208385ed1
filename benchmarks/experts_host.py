"""Launches, host syncs, host time and peak memory of one block of Qwen3-30B-A3B, on 8,192 tokens.

    scripts/dry-gpu python -m benchmarks.experts_host [--compile]

With --compile, the block is compiled. On "ep", this is the first of 8 ranks that send nothing.
"""

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import fp8fn
from benchmarks.recording import join_fake_job
from fp8fn.parallel import P, parallelize, shard_map
from tests.dry_gpu.counters import counting

TOKENS = 8192
SIZES = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "use_cache": False}


def step_of(recipe: str | None, ep: int, compiled: bool) -> Callable[[], Any]:
    """Forward and backward. Without a recipe, of transformers' own block with grouped matmuls."""
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=128, **SIZES)
    with torch.device("cuda"):
        module = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
    tokens = torch.zeros(1, TOKENS, dtype=torch.long, device="cuda")
    if recipe is None:
        if compiled:
            module.model.layers[0].compile()
        return lambda: torch.autograd.grad(
            module(tokens, labels=tokens).loss, [*module.parameters()]
        )

    def loss(params: Any, state: Any, tokens: torch.Tensor) -> torch.Tensor:
        return model.loss(params, state, tokens, labels=tokens)

    options: Any = {"compile": ["model.layers"] * compiled, "skip": "lm_head"}
    if ep == 1:
        model = fp8fn.transform(module, recipe, **options)
    else:
        mesh = torch.distributed.init_device_mesh("cuda", (ep,), mesh_dim_names=("ep",))
        model = parallelize(module, mesh, recipe, **options)
        loss = shard_map(loss, mesh, (model.specs, P(), model.batch_spec), P())
    params, state = model.init()
    return lambda: fp8fn.value_and_grad(loss, (0, 1))(params, state, tokens)


def measure(recipe: str | None, ep: int = 1, compiled: bool = False) -> dict[str, float]:
    if ep > 1:
        join_fake_job(ep)
    try:
        step = step_of(recipe, ep, compiled)
        step()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before, began = torch.cuda.memory_allocated(), time.perf_counter()
        with counting() as counts:
            step()
        taken, peak = time.perf_counter() - began, torch.cuda.max_memory_allocated() - before
        return {**counts, "ms": 1e3 * taken, "GiB": peak / 2**30}
    finally:
        if ep > 1:
            torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true")
    compiled = parser.parse_args().compile
    print("| Recipe | ep | Launches | Host syncs | Host ms | Peak GiB |\n|---|--:|--:|--:|--:|--:|")
    for recipe, ep in (None, 1), ("rowwise", 1), ("blockwise", 1), ("rowwise", 8):
        found = measure(recipe, ep, compiled)
        name, counts = recipe or "transformers, bf16", f"{found['launches']} | {found['sync']}"
        print(f"| {name} | {ep} | {counts} | {found['ms']:.0f} | {found['GiB']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
