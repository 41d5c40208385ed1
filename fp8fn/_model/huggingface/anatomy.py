"""Where a language model seems to have its blocks, their attention and their experts."""

import re
from collections.abc import Iterator

from torch import nn

from fp8fn._model.huggingface.adapters import base_model
from fp8fn._model.huggingface.experts import experts_layout
from fp8fn._names import join_name

_ATTENTION = re.compile(r"(attention|attn)(\.\d+)?$")
_ROUTING = re.compile("(experts|moe|moa)$", re.IGNORECASE)


def block_lists(module: nn.Module, prefix: str) -> Iterator[tuple[str, list[str]]]:
    """The outermost lists whose members hold attention, each with its members' names."""
    for key, child in module.named_children():
        name = join_name(prefix, key)
        members = [join_name(name, index) for index, _ in child.named_children()]
        if isinstance(child, nn.ModuleList) and any(
            any(attention_within(child, index)) for index, _ in child.named_children()
        ):
            yield name, members
        else:
            yield from block_lists(child, name)


def attention_within(model: nn.Module, prefix: str) -> Iterator[str]:
    """The outermost modules that look like attention."""
    for key, child in model.get_submodule(prefix).named_children():
        name, is_list = join_name(prefix, key), isinstance(child, nn.ModuleList)
        is_named = _ATTENTION.search(name) or "Attention" in type(child).__name__
        if is_named and any(child.children()) and not is_list:
            yield name
        else:
            yield from attention_within(model, name)


def decoder_of(model: nn.Module, name: str) -> list[str]:
    """The nearest model around a list of blocks, unless that one has the head too."""
    while name := name.rpartition(".")[0]:
        if hasattr(owner := model.get_submodule(name), "can_record_outputs"):
            return [] if owner is base_model(model) else [name]
    return []


def routes_tokens(module: nn.Module) -> bool:
    """Whether it runs experts in its own way. JetMoE's attention does so between two methods."""
    if hasattr(getattr(module, "experts", None), "reduce"):
        return True
    return bool(_ROUTING.search(type(module).__name__)) and not any(
        map(experts_layout, module.modules())
    )
