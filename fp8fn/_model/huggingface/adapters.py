"""All that conversion knows of PEFT: its names, its LoRA layers, and what of it a mesh can run."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fp8fn._internals import has_hooks
from fp8fn._layers.lora import project
from fp8fn._layers.memo import Memo
from fp8fn._model.context import Converted, mix_in
from fp8fn._model.linear import Fp8Linear, is_plain_linear, weight_of
from fp8fn._names import join_name
from fp8fn._recipe import quantizes

# Methods, by the names of PEFT's packages. These treat each token on its own:
_BY_TOKEN = {
    *("boft", "c3a", "fourierft", "hra", "ia3", "ln_tuning", "loha", "lokr", "lora", "miss"),
    *("mixed", "oft", "randlora", "road", "shira", "trainable_tokens", "vblora", "vera"),
}
# These add a loss of their own, or take a mean over the batch:
_BY_BATCH = {"adalora", "cpt", "lily", "shadow"}


def _is_a(module: nn.Module, home: str, name: str) -> bool:
    """`isinstance`, for a class that exists only once PEFT has been imported."""
    return home in sys.modules and isinstance(module, getattr(sys.modules[home], name))


def is_lora(layer: nn.Module) -> bool:
    """Whether this is LoRA around a linear layer, in any variant."""
    return _is_a(layer, "peft.tuners.lora.layer", "Linear")


def _is_tuner(layer: nn.Module) -> bool:
    return _is_a(layer, "peft.tuners.tuners_utils", "BaseTunerLayer")


def has_dora(module: nn.Module) -> bool:
    """Whether this is a layer of PEFT that takes the norm of its base layer's weight."""
    return bool(getattr(module, "lora_magnitude_vector", None))


def base_layer(layer: Any) -> Any:
    """The layer under LoRA, or else `layer` itself."""
    return layer.base_layer if is_lora(layer) else layer


def base_name(module: nn.Module, name: str) -> str:
    """The name of the `base_layer` of a submodule."""
    return join_name(name, "base_layer") if is_lora(module.get_submodule(name)) else name


def base_model(module: Any) -> Any:
    """The model that `get_peft_model` was given, or else `module` itself."""
    return module.get_base_model() if _is_a(module, "peft.peft_model", "PeftModel") else module


def trained_copy(layer: Any) -> Any:
    """The copy that `modules_to_save` calls in place of a layer, or else `layer` itself."""
    if not _is_a(layer, "peft.utils.other", "ModulesToSaveWrapper") or has_hooks(layer):
        return layer
    names = [] if layer.disable_adapters else layer.active_adapters
    copied = names and all(name in layer.modules_to_save for name in names)
    return layer.modules_to_save[names[0]] if copied else layer.original_module


def adapter_modules(module: nn.Module) -> set[nn.Module]:
    """The modules that PEFT has put beside base layers, by any method."""
    return {
        part
        for layer in module.modules()
        if _is_tuner(layer)
        for name, child in layer.named_children()
        if name in layer.adapter_layer_names  # type: ignore[operator]
        for part in child.modules()
    }


class Adapter(NamedTuple):
    """What a LoRA layer adds to its base layer's result is `b(a(dropout(x)) * scaling)`."""

    a: nn.Module
    b: nn.Module
    scaling: float
    dropout: float

    def expand(self, projected: Tensor) -> Tensor:
        """The term, from `a(dropout(x))`."""
        return self.b(projected * self.scaling)

    def term(self, x: Tensor, memo: Memo | None) -> Tensor:
        x = F.dropout(x, self.dropout) if self.dropout else x
        return self.expand(project(x, weight_of(self.a), memo))


def plain_adapter(layer: Any) -> Adapter | None:
    """The adapter of a LoRA layer, if for now the layer does nothing but add that one's term."""
    if layer.disable_adapters or layer.merged:
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or names[0] in layer.lora_variant:
        return None
    a, b, dropout = (x[names[0]] for x in (layer.lora_A, layer.lora_B, layer.lora_dropout))
    if type(dropout) not in (nn.Identity, nn.Dropout) or any(map(has_hooks, (a, b, dropout))):
        return None
    rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
    usual = _is_exact(a) and _is_exact(b) and rate < 1
    return Adapter(a, b, layer.scaling[names[0]], rate) if usual else None


def _is_exact(layer: Any) -> bool:
    """Whether it is a matmul in high precision, and adds no bias."""
    if isinstance(layer, Fp8Linear):
        return not quantizes(layer.fp8_config.recipe) and layer.bias is None
    return is_plain_linear(layer) and layer.bias is None


