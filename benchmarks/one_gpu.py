"""The peak memory of whole training steps of Llama-3-8B and -70B, from torch's own allocator.

    scripts/dry-gpu python -m benchmarks.one_gpu

The peak includes loading, from bf16 files of zeros that take no room on the disk.
"""

import argparse
import gc
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

import fp8fn
from fp8fn import checkpoint, optim
from fp8fn.cli.estimate import weightless
from fp8fn.optim._presets import param_dtype, preset

Tensors = dict[str, Tensor]
Setup = tuple[fp8fn.Transformed, Tensors, dict[str, Any], optim.Optimizer]  # trained, then frozen


def write_zeros(module: Any, folder: Path) -> Path:
    """A sparse safetensors file for each parameter, and their index."""
    files = {name: f"{name}.safetensors" for name, _ in module.named_parameters()}
    for name, param in module.named_parameters():
        entry = {"dtype": "BF16", "shape": param.shape, "data_offsets": [0, 2 * param.numel()]}
        header = json.dumps({name: entry}).encode().ljust(248)
        with (folder / files[name]).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + 2 * param.numel())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def all_weights(name: str, folder: Path, **options: Any) -> Setup:
    module = weightless("llama-3-8b", param_dtype(name))
    model = fp8fn.transform(module, skip="lm_head", **options)
    params, _ = checkpoint.from_pretrained(module, write_zeros(module, folder), device="cuda")
    return model, params, {}, preset(name, module, 1e-5)


def lora(name: str, folder: Path, **options: Any) -> Setup:
    module = weightless("llama-3-70b", torch.bfloat16).requires_grad_(False)
    how = fp8fn.transform(module, options["recipe"], skip="lm_head")
    loaded, _ = checkpoint.from_pretrained(
        module, write_zeros(module, folder), quantize=how, device="cuda"
    )
    by_id = {id(param): loaded[key] for key, param in module.named_parameters()}
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    in_fp32 = param_dtype(name) == torch.float32
    adapted = peft.get_peft_model(module, config, autocast_adapter_dtype=in_fp32).base_model.model
    model = fp8fn.transform(adapted, skip="lm_head", remat="model.layers", **options)
    rest = dict(adapted.named_parameters())
    base = {key: by_id[id(rest.pop(key))] for key in model.frozen}
    adapters = {key: torch.zeros_like(x, device="cuda") for key, x in rest.items()}
    return model, adapters, base, preset(name, adapted, 1e-4)


def train(setup: Setup, length: int, steps: int = 2) -> None:
    model, params, base, optimizer = setup
    model.buffers.update({name: x.cuda() for name, x in model.buffers.items()})
    opt_state, tokens = (
        optimizer.init(params),
        torch.zeros(1, length, dtype=torch.long, device="cuda"),
    )

    def loss(params: Tensors) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return model.loss(params | base, {}, tokens, labels=tokens, use_cache=False)

    def step() -> None:
        _, grads = fp8fn.value_and_grad(loss)(params)
        norm = optim.global_norm(grads)
        factor, skip = optim.clip_factor(norm, 1.0), ~norm.isfinite()
        optimizer.update(params, grads, opt_state, grad_factor=factor, skip=skip, donate=True)

    for _ in range(steps):
        step()


CASES = {
    "compact": ("8B, all weights, compact AdamW", partial(all_weights, "compact"), 8192),
    "muon": ("8B, all weights, Muon and AdamW", partial(all_weights, "muon"), 8192),
    "adamw": ("8B, all weights, AdamW", partial(all_weights, "adamw"), 8192),
    "lora-compact": ("70B, LoRA over FP8, compact AdamW", partial(lora, "compact"), 4096),
    "lora-adamw": ("70B, LoRA over FP8, AdamW", partial(lora, "adamw"), 4096),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--recipe", default="rowwise")
    parser.add_argument("--compile", action="store_true", help="block by block")
    args = parser.parse_args()
    options = {"recipe": args.recipe, "compile": "model.layers" if args.compile else ()}
    print("| Llama-3 | Tokens | Peak, GiB | Reserved, GiB |\n|---|--:|--:|--:|")
    for title, make, length in map(CASES.get, args.cases):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory() as folder:
            train(make(Path(folder), **options), length)
        peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(f"| {title} | {length:,} | {peak / 2**30:.1f} | {reserved / 2**30:.1f} |", flush=True)


if __name__ == "__main__":
    main()
