"""What a device can do in FP8, and so which kernels it gets."""

import contextlib
import contextvars
import functools
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fp8fn.kernels import blocks
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.formats import Cast

# The vendor's scaled GEMMs, cheapest first, by the blocks of A [M, K] and B [N, K].
GEMMS: dict[str, tuple[Block, Block]] = {
    "tensor": (blocks.TENSOR, blocks.TENSOR),
    "row": (blocks.ROW, blocks.ROW),
    "1x128 by 128x128": ((1, 128), (128, 128)),
    "1x128": ((1, 128), (1, 128)),
    "mx": ((1, 32), (1, 32)),
}

TRITON_GEMM = "triton"  # for any blocks whose runs along K are multiples of 32
BF16_GEMM = "bf16"  # for GPUs without FP8, which multiply the same values in bf16
TILE = 128  # the longest side of a Triton kernel's tile

STANDARD = (torch.float8_e4m3fn, torch.float8_e5m2)
_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def tiles_hold(block: Block) -> bool:
    """Whether the Triton casts take this block: its edges must be those of tiles, or inside one."""
    return len(block) == 2 and all(n == -1 or TILE % n == 0 or n % TILE == 0 for n in block)


@dataclass(frozen=True)
class Target:
    """An architecture: the vendor's GEMMs, their (e4m3, e5m2) formats, and whether Triton runs.

    Without `row_gemm_has_any_dtype`, the GEMM with row scales is asked for bf16 alone.
    """

    name: str
    gemms: tuple[str, ...] = ()
    formats: tuple[torch.dtype, torch.dtype] = STANDARD
    triton: bool = False
    sm: int = 0
    row_gemm_has_any_dtype: bool = False
    plain_triton: bool = False  # for the kernels that touch no FP8, which sm80 runs too

    def gemm(self, a: Cast, b: Cast, *, fast_accum: bool = True) -> str | None:
        """The GEMM for A [M, K] times the transpose of B [N, K], or None if there is none.

        A GEMM with finer blocks serves too, since a scale can be repeated. The vendor's come first.
        """
        e4m3 = self.formats[0]
        if not {a.dtype, b.dtype} <= set(self.formats):
            return None
        gemms = self.gemms
        if "mx" in gemms and not fast_accum:  # torch's row-scaled kernel is slow there
            gemms = tuple(sorted(gemms, key=lambda name: name == "row"))
        for name in gemms:
            block_a, block_b = GEMMS[name]
            if (
                e4m3 in (a.dtype, b.dtype)
                and blocks.refines(block_a, a.block)
                and blocks.refines(block_b, b.block)
                and (name != "row" or b.dtype == e4m3)
                and (name != "mx" or (a.power_of_two and b.power_of_two))
            ):
                return name
        in_runs = all(blocks.refines((1, 32), cast.block) for cast in (a, b))
        return TRITON_GEMM if self.triton and in_runs else None

    def why_no_gemm(self, a: Cast, b: Cast) -> str:
        """The reason that `gemm` gave None, for the user."""
        if not self.gemms:
            return f"{self.name} has no FP8 matmul"
        if not {a.dtype, b.dtype} <= set(self.formats):
            return f"{self.name} multiplies only {self.formats[0]} and {self.formats[1]}"
        return (
            f"{self.name} has no FP8 matmul for {a.dtype} in blocks of {a.block} "
            f"by {b.dtype} in blocks of {b.block}"
        )


CPU = Target("cpu")


def nvidia(sm: int, *, cuda: tuple[int, int] = (13, 0), triton: bool = True) -> Target:
    """The target for compute capability `sm` (90 is an H100) under this CUDA version."""
    gemms: tuple[str, ...] = ("tensor", "row") if sm >= 89 else ()
    new_cublas = sm == 90 and cuda >= (12, 9)
    if new_cublas:
        gemms += ("1x128 by 128x128", "1x128")
    if sm >= 100:
        gemms += ("mx",)
    return Target(
        f"sm{sm}",
        gemms,
        triton=triton and sm >= 89,
        sm=sm,
        row_gemm_has_any_dtype=new_cublas,
        plain_triton=triton and sm >= 80,
    )


def amd(arch: str) -> Target:
    """The target for a ROCm architecture such as gfx942."""
    has_fp8 = arch in ("gfx942", "gfx950") or arch.startswith("gfx12")
    formats = _FNUZ if arch == "gfx942" else STANDARD
    return Target(arch, ("tensor", "row") if has_fp8 else (), formats)


_assumed: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


@contextlib.contextmanager
def assume(target: Target) -> Iterator[None]:
    """Choose kernels as `target` would, to trace its route on meta tensors."""
    token = _assumed.set(target)
    try:
        yield
    finally:
        _assumed.reset(token)


def target_of(device: torch.device) -> Target:
    """The target that tensors on `device` run on."""
    return _assumed.get() or _detect(device)


@functools.cache
def _detect(device: torch.device) -> Target:
    if device.type in ("cpu", "meta"):
        return CPU
    if device.type != "cuda":
        return Target(device.type)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return amd(properties.gcnArchName.split(":")[0])
    major, minor = str(torch.version.cuda).split(".")[:2]
    return nvidia(
        10 * properties.major + properties.minor,
        cuda=(int(major), int(minor)),
        triton=importlib.util.find_spec("triton") is not None,
    )
