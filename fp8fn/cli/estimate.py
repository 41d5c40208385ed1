"""`fp8fn estimate`: a training step's predicted cost, from the model's config alone."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers

from fp8fn import costs
from fp8fn._names import fold_name
from fp8fn.cli import UserError, models
from fp8fn.cli.console import make_console
from fp8fn.cli.mistakes import check_recipes, checking_flags

# Width, hidden width, blocks, heads, key-value heads, vocabulary. Their repositories are gated.
LLAMAS = {
    "llama-2-7b": (4096, 11008, 32, 32, 32, 32000),
    "llama-2-13b": (5120, 13824, 40, 40, 40, 32000),
    "llama-3-8b": (4096, 14336, 32, 32, 8, 128256),
    "llama-3-70b": (8192, 28672, 80, 64, 8, 128256),
    "llama-3-405b": (16384, 53248, 126, 128, 8, 128256),
}

_SEQ_LEN = 8192

_ROWS: dict[str, Callable[[costs.Cost], str]] = {
    "FLOPs": lambda cost: _amount(cost.flops, 1000, ("", "k", "M", "G", "T", "P", "E")),
    "  in FP8": lambda cost: f"{cost.fp8_flops / cost.flops:.0%}",
    "Memory traffic": lambda cost: _bytes(cost.traffic),
    "Peak memory": lambda cost: _bytes(cost.peak_memory),
    "Bytes on the wire": lambda cost: _bytes(cost.wire),
    "Kernels": lambda cost: f"{cost.kernels:,}",
    "Time": lambda cost: _milliseconds(cost.seconds),
}


def weightless(name: str, dtype: torch.dtype) -> Any:
    """The model on the meta device, for a built-in name, a hub id, a folder or a config.json."""
    if name.lower() in LLAMAS:
        width, hidden, blocks, heads, shared_heads, vocabulary = LLAMAS[name.lower()]
        config = transformers.LlamaConfig(
            hidden_size=width,
            intermediate_size=hidden,
            num_hidden_layers=blocks,
            num_attention_heads=heads,
            num_key_value_heads=shared_heads,
            vocab_size=vocabulary,
            max_position_embeddings=2**20,
        )
    else:
        try:
            config = models.read_config(name)
        except UserError as error:
            raise UserError(f"{error} The built-in models are {', '.join(LLAMAS)}.") from None
    try:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=False
            )
    except Exception as error:  # each architecture has its own kinds
        raise UserError(f"cannot build {name} as a causal language model: {_gist(error)}") from None


def run(
    model: str,
    gpu: str,
    recipe: str,
    dtype: str,
    *,
    batch_size: int,
    seq_len: int | None,
    mesh: dict[str, int],
    remat: bool,
    skip_small: bool,
) -> None:
    with checking_flags():
        card = costs.GPU.named(gpu)
    check_recipes(recipe)
    source = models.LanguageModel(model, weightless(model, getattr(torch, dtype)), None)
    seq_len = seq_len or min(source.context or _SEQ_LEN, _SEQ_LEN)
    source.check_length(seq_len)
    skip = source.head
    try:
        if skip_small:
            tokens = math.ceil(math.ceil(batch_size / mesh["dp"]) * seq_len / mesh["cp"])
            small = costs.too_small(source.module, recipe, tokens=tokens, gpu=card, tp=mesh["tp"])
            skip = [*skip, *small]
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
                **mesh,
            )
    except (ValueError, TypeError, RuntimeError) as error:
        if skip_small and "would be converted" in str(error):
            raise UserError(f"every layer is too small to gain under {recipe}.") from None
        raise UserError(f"cannot estimate {model}: {_gist(error)}") from None

    say = make_console(quiet=False).print
    sizes = ", ".join(f"{axis}={size}" for axis, size in mesh.items())
    say("This is a prediction, from a trace on meta tensors and a datasheet. Nothing was timed.")
    say(f"Model: {model}, {source.module.num_parameters():,} parameters in {dtype}")
    say(f"Step: {batch_size} x {seq_len:,} tokens, compiled{', with remat' * remat}")
    say(f"GPUs: {math.prod(mesh.values())} x {card.name} ({sizes})")
    say(f"Kernels: {found.kernels}")
    # Such as stacked experts, which are no linear layers.
    stacked = [name for name, param in source.module.named_parameters() if param.ndim > 2]
    say(f"High precision: {_listed([*skip, *stacked])}\n")
    for line in (*_table(found, recipe), "", *_verdicts(found, batch_size * seq_len)):
        say(line)


def _table(found: costs.Estimate, recipe: str) -> list[str]:
    both = (found.bf16, found.fp8)
    rows = [("For each GPU", "bf16", recipe)]
    rows += [(name, show(both[0]), show(both[1])) for name, show in _ROWS.items()]
    for part in found.fp8.times:
        rows.append((f"  {part}", *(_milliseconds(cost.times[part]) for cost in both)))  # type: ignore[arg-type]
    return [f"{name:<18}{a:>14}{b:>{max(14, len(recipe) + 2)}}" for name, a, b in rows]


def _verdicts(found: costs.Estimate, tokens: int) -> list[str]:
    gpu = found.gpu
    usable = f"{_bytes(gpu.memory * gpu.usable_memory)} usable of {_bytes(gpu.memory)}"
    fit = "fits" if found.fits else "does not fit"
    advice = "" if found.fits else " Try --remat, a smaller batch, or more ranks."
    return [
        f"Predicted speed-up over bf16: {found.speedup:.2f}, "
        f"at {tokens / found.fp8.seconds:,.0f} tokens a second",
        f"The step {fit}: it needs {_bytes(found.fp8.peak_memory)}, with {usable}.{advice}",
        f"Too small to gain: {_listed(list(found.too_small))}",
        f"Assumed shares of the peaks: matmuls {gpu.matmul_efficiency:.0%}, FP8 "
        f"{gpu.fp8_efficiency:.1%} with one scale and {gpu.fine_fp8_efficiency:.0%} with more, "
        f"attention {gpu.attention_efficiency:.0%}, memory {gpu.memory_efficiency:.0%}, "
        f"links {gpu.link_efficiency:.0%}",
        f"Assumed host time: {gpu.host_latency * 1e6:.0f} microseconds a kernel, or "
        f"{_milliseconds(found.fp8.kernels * gpu.host_latency)} beside the GPU's work",
    ]


def _listed(names: list[str]) -> str:
    """The names, with one glob for those that differ only in a number."""
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        groups.setdefault(fold_name(name, every=True)[0], []).append(name)
    parts = [f"{glob} ({len(all_)})" if all_[1:] else all_[0] for glob, all_ in groups.items()]
    return ", ".join(parts) or "none"


def _amount(count: float, base: int, units: tuple[str, ...]) -> str:
    power = min(int(math.log(max(count, 1), base)), len(units) - 1)
    return f"{count / base**power:.{1 if power else 0}f} {units[power]}".rstrip()


def _bytes(count: float) -> str:
    return _amount(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def _gist(error: Exception) -> str:
    if "meta" in str(error).lower() and isinstance(error, RuntimeError):
        return "its code depends on the values of tensors, which a trace does not have."
    return str(error).strip().partition("\n")[0][:400]
