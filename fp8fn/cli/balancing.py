"""How a run keeps its experts evenly used, and the figures that show how well."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8fn import optim, parallel
from fp8fn.parallel import P, Parallelized


def has_routers(model: Parallelized) -> bool:
    return bool(model._biases or model._balanced)


def has_loss(model: Parallelized) -> bool:
    """Whether `Load.loss` is a balancing term, and not a constant 0."""
    return bool(model._balanced)


def biases_in(model: Parallelized, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """The routers' biases among these buffers or parameters."""
    return {name: tensors[name] for name in model._biases.values() if name and name in tensors}


def _can_move(biases: Mapping[str, Tensor]) -> bool:
    """In bf16, the steps would round away."""
    return bool(biases) and all(bias.dtype == torch.float32 for bias in biases.values())


def moved(
    model: Parallelized, biases: dict[str, Tensor], counts: dict[str, Tensor], skip: Tensor
) -> dict[str, Tensor]:
    """New `biases` after a step with this load. Those that are parameters may be sharded."""
    if not _can_move(biases):
        return {name: bias.clone() for name, bias in biases.items()}
    specs = {name: model.specs.get(name, P()) for name in biases}
    whole = model.balance(parallel.unshard(biases, specs, model.mesh), counts)
    return optim.where(skip, biases, parallel.shard(whole, specs, model.mesh))


def figures(counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Over all layers that got tokens: the most that an expert got over the mean, and idle ones."""
    if not counts:
        return {}
    ratios = [x.max() * len(x) / x.sum().clamp_min(1) for x in counts.values()]
    idle = [((x == 0) & x.any()).sum() for x in counts.values()]
    return {"max_load": torch.stack(ratios).max(), "idle_experts": torch.stack(idle).sum().float()}


def describe(figures: Mapping[str, float]) -> list[str]:
    if "max_load" not in figures:
        return []
    return [f"max load {figures['max_load']:.2f}", f"{figures['idle_experts']:.0f} idle"]


def summary(model: Parallelized, biases: Mapping[str, Tensor]) -> str:
    """What evens out the load, in a run whose steps get these `biases`."""
    parts = ["the config's balancing loss"] * has_loss(model)
    if any(model._biases.values()):
        verb = "move against the load" if _can_move(biases) else "stay fixed"
        parts.append(f"the routers' biases {verb}")
    return (
        f"Balancing: {', and '.join(parts) or 'none, since the model has no loss or bias for it'}"
    )
