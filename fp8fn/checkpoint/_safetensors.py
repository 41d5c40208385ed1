"""What a Hugging Face model's safetensors files hold, in high precision or in FP8."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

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


class Entry(NamedTuple):
    """A tensor in a safetensors file. An FP8 weight has the entry of its `scale`."""

    file: Path
    key: str
    dtype: str
    shape: list[int]
    scale: "Entry | None" = None

    @property
    def is_float(self) -> bool:
        return self.scale is not None or self.dtype in ("F16", "BF16", "F32", "F64")

    def read(self) -> Tensor:
        """A view of the file, in a mapping of its own, whose pages go when the view does."""
        with _open(self.file) as opened:
            return opened.get_tensor(self.key)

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
        for block in (_tile(self.file.parent), blocks.ROW):
            if list(scale.shape) == blocks.grid(self.shape, block):
                return Quantized(data, scale, carrier, block)
        raise ValueError(
            f"{WHERE}: {self.key!r} is {self.shape}, and its scales are {self.scale.shape}. That "
            "is not one for the tensor, for each row, or for each tile of weight_block_size."
        )


def contents(path: Path) -> list[Entry]:
    """The tensors of a file, an index of files or a model's folder. A weight has its scale."""
    entries = []
    for file in _files(path):
        with _open(file) as opened:
            for key in opened.offset_keys():
                view = opened.get_slice(key)
                entries.append(Entry(file, key, view.get_dtype(), view.get_shape()))
    by_key = {entry.key: entry for entry in entries}
    scales = {
        entry.key: by_key[entry.key + suffix]
        for entry in entries
        for suffix in SCALE_SUFFIXES.values()
        if entry.dtype.startswith("F8_") and len(entry.shape) == 2 and entry.key + suffix in by_key
    }
    taken = {scale.key for scale in scales.values()}
    return [x._replace(scale=scales.get(x.key)) for x in entries if x.key not in taken]


def _tile(folder: Path) -> blocks.Block:
    file = folder / "config.json"
    config = json.loads(file.read_bytes()) if file.is_file() else {}
    return tuple((config.get("quantization_config") or {}).get("weight_block_size") or (TILE, TILE))


@contextlib.contextmanager
def _open(file: Path) -> Iterator[Any]:
    if not file.is_file():
        raise FileNotFoundError(f"{WHERE}: there is no file {printable(file)}.")
    try:
        with safe_open(file, "pt") as opened:
            yield opened
    except SafetensorError as error:
        raise damaged(WHERE, file, f"it is not a whole safetensors file ({error})") from None


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        patterns = ("model.safetensors", "*.safetensors.index.json", "*.safetensors")
        found = next((files for pattern in patterns if (files := sorted(path.glob(pattern)))), [])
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
