"""A module's first parameters from Hugging Face weight files, one tensor at a time."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._checks import some
from fp8fn._model.dither import dithered, dithered_fp8, warn_if_narrow
from fp8fn._model.huggingface.experts import find_experts
from fp8fn._model.linear import linear_weights
from fp8fn._model.transform import Transformed
from fp8fn._names import join_name
from fp8fn._quantized import Quantized, dequantize
from fp8fn._state import Device
from fp8fn._text import printable
from fp8fn.checkpoint import _adapters
from fp8fn.checkpoint._files import checksum, on_host
from fp8fn.checkpoint._manifest import StrPath
from fp8fn.checkpoint._matching import Entries, find
from fp8fn.checkpoint._module import Sharder, Tensors, persistent_buffers
from fp8fn.checkpoint._seed import complete_buffers
from fp8fn.checkpoint._stacks import Values, expert_reader, stacked
from fp8fn.checkpoint._stored import WHERE, Entry, contents


def from_pretrained(
    module: nn.Module,
    path: StrPath,
    specs: Any = None,
    mesh: DeviceMesh | None = None,
    *,
    dither: bool = False,
    quantize: Transformed | None = None,
    device: Device = None,
    seed: int = 0,
) -> tuple[dict[str, Any], Tensors]:
    """This rank's shards of the parameters in `path`, and the buffers, in `module`'s dtypes.

    `path` is a safetensors file, an index of several, or a model's folder. `module` may be on the
    meta device, and is not changed. Persistent buffers come from the files, and others are rebuilt.
    Tensors in the files that the module has no place for are listed in a warning. The files may
    be in either FP8 layout of `export`, and may hold experts one by one or stacked.

    `dither` works as in `Transformed.init`, on the trained weights of experts and of all linear
    layers but a tied head. `quantize` is the module's `transform` or `parallelize`: the weights
    that its `quantize_frozen` would take are then quantized as they are read, or stay as they are
    in FP8 files. The results are on `device`, by default the mesh's or the CPU.

    For a PEFT model, `path` is that of its base. LoRA adapters that the files lack start as PEFT
    starts them, from `seed`, with the same values on every mesh.

    A rank holds its shards and works on one full tensor at a time, and nothing is sent. Of a stack
    of experts it reads only its own, one by one.
    """
    if not isinstance(quantize, Transformed | None):
        raise TypeError(
            f"{WHERE}: quantize must be the result of transform(module, recipe), whose recipes "
            f"say how, not {quantize!r}."
        )
    if not isinstance(seed, int):
        raise TypeError(f"{WHERE}: seed must be an integer, not {type(seed).__name__}.")
    sharder = Sharder(WHERE, module, specs, mesh, device)
    entries, unused = find(module, Path(path), contents(Path(path)))
    if unused:
        warnings.warn(
            f"{WHERE}: {type(module).__name__} has no place for these tensors of "
            f"{printable(path)}: {some(map(repr, unused))}.",
            stacklevel=2,
        )
    dtypes = {name: x.dtype for name, x in module.named_parameters()}
    return fill(sharder, entries, dtypes, dither=dither, quantize=quantize, seed=seed)


def fill(
    sharder: Sharder,
    entries: Entries,
    dtypes: dict[str, torch.dtype],
    *,
    dither: bool,
    quantize: Transformed | None,
    seed: int,
) -> tuple[dict[str, Any], Tensors]:
    """`from_pretrained` of what `find` found, with the parameters in `dtypes`."""
    module, buffers = sharder.module, persistent_buffers(sharder.module)
    casts = {} if quantize is None else quantize._frozen_casts()
    if quantize is not None and casts.keys().isdisjoint(dtypes):
        raise ValueError(
            f"{WHERE}: quantize has no frozen FP8 layer among this module's. Freeze the weights "
            "with requires_grad_(False), and then transform this same module."
        )
    adapters = set().union(*_adapters.lora_names(module).values())
    moved = [name for name in linear_weights(module) if dither and name not in adapters]
    if not any(entries[name][0].scale for name in moved):  # FP8 has room within 16 bits
        warn_if_narrow(WHERE, {name: torch.empty(0, dtype=dtypes[name]) for name in moved})
    dithers = set(moved)
    stacks = {join_name(n, key) for n, x in find_experts(module).items() for key in x.weights}

    def values(name: str) -> Tensor:
        full = read_stored(name, entries[name], torch.float32)
        return dequantize(full, torch.float32) if isinstance(full, Quantized) else full.float()

    def shard(by: Sharder, name: str, full: Values, dtype: torch.dtype, stream: str) -> Values:
        """`stream` names the noise of the dither."""
        if name in casts:
            if isinstance(full, Tensor):
                full = casts[name](full.to(by.device, dtype))
            return by.shard_quantized(name, full, dtype)
        if isinstance(full, Quantized):
            full = dithered_fp8(stream, full, dtype) if name in dithers else dequantize(full, dtype)
        elif name in dithers:
            full = dithered(stream, full.to(by.device, dtype), maybe_fp8=full.itemsize > 2)
        return by.shard(name, full, dtype)

    def load(name: str, dtype: torch.dtype) -> Any:
        if not sharder.holds(name) and name not in casts:  # all ranks may have its one scale
            return sharder.nothing_of(name, dtype)
        if name not in entries:
            return sharder.shard(name, _adapters.new_lora(module, name, seed, values), dtype)
        if name not in stacks:
            return shard(sharder, name, read_stored(name, entries[name], dtype), dtype, name)
        stack = _only(entries[name])
        read = expert_reader(stack, lambda part: _read(name, part, dtype))
        mine, within = sharder.of_stack(name, stack.shape[0])
        indices: Sequence[int | None] = mine or [None]
        experts = (shard(within, name, read(e), dtype, f"{name}.{e}") for e in indices)
        return stacked(experts, len(mine))

    shards = {name: load(name, dtype) for name, dtype in dtypes.items()}
    return shards, complete_buffers(sharder, {n: load(n, x.dtype) for n, x in buffers.items()})


def same_values(first: Entry, other: Entry) -> bool:
    def read(entry: Entry) -> Tensor:
        return on_host(entry.read() if first.dtype == other.dtype else entry.read().float())

    return checksum(read(first)) == checksum(read(other))  # one at a time, to save memory


def read_stored(name: str, entries: list[Entry], dtype: torch.dtype) -> Tensor | Quantized:
    """The whole tensor as the files hold it, for a module that has it in `dtype`."""
    entry = _only(entries)
    if not entry.experts and (entry.scale is None or len(entry.shape) == 2):
        return _read(name, entry, dtype)
    read, count = expert_reader(entry, lambda part: _read(name, part, dtype)), entry.shape[0]
    return stacked(map(read, range(count)), count)


def _only(entries: list[Entry]) -> Entry:
    first, *others = entries
    for other in others:
        if not same_values(first, other):
            raise ValueError(
                f"{WHERE}: {first.key!r} and {other.key!r} are one tensor in the module, but "
                "differ in the files. Build the module without tying them, as by "
                "tie_word_embeddings=False."
            )
    return first


def _read(name: str, entry: Entry, dtype: torch.dtype) -> Values:
    if entry.scale is not None:
        return entry.read_quantized()
    full = entry.read()
    if dtype == torch.float16 and full.numel():
        extremes = torch.stack(full.aminmax())
        if (extremes.isfinite() & extremes.to(dtype).isinf()).any():
            raise ValueError(f"{WHERE}: {name!r} has values that overflow the module's {dtype}.")
    return full
