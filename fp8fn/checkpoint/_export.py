"""Writing a model folder that transformers and serving tools load."""

import contextlib
import copy
import functools
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from fp8fn._checks import some
from fp8fn._model.selection import Globs
from fp8fn._model.skeleton import weightless_copy
from fp8fn._text import printable
from fp8fn.checkpoint import _serving
from fp8fn.checkpoint._folder import make_folders, publish, sync
from fp8fn.checkpoint._manifest import StrPath
from fp8fn.checkpoint._module import Tensors, aliases, persistent_buffers

_FORMATS = ("hf", _serving.COMPRESSED, _serving.FINE_GRAINED)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def export(
    path: StrPath,
    model: Any,
    params: Mapping[str, Tensor],
    *,
    format: str = "hf",
    tokenizer: Any = None,
    buffers: Mapping[str, Tensor] | None = None,
    dtype: torch.dtype | None = None,
    skip: Globs = (),
) -> dict[str, str]:
    """Write a model folder at `path`, which must be new or empty. It appears whole or not at all.

    Returns the linear layers that an FP8 format left in high precision, each with the reason.
    One process calls this: in a job, the first rank.

    Args:
        model: a transformers model, which may be on the meta device, or its config.
        params: the full parameters, under the model's names.
        format: "hf" for high precision, "compressed-tensors" for FP8 with a scale per row, or
            "fine-grained" for FP8 with a scale per 128 x 128 tile.
        tokenizer: a transformers tokenizer to store with the model.
        buffers: values for persistent buffers. By default they are those of `model`.
        dtype: for the parameters that are not in FP8. By default they keep theirs.
        skip: globs, as for `transform`, of further layers to keep in high precision.
    """
    if format not in _FORMATS:
        raise ValueError(f"export: format must be one of {_FORMATS}, not {format!r}.")
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"export: dtype must be one of {_DTYPES}, not {dtype}.")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"export: tokenizer must be one of transformers, not {tokenizer!r}.")
    path = Path(path).resolve()
    _check_free(path)
    module = _as_module(model)
    tensors = _checked(module, params, buffers or {})
    dtypes = [x.dtype for x in params.values() if x.is_floating_point()]
    skeleton: Any = weightless_copy(module).to(
        dtype or functools.reduce(torch.promote_types, dtypes)
    )

    in_fp8, reasons = ([], {}) if format == "hf" else _serving.choose_layers(skeleton, format, skip)
    if in_fp8:
        ignored = [*reasons, *_names_in_files(skeleton, in_fp8, format)]
        skeleton.config.quantization_config = _serving.quantization_config(format, ignored)

    names = aliases(module)
    state: Tensors = {}
    for name, x in tensors.items():
        if name in in_fp8:
            state |= _serving.quantized_tensors(name, _finite(name, x), format, skeleton.dtype)
            continue
        if name in params and x.is_floating_point():
            x = _finite(name, x.to(dtype or x.dtype))
        state.update(dict.fromkeys(names[name], x.cpu()))  # transformers picks a tied weight's name
    with _staged(path) as folder:
        skeleton.save_pretrained(folder, state_dict=state)
        if not (folder / "config.json").exists():
            raise ValueError("export: transformers writes only on the first rank. Call it there.")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    return reasons


def _as_module(model: Any) -> Any:
    import transformers

    if isinstance(model, transformers.PretrainedConfig):
        config = copy.deepcopy(model)
        named = getattr(transformers, (config.architectures or [""])[0], None)
        automatic = transformers.AutoModelForCausalLM.from_config
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            model = named(config) if named else automatic(config, trust_remote_code=False)
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"export: model must be a transformers model or config, not {type(model).__name__}."
        )
    if getattr(model.config, "quantization_config", None):
        raise ValueError("export: the model's config is that of a quantized model.")
    return model


def _checked(module: Any, params: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> Tensors:
    """Everything that the files must hold."""
    expected, own = dict(module.named_parameters()), persistent_buffers(module)
    missing = [name for name in expected if name not in params]
    extra = [name for name in params if name not in expected]
    extra += sorted(buffers.keys() - dict(module.named_buffers()).keys())
    if missing or extra:
        raise ValueError(
            f"export: the tensors do not fit the model. They lack {some(map(repr, missing), 20)} "
            f"and add {some(map(repr, extra), 20)}."
        )
    tensors = {**params, **{name: buffers.get(name, x) for name, x in own.items()}}
    for name, like in (expected | own).items():
        x = tensors[name]
        if not isinstance(x, Tensor) or (like.is_floating_point() and x.dtype not in _DTYPES):
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"export: {name!r} must be a tensor in high precision, not {found}.")
        if x.shape != like.shape:
            raise ValueError(
                f"export: {name!r} has shape {list(x.shape)}, but the model's has "
                f"{list(like.shape)}. If it is a shard, unshard it first."
            )
        if x.is_meta:
            argument = "params" if name in expected else "buffers"
            raise ValueError(f"export: {name!r} is on the meta device. Pass it in {argument}.")
    return {name: x.detach() for name, x in tensors.items()}


def _finite(name: str, x: Tensor) -> Tensor:
    if not x.isfinite().all():
        raise ValueError(f"export: {name!r} has values that are not finite in {x.dtype}.")
    return x


def _names_in_files(skeleton: Any, in_fp8: list[str], format: str) -> list[str]:
    """Further names of high-precision layers: transformers renames some when it writes them."""
    from transformers.core_model_loading import revert_weight_conversion

    state = skeleton.state_dict()
    stored = revert_weight_conversion(skeleton, dict(state))
    if moved := [repr(name) for name in in_fp8 if name not in stored]:
        raise ValueError(
            f"export: transformers stores {some(moved)} under other names, and as {format} their "
            "scales could be left behind. Use format='hf', or list the layers in skip."
        )
    return [n.removesuffix(".weight") for n, x in stored.items() if n not in state and x.ndim == 2]


def _check_free(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"export: {printable(path)} exists. Choose a new or an empty folder.")


@contextlib.contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """A hidden folder that becomes `path` if the block succeeds."""
    folder = path.with_name(f".{path.name}.partial-{secrets.token_hex(4)}")
    try:
        make_folders(folder)
        yield folder
        for entry in [*folder.rglob("*"), folder]:
            (sync if entry.is_dir() else publish)(entry)
        _check_free(path)
        folder.rename(path)  # which replaces a folder only if it is empty
        sync(path.parent)
    except SafetensorError as error:
        raise OSError(printable(f"export: cannot write {path}: {error}")) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
