"""Trace a Llama-3-70B training step on meta tensors, as one rank of a fake mesh of 512.

python benchmarks/large_mesh.py
"""

import argparse
import time
from typing import Any

import torch
import transformers
from recording import Collectives, join_fake_job
from torch.utils._pytree import tree_leaves

import fp8fn
from fp8fn import optim, parallel
from fp8fn.kernels import targets
from fp8fn.parallel import P

LENGTH = 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--recipe", default="rowwise")
    args = parser.parse_args()

    join_fake_job(512)
    mesh = parallel.make_mesh(dp=64, tp=8)
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=args.layers,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        module = transformers.LlamaForCausalLM(config).bfloat16()
        tokens = torch.zeros(1, LENGTH, dtype=torch.long)
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool)  # or transformers reads values
    model = parallel.parallelize(module, mesh, args.recipe, skip=["lm_head"])
    (params, state), optimizer = model.init(), optim.adamw()

    def loss(params: Any, state: Any, tokens: torch.Tensor) -> torch.Tensor:
        return model.apply(params, state, tokens, attention_mask=mask, labels=tokens).loss

    mapped = parallel.shard_map(loss, mesh, (model.specs, P(), model.batch_spec), P())
    start = time.perf_counter()
    with targets.assume(targets.nvidia(90, triton=False)), Collectives() as sent:
        _, (grads, observed) = fp8fn.value_and_grad(mapped, (0, 1))(params, state, tokens)
        norm = parallel.global_norm(grads, model.specs, mesh)
        grads, _ = optim.clip_by_global_norm(grads, 1.0, norm=norm)
        params, opt_state = optimizer.update(params, grads, optimizer.init(params))
        state = fp8fn.update_state(state, observed)

    held = sum(x.nbytes for x in tree_leaves((params, grads, opt_state, state)))
    print(f"{module.num_parameters():,} parameters, traced in {time.perf_counter() - start:.0f} s")
    print(f"Parameters, gradients and state on this rank: {held / 2**30:.2f} GiB\n")
    print("| Collective | dtype | Calls | GiB from this rank |\n|---|---|--:|--:|")
    for (name, dtype), sizes in sorted(sent.sizes.items()):
        print(f"| {name} | {dtype} | {len(sizes)} | {sum(sizes) / 2**30:.3f} |")


if __name__ == "__main__":
    main()
