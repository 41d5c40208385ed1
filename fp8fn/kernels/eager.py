"""Which code makes one pass over some tensors, where no compiler will fuse their operations."""

import enum
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fp8fn._internals import is_transformed
from fp8fn.kernels.formats import SOURCE_DTYPES
from fp8fn.kernels.targets import target_of

Scalar = Tensor | float

_TILE = 2**17  # elements for each thread: a few such tiles of fp32 stay in a core's cache
_TRITON_DTYPES = (*SOURCE_DTYPES, torch.int8, torch.int16)  # the integers are compact AdamW's


class Pass(enum.Enum):
    REFERENCE = enum.auto()  # plain torch, which compilers and function transforms can follow
    TRITON = enum.auto()
    TILES = enum.auto()  # on a CPU, several operations on one tile while it is in the cache


def choose(device: torch.device, scalars: Sequence[Scalar | None] = ()) -> Pass:
    """The pass for ordinary tensors on `device`, with these scalar operands."""
    if torch.compiler.is_compiling() or is_transformed() or get_proxy_mode() is not None:
        return Pass.REFERENCE
    for x in scalars:
        if isinstance(x, Tensor) and not (
            _is_ordinary(x) and x.ndim == 0 and (x.is_cpu or x.device == device) and _is_constant(x)
        ):
            return Pass.REFERENCE
    if target_of(device).plain_triton:
        return Pass.TRITON
    return Pass.TILES if device.type == "cpu" else Pass.REFERENCE


def takes(how: Pass, device: torch.device, tensors: Sequence[Tensor], *, detached: bool) -> bool:
    """Whether a pass that was chosen for `device` can read the memory of `tensors`.

    It has no backward, so unless they count as `detached`, nothing may want their gradients.
    """
    return how is not Pass.REFERENCE and all(
        _is_ordinary(x)
        and x.device == device
        and (how is Pass.TILES or x.dtype in _TRITON_DTYPES)
        and (detached or _is_constant(x))
        for x in tensors
    )


def tile_size() -> int:
    return _TILE * torch.get_num_threads()


def tiles(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """The same run of elements from each tensor, run by run. They are views of contiguous ones."""
    size, flat = tile_size(), [x.reshape(-1) for x in tensors]
    if len(flat[0]) <= size:
        return iter([flat])
    return zip(*(x.split(size) for x in flat), strict=True)


def _is_ordinary(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided


def _is_constant(x: Tensor) -> bool:
    return not (x.requires_grad and torch.is_grad_enabled())
