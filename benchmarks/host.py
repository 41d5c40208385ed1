"""Host time, launches and host syncs of forward and backward, beside compiled bf16.

The model is two blocks of Llama-3-8B with its embedding, head and loss, on 8,192 tokens. It runs on
the dry GPU, where kernels take no time, so this says nothing about a real card's own time.

    scripts/dry-gpu python -m benchmarks.host
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import fp8fn
from tests.dry_gpu.counters import counting

TOKENS, WARM_UP = 8192, 3
RECIPES = ["none", "tensorwise", "delayed", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]
MODES = ["eager", "blocks compiled", "compiled"]

Run = Callable[[], Any]


def llama(blocks: int = 2, dtype: torch.dtype = torch.bfloat16) -> Any:
    config = transformers.LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=blocks,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=TOKENS,
        use_cache=False,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def baseline(module: Any, tokens: torch.Tensor) -> Run:
    """The plain module, compiled with its own loss."""
    loss = torch.compile(lambda: module(tokens, labels=tokens).loss, fullgraph=True)
    params = list(module.parameters())
    return lambda: torch.autograd.grad(loss(), params)


def in_fp8(module: Any, tokens: torch.Tensor, recipe: str, mode: str) -> Run:
    """As the command runs it: the head in high precision, and the chunked loss."""
    options = {"compile": "model.layers"} if mode == "blocks compiled" else {}
    model = fp8fn.transform(module, recipe, skip="lm_head", **options)
    params, state = model.init()
    step = fp8fn.value_and_grad(lambda p, s: model.loss(p, s, tokens, labels=tokens), (0, 1))
    step = torch.compile(step, fullgraph=True) if mode == "compiled" else step
    return lambda: step(params, state)


def counts_of(run: Run) -> dict[str, int]:
    for _ in range(WARM_UP):
        run()
    with counting() as counts:
        run()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", default=RECIPES, choices=RECIPES)
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--rounds", type=int, default=41)
    args = parser.parse_args()
    module, tokens = llama(), torch.zeros(1, TOKENS, dtype=torch.long, device="cuda")
    runs = {("bf16", "compiled"): baseline(module, tokens)}
    runs |= {(r, m): in_fp8(module, tokens, r, m) for r in args.recipes for m in args.modes}
    with torch._dynamo.config.patch(recompile_limit=len(runs)):
        counts = {key: counts_of(run) for key, run in runs.items()}
    times: dict[Any, list[float]] = {key: [] for key in runs}
    for _ in range(args.rounds):
        for key, run in runs.items():
            start = time.perf_counter()
            run()
            times[key].append(time.perf_counter() - start)

    print(f"torch {torch.__version__}, medians of {args.rounds} rounds\n")
    print("| Recipe | Mode | Host ms | Over bf16 | Launches | Over bf16 | GEMMs | Syncs |")
    print("|---|---|" + "--:|" * 6)
    milliseconds = {key: 1e3 * statistics.median(seconds) for key, seconds in times.items()}
    first = next(iter(runs))
    for key, found in counts.items():
        ms, launches = milliseconds[key], found["launches"]
        cells = [*key, f"{ms:.1f}", f"{ms / milliseconds[first]:.1f}", launches]
        cells += [f"{launches / counts[first]['launches']:.2f}", found["gemm"], found["sync"]]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
