"""The peak memory of each rank of a pipeline, against one process's for the same microbatches.

python benchmarks/pipeline_memory.py

A step is the gradients, clipping and AdamW, and the peak includes parameters and optimizer state.
Each rank runs by itself in a fake job, since the profiler misses what gloo frees on its threads.
"""

import argparse
from typing import Any

import torch
import transformers
from recording import join_fake_job, peak_bytes
from torch.utils._pytree import tree_leaves

from fp8fn import optim, parallel


def peak(module: Any, tokens: torch.Tensor, ranks: int, rank: int, **options: Any) -> int:
    join_fake_job(ranks, rank)
    mesh = parallel.make_mesh(pp=ranks)
    model = parallel.parallelize(module, mesh, skip="lm_head", **options)
    (params, state), optimizer = model.init(), optim.adamw()
    opt_state = optimizer.init(params)

    def step() -> None:
        _, (grads, _) = model.value_and_grad(params, state, tokens, labels=tokens)
        factor = optim.clip_factor(parallel.global_norm(grads, model.specs, mesh), 1.0)
        optimizer.update(params, grads, opt_state, grad_factor=factor, donate=True)

    found = peak_bytes(step) + sum(x.nbytes for x in tree_leaves((params, opt_state)))
    torch.distributed.destroy_process_group()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--microbatches", type=int, default=4)
    args = parser.parse_args()

    config = transformers.LlamaConfig(
        vocab_size=8 * args.width,
        hidden_size=args.width,
        intermediate_size=7 * args.width // 2,
        num_hidden_layers=args.layers,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    module = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(config.vocab_size, (args.microbatches, args.length))
    print("| Step | One process, MiB | First rank | Last rank |\n|---|--:|--:|--:|")
    for title, remat in (("", ()), (", with `remat`", "model.layers")):
        options = {"microbatches": args.microbatches, "remat": remat}
        alone = peak(module, tokens, 1, 0, **options)
        for schedule, stages in (("1F1B", 2), ("Interleaved", 4)):
            shares = [peak(module, tokens, 2, n, stages=stages, **options) / alone for n in (0, 1)]
            cells = [schedule + title, f"{alone / 2**20:.0f}", *(f"{x:.2f}" for x in shares)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
