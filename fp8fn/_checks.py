"""Checks of arguments that several public functions share."""

import difflib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fp8fn.kernels.blocks import Block
from fp8fn.kernels.formats import FORMATS, SOURCE_DTYPES


def check_source(where: str, name: str, x: Any) -> None:
    """`x` must be a tensor that can be quantized."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{where}: {name} must be a tensor, not {type(x).__name__}.")
    if x.dtype not in SOURCE_DTYPES:
        raise TypeError(
            f"{where}: {name} is {x.dtype}, but FP8 is made from float32, bfloat16 or float16. "
            f"Convert it, as in {name}.float()."
        )


def check_format(where: str, name: str, dtype: torch.dtype) -> None:
    """`dtype` must be an FP8 format."""
    if dtype not in FORMATS:
        known = ", ".join(str(known) for known in FORMATS)
        raise ValueError(f"{where}: {name} is {dtype}, but must be one of {known}.")


def check_same_device(where: str, **tensors: Tensor | None) -> None:
    """Kernels take raw pointers, and a meta tensor would make them return unwritten memory."""
    devices = {name: x.device for name, x in tensors.items() if x is not None}
    if len(set(devices.values())) > 1:
        listed = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"{where}: {listed}. Move them to one device.")


def as_block(where: str, block: Any) -> Block | None:
    """`block` as a tuple of extents, or None."""
    if block is None:
        return None
    if not (
        isinstance(block, (tuple, list))
        and len(block) > 0
        and all(isinstance(n, (int, torch.SymInt)) and (n > 0 or n == -1) for n in block)
    ):
        raise ValueError(
            f"{where}: a block is None or a tuple of extents, each positive or -1 for the whole "
            f"dim, such as (1, -1) or (128, 128). Got {block!r}."
        )
    return tuple(int(n) for n in block)


def nearest(name: str, names: Iterable[str]) -> str:
    """The few of `names` that are most like `name`, for an error message."""
    return ", ".join(map(repr, difflib.get_close_matches(name, list(names), n=4, cutoff=0)))


def some(names: Iterable[str], most: int = 4) -> str:
    """The first few of `names`, for an error message."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more if names else "nothing"
