"""A model with PEFT's adapters as its base alone, with the adapters merged into the weights."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._model.dither import dithered_fp8
from fp8fn._model.skeleton import weightless_copy
from fp8fn._names import join_name
from fp8fn._quantized import Quantized, dequantize
from fp8fn.checkpoint._adapters import base_of, is_peft
from fp8fn.checkpoint._architecture import in_fp32

OnSameGrid = Callable[[str, Quantized], bool]


def unwrapped(module: Any) -> Any:
    """On the meta device, the base without PEFT's layers."""
    base = base_of(weightless_copy(module))
    for name, layer in _adapted(base):
        base.set_submodule(name, _unload(layer, merge=False))
    return base


def merged(
    module: Any,
    tensors: Mapping[str, Any],
    dtype: torch.dtype | None,
    on_same_grid: OnSameGrid,
) -> tuple[Any, dict[str, Any]]:
    """`unwrapped(module)`, and its tensors, from those of `module`.

    PEFT merges each layer, in fp32 and into a copy of its weight. So a weight that was tied no
    longer is, as its adapter was not tied either.

    An FP8 weight that is to be stored `on_same_grid` would round back, and lose any update of less
    than half a step. It is dithered first, which makes that rounding unbiased.
    """
    skeleton = weightless_copy(module)
    base = base_of(skeleton)
    values = {x: tensors[name] for name, x in _tensors(skeleton) if name in tensors}
    for name, layer in _adapted(base):
        sources = _fill(name, layer, values, on_same_grid)
        try:
            plain = _unload(layer, merge=not layer.disable_adapters)
        except (NotImplementedError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"export: PEFT cannot merge {name!r}: {error} Use format='adapter'."
            ) from None
        base.set_submodule(name, plain)
        for key, x in [item for item in _tensors(plain) if not item[1].is_meta]:
            narrow = dtype or sources.get(x, x.dtype)
            if x.is_floating_point() and not in_fp32(base, join_name(name, key), narrow):
                x.data = x.data.to(narrow)
            values[x] = x.detach()
    return base, {name: values[x] for name, x in _tensors(base) if x in values}


def _fill(
    name: str, layer: nn.Module, values: dict[Tensor, Any], on_same_grid: OnSameGrid
) -> dict[Tensor, torch.dtype]:
    """Give `layer` copies of its values, in fp32 at least. Returns the dtype that each had."""
    sources = {}
    for owner in layer.modules():
        for key, blank in [item for item in _tensors(owner, False) if item[1] in values]:
            x, weight = values[blank], join_name(name, key)
            source = x.carrier.dtype if isinstance(x, Quantized) else x.dtype
            wide = (
                torch.promote_types(source, torch.float32) if source.is_floating_point else source
            )
            if isinstance(x, Quantized):
                x = (
                    dithered_fp8(weight, x, wide)
                    if on_same_grid(weight, x)
                    else dequantize(x, wide)
                )
            x = x.detach().to("cpu", wide, copy=True)
            x = nn.Parameter(x, False) if isinstance(blank, nn.Parameter) else x
            setattr(owner, key, x)
            sources[x] = source
    return sources


def _tensors(module: nn.Module, recurse: bool = True) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]


def _adapted(owner: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """PEFT's outermost layers. On the way, each of `modules_to_save` takes its original's place."""
    for config in getattr(owner, "peft_config", {}).values():
        if getattr(config, "layer_replication", None):
            raise ValueError("export: layer_replication cannot be merged. Use format='adapter'.")
    child: Any
    for key, child in list(owner.named_children()):
        if type(child).__name__ == "ModulesToSaveWrapper":
            active = [] if child.disable_adapters else child.active_adapters
            copies = (child.modules_to_save[n] for n in active if n in child.modules_to_save)
            setattr(owner, key, child := next(copies, child.original_module))
        if is_peft(child):
            yield join_name(prefix, key), child
        else:
            yield from _adapted(child, join_name(prefix, key))


def _unload(layer: Any, merge: bool) -> nn.Module:
    if hasattr(type(layer), "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge, False, None)
    if merge:
        layer.merge()
    return layer.get_base_layer()
