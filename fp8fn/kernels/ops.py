"""The kernels as operators.

`torch.compile` sees each as one node. So it puts no guard on padding, keeps the layouts that a GEMM
needs, and cannot fuse away the FP8 copy of a tensor that is kept for backward.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from fp8fn.kernels import blocks, scales
from fp8fn.kernels.cast import emulation, reference, specs
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.formats import FORMATS, wide
from fp8fn.kernels.gemm import bf16, cpu, vendor
from fp8fn.kernels.targets import BF16_GEMM, STANDARD, TRITON_GEMM, target_of, tiles_hold

P = ParamSpec("P")
R = TypeVar("R")

# Not `custom_op`, whose Python wrappers take longer than a launch.
_LIBRARY = torch.library.Library("fp8fn", "FRAGMENT")
_FORMATS = list(FORMATS)  # an operator takes no list of dtypes


def operator(fake: Callable[..., object]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as an operator, with `fake` for the shapes of its results.

    It must change no argument and return none. Meta tensors go through the function itself, so that
    they meet every check on its route.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        name, schema = function.__name__, torch.library.infer_schema(function, mutates_args=())
        _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fp8fn::{name}", fake, lib=_LIBRARY)
        registered = getattr(torch.ops.fp8fn, name).default

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            first = args[0]
            assert isinstance(first, Tensor)
            return (function if first.is_meta else registered)(*args, **kwargs)

        return call

    return register


@torch.library.custom_op("fp8fn::after", mutates_args=())
def after(x: Tensor, earlier: Tensor) -> Tensor:
    """A copy of `x` that a compiled graph can make only once `earlier` exists."""
    return x.clone()


after.register_fake(lambda x, earlier: torch.empty_like(x))
after.register_vmap(lambda info, in_dims, x, earlier: (after(x, earlier), in_dims[0]))


@operator(lambda x, others, _, __, spec, earlier: specs.parse(spec).empty([x, *others]))
def cast(
    x: Tensor,
    others: list[Tensor],
    bins: list[Tensor],
    amaxes: list[Tensor],
    spec: str,
    earlier: Tensor | None,
) -> list[Tensor]:
    """What `CastSpec.empty` lists. `bins` and `amaxes` are empty, or have one for each matrix."""
    how = specs.parse(spec)
    if how.triton:
        from fp8fn.kernels.triton import casts  # only a GPU needs Triton

        return casts.cast(how, [x, *others], bins, amaxes)
    state, given = (group[0] if group else None for group in (bins, amaxes))
    results = []
    for kind in dict.fromkeys(side.cast for side in how.sides[0]):
        sides = [side for side in how.sides[0] if side.cast == kind]
        datas, scale, found = emulation.cast(x, kind, [side.stored for side in sides], state, given)
        for side, data in zip(sides, datas, strict=True):
            if side.column_major:
                data = data.mT.clone(memory_format=torch.contiguous_format).mT
            results += [data, side.arrange(scale, x.shape)]
        if kind.block in how.measured:
            results.insert(0, found.flatten().clone())
    return results


@operator(lambda x, block, triton: x.new_empty(blocks.grid(x.shape, block), dtype=torch.float32))
def amax(x: Tensor, block: list[int], triton: bool) -> Tensor:
    """The largest magnitude of each block."""
    extents = tuple(block)
    if triton and x.numel() and tiles_hold(extents):
        from fp8fn.kernels.triton import casts

        (found,) = casts.cast(specs.cast_spec(None, None, True, measure=extents), [x], [], [])
        return found.view(blocks.grid(x.shape, extents))
    return blocks.amax(blocks.tile(x, extents)).contiguous()


@operator(lambda x, scale, dtype, block: x.new_empty(x.shape, dtype=dtype))
def cast_at(x: Tensor, scale: Tensor, dtype: torch.dtype, block: list[int]) -> Tensor:
    """FP8 data for a given grid of scales."""
    return reference.cast_at(x, scale, dtype, tuple(block))


@operator(lambda data, scale, block, dtype: data.new_empty(data.shape, dtype=dtype))
def decode(data: Tensor, scale: Tensor, block: list[int], dtype: torch.dtype) -> Tensor:
    """data * scale in `dtype`. A finite value that rounding pushed past its range saturates."""
    values = emulation.decode(data, scale, tuple(block))
    top = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    values.clamp_(-top, top)
    if data.dtype == torch.float8_e5m2:  # the one format with infinities, which must stay
        values = torch.where((data.view(torch.uint8) & 0x7F) == 0x7C, values * torch.inf, values)
    return values.to(dtype)


def _fake_swiglu_values(
    earlier: Tensor, gated: list[Tensor], grad: Tensor | None, product: bool, dtype: torch.dtype
) -> list[Tensor]:
    count = product + 2 * (grad is not None)
    return [gated[0].new_empty(gated[0].shape, dtype=dtype) for _ in range(count)]


@operator(_fake_swiglu_values)
def swiglu_values(
    earlier: Tensor, gated: list[Tensor], grad: Tensor | None, product: bool, dtype: torch.dtype
) -> list[Tensor]:
    """`fused.swiglu_values` in Triton, from what `Gated.inputs_for` gives."""
    from fp8fn.kernels.triton import swiglu

    return swiglu.values(gated, grad, product, dtype)


def observe(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The observation of a tensor with this amax."""
    return observe_each([amax], [dtype])[0]


