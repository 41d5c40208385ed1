"""Writing a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._checks import some
from fp8fn._text import printable
from fp8fn.checkpoint import _files, _manifest
from fp8fn.checkpoint._folder import Draft, sync
from fp8fn.checkpoint._leaves import NamedLeaves
from fp8fn.checkpoint._manifest import Json, StrPath
from fp8fn.checkpoint._ranks import Ranks, position
from fp8fn.parallel._sharding.shard import boxes, whole_shapes
from fp8fn.parallel._sharding.specs import replicas_of

Shapes = dict[str, list[int]]


def save(
    path: StrPath,
    tree: Any,
    specs: Any = None,
    mesh: DeviceMesh | None = None,
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write `tree` as the checkpoint in the folder `path`, atomically and durably.

    `path` must be new, empty or a checkpoint, which stays loadable until the new one is. The
    leaves may be tensors, `Quantized`, `ScaleState`, bool, int, float, str and None. `metadata` is
    stored as JSON, for `read_metadata`.

    With a mesh, every rank calls this with its shards, and all must see the same `path`. Replicas
    must be equal, and are written once. The first rank's `metadata` is kept. If the save fails on
    one rank, it raises on all.
    """
    ranks = Ranks("save", specs, mesh)
    flat, notes = ranks.each(lambda: (_flatten(tree, specs, ranks), _as_json(metadata)))
    axes = {
        name: [
            [[[a.name, *a.holders] for a in dim] for dim in x.layout],
            x.parts and x.parts.shares,
        ]
        for name, x in flat.tensors.items()
    }
    _check_alike(ranks, {name: [record, axes.get(name)] for name, record in flat.records.items()})
    shapes = ranks.each(lambda: _global_shapes(flat, mesh))
    _check_alike(ranks, shapes)

    with Draft(Path(path)) as draft:
        folder = Path(path) / ranks.first(draft.begin)
        reports = ranks.gather(ranks.each(lambda: _write(folder, flat, shapes, ranks)))
        ranks.first(lambda: draft.commit(_manifest_of(folder, flat, shapes, reports, notes)))


def _flatten(tree: Any, specs: Any, ranks: Ranks) -> NamedLeaves:
    flat = NamedLeaves("save", "tree", tree, specs, ranks.axes)
    if empty := [leaf.path for leaf in flat.tensors.values() if leaf.tensor.is_meta]:
        raise ValueError(f"save: these are on the meta device, without values: {some(empty)}.")
    return flat


def _as_json(metadata: Mapping[str, Any] | None) -> Json:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"save: metadata must be a dict, not {type(metadata).__name__}.")
    try:
        return json.loads(json.dumps(dict(metadata or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise type(error)(f"save: metadata must be JSON: {error}.") from None


def _check_alike(ranks: Ranks, facts: Json) -> None:
    if len(set(ranks.gather(_manifest.checksum(facts)))) == 1:
        return
    everyone = ranks.gather(facts)
    names = sorted({name for theirs in everyone for name in theirs})
    differing = [n for n in names if len({json.dumps(theirs.get(n)) for theirs in everyone}) > 1]
    raise ValueError(
        f"save: the ranks disagree about {some(map(repr, differing))}. They must pass the same "
        "structure, specs, dtypes and Python values, and the same lengths in unsharded dims."
    )


def _global_shapes(flat: NamedLeaves, mesh: DeviceMesh | None) -> Shapes:
    if mesh is None:
        return {name: list(leaf.tensor.shape) for name, leaf in flat.tensors.items()}
    found = whole_shapes("save", list(flat.tensors.values()), mesh)
    shapes = dict(zip(flat.tensors, found, strict=True))
    flat.check_blocks("save", shapes)
    return shapes


def _write(folder: Path, flat: NamedLeaves, shapes: Shapes, ranks: Ranks) -> Json:
    """Write this rank's share. Returns its files, and every shard it holds, written or not."""
    if not folder.is_dir():
        raise FileNotFoundError(
            f"save: rank {ranks.rank} cannot see {printable(folder)}, which rank 0 made. All ranks "
            "must pass the same path, on a file system that they share."
        )
    shards: dict[str, list[Json]] = {}
    mine: dict[int, dict[str, Tensor]] = {}  # by part, since a file holds a name once
    for turn, (name, leaf) in enumerate(flat.tensors.items()):
        replica, replicas = position(replicas_of(leaf.layout, ranks.axes))
        for part, (box, index) in enumerate(boxes(shapes[name], leaf.layout, leaf.parts)):
            x = leaf.tensor[index]
            if 0 in shapes[name] and ranks.rank == part == 0:
                x = x.new_empty(shapes[name])  # nobody holds any of it, but its name is in a file
            elif x.numel() == 0:
                continue
            shard: Json = {"offset": [start for start, _ in box], "shape": list(x.shape)}
            shards.setdefault(name, []).append(shard)
            if replica == turn % replicas or x.numel() == 0:  # replicas take turns
                mine.setdefault(part, {})[name] = x
            else:
                shard["crc32"] = _files.checksum(_files.on_host(x))
    files: Json = {}
    for part, tensors in mine.items():
        offsets = {name: shards[name][part]["offset"] for name in tensors}
        for batch in _files.batches(tensors):
            file = f"rank-{ranks.rank:05d}-{len(files):03d}.safetensors"
            files[file], checksums = _files.write(folder / file, batch, offsets)
            for name, checksum in checksums.items():
                shards[name][part].update(file=file, crc32=checksum)
    sync(folder)
    return {"files": files, "pieces": shards}


def _manifest_of(
    folder: Path, flat: NamedLeaves, shapes: Shapes, reports: list[Json], notes: Json
) -> bytes:
    """The manifest, once it is clear that the files hold all that the ranks hold."""
    files = {name: record for report in reports for name, record in report["files"].items()}
    _manifest.check_sizes("save", folder, files)
    leaves, differing = dict(flat.records), []
    for name, shape in shapes.items():
        held = [shard for report in reports for shard in report["pieces"].get(name, ())]
        written = [shard for shard in held if "file" in shard]
        if len({(*shard["offset"], shard["crc32"]) for shard in held}) != len(written):
            differing.append(flat.tensors[name].path)
        leaves[name] = {**leaves[name], "shape": shape, "pieces": written}
    if differing:
        raise ValueError(
            f"save: the specs say that ranks hold copies of {some(differing)}, but the copies "
            "differ. To keep each rank's own tensor, give it a first dim of 1 sharded on all axes."
        )
    return _manifest.encode(metadata=notes, folder=folder.name, files=files, leaves=leaves)
