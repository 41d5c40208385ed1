"""Reading a checkpoint, on any mesh."""

import functools
import itertools
from collections.abc import Container
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._checks import some
from fp8fn._text import printable
from fp8fn.checkpoint import _before_experts, _files, _manifest
from fp8fn.checkpoint._leaves import NamedLeaves, map_named
from fp8fn.checkpoint._manifest import Json, StrPath
from fp8fn.checkpoint._ranks import Ranks
from fp8fn.checkpoint._regrid import regrids
from fp8fn.parallel._sharding.shard import boxes, own_view, region

Tree = TypeVar("Tree")
Region = list[tuple[int, int]]
Index = tuple[slice, ...]


def load(
    path: StrPath,
    like: Tree,
    specs: Any = None,
    mesh: DeviceMesh | None = None,
    *,
    partial: bool = False,
) -> Tree:
    """The tree that was saved at `path`, in the structure of `like`.

    `like` must have the saved leaves, shapes and dtypes, and its values are not read. Each tensor
    lands on the device of its counterpart, or for a meta tensor on the mesh's device or the CPU.
    With `partial`, `like` may leave out children of the saved root, as `{"params": params}` does.
    If a model's scale state was saved without any for its experts, theirs starts empty. Frozen
    experts and routers come as they were saved, in FP8 or not.

    With a mesh, every rank calls this and gets its shards, whichever mesh saved them. `like` holds
    this rank's shards, or else full tensors throughout. A failure on one rank raises on all.

    Raises:
        FileNotFoundError: no save to `path` has finished.
        OSError: a file is missing, truncated or altered.
        ValueError: `like` does not fit, or the format is newer than this release.
    """
    ranks, path = Ranks("load", specs, mesh), Path(path)
    manifest = ranks.each(lambda: _manifest.read("load", path))
    if len(set(ranks.gather(manifest["folder"]))) > 1:
        raise ValueError(f"load: the ranks found different checkpoints, such as {printable(path)}.")

    def read() -> Tree:
        saved = dict(manifest["leaves"])
        wanted = map_named(functools.partial(_before_experts.as_saved, saved=saved), like)
        flat = NamedLeaves("load", "like", wanted, specs, ranks.axes)
        for regrid in (others := regrids(flat.records, saved)).values():
            saved |= regrid.records(saved)
        empty = _before_experts.empty_states(flat, saved)
        _check_fit(path, flat, saved | empty, partial)
        stored = manifest | {"leaves": manifest["leaves"] | empty}
        tensors = _read(path, stored, flat, ranks.device, whole=others)
        for name, regrid in others.items():
            scales, leaf = regrid.scales(tensors[name]), flat.tensors[name]
            tensors[name] = own_view(scales, leaf.layout, leaf.parts).contiguous().clone()
        return flat.rebuild(saved, tensors)

    return ranks.each(read)


def _check_fit(path: Path, flat: NamedLeaves, saved: dict[str, Json], partial: bool) -> None:
    missing = [repr(name) for name in flat.records if name not in saved]
    extra = [name for name in saved if name not in flat.records]
    wanted = tuple(f"{entry}/" for entry in flat.entries)
    inside = [name for name in extra if f"{name}/".startswith(wanted)]
    problems = {
        "Missing from the checkpoint": missing,
        "Only in the checkpoint": list(map(repr, inside if partial else extra)),
        "Different": _differences(flat, saved),
    }
    if lines := [f"  {title}: {some(names, 20)}." for title, names in problems.items() if names]:
        if not partial and len(inside) < len(extra):
            lines.append("To leave out children of the saved root, pass partial=True.")
        headline = f"load: `like` does not fit the checkpoint at {printable(path)}."
        raise ValueError("\n".join([headline, *lines]))
    flat.check_blocks("load", {name: saved[name]["shape"] for name in flat.tensors})


def _differences(flat: NamedLeaves, saved: dict[str, Json]) -> list[str]:
    shapes = {name: list(leaf.tensor.shape) for name, leaf in flat.tensors.items()}
    all_full = all(saved[n].get("shape") == shape for n, shape in shapes.items() if n in saved)
    found = []
    for name, record in flat.records.items():
        if name not in saved or record["kind"] == saved[name]["kind"] == "value":
            continue
        stored = saved[name]
        if key := next((key for key in record if record[key] != stored.get(key)), None):
            found.append(f"{name!r} has {key} {record[key]} but was saved with {stored.get(key)}")
        elif name in shapes and not all_full:
            shape, full = shapes[name], stored["shape"]
            layout = flat.tensors[name].layout
            shard = [n for _, n in region(full, layout)] if len(shape) == len(full) else full
            if shape != shard:
                note = "" if shard == full else f", of which this rank's shard is {shard}"
                found.append(f"{name!r} has shape {shape} but was saved with {full}{note}")
    return found


def _read(
    path: Path, manifest: Json, flat: NamedLeaves, device: torch.device, whole: Container[str]
) -> dict[str, Tensor]:
    """This rank's shards, or tensors that are wanted `whole`. Each file is opened at most once."""
    tensors = {}
    checksums: dict[str, dict[str, int]] = {}
    copies: dict[tuple[str, str], list[tuple[Any, Index, Index]]] = {}
    for name, leaf in flat.tensors.items():
        like, record = leaf.tensor, manifest["leaves"][name]
        layout, parts = (((),) * like.ndim, None) if name in whole else (leaf.layout, leaf.parts)
        mine = region(record["shape"], layout)
        tensors[name] = torch.empty(
            [n for _, n in mine], dtype=like.dtype, device=device if like.is_meta else like.device
        )
        if not record["pieces"]:
            tensors[name].zero_()
        held = boxes(record["shape"], layout, parts)
        for shard, (box, index) in itertools.product(record["pieces"], held):
            if overlap := _overlap(box, list(zip(shard["offset"], shard["shape"], strict=True))):
                checksums.setdefault(shard["file"], {})[name] = shard["crc32"]
                copies.setdefault((shard["file"], name), []).append((index, *overlap))
    for file, wanted in checksums.items():
        shards = _files.read(path / manifest["folder"] / file, manifest["files"][file], wanted)
        for name, stored in shards:
            target = tensors[name]
            if stored.dtype != target.dtype:  # one that safetensors lacks
                target = _files.as_bytes(target)
            for index, to, source in copies[file, name]:
                target[index][to].copy_(stored[source])
    return tensors


def _overlap(first: Region, second: Region) -> tuple[Index, Index] | None:
    """What two regions share, as an index into each, or None if that is nothing."""
    in_first, in_second = [], []
    for (a, a_length), (b, b_length) in zip(first, second, strict=True):
        start, stop = max(a, b), min(a + a_length, b + b_length)
        if start >= stop:
            return None
        in_first.append(slice(start - a, stop - a))
        in_second.append(slice(start - b, stop - b))
    return tuple(in_first), tuple(in_second)
