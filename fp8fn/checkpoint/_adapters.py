"""A model with PEFT's adapters: its tensors' names in the base, and how LoRA's adapters start."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn.checkpoint._stored import WHERE

PREFIX = "base_model.model."  # of every name in a PeftModel, and in an adapter's file

_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")
_COPY = re.compile(r"\.modules_to_save\.[^.]+")
_LORA = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)\.([^.]+)(\.\w+)?")


def is_peft(module: nn.Module) -> bool:
    """Whether this is a PeftModel or one of PEFT's layers."""
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def has_adapters(module: nn.Module) -> bool:
    return any(map(is_peft, module.modules()))


def base_of(module: Any) -> Any:
    """The model in a PeftModel, which holds the adapters' layers. Any other is its own base."""
    return module.get_base_model() if hasattr(type(module), "get_base_model") else module


def base_name(module: nn.Module, name: str) -> str:
    """The name that a tensor of `module` had before PEFT wrapped its layer."""
    return _WRAPPED.sub("", name if base_of(module) is module else name.removeprefix(PREFIX))


def original_name(name: str) -> str:
    """For a tensor in one of `modules_to_save`, the one that it starts as a copy of."""
    return _COPY.sub(".original_module", name)


def lora_names(module: nn.Module) -> dict[str, list[str]]:
    """The parameters of each of LoRA's adapters, by the adapter's name."""
    names: dict[str, list[str]] = {}
    for name, _ in module.named_parameters():
        if (match := _LORA.fullmatch(name)) and is_peft(module.get_submodule(match[1])):
            names.setdefault(match[3], []).append(name)
    return names


def new_lora(module: Any, name: str, seed: int, read: Callable[[str], Tensor]) -> Tensor:
    """The whole parameter in fp32, as PEFT starts it. `read` gives a weight of the base."""
    match = _LORA.fullmatch(name)
    assert match is not None
    owner, kind, adapter, suffix = match.groups()
    layer, how = module.get_submodule(owner), module.peft_config[adapter].init_lora_weights
    variant = type(getattr(layer, "lora_variant", {}).get(adapter)).__name__
    if how not in (True, False, "gaussian") or variant not in ("NoneType", "DoraLinearVariant"):
        raise ValueError(
            f"{WHERE}: cannot start {name!r} as "
            + (f"init_lora_weights={how!r}" if variant == "NoneType" else variant)
            + " would. Let PEFT start it on a model with weights, and shard that."
        )
    if kind == "magnitude_vector":
        a, b = (new_lora(module, f"{owner}.lora_{x}.{adapter}.weight", seed, read) for x in "AB")
        weight = read(f"{owner}.base_layer.weight")
        weight = weight.mT if layer.fan_in_fan_out else weight
        return torch.addmm(weight, b, a, alpha=layer.scaling[adapter]).norm(dim=1)
    x = torch.zeros(module.get_parameter(name).shape, dtype=torch.float32, device="cpu")
    if how and kind in ("B", "embedding_A"):
        return x
    stream = hashlib.sha256(f"{seed} {name.removeprefix(PREFIX)}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(stream[:4]))
    if kind.startswith("embedding"):
        return x.normal_(generator=generator)
    if how == "gaussian":
        return x.normal_(std=1 / layer.r[adapter], generator=generator)
    bound = (layer.r[adapter] if suffix == ".bias" else x[0].numel()) ** -0.5  # of the fan-in
    return x.uniform_(-bound, bound, generator=generator)
