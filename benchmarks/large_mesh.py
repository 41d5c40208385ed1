"""Trace a large model's training step on meta tensors, as one rank of a fake mesh.

python benchmarks/large_mesh.py [llama-3-70b | llama-3-405b | deepseek-v3] [--rank -1]
"""

import argparse
import math
import time
from typing import Any

import torch
import transformers
from recording import Collectives, join_fake_job
from torch.utils._pytree import tree_leaves

import fp8fn
from fp8fn import optim, parallel
from fp8fn.kernels import targets

# Each model's mesh, and the length of its sequences.
JOBS = {
    "llama-3-70b": ({"dp": 64, "tp": 8}, 8192),
    "llama-3-405b": ({"pp": 16, "dp": 8, "tp": 8}, 8192),
    "deepseek-v3": ({"pp": 16, "ep": 64}, 4096),
}


def config_of(name: str) -> Any:
    if name == "deepseek-v3":
        return transformers.DeepseekV3Config()
    width, hidden, blocks = (8192, 28672, 80) if name == "llama-3-70b" else (16384, 53248, 126)
    return transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=blocks,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="llama-3-70b", choices=JOBS)
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--recipe", default="rowwise")
    parser.add_argument("--rank", type=int, default=0, help="-1 is the last")
    args = parser.parse_args()

    (sizes, length), config = JOBS[args.model], config_of(args.model)
    config.num_hidden_layers = args.layers or config.num_hidden_layers
    ranks = math.prod(sizes.values())
    join_fake_job(ranks, args.rank % ranks)
    mesh = parallel.make_mesh(**sizes)
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.zeros(sizes.get("pp", 1), length, dtype=torch.long)  # one for a microbatch
        mask = torch.ones(1, 1, length, length, dtype=torch.bool)  # or transformers reads values
    model = parallel.parallelize(module, mesh, args.recipe, skip=["lm_head"])
    (params, state), optimizer = model.init(), optim.adamw(compact=True)

    start = time.perf_counter()
    with targets.assume(targets.nvidia(90, triton=False)), Collectives() as sent:
        _, (grads, observed) = model.value_and_grad(
            params, state, tokens, attention_mask=mask, labels=tokens
        )
        norm = parallel.global_norm(grads, model.specs, mesh)
        grads, _ = optim.clip_by_global_norm(grads, 1.0, norm=norm)
        params, opt_state = optimizer.update(params, grads, optimizer.init(params))
        state = fp8fn.update_state(state, observed)

    held = sum(x.nbytes for x in tree_leaves((params, grads, opt_state, state)))
    print(f"{module.num_parameters():,} parameters, traced in {time.perf_counter() - start:.0f} s")
    print(f"Rank {args.rank % ranks} of {ranks}," + repr(model).partition("\n  on the mesh")[2])
    print(f"Parameters, gradients and state on this rank: {held / 2**30:.2f} GiB\n")
    print("| Collective | dtype | Calls | GiB from this rank |\n|---|---|--:|--:|")
    for (name, dtype), counts in sorted(sent.sizes.items()):
        print(f"| {name} | {dtype} | {len(counts)} | {sum(counts) / 2**30:.3f} |")


if __name__ == "__main__":
    main()
