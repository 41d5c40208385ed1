"""A module's first parameters from Hugging Face safetensors, one tensor at a time."""

import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._checks import some
from fp8fn._text import printable
from fp8fn.checkpoint._files import checksum
from fp8fn.checkpoint._manifest import StrPath, damaged
from fp8fn.checkpoint._module import Sharder, Tensors, aliases, persistent_buffers
from fp8fn.checkpoint._seed import complete_buffers

_WHERE = "from_pretrained"
_FLOATS = ("F16", "BF16", "F32", "F64")
# Constants that older releases of transformers stored.
_OBSOLETE = (
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.(attn|attention)\.(masked_)?bias$",
)


class _Entry(NamedTuple):
    """A tensor in a safetensors file."""

    file: Path
    key: str
    dtype: str
    shape: list[int]

    def read(self) -> Tensor:
        """A view of the file, in a mapping of its own, whose pages go when the view does."""
        with _open(self.file) as opened:
            return opened.get_tensor(self.key)


def from_pretrained(
    module: nn.Module, path: StrPath, specs: Any = None, mesh: DeviceMesh | None = None
) -> tuple[Tensors, Tensors]:
    """This rank's shards of the parameters in `path`, and the buffers, in `module`'s dtypes.

    `path` is a safetensors file, an index of several, or a model's folder. `module` may be on the
    meta device, and is not changed. Persistent buffers come from the files, and others are rebuilt.
    Tensors in the files that the module has no place for are listed in a warning.

    A rank holds its shards and one full tensor at most, and nothing is sent.
    """
    sharder = Sharder(_WHERE, module, specs, mesh)
    params, buffers = dict(module.named_parameters()), persistent_buffers(module)
    wanted = params | buffers
    entries, unused = _find(module, _contents(Path(path)))
    _check_fit(Path(path), wanted, entries, unused)
    if unused:
        warnings.warn(
            f"{_WHERE}: {type(module).__name__} has no place for these tensors of "
            f"{printable(path)}: {some(map(repr, unused))}.",
            stacklevel=2,
        )
    shards = {name: _shard(name, entries[name], x.dtype, sharder) for name, x in wanted.items()}
    known = {name: shards.pop(name) for name in buffers}
    return shards, complete_buffers(sharder, known)


@contextlib.contextmanager
def _open(file: Path) -> Iterator[Any]:
    if not file.is_file():
        raise FileNotFoundError(f"{_WHERE}: there is no file {printable(file)}.")
    try:
        with safe_open(file, "pt") as opened:
            yield opened
    except SafetensorError as error:
        raise damaged(_WHERE, file, f"it is not a whole safetensors file ({error})") from None


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        patterns = ("model.safetensors", "*.safetensors.index.json", "*.safetensors")
        found = next((files for pattern in patterns if (files := sorted(path.glob(pattern)))), [])
        if len(found) != 1:
            raise FileNotFoundError(
                f"{_WHERE}: {printable(path)} must hold one safetensors file or one index of them, "
                f"but has {some(repr(file.name) for file in found)}."
            )
        path = found[0]
    if path.suffix != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.parent / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged(_WHERE, path, "it is not JSON with a weight_map") from None


def _contents(path: Path) -> list[_Entry]:
    contents = []
    for file in _files(path):
        with _open(file) as opened:
            for key in opened.offset_keys():
                view = opened.get_slice(key)
                contents.append(_Entry(file, key, view.get_dtype(), view.get_shape()))
    return contents


def _find(module: nn.Module, contents: list[_Entry]) -> tuple[dict[str, list[_Entry]], list[str]]:
    """What the files hold for each tensor of the module, and the keys that belong to none."""
    first_names = {alias: name for name, group in aliases(module).items() for alias in group}
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    expected = [*_OBSOLETE, *(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())]
    entries: dict[str, list[_Entry]] = {}
    unused = []
    for entry, renamed in zip(contents, _renamed(module, contents), strict=True):
        names = [n for k in (renamed, entry.key) for n in (k, prefix + k, k.removeprefix(prefix))]
        if name := next((first_names[n] for n in names if n in first_names), None):
            entries.setdefault(name, []).append(entry)
        elif not any(re.search(pattern, entry.key) for pattern in expected):
            unused.append(entry.key)
    return entries, unused


def _renamed(module: nn.Module, contents: list[_Entry]) -> list[str]:
    """The keys under the names that transformers gives them when it loads this architecture."""
    keys = [entry.key for entry in contents]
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
                f"{_WHERE}: transformers fuses or rearranges {some(matched)} when it loads them, "
                "which this function cannot. Load the model with transformers, and shard it."
            )
    return keys


def _check_fit(
    path: Path, wanted: Tensors, entries: dict[str, list[_Entry]], unused: list[str]
) -> None:
    problems = []
    if missing := [repr(name) for name in wanted if name not in entries]:
        problems.append(f"The files lack {some(missing, 20)}, and add {some(map(repr, unused))}.")
    for name, x in wanted.items():
        for entry in entries.get(name, ()):
            if entry.shape != list(x.shape):
                problems.append(f"{name!r} has shape {list(x.shape)}, but {entry.shape} there.")
            elif x.is_floating_point() != (entry.dtype in _FLOATS):
                problems.append(
                    f"{name!r} is {x.dtype}, but {entry.dtype} there. Is that model quantized?"
                )
    if problems:
        more = [f"And {len(problems) - 20} more."] if len(problems) > 20 else []
        lines = [f"{_WHERE}: the module does not fit {printable(path)}.", *problems[:20], *more]
        raise ValueError("\n  ".join(lines))


def _shard(name: str, entries: list[_Entry], dtype: torch.dtype, sharder: Sharder) -> Tensor:
    first, *others = entries
    for other in others:
        if checksum(first.read()) != checksum(other.read()):  # one at a time, to save memory
            raise ValueError(
                f"{_WHERE}: {first.key!r} and {other.key!r} are one tensor in the module, but "
                "differ in the files. Build the module without tying them."
            )
    full = first.read()
    if dtype == torch.float16 and full.numel():
        extremes = torch.stack(full.aminmax())
        if (extremes.isfinite() & extremes.to(dtype).isinf()).any():
            raise ValueError(f"{_WHERE}: {name!r} has values that overflow the module's {dtype}.")
    return sharder.shard(name, full, dtype)
