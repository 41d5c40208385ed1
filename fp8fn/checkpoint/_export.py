"""Writing a model folder that transformers and serving tools load."""

import functools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8fn._checks import some
from fp8fn._model.huggingface.experts import find_experts, router_bias
from fp8fn._model.selection import Globs
from fp8fn._quantized import Quantized, check_quantized, dequantize
from fp8fn.checkpoint import _adapter_folder, _architecture, _companions, _merge, _serving
from fp8fn.checkpoint._adapters import base_of, has_adapters
from fp8fn.checkpoint._destination import check_free, staged
from fp8fn.checkpoint._frozen import with_frozen_as_parameters
from fp8fn.checkpoint._manifest import StrPath
from fp8fn.checkpoint._module import Tensors, aliases, persistent_buffers

_FORMATS = ("hf", _serving.COMPRESSED, _serving.FINE_GRAINED, "adapter")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def export(
    path: StrPath,
    model: Any,
    params: Mapping[str, Any],
    *,
    format: str = "hf",
    tokenizer: Any = None,
    buffers: Mapping[str, Tensor] | None = None,
    dtype: torch.dtype | None = None,
    skip: Globs = (),
) -> dict[str, str]:
    """Write a model folder at `path`, which must be new or empty. It appears whole or not at all.

    Returns the linear layers, routers and experts that an FP8 format left in high precision, each
    with the reason. One process calls this: in a job, the first rank.

    Args:
        model: a transformers model, which may be on the meta device, or its config. PEFT's
            adapters, in a PeftModel or injected, are merged into the weights.
        params: the full parameters, under the model's names. They may be `Quantized`.
        format: "hf" for high precision, "compressed-tensors" for FP8 with a scale per row,
            "fine-grained" for FP8 with a scale per 128 x 128 tile, or "adapter" for PEFT's adapter
            alone, which needs none of the base's parameters.
        tokenizer: a transformers tokenizer or processor to store with the model.
        buffers: values for persistent buffers. By default they are those of `model`.
        dtype: for the parameters that are not in FP8. By default they keep theirs. Those that
            transformers keeps in fp32 are not rounded, nor is a router's balancing bias.
        skip: globs, as for `transform`, of further layers or experts to keep in high precision.
    """
    if format not in _FORMATS:
        raise ValueError(f"export: format must be one of {_FORMATS}, not {format!r}.")
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"export: dtype must be one of {_DTYPES}, not {dtype}.")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"export: tokenizer must be one of transformers, not {tokenizer!r}.")
    path = Path(path).resolve()
    check_free(path)
    module, frozen = with_frozen_as_parameters(_as_module(model))
    params = {**frozen, **params}
    reasons: dict[str, str] = {}
    if format == "adapter":
        keys = _adapter_folder.names_in_file(module)
        tensors = _checked(module, params, buffers or {}, set(keys.values()))
        state = {key: _values(name, tensors[name], dtype) for key, name in keys.items()}
    else:
        tensors = _checked(module, params, buffers or {})
        loaded, state, reasons = _model_files(module, tensors, format, dtype, skip)
    with staged(path) as folder:
        if format == "adapter":
            _adapter_folder.write(folder, module, state)
        else:
            loaded.save_pretrained(folder, state_dict=state)
            if not (folder / "config.json").exists():
                raise ValueError(
                    "export: transformers writes only on the first rank. Call it there."
                )
        _companions.write(folder, base_of(module), tokenizer)
    return reasons


