"""Sharded training on CPUs: bytes gathered, peak memory, and time beside torchao's FSDP2.

python benchmarks/sharded.py
"""

import argparse
import copy
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from recording import Collectives, join_fake_job, peak_bytes
from torch import Tensor, nn

import fp8fn
from fp8fn import optim, parallel
from fp8fn.parallel import P

RANKS = 2
ALL_FP8 = ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"]


def llama(layers: int) -> nn.Module:
    """Blocks of 3.4 million parameters, and a vocabulary too small to matter."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=8,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def gradients(model: parallel.Parallelized) -> Callable[..., Any]:
    def loss(params: Any, state: Any, tokens: Tensor) -> Tensor:
        return model.apply(params, state, tokens, labels=tokens).loss

    mapped = parallel.shard_map(loss, model.mesh, (model.specs, P(), model.batch_spec), P())
    return fp8fn.value_and_grad(mapped, (0, 1))


def traffic() -> list[str]:
    rows = ["| Axis | Recipe | Bytes gathered / bf16's | All-reduces, 1 block | 3 blocks |"]
    rows.append("|---|---|--:|--:|--:|")
    for axis in ("dp", "tp"):
        mesh, in_bf16 = parallel.make_mesh(**{axis: RANKS}), 0
        for recipe in ["none", *ALL_FP8]:
            sent = {}
            for layers in (1, 3):
                model = parallel.parallelize(llama(layers).bfloat16(), mesh, recipe, skip="lm_head")
                with Collectives() as sent[layers]:
                    gradients(model)(*model.init(), torch.zeros(1, 16, dtype=torch.long))
            # The difference leaves out the embedding and the head, which are not in FP8.
            gathered = sum(sent[3].of("all_gather")) - sum(sent[1].of("all_gather"))
            in_bf16 = in_bf16 or gathered
            counts = " | ".join(str(len(each.of("all_reduce"))) for each in sent.values())
            rows.append(f"| {axis} | {recipe} | {gathered / in_bf16:.3f} | {counts} |")
    return rows


def memory(modes: list[str]) -> list[str]:
    """A whole step of one rank among 4. With so few tokens, activations hardly count."""
    join_fake_job(ranks := 4)
    module, optimizer = llama(4), optim.adamw()
    model = parallel.parallelize(module, parallel.make_mesh(dp=ranks), skip="lm_head")
    whole, block = (sum(p.nbytes for p in m.parameters()) for m in (module, module.model.layers[0]))
    rows = ["| Mode | Peak MiB | 1/W of the whole | plus two blocks |", "|---|--:|--:|--:|"]
    for mode in modes:
        step = make_step(model, optimizer, mode == "compiled")

        def run(step: Any = step) -> None:
            params, state = model.init()
            step(params, state, optimizer.init(params), torch.zeros(1, 8, dtype=torch.long))

        run()
        cells = (peak_bytes(run), 4 * whole / ranks, 4 * whole / ranks + 2 * block)
        rows.append(f"| {mode} | {' | '.join(f'{n / 2**20:.0f}' for n in cells)} |")
    return rows


def make_step(model: Any, optimizer: optim.Optimizer, compiled: bool) -> Callable[..., Any]:
    grad_fn = gradients(model)

    def step(params: Any, state: Any, opt_state: Any, tokens: Tensor) -> Any:
        loss, (grads, observed) = grad_fn(params, state, tokens)
        params, opt_state = optimizer.update(params, grads, opt_state, donate=True)
        return params, fp8fn.update_state(state, observed), opt_state, loss

    return torch.compile(step, fullgraph=True) if compiled else step


def our_step(module: nn.Module, mesh: Any, recipe: str, compiled: bool) -> Callable[..., Tensor]:
    model = parallel.parallelize(module, mesh, recipe, skip="lm_head")
    optimizer = optim.adamw(1e-4)
    (params, state), step = model.init(), make_step(model, optimizer, compiled)
    carry = [params, state, optimizer.init(params)]

    def run(tokens: Tensor) -> Tensor:
        *carry[:], loss = step(*carry, tokens)
        return loss

    return run


def their_step(module: Any, mesh: Any, recipe: str, compiled: bool) -> Callable[..., Tensor]:
    """As torchtitan sets it up: FP8 gathers for tensorwise, and each block compiled and sharded."""
    from torch.distributed.fsdp import fully_shard
    from torchao import float8

    config = dataclasses.replace(
        float8.Float8LinearConfig.from_recipe_name(recipe),
        emulate=True,
        enable_fsdp_float8_all_gather=recipe == "tensorwise",
    )
    float8.convert_to_float8_training(module.model, config=config)
    for block in module.model.layers:
        if compiled:
            block.compile()
        fully_shard(block, mesh=mesh)
    fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4)

    def run(tokens: Tensor) -> Tensor:
        loss = module(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if config.enable_fsdp_float8_all_gather:
            float8.precompute_float8_dynamic_scale_for_fsdp(module)
        return parallel.pmean(loss.detach(), mesh)

    return run


def speed(modes: list[str], rounds: int) -> list[str]:
    mesh, module = parallel.make_mesh(dp=RANKS), llama(2)
    tokens = parallel.shard(torch.randint(256, (4, 128)), P("dp"), mesh)
    rows = ["| Recipe | Mode | torchao ms | fp8fn ms | torchao / fp8fn |", "|---|---|--:|--:|--:|"]
    for recipe in ("tensorwise", "rowwise"):
        for mode in modes:
            torch.compiler.reset()
            settings = (mesh, recipe, mode == "compiled")
            steps = their_step(copy.deepcopy(module), *settings), our_step(module, *settings)
            times: tuple[list[float], ...] = ([], [])
            for number in range(2 + rounds):
                losses = []
                for step, seconds in zip(steps, times, strict=True):
                    start = time.perf_counter()
                    losses.append(float(step(tokens)))
                    seconds += [time.perf_counter() - start] if number >= 2 else []
                assert abs(losses[0] / losses[1] - 1) < 0.02, f"the losses differ: {losses}"
            theirs, ours = (1e3 * statistics.median(seconds) for seconds in times)
            ratio = statistics.median(a / b for a, b in zip(*times, strict=True))
            rows.append(f"| {recipe} | {mode} | {theirs:.0f} | {ours:.0f} | {ratio:.2f} |")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", default=["traffic", "memory", "speed"])
    parser.add_argument("--modes", nargs="+", default=["eager", "compiled"])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    parts = {
        "traffic": lambda: parallel.launch(traffic, RANKS)[0],
        "memory": lambda: memory(args.modes),
        "speed": lambda: parallel.launch(speed, RANKS, args.modes, args.rounds)[0],
    }
    print(f"torch {torch.__version__}")
    for name in args.parts:
        print("", *parts[name](), sep="\n", flush=True)


if __name__ == "__main__":
    main()
