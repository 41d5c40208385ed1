"""`fp8fn estimate`: a training step's predicted cost, from the model's config alone."""

import math
import warnings
from typing import Annotated, Any, Literal

import torch
from rich import filesize
from typer import Option

from fp8fn import costs
from fp8fn._model.huggingface.experts import find_experts, routers_of
from fp8fn._model.selection import select
from fp8fn._names import fold_name
from fp8fn._text import tabulate
from fp8fn.cli import UserError, as_user_error, configs, flags, models
from fp8fn.cli.console import say, size
from fp8fn.cli.flags import count
from fp8fn.optim._presets import param_dtype

# Width, hidden width, blocks, heads, key-value heads, vocabulary. Their repositories are gated.
LLAMAS = {
    "llama-2-7b": (4096, 11008, 32, 32, 32, 32000),
    "llama-2-13b": (5120, 13824, 40, 40, 40, 32000),
    "llama-3-8b": (4096, 14336, 32, 32, 8, 128256),
    "llama-3-70b": (8192, 28672, 80, 64, 8, 128256),
    "llama-3-405b": (16384, 53248, 126, 128, 8, 128256),
}

_SEQ_LEN = 8192


def weightless(name: str, dtype: torch.dtype) -> Any:
    """The model on the meta device, for a built-in name, a hub id, a folder or a config.json."""
    if name.lower() in LLAMAS:
        config = configs.llama_config(LLAMAS[name.lower()])
    else:
        try:
            config = configs.read_config(name)
        except UserError as error:
            raise UserError(f"{error} The built-in models are {', '.join(LLAMAS)}.") from None
    try:
        return configs.weightless(config, dtype)
    except Exception as error:  # each architecture has its own kinds
        raise UserError(f"cannot build {name} as a causal language model: {_gist(error)}") from None


def estimate(
    model: Annotated[
        str,
        Option(help=f"A Hugging Face id, a folder, a config.json, or one of {', '.join(LLAMAS)}."),
    ],
    gpu: Annotated[
        str, Option(help="a100, l4, l40s, h100, h100-pcie, h200, h200-nvl or b200.")
    ] = "h100",
    recipe: Annotated[str, Option(help=flags.RECIPE_HELP)] = "rowwise",
    batch_size: Annotated[
        int | None,
        count("Sequences in a step, over all ranks.", "one for each microbatch and rank"),
    ] = None,
    seq_len: Annotated[
        int | None, count("Tokens in each sequence.", "8192, or the model's limit")
    ] = None,
    dp: Annotated[int, count("Ranks that split the batch and the parameters.")] = 1,
    ep: Annotated[int, count("Ranks that split the batch and the experts.")] = 1,
    tp: Annotated[int, count("Ranks that split each layer.")] = 1,
    cp: Annotated[int, count("Ranks that split each sequence.")] = 1,
    pp: Annotated[int, count(flags.PP_HELP)] = 1,
    stages: flags.Stages = None,
    accumulate: Annotated[int, count("With --pp: the microbatches.", "--pp")] = 1,
    remat: flags.Remat = False,
    optimizer: flags.Optimizer = "adamw",
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        Option(
            help="Of the parameters. Activations are bf16.",
            show_default="float32, or bfloat16 for compact",
        ),
    ] = None,
    skip_small: Annotated[
        bool, Option("--skip-small", help="Keep the layers that are too small to gain in bf16.")
    ] = False,
) -> None:
    """Predict the time and the memory of a training step on GPUs, without one."""
    with as_user_error():
        card = costs.GPU.named(gpu)
    flags.check_recipes(recipe)
    stored = getattr(torch, dtype) if dtype else param_dtype(optimizer)
    source = models.LanguageModel(model, weightless(model, stored), None)
    pipeline = flags.pipeline(pp, stages, accumulate)
    if accumulate > 1 and not pipeline:
        raise UserError("--accumulate needs --pp here. Without it, estimate one microbatch.")
    parts = dp * ep * pipeline.get("microbatches", 1)
    batch_size = batch_size or parts
    seq_len = seq_len or min(source.context or _SEQ_LEN, _SEQ_LEN)
    source.check_length(seq_len)
    skip, mesh = source.head, {"pp": pp} if pipeline else {}
    mesh |= {"dp": dp, "ep": ep, "cp": cp, "tp": tp}
    try:
        if skip_small:
            tokens = math.ceil(math.ceil(batch_size / parts) * seq_len / cp)
            skip += costs.too_small(source.module, recipe, tokens=tokens, gpu=card, tp=tp)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fp8fn: ")  # the report names the kernels
            found = costs.estimate(
                source.module,
                recipe,
                batch_size=batch_size,
                seq_len=seq_len,
                gpu=card,
                skip=skip,
                remat=source.blocks if remat else (),
                optimizer=optimizer,
                **mesh,
                **pipeline,
            )
    except (ValueError, TypeError, RuntimeError) as error:
        if skip_small and "would be converted" in str(error):
            raise UserError(f"every layer is too small to gain under {recipe}.") from None
        raise UserError(f"cannot estimate {model}: {_gist(error)}") from None

    say("This is a prediction, from a trace on meta tensors and a datasheet. Nothing was timed.")
    say(f"Model: {source} in {str(stored).removeprefix('torch.')}")
    say(f"Optimizer: {optimizer}")
    say(f"Step: {batch_size} x {seq_len:,} tokens, compiled{', with remat' * remat}")
    experts = find_experts(source.module)
    axes = ", ".join(f"{axis}={n}" for axis, n in mesh.items() if experts or axis != "ep")
    say(f"GPUs: {math.prod(mesh.values())} x {card.name} ({axes})")
    if pipeline:
        say(f"Pipeline: {pipeline['microbatches']} microbatches. Figures are the slowest rank's.")
    say(f"Kernels: {found.kernels}")
    if experts:
        say("Experts: taken to get equal shares of the tokens. In bf16 they run as under none.")
    say(f"High precision: {_listed(_high_precision(source.module, recipe, skip))}\n")
    bf16, fp8 = _figures(found.bf16), _figures(found.fp8)
    say(tabulate(("For each GPU", "bf16", recipe), [(key, bf16[key], fp8[key]) for key in fp8]))
    _conclude(found, batch_size * seq_len)