def observe_each(amaxes: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """`observe` for several tensors, in one launch."""
    formats = [_FORMATS.index(dtype) for dtype in dtypes]
    return observations(amaxes[0], list(amaxes[1:]), formats) if amaxes else []


@operator(lambda amax, _, formats: [amax.new_empty(scales.BINS) for _ in formats])
def observations(amax: Tensor, others: list[Tensor], formats: list[int]) -> list[Tensor]:
    amaxes, dtypes = [amax, *others], tuple(_FORMATS[index] for index in formats)
    usual = all(x.dtype == torch.float32 for x in amaxes) and set(dtypes) <= set(STANDARD)
    if usual and target_of(amax.device).triton:
        from fp8fn.kernels.triton import casts

        return casts.observe(amaxes, dtypes)
    return [scales.observe(x.reshape(()), dtype) for x, dtype in zip(amaxes, dtypes, strict=True)]


def _fake_matmul(a: Tensor, b: Tensor, out_dtype: torch.dtype, *_: object) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype)


@operator(_fake_matmul)
def matmul(
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    layout_a: str | None,
    layout_b: str | None,
    extents: list[int],
    gemm: str | None,
    fast_accum: bool,
) -> Tensor:
    """A [M, K] times the transpose of B [N, K], by `gemm` or else in fp32.

    An operand without scales holds its values as they are. `extents` is A's block, then B's.
    """
    left = Operand(a, scale_a, layout_a), tuple(extents[:2])
    right = Operand(b, scale_b, layout_b), tuple(extents[2:])
    if gemm is not None:
        if a.numel() == 0 or b.numel() == 0:
            return a.new_zeros((len(a), len(b)), dtype=out_dtype)
        if gemm == TRITON_GEMM:
            from fp8fn.kernels.triton import gemm as triton_gemm

            return triton_gemm.matmul(*left, *right, out_dtype)
        if gemm == BF16_GEMM:
            return bf16.matmul(*left, *right, out_dtype)
        return vendor.matmul(*left, *right, gemm, out_dtype, fast_accum)
    return multiply(emulation.values_of(*left), emulation.values_of(*right)).to(out_dtype)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """The values A [M, K] times the transpose of B [N, K]."""
    if cpu.suits_onednn(a, b):
        return cpu.matmul(a, b)
    # Without bf16 instructions, a CPU multiplies 16-bit floats about 100 times slower than fp32.
    dtype = wide(a.dtype) if a.is_cpu else a.dtype
    out = a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
    return torch.mm(a.to(dtype), b.to(dtype).mT, out=out)  # out= escapes autocast
