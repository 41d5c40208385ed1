"""How well a step uses the machine: its speed, peak memory and share of a GPU's peak FLOPs."""

import resource
import sys

import torch

from fp8fn._model.huggingface.experts import find_experts, top_k
from fp8fn._model.linear import is_linear
from fp8fn._recipe import MATMULS
from fp8fn.cli.batches import Batch
from fp8fn.cli.console import size
from fp8fn.cli.models import LanguageModel
from fp8fn.costs._gpus import GPU, identify
from fp8fn.parallel import Parallelized


class Usage:
    """The figures of one rank, which gets an equal share of the work."""

    def __init__(self, source: LanguageModel, model: Parallelized) -> None:
        self._on_gpu, self._ranks = model.mesh.device_type == "cuda", model.mesh.size()
        gpu = identify(torch.cuda.get_device_name()) if self._on_gpu else None
        self._at_peak = gpu and _seconds_at_peak(source, model, gpu)

    def of_step(self, batch: Batch, seconds: float) -> dict[str, float]:
        rows, length = batch.tokens.shape
        figures = {"tokens_per_second": rows * length / seconds, "peak_memory": self._peak_memory()}
        if self._at_peak:
            positions = torch.arange(length).expand(rows, -1)
            keys = int(((positions if batch.positions is None else batch.positions) + 1).sum())
            per_token, per_key = self._at_peak
            figures["mfu"] = (rows * length * per_token + keys * per_key) / self._ranks / seconds
        return figures

    def _peak_memory(self) -> int:
        if self._on_gpu:
            return torch.cuda.max_memory_allocated()
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def describe(figures: dict[str, float]) -> str:
    parts = [
        f"{figures['tokens_per_second']:,.0f} tokens/s",
        f"peak memory {size(figures['peak_memory'])}",
    ]
    if "mfu" in figures:
        parts.append(f"{figures['mfu']:.1%} of peak FLOPs")
    return ", ".join(parts)


def _seconds_at_peak(source: LanguageModel, model: Parallelized, gpu: GPU) -> tuple[float, float]:
    """For a token's matmuls, and for each key that it attends to. Recomputation does not count.

    Each matmul is held against the peak of its own format, so FP8 does not flatter the share.
    """
    config, module, per_token = source.config.get_text_config(), source.module, 0.0
    experts = find_experts(module)
    for name, layer in module.named_modules():
        if is_linear(layer):
            weights, share = [layer.weight], 1.0
        else:  # a token meets only its own experts
            weights = [x for x in layer.parameters(recurse=False) if x.ndim == 3]
            if not weights or not (name in experts or "expert" in name):
                continue
            own = (
                top_k(module, name)
                if name in experts
                else getattr(config, "num_experts_per_tok", 1)
            )
            share = own / len(weights[0])
        for weight in weights:
            for matmul in MATMULS[: 3 if weight.requires_grad else 2]:
                in_fp8 = getattr(model.recipes.get(name), matmul, None) and gpu.fp8_flops
                per_token += 2 * share * weight.numel() / (in_fp8 or gpu.bf16_flops)
    heads = getattr(config, "num_attention_heads", 0)
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1))
    return per_token, 12 * config.num_hidden_layers * width / gpu.bf16_flops
