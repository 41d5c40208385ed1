"""Recognising the modules of transformers, and turning off what cannot be pure in them."""

import dis
import fnmatch
import sys
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._model.huggingface.families import LINEAR_FORWARDS


def known_class(module: nn.Module, names: Container[str]) -> str | None:
    """The first of transformers' classes with these names that `module` is an instance of."""
    theirs = (c.__name__ for c in type(module).__mro__ if c.__module__.startswith("transformers."))
    return next((name for name in theirs if name in names), None)


def is_conv1d(layer: nn.Module) -> bool:
    """Whether this is the linear layer of GPT-2 and its relatives, whose weight is [K, N]."""
    return known_class(layer, ["Conv1D"]) is not None


def is_linear_forward(forward: Any) -> bool:
    return forward.__qualname__ in LINEAR_FORWARDS and forward.__module__.startswith(
        "transformers."
    )


def is_silu(module: nn.Module) -> bool:
    cls = type(module)
    theirs = (cls.__module__, cls.__name__) == ("transformers.activations", "SiLUActivation")
    return theirs or cls is nn.SiLU


def is_llama_norm(module: nn.Module) -> bool:
    """Whether its `forward` has the code of Llama's RMSNorm, which many families copy."""
    if "transformers" not in sys.modules or not hasattr(module, "variance_epsilon"):
        return False
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    def code(function: Any) -> list[tuple[str, Any]]:
        return [(step.opname, step.argval) for step in dis.get_instructions(function)]

    known = LlamaRMSNorm.forward
    return known.__module__ == LlamaRMSNorm.__module__ and code(type(module).forward) == code(known)


def is_causal_lm(module: nn.Module) -> bool:
    """Whether this is a transformers model whose labels are its own tokens."""
    names = [cls.__name__ for cls in type(module).__mro__]
    return hasattr(module, "config") and any(
        name.endswith(("ForCausalLM", "LMHeadModel")) for name in names
    )


def has_causal_loss(module: Any) -> bool:
    """Whether its `loss_function` is that of a causal language model, as in multimodal wrappers."""
    is_wrapper = vars(module).get("loss_type") == "ForConditionalGeneration"
    return is_causal_lm(module) or (is_wrapper and not module.config.is_encoder_decoder)


def find_head(module: nn.Module) -> str | None:
    """The name of the layer that gives a transformers model its logits."""
    asked = (getattr(type(m), "get_output_embeddings", lambda m: None)(m) for m in module.modules())
    head = next((head for head in asked if head is not None), None)
    return next((name for name, layer in module.named_modules() if layer is head), None)


def attention_heads(module: nn.Module) -> tuple[int, int | None, int] | None:
    """An attention layer's head size, its query heads if known, and those to a key-value head."""
    head_dim = getattr(module, "head_dim", None)
    if not isinstance(head_dim, int) or not hasattr(module, "config"):
        return None
    queries = getattr(module.config, "num_attention_heads", None)
    return head_dim, queries, getattr(module, "num_key_value_groups", 1)


def configured_rows(module: nn.Module) -> set[str]:
    """The names of the layers that a config's own plan shards by their input features."""
    configs = [getattr(owner, "config", None) for owner in module.modules()]
    plans = [getattr(config, "base_model_tp_plan", None) or {} for config in configs]
    globs = {glob for plan in plans for glob, style in plan.items() if "rowwise" in str(style)}
    names = [name for name, _ in module.named_modules()]
    return {name for glob in globs for name in fnmatch.filter(names, f"*{glob}")}


def use_cpu_attention(module: nn.Module) -> None:
    """Replace each implementation of attention that may need a GPU."""
    for owner in module.modules():
        config: Any = getattr(owner, "config", None)
        if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
            config._attn_implementation = "eager"


def check_no_checkpointing(module: nn.Module) -> None:
    if any(getattr(owner, "gradient_checkpointing", False) is True for owner in module.modules()):
        raise ValueError(
            "transform: the module's own gradient checkpointing cannot work in a pure function. "
            "Call gradient_checkpointing_disable(), and pass remat=[...] instead."
        )


def drop_hub_kernels(module: nn.Module) -> None:
    """transformers swaps in kernels from its hub, which do not work under torch.func."""
    if hasattr(type(module), "kernel_layer_name"):
        vars(module).pop("forward", None)
    vars(module).pop("_use_kernels", None)


def disable_cache(module: nn.Module) -> None:
    """Turn off the key-value cache that a model makes by default."""
    for owner in module.modules():
        if getattr(getattr(owner, "config", None), "use_cache", False):
            owner.config.use_cache = False  # type: ignore[union-attr]


def rebuilt_frequencies(module: nn.Module) -> dict[str, Tensor]:
    """On the CPU, the buffers of each rotary embedding that is on the meta device."""
    buffers: dict[str, Tensor] = {}
    for prefix, owner in module.named_modules():
        rotary = type(owner).__name__.endswith("RotaryEmbedding") and hasattr(owner, "config")
        if rotary and any(buffer.is_meta for buffer in owner.buffers()):
            with torch.device("cpu"):
                buffers.update(type(owner)(owner.config).named_buffers(prefix))
    return buffers