def _model_files(
    module: Any, tensors: dict[str, Any], format: str, dtype: torch.dtype | None, skip: Globs
) -> tuple[Any, Tensors, dict[str, str]]:
    """The model that the folder loads as, what its files hold, and the layers left out of FP8."""
    adapted = has_adapters(module)
    loaded = _architecture.as_loaded(_merge.unwrapped(module) if adapted else module)
    split = {} if format == "hf" else _serving.split_stacks(loaded, format)
    layers, reasons = (
        ([], {}) if format == "hf" else _serving.choose_layers(loaded, format, skip, split)
    )
    in_fp8 = set(layers)
    if adapted:
        module, tensors = _merge.merged(
            module,
            tensors,
            dtype,
            lambda name, q: name in in_fp8 and _serving.has_grid_of(q, format),
        )
        loaded = _architecture.as_loaded(module)  # whose head may no longer be tied
    spent = _architecture.spent_scales(module)
    tensors = {name: x for name, x in tensors.items() if name not in spent}
    params = {name for name, x in module.named_parameters() if x.is_floating_point()} - spent
    biases = {router_bias(loaded, name) for name in find_experts(loaded)}  # whose steps are small
    usual = [
        name for name in params - biases if not _architecture.in_fp32(loaded, name, torch.bfloat16)
    ]
    loaded.to(dtype or functools.reduce(torch.promote_types, (_dtype(tensors[n]) for n in usual)))
    if layers:
        ignored = [*reasons, *_serving.names_in_files(loaded, layers, format, split)]
        loaded.config.quantization_config = _serving.quantization_config(format, ignored)

    def dense(name: str, x: Tensor) -> Tensors:
        if name not in split:
            return {name: x}
        weights = split[name].weights(x).items()
        return {key: w.clone(memory_format=torch.contiguous_format) for key, w in weights}

    names, separate = aliases(module), aliases(loaded)
    state: Tensors = {}
    for name, x in tensors.items():
        if name in in_fp8:
            for key, weight in dense(name, _values(name, x, torch.float32)).items():
                state |= _serving.quantized_tensors(key, weight, format, loaded.dtype)
            continue
        if name in params or name in biases:
            kept = name in biases or (dtype and _architecture.in_fp32(loaded, name, dtype))
            x = _values(name, x, torch.float32 if kept else dtype)
        if name in split:
            state |= {key: weight.cpu() for key, weight in dense(name, x).items()}
            continue
        state[name] = x = x.cpu()
        # transformers picks the name of a weight that the config ties, and stores no other twice.
        state |= {alias: x.clone() if alias in separate else x for alias in names[name][1:]}
    return loaded, state, reasons


def _as_module(model: Any) -> Any:
    import transformers

    if isinstance(model, transformers.PretrainedConfig):
        model = _architecture.build(model)
    if not isinstance(base_of(model), transformers.PreTrainedModel):
        raise TypeError(
            f"export: model must be a transformers model or config, not {type(model).__name__}."
        )
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning:
            raise ValueError(f"export: {config.peft_type.value} needs PEFT's own save_pretrained.")
    if getattr(model.config, "quantization_config", None):
        raise ValueError("export: the model's config is that of a quantized model.")
    return model


def _checked(
    module: Any,
    params: Mapping[str, Any],
    buffers: Mapping[str, Tensor],
    only: Collection[str] | None = None,
) -> dict[str, Any]:
    """What the files are made of: all parameters and persistent buffers, or `only` these."""
    expected, own = dict(module.named_parameters()), persistent_buffers(module)
    needed = {name: x for name, x in (expected | own).items() if only is None or name in only}
    missing = [name for name in needed if name in expected and name not in params]
    extra = [name for name in params if name not in expected]
    extra += sorted(buffers.keys() - dict(module.named_buffers()).keys())
    if missing or extra:
        raise ValueError(
            f"export: the tensors do not fit the model. They lack {some(map(repr, missing), 20)} "
            f"and add {some(map(repr, extra), 20)}."
        )
    tensors = {**params, **{name: buffers.get(name, x) for name, x in own.items()}}
    for name, like in needed.items():
        x = tensors[name]
        if isinstance(x, Quantized):
            check_quantized("export", repr(name), x)
            x = x.data
        elif not isinstance(x, Tensor) or (like.is_floating_point() and x.dtype not in _DTYPES):
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"export: {name!r} must be a tensor in high precision, not {found}.")
        else:
            tensors[name] = x.detach()
        if x.shape != like.shape:
            raise ValueError(
                f"export: {name!r} has shape {list(x.shape)}, but the model's has "
                f"{list(like.shape)}. If it is a shard, unshard it first."
            )
        if x.is_meta:
            argument = "params" if name in expected else "buffers"
            raise ValueError(f"export: {name!r} is on the meta device. Pass it in {argument}.")
    return {name: tensors[name] for name in needed}


def _dtype(x: Tensor | Quantized) -> torch.dtype:
    return x.carrier.dtype if isinstance(x, Quantized) else x.dtype


def _values(name: str, x: Tensor | Quantized, dtype: torch.dtype | None) -> Tensor:
    """In `dtype`, by default its own. They must be finite."""
    if isinstance(x, Quantized):
        x = dequantize(x, dtype).detach()
    elif x.is_floating_point():
        x = x.to(dtype or x.dtype)
    if not x.isfinite().all():
        raise ValueError(f"export: {name!r} has values that are not finite in {x.dtype}.")
    return x