def is_unchanged_lora(layer: nn.Module) -> bool:
    """Whether this is LoRA, and calling it runs no more than PEFT's own `forward` would."""
    if not is_lora(layer) or has_hooks(layer) or "forward" in vars(layer):
        return False
    theirs = sys.modules["peft.tuners.lora.layer"].Linear.forward
    return type(layer).forward is theirs or type(layer).forward is FusedLora.forward


class FusedLora(Converted):
    """Keeps no copy of its input for backward, where PEFT would keep one for each adapter."""

    base_layer: nn.Module

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        usual = not args and not kwargs and self.fp8_context.watcher is None
        if not usual or (adapter := plain_adapter(self)) is None:
            return super().forward(x, *args, **kwargs)
        y = self.base_layer(x)
        return (y + adapter.term(x, self.fp8_context.memo)).to(y.dtype)


def match_lora(layer: Any, selected: Any) -> bool | None:
    return True if is_unchanged_lora(layer) and selected.fusable_recipe(layer) else None


def convert_lora(layer: nn.Module, _: bool) -> None:
    mix_in(layer, FusedLora)


def halves(module: nn.Module, name: str, style: str) -> list[str]:
    """The layers beside its base layer that take the style of a LoRA layer, "column" or "row".

    B has the output features and A the input features. The other of the two is replicated.
    """
    layer, half = module.get_submodule(name), "lora_B" if style == "column" else "lora_A"
    adapters = layer.get_submodule(half).named_children() if is_lora(layer) else ()
    return [join_name(name, f"{half}.{adapter}") for adapter, _ in adapters]


def check_pure(module: nn.Module) -> None:
    """A disabled layer that is still merged takes its adapter out of its weight, at each call."""
    for name, layer in module.named_modules():
        if _is_tuner(layer) and layer.merged and layer.disable_adapters:
            raise ValueError(
                f"transform: the adapter of {name!r} is both merged and disabled, so PEFT would "
                "change that layer's weight in forward. Call unmerge_adapter() first."
            )


def switches(module: nn.Module) -> str | None:
    """Which adapters are in use, in words, if the module has any."""
    layers: list[Any] = list(filter(_is_tuner, module.modules()))
    states = {
        "disabled" if x.disable_adapters else "merged" if x.merged else ", ".join(x.active_adapters)
        for x in layers
    }
    return " and ".join(sorted(states)) if states else None


def check_shardable(name: str, layer: nn.Module) -> None:
    """A layer whose features "tp" shards may have no more of PEFT than plain LoRA."""
    variants = _variants(layer)
    if variants or (_is_theirs(layer) and not is_lora(layer)):
        kind = variants[0] if variants else join_name(_method(layer) or "", type(layer).__name__)
        raise ValueError(
            f"parallelize: the axis 'tp' shards {name!r}, which PEFT's {kind} cannot follow. Only "
            "plain LoRA on a linear layer can. Leave this layer out of PEFT's config, or use 'dp'."
        )


def check_axes(module: nn.Module, sizes: Mapping[str, int], cuts_tokens: str | None) -> None:
    """Raise if a method needs the whole batch, or all the tokens that the axis `cuts_tokens`."""
    busy = next((axis for axis, size in sizes.items() if size > 1), None)
    for owner in filter(_is_theirs, module.modules()):
        method, others = _method(owner), [v for v in _variants(owner) if "Dora" not in v]
        if busy and method in _BY_BATCH:
            axis, whole = busy, "the whole batch and whole parameters"
        elif sizes.get("dp", 1) > 1 and type(owner).__name__ == "ParamWrapper":
            axis, whole, method = "dp", "whole parameters", "target_parameters"
        elif cuts_tokens and (others or (method and method not in _BY_TOKEN)):
            axis, whole = cuts_tokens, "whole sequences"
        else:
            continue
        raise ValueError(
            f"parallelize: PEFT's {others[0] if others else method} cannot run on the axis "
            f"{axis!r}, since it may need {whole} on each rank. Plain LoRA runs on any mesh."
        )


def _is_theirs(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def _method(module: nn.Module) -> str | None:
    paths = (cls.__module__.split(".") for cls in type(module).__mro__)
    return next((path[2] for path in paths if path[:2] == ["peft", "tuners"] and path[3:]), None)


def _variants(layer: nn.Module) -> list[str]:
    return [type(variant).__name__ for variant in vars(layer).get("lora_variant", {}).values()]