def _high_precision(module: Any, recipe: str, skip: list[str]) -> list[str]:
    """With routers, and stacks of weights that are neither linear layers nor converted experts."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "transform: ")  # the estimate has warned
        chosen = select(module, recipe, skip, ())
    routers = [name for owner in find_experts(module) for name in routers_of(module, owner)]
    stacks = [name for name, param in module.named_parameters() if param.ndim > 2]
    stacks = [name for name in stacks if name.rpartition(".")[0] not in chosen.recipes]
    return [*skip, *routers, *stacks]


def _figures(cost: costs.Cost) -> dict[str, str]:
    unit, prefix = filesize.pick_unit_and_suffix(cost.flops, ["", *"kMGTPE"], 1000)
    return {
        "FLOPs": f"{cost.flops / unit:.1f} {prefix}",
        "  in FP8": f"{cost.fp8_flops / cost.flops:.0%}",
        "Memory traffic": size(cost.traffic),
        "Peak memory": size(cost.peak_memory),
        "Bytes on the wire": size(cost.wire),
        "Kernels": f"{cost.kernels:,}",
        "Time": _milliseconds(cost.seconds),
        **{f"  {part}": _milliseconds(seconds) for part, seconds in cost.times.items()},
    }


def _conclude(found: costs.Estimate, tokens: int) -> None:
    gpu = found.gpu
    usable = f"{size(gpu.memory * gpu.usable_memory)} usable of {size(gpu.memory)}"
    fit = "fits" if found.fits else "does not fit"
    advice = (
        ""
        if found.fits
        else " A smaller batch, more ranks, --remat and --optimizer compact each save memory."
    )
    say(
        f"\nPredicted speed-up over bf16: {found.speedup:.2f}, "
        f"at {tokens / found.fp8.seconds:,.0f} tokens a second\n"
        f"The step {fit}: it needs {size(found.fp8.peak_memory)}, with {usable}.{advice}\n"
        f"Too small to gain: {_listed(list(found.too_small))}\n"
        f"Assumed shares of the peaks: matmuls {gpu.matmul_efficiency:.0%}, FP8 "
        f"{gpu.fp8_efficiency:.1%} with one scale and {gpu.fine_fp8_efficiency:.0%} with more, "
        f"attention {gpu.attention_efficiency:.0%}, memory {gpu.memory_efficiency:.0%}, "
        f"links {gpu.link_efficiency:.0%}\n"
        f"Assumed host time: {gpu.host_latency * 1e6:.0f} microseconds a kernel, or "
        f"{_milliseconds(found.fp8.kernels * gpu.host_latency)} beside the GPU's work"
    )


def _listed(names: list[str]) -> str:
    """The names, with one glob for those that differ only in a number."""
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        groups.setdefault(fold_name(name, every=True)[0], []).append(name)
    parts = [f"{glob} ({len(all_)})" if all_[1:] else all_[0] for glob, all_ in groups.items()]
    return ", ".join(parts) or "none"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def _gist(error: Exception) -> str:
    if "meta" in str(error).lower() and isinstance(error, RuntimeError):
        return "its code depends on the values of tensors, which a trace does not have."
    return str(error).strip().partition("\n")[0][:400]
