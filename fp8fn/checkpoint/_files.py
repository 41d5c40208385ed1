"""Shards of tensors in safetensors files, with checksums that cover every byte.

Each file's header gives the offsets of its shards as torch.distributed.checkpoint does, so that
its `HuggingFaceStorageReader` can read the folder.
"""

import json
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fp8fn._text import printable
from fp8fn.checkpoint._folder import publish
from fp8fn.checkpoint._leaves import dtype_name
from fp8fn.checkpoint._manifest import Json, damaged

FILE_BYTES = 2**30  # also the most that a rank copies to the host at once, but for a larger tensor

_CHECKSUM_THREADS = 4  # zlib releases the GIL
_NATIVE_DTYPES = {
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
}


def as_bytes(x: Tensor) -> Tensor:
    """A view of `x` as uint8, with a last dim for the bytes of an element."""
    return x.unsqueeze(-1).view(torch.uint8)


def on_host(x: Tensor) -> Tensor:
    """`x` as plain contiguous memory, copied only if it has to be."""
    return x.detach().resolve_conj().resolve_neg().contiguous().cpu()


def checksum(x: Tensor) -> int:
    """The CRC-32 of the bytes of a tensor that is `on_host`."""
    return zlib.crc32(as_bytes(x).numpy().data) if x.numel() else 0


def batches(shards: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """`shards` in groups that each fill a file."""
    batch: dict[str, Tensor] = {}
    size = 0
    for name, x in shards.items():
        if batch and size + x.nbytes > FILE_BYTES:
            yield batch
            batch, size = {}, 0
        batch[name], size = x, size + x.nbytes
    if batch:
        yield batch


def write(
    file: Path, shards: dict[str, Tensor], offsets: dict[str, list[int]]
) -> tuple[Json, dict[str, int]]:
    """Write a file durably. Returns its record for the manifest, and each shard's checksum."""
    stored, places, storages = {}, {}, set()
    for name, shard in shards.items():
        x, offset = on_host(shard), offsets[name]
        if dtype_name(x.dtype) not in _NATIVE_DTYPES:
            x, offset = as_bytes(x), [*offset, 0]
        storage = x.untyped_storage().data_ptr()
        stored[name] = x.clone() if storage in storages else x  # safetensors refuses aliases
        storages.add(storage)
        places[name] = {"saved_offsets": offset}
    header = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(places)}
    with ThreadPoolExecutor(_CHECKSUM_THREADS) as pool:
        checksums = pool.map(checksum, stored.values())
        try:
            save_file(stored, file, header)
        except SafetensorError as error:
            raise OSError(printable(f"save: cannot write {file}: {error}")) from error
        publish(file)
    record = {"bytes": file.stat().st_size, "header_crc32": _header_checksum(file)}
    return record, dict(zip(stored, checksums, strict=True))


def read(file: Path, record: Json, checksums: dict[str, int]) -> Iterator[tuple[str, Tensor]]:
    """The named shards, as views of the mapped file. Damage is raised by the end of the loop."""
    if _header_checksum(file) != record["header_crc32"]:
        raise damaged("load", file, "the checksum of its header is wrong")
    with safe_open(file, "pt") as opened, ThreadPoolExecutor(_CHECKSUM_THREADS) as pool:
        shards = {name: opened.get_tensor(name) for name in checksums}
        found = pool.map(checksum, shards.values())
        yield from shards.items()
        for name, actual in zip(shards, found, strict=True):
            if actual != checksums[name]:
                raise damaged("load", file, f"the checksum of {name!r} is wrong")


def _header_checksum(file: Path) -> int:
    with file.open("rb") as stream:
        prefix = stream.read(8)
        length = min(int.from_bytes(prefix, "little"), file.stat().st_size)
        return zlib.crc32(prefix + stream.read(length))
