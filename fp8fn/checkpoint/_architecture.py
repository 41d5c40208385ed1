"""What a transformers config builds, which is the model that a folder loads as elsewhere."""

import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp8fn._checks import some
from fp8fn._model.context import Converted
from fp8fn._names import join_name
from fp8fn.checkpoint._module import aliases

# For any other, even "flash_attention_2", transformers may fetch code from its hub.
_BUILT_IN = {
    "_attn_implementation_internal": (None, "eager", "sdpa", "flex_attention"),
    "_experts_implementation_internal": (None, "auto", "eager", "grouped_mm", "batched_mm"),
}


def all_configs(config: Any) -> Iterator[Any]:
    """`config` and its sub-configs, at any depth."""
    yield config
    for value in list(vars(config).values()):
        if hasattr(value, "sub_configs"):
            yield from all_configs(value)


def without_hub_kernels(config: Any) -> Any:
    """A copy with the default attention and experts, where `config` names a kernel for them."""
    config = copy.deepcopy(config)
    for part in all_configs(config):
        for key, built_in in _BUILT_IN.items():
            if getattr(part, key, None) not in built_in:
                setattr(part, key, None)
    return config


def drop_quantization(config: Any) -> Any:
    """Remove `quantization_config` from `config` and its sub-configs. Returns the first."""
    found = [vars(part).pop("quantization_config", None) for part in all_configs(config)]
    return next(filter(None, found), None)


def untie(config: Any) -> None:
    """Give the head a weight of its own."""
    for part in all_configs(config):
        if getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = False


def build(config: Any, cls: Any = None) -> Any:
    """A model on the meta device, by default of the class that `config` names."""
    import transformers

    config = without_hub_kernels(config)
    cls = cls or getattr(transformers, (config.architectures or [""])[0], None)
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        if cls is None:
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        return cls(config)


def as_loaded(module: Any) -> Any:
    """On the meta device, the model that `module`'s folder will load as. They must agree.

    It has none of what transformers notes on a model as it loads it, and would undo in saving.
    """
    config = copy.deepcopy(module.config)
    cls = next(filter(_is_built_from_a_config, type(module).__mro__))
    if cls.__module__.startswith("transformers."):
        vars(config).pop("auto_map", None)  # it names code that the folder will not have
    built = build(config, cls)
    own = {alias: name for name, group in aliases(module).items() for alias in group}
    if any(len({own.get(alias) for alias in group}) > 1 for group in aliases(built).values()):
        untie(config)
        built = build(config, cls)

    have, need = dict(module.named_parameters(remove_duplicate=False)), built.state_dict()
    known = need.keys() | spent_scales(module)
    extra = [repr(name) for name in have if name not in known]
    have |= module.named_buffers(remove_duplicate=False)
    missing = [repr(name) for name in need if name not in have]
    if missing or extra:
        raise ValueError(
            f"export: the folder would not load as this model. Its config builds a {cls.__name__} "
            f"that needs {some(missing)} besides, and has no place for {some(extra)}."
        )
    for name, x in need.items():
        if x.shape != have[name].shape:
            raise ValueError(
                f"export: the folder would not load as this model. {name!r} has shape "
                f"{list(have[name].shape)}, but its config builds {list(x.shape)}."
            )
    return built


def spent_scales(module: nn.Module) -> set[str]:
    """The scales that transformers 5.17 leaves in compressed-tensors layers that it dequantized."""
    return {
        join_name(name, key)
        for name, layer in module.named_modules()
        if hasattr(layer, "quantization_scheme")
        for key, _ in layer.named_parameters(recurse=False)
        if key.endswith("_scale")
    }


def _is_built_from_a_config(cls: Any) -> bool:
    try:
        inspect.signature(cls.__init__).bind("self", "config")
    except TypeError:
        return False
    return not issubclass(cls, Converted)


def in_fp32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether transformers keeps this parameter in fp32, in a model that it loads in `dtype`."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())] if dtype.itemsize == 2 else []
    patterns += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def towers(model: Any) -> list[str]:
    """The modules of a multimodal model that text does not pass through, such as for vision."""
    if model.config.get_text_config() is model.config:
        return []
    text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def outside(prefix: str, owner: nn.Module) -> Iterator[str]:
        if owner in text:
            return
        if text.isdisjoint(owner.modules()):
            yield from [prefix] if next(owner.parameters(), None) is not None else []
            return
        for name, child in owner.named_children():
            yield from outside(join_name(prefix, name), child)

    return list(outside("", model))
