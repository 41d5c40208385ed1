"""A module's first parameters from Hugging Face safetensors, one tensor at a time."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._checks import some
from fp8fn._model.dither import dithered, dithered_fp8, warn_if_narrow
from fp8fn._model.linear import linear_weights
from fp8fn._model.transform import Transformed
from fp8fn._quantized import Quantized, dequantize
from fp8fn._state import Device
from fp8fn._text import printable
from fp8fn.checkpoint._files import checksum
from fp8fn.checkpoint._manifest import StrPath
from fp8fn.checkpoint._module import Sharder, Tensors, aliases, persistent_buffers
from fp8fn.checkpoint._safetensors import WHERE, Entry, contents
from fp8fn.checkpoint._seed import complete_buffers

# Constants that older releases of transformers stored.
_OBSOLETE = (
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.(attn|attention)\.(masked_)?bias$",
)


def from_pretrained(
    module: nn.Module,
    path: StrPath,
    specs: Any = None,
    mesh: DeviceMesh | None = None,
    *,
    dither: bool = False,
    quantize: Transformed | None = None,
    device: Device = None,
) -> tuple[dict[str, Any], Tensors]:
    """This rank's shards of the parameters in `path`, and the buffers, in `module`'s dtypes.

    `path` is a safetensors file, an index of several, or a model's folder. `module` may be on the
    meta device, and is not changed. Persistent buffers come from the files, and others are rebuilt.
    Tensors in the files that the module has no place for are listed in a warning. The files may
    be in either FP8 layout of `export`.

    `dither` is that of `Transformed.init`, for the trained weights of all linear layers but a tied
    head. `quantize` is the module's `transform` or `parallelize`: the weights that its
    `quantize_frozen` would take are then quantized as they are read, or stay as they are in FP8
    files. The results are on `device`, by default the mesh's or the CPU.

    A rank holds its shards and works on one full tensor at a time, and nothing is sent.
    """
    if not isinstance(quantize, Transformed | None):
        raise TypeError(
            f"{WHERE}: quantize must be the result of transform(module, recipe), whose recipes "
            f"say how, not {quantize!r}."
        )
    sharder = Sharder(WHERE, module, specs, mesh, device)
    params, buffers = dict(module.named_parameters()), persistent_buffers(module)
    wanted = params | buffers
    entries, unused = _find(module, contents(Path(path)))
    _check_fit(Path(path), wanted, entries, unused)
    if unused:
        warnings.warn(
            f"{WHERE}: {type(module).__name__} has no place for these tensors of "
            f"{printable(path)}: {some(map(repr, unused))}.",
            stacklevel=2,
        )
    casts = {} if quantize is None else quantize._frozen_casts()
    if quantize is not None and casts.keys().isdisjoint(params):
        raise ValueError(
            f"{WHERE}: quantize has no frozen FP8 layer among this module's. Freeze the weights "
            "with requires_grad_(False), and then transform this same module."
        )
    moved = linear_weights(module) if dither else {}
    if not any(entries[name][0].scale for name in moved):  # FP8 has room within 16 bits
        warn_if_narrow(WHERE, moved)

    def load(name: str, dtype: torch.dtype) -> Any:
        full = _read(name, entries[name], dtype)
        if name in casts:
            if isinstance(full, Tensor):
                full = casts[name](full.to(sharder.device, dtype))
            return sharder.shard_quantized(name, full, dtype)
        if isinstance(full, Quantized):
            full = dithered_fp8(name, full, dtype) if name in moved else dequantize(full, dtype)
        elif name in moved:
            full = dithered(name, full.to(sharder.device, dtype), maybe_fp8=full.itemsize > 2)
        return sharder.shard(name, full, dtype)

    shards = {name: load(name, x.dtype) for name, x in wanted.items()}
    known = {name: shards.pop(name) for name in buffers}
    return shards, complete_buffers(sharder, known)


def _find(module: nn.Module, found: list[Entry]) -> tuple[dict[str, list[Entry]], list[str]]:
    """What the files hold for each tensor of the module, and the keys that belong to none."""
    first_names = {alias: name for name, group in aliases(module).items() for alias in group}
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    expected = [*_OBSOLETE, *(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())]
    entries: dict[str, list[Entry]] = {}
    unused = []
    for entry, renamed in zip(found, _renamed(module, found), strict=True):
        names = [n for k in (renamed, entry.key) for n in (k, prefix + k, k.removeprefix(prefix))]
        if name := next((first_names[n] for n in names if n in first_names), None):
            entries.setdefault(name, []).append(entry)
        elif not any(re.search(pattern, entry.key) for pattern in expected):
            unused.append(entry.key)
    return entries, unused


def _renamed(module: nn.Module, found: list[Entry]) -> list[str]:
    """The keys under the names that transformers gives them when it loads this architecture."""
    keys = [entry.key for entry in found]
    if not hasattr(module, "base_model_prefix"):
        return keys
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    for rule in get_model_conversion_mapping(module):
        results = [rule.rename_source_key(key) for key in keys]
        if isinstance(rule, WeightRenaming):
            keys = [key for key, _ in results]
        elif matched := [repr(key) for key, (_, hit) in zip(keys, results, strict=True) if hit]:
            raise NotImplementedError(
                f"{WHERE}: transformers fuses or rearranges {some(matched)} when it loads them, "
                "which this function cannot. Load the model with transformers, and shard it."
            )
    return keys


def _check_fit(
    path: Path, wanted: Tensors, entries: dict[str, list[Entry]], unused: list[str]
) -> None:
    problems = []
    if missing := [repr(name) for name in wanted if name not in entries]:
        problems.append(f"The files lack {some(missing, 20)}, and add {some(map(repr, unused))}.")
    for name, x in wanted.items():
        for entry in entries.get(name, ()):
            if entry.shape != list(x.shape):
                problems.append(f"{name!r} has shape {list(x.shape)}, but {entry.shape} there.")
            elif x.is_floating_point() != entry.is_float:
                problems.append(
                    f"{name!r} is {x.dtype}, but {entry.dtype} there. Is that model quantized?"
                )
    if problems:
        more = [f"And {len(problems) - 20} more."] if len(problems) > 20 else []
        lines = [f"{WHERE}: the module does not fit {printable(path)}.", *problems[:20], *more]
        raise ValueError("\n  ".join(lines))


def _read(name: str, entries: list[Entry], dtype: torch.dtype) -> Tensor | Quantized:
    first, *others = entries
    for other in others:
        if checksum(first.read()) != checksum(other.read()):  # one at a time, to save memory
            raise ValueError(
                f"{WHERE}: {first.key!r} and {other.key!r} are one tensor in the module, but "
                "differ in the files. Build the module without tying them."
            )
    if first.scale is not None:
        return first.read_quantized()
    full = first.read()
    if dtype == torch.float16 and full.numel():
        extremes = torch.stack(full.aminmax())
        if (extremes.isfinite() & extremes.to(dtype).isinf()).any():
            raise ValueError(f"{WHERE}: {name!r} has values that overflow the module's {dtype}.")
    return full
