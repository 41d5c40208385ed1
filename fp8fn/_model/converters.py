"""The table of what `transform` does to each kind of module. A new kind is added here."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fp8fn._model import experts, fusion, shared_inputs
from fp8fn._model.activations import Activation, activation_of
from fp8fn._model.context import mix_in
from fp8fn._model.huggingface import adapters, attention
from fp8fn._model.linear import LinearConfig, convert_linear
from fp8fn._model.selection import Selected, Selection
from fp8fn._recipe import quantizes


class Converter(NamedTuple):
    """How one kind of module is recognised and changed.

    Attributes:
        match: a module's config if it is of this kind, or else None. It sees no converted module.
        convert: changes that module in place, given the config.
        fuses: whether `fuse=False` turns it off.
        note: the heading under which `print(model)` lists these modules, if it does.
    """

    match: Callable[[nn.Module, Selected], Any]
    convert: Callable[[Any, Any], None]
    fuses: bool = False
    note: str | None = None


def _match_linear(module: nn.Module, selected: Selected) -> LinearConfig | None:
    return selected.linears.get(module)


def _match_experts(module: nn.Module, selected: Selected) -> experts.ExpertsConfig | None:
    return selected.experts.get(module)


def _match_activation(module: nn.Module, selected: Selected) -> Activation | None:
    config = selected.experts.get(module)
    return activation_of(module, config.layout) if config else None


def _match_llama4(module: nn.Module, selected: Selected) -> type | None:
    is_sparse = experts.is_llama4_block(module) and module.experts in selected.experts
    return experts.SparseLlama4 if is_sparse else None


CONVERTERS = (
    Converter(_match_linear, convert_linear),
    Converter(_match_experts, experts.convert_experts),
    Converter(_match_activation, experts.fuse_experts, fuses=True, note="fused"),
    Converter(_match_llama4, mix_in),
    Converter(shared_inputs.match, shared_inputs.link, fuses=True),
    Converter(fusion.match_rms_norm, fusion.convert_rms_norm, fuses=True, note="fused"),
    Converter(fusion.match_gated_mlp, fusion.convert_gated_mlp, fuses=True, note="fused"),
    Converter(adapters.match_lora, adapters.convert_lora, fuses=True),
    Converter(attention.match_decoder, attention.convert_decoder),
)


def convert(module: nn.Module, selection: Selection, *, fuse: bool) -> dict[str, list[str]]:
    """Convert the submodules of `module` in place. Returns their names, by the converter's note."""
    selected = selection.within(module)
    fuse = fuse and any(map(quantizes, selection.recipes.values()))
    matches = [
        (name, owner, converter, config)
        for name, owner in module.named_modules()
        for converter in CONVERTERS
        if (fuse or not converter.fuses)
        and (config := converter.match(owner, selected)) is not None
    ]
    noted: dict[str, list[str]] = {}
    for name, owner, converter, config in matches:
        converter.convert(owner, config)
        if converter.note:
            noted.setdefault(converter.note, []).append(name)
    return noted
