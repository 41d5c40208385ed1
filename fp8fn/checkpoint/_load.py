"""Reading a checkpoint, on any mesh."""

from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._checks import some
from fp8fn.checkpoint import _files, _manifest
from fp8fn.checkpoint._leaves import Flat, Json, flatten
from fp8fn.checkpoint._manifest import StrPath
from fp8fn.checkpoint._ranks import Ranks
from fp8fn.parallel._sharding.shard import region

Tree = TypeVar("Tree")
Region = list[tuple[int, int]]
Index = tuple[slice, ...]

LISTED = 20  # the most leaves of one kind that an error names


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

    With a mesh, every rank calls this and gets its pieces, whichever mesh saved them. `like` holds
    this rank's pieces, or else whole tensors throughout. A failure on one rank raises on all.

    Raises:
        FileNotFoundError: no save to `path` has finished.
        OSError: a file is missing, truncated or altered.
        ValueError: `like` does not fit, or the format is newer than this release.
    """
    ranks = Ranks("load", specs, mesh)
    manifest = ranks.each(lambda: _manifest.read("load", Path(path)))
    if len(set(ranks.gather(manifest["folder"]))) > 1:
        raise ValueError(f"load: the ranks found different checkpoints, this one at {path}.")

    def read() -> Tree:
        flat = flatten("load", "like", like, specs, ranks.axes)
        _check_fit(Path(path), flat, manifest["leaves"], partial)
        return flat.rebuild(manifest["leaves"], _read(Path(path), manifest, flat, ranks.device))

    return ranks.each(read)


def _check_fit(path: Path, flat: Flat, saved: dict[str, Json], partial: bool) -> None:
    missing = [repr(name) for name in flat.records if name not in saved]
    extra = [name for name in saved if name not in flat.records]
    wanted = tuple(f"{entry}/" for entry in flat.entries)
    inside = [name for name in extra if f"{name}/".startswith(wanted)]
    problems = {
        "Missing from the checkpoint": missing,
        "Only in the checkpoint": list(map(repr, inside if partial else extra)),
        "Different": _differences(flat, saved),
    }
    if lines := [
        f"  {title}: {some(names, LISTED)}." for title, names in problems.items() if names
    ]:
        if not partial and len(inside) < len(extra):
            lines.append("To leave out children of the saved root, pass partial=True.")
        raise ValueError(
            "\n".join([f"load: `like` does not fit the checkpoint at {path}.", *lines])
        )
    flat.check_blocks("load", {name: saved[name]["shape"] for name in flat.tensors})


def _differences(flat: Flat, saved: dict[str, Json]) -> list[str]:
    shapes = {name: list(leaf.tensor.shape) for name, leaf in flat.tensors.items()}
    all_whole = all(saved[n].get("shape") == shape for n, shape in shapes.items() if n in saved)
    found = []
    for name, record in flat.records.items():
        if name not in saved or record["kind"] == saved[name]["kind"] == "value":
            continue
        stored = saved[name]
        if key := next((key for key in record if record[key] != stored.get(key)), None):
            found.append(f"{name!r} has {key} {record[key]} but was saved with {stored.get(key)}")
        elif name in shapes and not all_whole:
            shape, whole = shapes[name], stored["shape"]
            layout = flat.tensors[name].layout
            piece = [n for _, n in region(whole, layout)] if len(shape) == len(whole) else whole
            if shape != piece:
                cut = "" if piece == whole else f", of which this rank's piece is {piece}"
                found.append(f"{name!r} has shape {shape} but was saved with {whole}{cut}")
    return found


def _read(path: Path, manifest: Json, flat: Flat, device: torch.device) -> dict[str, Tensor]:
    """This rank's pieces. Each file is opened once, and only for the pieces that overlap them."""
    tensors = {}
    checksums: dict[str, dict[str, int]] = {}
    copies: dict[tuple[str, str], tuple[Index, Index]] = {}
    for name, leaf in flat.tensors.items():
        like, record = leaf.tensor, manifest["leaves"][name]
        mine = region(record["shape"], leaf.layout)
        tensors[name] = torch.empty(
            [n for _, n in mine], dtype=like.dtype, device=device if like.is_meta else like.device
        )
        for piece in record["pieces"]:
            if overlap := _overlap(mine, list(zip(piece["offset"], piece["shape"], strict=True))):
                checksums.setdefault(piece["file"], {})[name] = piece["crc32"]
                copies[piece["file"], name] = overlap
    for file, wanted in checksums.items():
        pieces = _files.read(path / manifest["folder"] / file, manifest["files"][file], wanted)
        for name, stored in pieces:
            target, (to, source) = tensors[name], copies[file, name]
            if stored.dtype != target.dtype:  # one that safetensors lacks
                target = _files.as_bytes(target)
            target[to].copy_(stored[source])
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
