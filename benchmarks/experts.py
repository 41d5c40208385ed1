"""Experts: their share of the FLOPs, the bytes sent and kept, and the time, measured on a CPU.

python benchmarks/experts.py [--parts flops sent kept predicted time]
"""

import argparse
import functools
import re
import statistics
from typing import Any

import contest
import torch
import transformers
from recording import Collectives, join_fake_job
from torch import Tensor
from torchao.prototype.moe_training import _to_mxfp8_then_scaled_grouped_mm
from torchao.quantization.quantize_.common import KernelPreference

import fp8fn
from fp8fn import costs
from fp8fn.costs._workloads import experts_problem
from fp8fn.kernels import targets
from fp8fn.parallel import combine, dispatch, make_mesh

# Each family's default config is that of this model.
MODELS = {
    "Mixtral-8x7B": ("mixtral", {}),
    "Qwen3-30B-A3B": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}),
    "DeepSeek-V3": ("deepseek_v3", {}),
    "gpt-oss-120b": ("gpt_oss", {}),
}
RECIPES = ["tensorwise", "rowwise", "blockwise", "mxfp8"]
SHAPES = [(2048, 8, 512, 1024), (4096, 32, 1024, 768), (1024, 4, 256, 256)]  # T, E, K and N
# T, H, I, E and k: Qwen3-30B-A3B's, with more tokens, and as one rank of 8 has it. Then Mixtral's.
LAYERS = [
    (8192, 2048, 768, 128, 8),
    (32768, 2048, 768, 128, 8),
    (8192, 2048, 768, 16, 8),
    (8192, 4096, 14336, 8, 2),
]


@functools.cache
def on_meta(name: str) -> Any:
    family, options = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **options)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )


def flops() -> None:
    print("| Model | In FP8, without the head | With the head in high precision |\n|---|--:|--:|")
    for name in MODELS:
        models = (
            fp8fn.transform(on_meta(name).model),
            fp8fn.transform(on_meta(name), skip="lm_head"),
        )
        shares = [re.findall(r"[\d.]+%", repr(model))[0] for model in models]
        print(f"| {name} | {' | '.join(shares)} |")


def routed(tokens: int, width: int, count: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, experts = torch.rand(tokens, count).topk(k)
    return torch.randn(tokens, width).bfloat16(), experts, weights


def sent() -> None:
    """What a rank puts into the collectives of `dispatch` and `combine`, over two rows of bf16."""
    join_fake_job(2)
    axis = make_mesh(ep=2)
    print(f"| Hidden size | {' | '.join(RECIPES)} |\n|--:|{'--:|' * len(RECIPES)}")
    for width in (256, 2048, 7168):
        x, experts, weights = (t.to("meta") for t in routed(4096, width, 128, 8))
        shares = []
        for recipe in RECIPES:
            with Collectives() as traffic:
                rows, routing = dispatch(
                    x, experts, axis, num_experts=128, weights=weights, recipe=recipe
                )
                combine(x.new_empty(rows.shape), routing)
            shares.append(sum(traffic.of("all_to_all")) / (2 * 8 * x.nbytes))
        print(f"| {width} | {' | '.join(f'{share:.3f}' for share in shares)} |")
    torch.distributed.destroy_process_group()


def bytes_kept(layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> int:
    """What autograd saves besides the parameters and the inputs."""
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.untyped_storage()), id):
        layer(*(x.requires_grad_(x.is_floating_point()) for x in inputs))
    given = {x.untyped_storage() for x in (*inputs, *layer.parameters())}
    return sum(storage.nbytes() for storage in saved - given)


