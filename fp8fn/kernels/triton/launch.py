"""Launching a Triton kernel over the tiles of a matrix, with the fastest of its candidates."""

import contextlib
import contextvars
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.testing
from torch import Tensor

from fp8fn.kernels.tracing import traced_launch

# A launch over fewer elements takes the first candidate, since its time says little about a tile.
TUNED_FROM = 2**22


class Candidate(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int = 1


class Launch(NamedTuple):
    """A kernel that takes `args`, and then its tile's TILE_ROWS and TILE_COLS.

    Tuning runs it repeatedly, so it must give the same result each time and with each candidate.
    An atomic maximum does, and an atomic sum would not.
    """

    name: str
    kernel: Any
    args: tuple[Any, ...]
    shape: Sequence[int]
    candidates: Sequence[Candidate]
    most_programs: int = 2**31 - 1  # a kernel with a lower limit must loop over its tiles
    further_shapes: Sequence[Sequence[int]] = ()  # whose tiles follow those of `shape`
    stacked: int = 1  # the number of matrices with these shapes

    def programs(self, tile: Candidate) -> int:
        """The grid has one axis, because CUDA limits the others to 65,535 programs."""
        shapes = (self.shape, *self.further_shapes)
        tiles = sum(-(-rows // tile.rows) * -(-cols // tile.cols) for rows, cols in shapes)
        return min(self.stacked * tiles, self.most_programs)

    def start(self, tile: Candidate, *, compile_only: bool = False) -> Any:
        return self.kernel.run(
            *self.args,
            TILE_ROWS=tile.rows,
            TILE_COLS=tile.cols,
            num_warps=tile.warps,
            num_stages=tile.stages,
            grid=(self.programs(tile),),
            warmup=compile_only,
        )

    @property
    def key(self) -> Hashable:
        """The dtypes and constants. It has no sizes, so a new token count is not tuned again."""
        return self.name, _static(self.args), tuple(self.candidates)


_fastest: dict[Hashable, Candidate] = {}


_forced: contextvars.ContextVar[int | None] = contextvars.ContextVar("candidate", default=None)


@contextlib.contextmanager
def using_candidate(index: int) -> Iterator[None]:
    """Make every launch take this candidate, in order to check it."""
    token = _forced.set(index)
    try:
        yield
    finally:
        _forced.reset(token)


def is_forced() -> bool:
    return _forced.get() is not None


def run(
    launch: Launch,
    reads: list[Tensor],
    writes: list[Tensor],
    flops: int = 0,
    fp32_flops: int = 0,
) -> tuple[Any, Candidate] | None:
    """Launch on the device of these tensors, which are what `traced_launch` shows on meta tensors.

    If the choice of a tile is final, returns a function that starts the compiled kernel again with
    other addresses, and that tile.
    """
    like = (writes or reads)[0]
    if like.is_meta:
        traced_launch(launch.name, reads, writes, flops, fp32_flops)
        return None
    with torch.cuda.device_of(like):
        tile, final = _choose(launch, like.device)
        compiled = launch.start(tile)
    if compiled is None or not final:  # the interpreter compiles nothing
        return None
    return compiled[launch.programs(tile), 1, 1], tile


def _choose(launch: Launch, device: torch.device) -> tuple[Candidate, bool]:
    if (index := _forced.get()) is not None:
        return launch.candidates[index % len(launch.candidates)], False
    if len(set(launch.candidates)) == 1 or launch.stacked * math.prod(launch.shape) < TUNED_FROM:
        return launch.candidates[0], True
    key = device, launch.key
    if key not in _fastest:
        if not _can_time(device):
            return launch.candidates[0], False
        _fastest[key] = min(launch.candidates, key=lambda tile: _time(launch, tile))
    return _fastest[key], True


def _can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def _time(launch: Launch, tile: Candidate) -> float:
    return triton.testing.do_bench(lambda: launch.start(tile), 2, 10, return_mode="median")


def _static(arg: Any) -> Any:
    if isinstance(arg, tuple):
        return tuple(map(_static, arg))
    if isinstance(arg, triton.language.constexpr):
        return arg.value
    if isinstance(arg, Tensor):
        return arg.dtype
    return arg if callable(arg) else type(arg)
