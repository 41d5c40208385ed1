"""The kernels as operators.

`torch.compile` sees each as one node. So it puts no guard on padding, keeps the layouts that a GEMM
needs, and cannot fuse away the FP8 copy of a tensor that is kept for backward.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from fp8fn.kernels import blocks, layouts, scales
from fp8fn.kernels.cast import emulation, reference
from fp8fn.kernels.cast.requests import COLUMN_MAJOR, VALUES, Order, unflatten
from fp8fn.kernels.cast.requests import ROW_MAJOR as ROW_MAJOR
from fp8fn.kernels.formats import Cast, wide
from fp8fn.kernels.gemm import vendor
from fp8fn.kernels.targets import STANDARD, TRITON_GEMM, target_of, tiles_hold

P = ParamSpec("P")
R = TypeVar("R")


def operator(fake: Callable[..., object]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as an operator, with `fake` for the shapes of its results.

    Meta tensors go through the function itself, so that they meet every check on its route.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        registered = torch.library.custom_op(
            f"fp8fn::{function.__name__}", function, mutates_args=()
        )
        registered.register_fake(fake)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            first = args[0]
            assert isinstance(first, Tensor)
            return (function if first.is_meta else registered)(*args, **kwargs)

        return call

    return register


def _fake_cast(
    x: Tensor, dtype: torch.dtype, power_of_two: bool, extents: list[int], forms: list[int],
    bins: Tensor | None, amax: Tensor | None, triton: bool, arranged: list[int] | None = None,
) -> list[Tensor]:  # fmt: skip
    return Order(dtype, power_of_two, unflatten(extents, forms, arranged)).empty(x)


@operator(_fake_cast)
def cast(
    x: Tensor,
    dtype: torch.dtype,
    power_of_two: bool,
    extents: list[int],
    forms: list[int],
    bins: Tensor | None,
    amax: Tensor | None,
    triton: bool,
    arranged: list[int] | None = None,
) -> list[Tensor]:
    """The whole tensor's amax, then data and scales for each of one or two distinct requests.

    The requests are as `flatten` gives them, and scales are fp32 grids by default. If they have the
    same block, its `amax` may be given. The amax returned is empty unless one has a single scale.
    """
    requests = unflatten(extents, forms, arranged)
    order = Order(dtype, power_of_two, requests, bins, amax)
    if triton and x.numel() and order.suits_triton:
        from fp8fn.kernels.triton import casts as triton_casts  # only a GPU needs Triton
        from fp8fn.kernels.triton import sources as triton_sources

        return triton_casts.cast(triton_sources.plain(x), [order])
    whole, results = x.new_empty(0, dtype=torch.float32), []
    for block in dict.fromkeys(request.block for request in requests):
        asked = [request for request in requests if request.block == block]
        stored = [request.form != VALUES for request in asked]
        datas, scale, found = emulation.cast(
            x, Cast(dtype, block, power_of_two), stored, bins, amax
        )
        whole = found.clone() if set(block) == {-1} else whole
        for request, data in zip(asked, datas, strict=True):
            if request.form == COLUMN_MAJOR:
                data = data.mT.clone(memory_format=torch.contiguous_format).mT
            results += [data, request.arrange(x, scale)]
    return [whole, *results]


@operator(lambda x, block, triton: x.new_empty(blocks.grid(x.shape, block), dtype=torch.float32))
def amax(x: Tensor, block: list[int], triton: bool) -> Tensor:
    """The largest magnitude of each block."""
    extents = tuple(block)
    if triton and x.numel() and tiles_hold(extents):
        from fp8fn.kernels.triton import casts as triton_casts
        from fp8fn.kernels.triton import sources as triton_sources

        return triton_casts.find_amax(triton_sources.plain(x), [[extents]], [None])[0][extents]
    return blocks.amax(blocks.tile(x, extents)).contiguous()


@operator(lambda x, scale, dtype, block: x.new_empty(x.shape, dtype=dtype))
def cast_at(x: Tensor, scale: Tensor, dtype: torch.dtype, block: list[int]) -> Tensor:
    """FP8 data for a given grid of scales."""
    return reference.cast_at(x, scale, dtype, tuple(block))


@operator(lambda data, scale, block, dtype: data.new_empty(data.shape, dtype=dtype))
def decode(data: Tensor, scale: Tensor, block: list[int], dtype: torch.dtype) -> Tensor:
    """data * scale in `dtype`. A finite value that rounding pushed past its range saturates."""
    values = emulation.decode(data, layouts.to_grid(scale, data.shape, tuple(block)), tuple(block))
    top = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    values.clamp_(-top, top)
    if data.dtype == torch.float8_e5m2:  # the one format with infinities, which must stay
        values = torch.where((data.view(torch.uint8) & 0x7F) == 0x7C, values * torch.inf, values)
    return values.to(dtype)


@operator(lambda amax, dtype: amax.new_empty(scales.BINS))
def observe(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The observation of a tensor with this amax."""
    if target_of(amax.device).triton and dtype in STANDARD and amax.dtype == torch.float32:
        from fp8fn.kernels.triton import casts as triton_casts

        return triton_casts.observe(amax, dtype)
    return scales.observe(amax, dtype)


def _fake_matmul(
    a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None, extents: list[int],
    gemm: str | None, out_dtype: torch.dtype, fast_accum: bool,
) -> Tensor:  # fmt: skip
    return a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype)


@operator(_fake_matmul)
def matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    extents: list[int],
    gemm: str | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """A [M, K] times the transpose of B [N, K], by the FP8 `gemm` or else in a wider type.

    An operand without scales holds its values as they are. `extents` is A's block, then B's.
    """
    block_a, block_b = tuple(extents[:2]), tuple(extents[2:])
    if gemm is not None:
        if a.numel() == 0 or b.numel() == 0:
            return a.new_zeros((len(a), len(b)), dtype=out_dtype)
        assert scale_a is not None
        assert scale_b is not None
        operands = (a, scale_a, block_a), (b, scale_b, block_b)
        if gemm == TRITON_GEMM:
            from fp8fn.kernels.triton import gemm as triton_gemm

            return triton_gemm.matmul(*operands, out_dtype)
        return vendor.matmul(*operands, gemm, out_dtype, fast_accum)
    a = a if scale_a is None else emulation.decode_matrix(a, scale_a, block_a)
    b = b if scale_b is None else emulation.decode_matrix(b, scale_b, block_b)
    # Without bf16 instructions, a CPU multiplies 16-bit floats about 100 times slower than fp32.
    dtype = wide(a.dtype) if a.is_cpu else a.dtype
    out = a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
    return torch.mm(a.to(dtype), b.to(dtype).mT, out=out).to(out_dtype)  # out= escapes autocast