def kept() -> None:
    """On meta tensors, with a CPU's rows and with an H100's, which are padded."""
    print("| Model | transformers MiB | fp8fn, CPU | fp8fn, H100 |\n|---|--:|--:|--:|")
    for name in MODELS:
        config, layer = on_meta(name).config, on_meta(name).model.layers[-1].mlp.experts
        count, k = len(layer.down_proj), config.num_experts_per_tok
        inputs = tuple(x.to("meta") for x in routed(8192, config.hidden_size, count, k))
        theirs, ours = bytes_kept(layer, inputs), fp8fn.transform(layer).to_module()
        shares = []
        for target in (targets.CPU, targets.nvidia(90)):
            with targets.assume(target):
                shares.append(f"{bytes_kept(ours, inputs) / theirs:.2f}")
        print(f"| {name} | {theirs / 2**20:.0f} | {' | '.join(shares)} |")


def predicted() -> None:
    """Not measured: forward and backward on an H100, as transformers' time over fp8fn's."""
    print("| T | H | I | E | k | transformers ms | rowwise | blockwise |\n|" + "--:|" * 8)
    for sizes in LAYERS:
        theirs, *ours = (seconds_on_h100(sizes, r) for r in (None, "rowwise", "blockwise"))
        cells = [*sizes, f"{1e3 * theirs:.1f}", *(f"{theirs / seconds:.2f}" for seconds in ours)]
        print(f"| {' | '.join(map(str, cells))} |")


def seconds_on_h100(sizes: tuple[int, ...], recipe: str | None) -> float:
    module, x, options, grad = experts_problem(sizes, torch.device("meta"))
    model = fp8fn.transform(module.bfloat16(), recipe or "none")
    params, state = model.init()

    def loss(params: Any, x: Tensor) -> Tensor:
        if recipe is None:
            return (torch.func.functional_call(module, params, x, options) * grad).sum()
        return (model.apply(params, state, x, **options) * grad).sum()

    return costs.trace(fp8fn.value_and_grad(loss, (0, 1)), params, x.detach().bfloat16()).seconds


def race(tokens: int, count: int, k: int, n: int, rounds: int) -> str:
    """mxfp8 in bf16. torchao's blocks of the weight's gradient are right for multiples of 32."""
    sizes = 32 * torch.randint(count, (tokens // 32,)).bincount(minlength=count)
    x, weight, grad = (torch.randn(s).bfloat16() for s in ((tokens, k), (count, n, k), (tokens, n)))
    leaves, ends = (x.requires_grad_(), weight.requires_grad_()), sizes.cumsum(0).int()

    def both(y: Tensor) -> tuple[Tensor, ...]:
        return y, *torch.autograd.grad(y, leaves, grad)

    emulated = functools.partial(
        _to_mxfp8_then_scaled_grouped_mm, kernel_preference=KernelPreference.EMULATED
    )
    runs: contest.Runs = {
        ("torchao", ""): lambda: both(emulated(x, weight.mT, ends)),
        ("fp8fn", ""): lambda: both(fp8fn.grouped_linear(x, weight, sizes, recipe="mxfp8")),
    }
    pairs = zip(*(run() for run in runs.values()), strict=True)
    gap = max((a.float() - b.float()).norm() / a.float().norm() for a, b in pairs)
    theirs, ours = contest.measure(runs, rounds).values()
    ratio = statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
    cells = [f"{1e3 * statistics.median(seconds):.0f}" for seconds in (theirs, ours)]
    return f"| {tokens} | {count} | {k} | {n} | {' | '.join(cells)} | {ratio:.2f} | {gap:.1e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = {"flops": flops, "sent": sent, "kept": kept, "predicted": predicted}
    parser.add_argument("--parts", nargs="+", default=[*parts, "time"], choices=[*parts, "time"])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    torch.manual_seed(0)
    for part in options.parts:
        if part in parts:
            parts[part]()
        else:
            print("| T | E | K | N | torchao ms | fp8fn ms | torchao / fp8fn | Difference |")
            print("|" + "--:|" * 8, *(race(*shape, options.rounds) for shape in SHAPES), sep="\n")
        print()


if __name__ == "__main__":
    main()
