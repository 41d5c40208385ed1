"""What a Hugging Face model's weight files hold, in high precision or in FP8."""

import functools
import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp8fn._checks import some
from fp8fn._quantized import Quantized
from fp8fn._text import printable
from fp8fn.checkpoint._manifest import damaged
from fp8fn.checkpoint._serving import SCALE_SUFFIXES, TILE
from fp8fn.kernels import blocks

WHERE = "from_pretrained"

# In the order in which transformers looks for them.
USUAL_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{"BOOL": torch.bool, "BF16": torch.bfloat16, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
    "F8_E8M0": torch.float8_e8m0fnu,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Entry(NamedTuple):
    """A stored tensor, with safetensors' name for its dtype.

    An FP8 weight has the entry of its `scale`, and the `tile` that its model's config names. A
    stack that the files hold in pieces has, for each of its `experts`, the matrices whose rows are
    joined and then perhaps `transposed`.
    """

    key: str
    dtype: str
    shape: list[int]
    read: Callable[[], Tensor]
    scale: "Entry | None" = None
    tile: blocks.Block = (TILE, TILE)
    experts: "tuple[tuple[Entry, ...], ...]" = ()
    transposed: bool = False

    @property
    def is_float(self) -> bool:
        return self.scale is not None or self.dtype in ("F16", "BF16", "F32", "F64")

    def read_quantized(self) -> Quantized:
        assert self.scale is not None
        data, scale = self.read(), self.scale.read()
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale  # MX
        if not scale.is_floating_point():
            raise ValueError(f"{WHERE}: the scales of {self.key!r} are {scale.dtype}, not floats.")
        scale = scale.float()
        carrier = torch.zeros((), device=data.device).expand(data.shape)
        if scale.numel() == 1:
            return Quantized(data, scale.reshape(()), carrier)
        for block in (self.tile, blocks.ROW):
            if list(scale.shape) == blocks.grid(self.shape, block):
                return Quantized(data, scale, carrier, block)
        raise ValueError(
            f"{WHERE}: {self.key!r} is {self.shape}, and its scales are {self.scale.shape}. That "
            "is not one for the tensor, for each row, or for each tile of weight_block_size."
        )


def contents(path: Path) -> list[Entry]:
    """The tensors of a file, an index of files or a model's folder. A weight has its scale."""
    config = stored_config(path if path.is_dir() else path.parent)
    entries = [entry for file in _files(path, config) for entry in _entries(file)]
    by_key = {entry.key: entry for entry in entries}
    packed = [key for key in by_key if key.endswith("_blocks") and by_key[key].dtype == "U8"]
    if packed := [repr(k) for k in packed if k.removesuffix("blocks") + "scales" in by_key]:
        raise ValueError(
            f"{WHERE}: {printable(path)} is quantized with mxfp4, as in {some(packed, 2)}. Have "
            "transformers load it with Mxfp4Config(dequantize=True), and save that model."
        )
    scales = {
        entry.key: by_key[entry.key + suffix]
        for entry in entries
        for suffix in SCALE_SUFFIXES.values()
        if entry.dtype.startswith("F8_") and len(entry.shape) > 1 and entry.key + suffix in by_key
    }
    taken = {scale.key for scale in scales.values()}
    tile = tuple((config.get("quantization_config") or {}).get("weight_block_size") or (TILE, TILE))
    return [x._replace(scale=scales.get(x.key), tile=tile) for x in entries if x.key not in taken]


def held(tensors: Mapping[str, Tensor]) -> list[Entry]:
    """The entries of tensors that are in memory."""
    return [
        Entry(key, _DTYPE_NAMES.get(x.dtype, str(x.dtype)), list(x.shape), x.detach)
        for key, x in tensors.items()
    ]


def stored_config(folder: Path) -> dict[str, Any]:
    """What a folder's config.json holds, if it has one."""
    file = folder / "config.json"
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError:
        raise damaged(WHERE, file, "it is not JSON") from None


def _entries(file: Path) -> list[Entry]:
    if not file.is_file():
        raise FileNotFoundError(f"{WHERE}: there is no file {printable(file)}.")
    if file.suffix == ".bin":
        try:
            return held(torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))
        except Exception:  # the archive and the unpickler have many kinds
            raise damaged(WHERE, file, "it is not a whole file of tensors alone") from None
    try:
        with safe_open(file, "pt") as opened:  # which checks the header against the file
            keys = opened.offset_keys()
    except SafetensorError as error:
        raise damaged(WHERE, file, f"it is not a whole safetensors file ({error})") from None
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        read = functools.partial(_mapped, file, stream.tell())
    records = {key: header[key] for key in keys}
    return [
        Entry(k, x["dtype"], x["shape"], functools.partial(read, x)) for k, x in records.items()
    ]


def _mapped(file: Path, start: int, record: dict[str, Any]) -> Tensor:
    """A view of the file, in a mapping of its own, whose pages go when the view does.

    safetensors would parse the whole header again for each such mapping.
    """
    (begin, end), dtype = record["data_offsets"], DTYPES.get(record["dtype"])
    if dtype is None:
        raise ValueError(f"{WHERE}: {printable(file)} has the unknown dtype {record['dtype']}.")
    if begin == end:
        return torch.empty(record["shape"], dtype=dtype, device="cpu")
    data = torch.from_numpy(np.memmap(file, np.uint8, "c", start + begin, (end - begin,)))
    aligned = data.clone() if data.data_ptr() % dtype.itemsize else data
    return aligned.view(dtype).view(record["shape"])


def _files(path: Path, config: dict[str, Any]) -> list[Path]:
    if path.is_dir():
        patterns = (*USUAL_FILES, "*.safetensors.index.json", "*.safetensors")
        found = next((files for pattern in patterns if (files := sorted(path.glob(pattern)))), [])
        if named := config.get("transformers_weights"):
            found = [path / named]
        if len(found) != 1:
            raise FileNotFoundError(
                f"{WHERE}: {printable(path)} must hold one safetensors file or one index of them, "
                f"but has {some(repr(file.name) for file in found)}."
            )
        path = found[0]
    if path.suffix != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.parent / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged(WHERE, path, "it is not JSON with a weight_map") from None
