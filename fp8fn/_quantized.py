"""FP8 data with its scales, and the casts to it and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn._checks import as_block, check_format, check_same_device, check_source
from fp8fn._internals import in_graph, register_dataclass
from fp8fn._state import ScaleState, bins_of
from fp8fn.kernels import blocks, ops, scales
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.specs import OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.targets import target_of


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """FP8 `data` and fp32 `scale`, standing for data * scale. A pytree of three leaves.

    Attributes:
        data: the FP8 values.
        scale: a scalar if `block` is None. Otherwise it has the dims of `data`, with one entry for
            each block.
        carrier: a zero in the dtype that was quantized, expanded to the full shape. It takes no
            memory and nothing reads it. Gradients flow through it, because autograd would round
            one that flowed through `data` to FP8. `data` and `scale` have no gradient.
        block: the extent that one scale covers in each trailing dim, or None for one scale.
        power_of_two: whether every scale is a power of two.
    """

    data: Tensor
    scale: Tensor
    carrier: Tensor
    block: Block | None = None
    power_of_two: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def mT(self) -> "Quantized":
        """The last two dims swapped, without a copy."""
        if self.data.ndim < 2:
            raise ValueError(f"Quantized.mT needs two dims, but the shape is {list(self.shape)}.")
        scale, block = self.scale, self.block
        if block is not None:
            *leading, rows, cols = (1, *block) if len(block) == 1 else block
            scale, block = scale.mT, (*leading, cols, rows)
        return Quantized(self.data.mT, scale, self.carrier.mT, block, self.power_of_two)

    def __repr__(self) -> str:
        if not isinstance(self.data, Tensor) or not isinstance(self.carrier, Tensor):
            return f"Quantized({self.data!r}, {self.scale!r}, {self.carrier!r}, {self.block})"
        dtypes = f"{self.data.dtype} from {self.carrier.dtype}".replace("torch.", "")
        return f"Quantized({list(self.shape)}, {dtypes}, block={self.block})"


register_dataclass(Quantized, ["data", "scale", "carrier"])


def quantize(
    x: Tensor,
    state: ScaleState | None = None,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: Block | None = None,
    scale: Tensor | float | None = None,
    power_of_two: bool = False,
) -> Quantized:
    """`x` in FP8, rounded to nearest even. Finite values saturate, and others become NaN.

    `block` is the extent that one scale covers in each trailing dim, with -1 for the whole dim:
    None is one scale, `(1, -1)` one per row, and `(128, 128)` one per tile. Each scale is its
    block's largest magnitude over the format's, rounded up with `power_of_two`. Instead it may
    come from `state` (one power of two), or be given as `scale`.

    Backward: straight through, in the dtype of `x`. The gradient of `state` is an observation.

    >>> q = quantize(torch.tensor([[1.0, 448.0], [0.1, 3.5]]), block=(1, -1))
    >>> q, dequantize(q)[1]
    (Quantized([2, 2], float8_e4m3fn from float32, block=(1, -1)), tensor([0.1016, 3.5000]))
    """
    check_source("quantize", "x", x)
    check_format("quantize", "dtype", dtype)
    block = as_block("quantize", block)
    full_block("quantize", block, x)  # here, where Dynamo does not wrap the error
    bins = None
    if state is not None:
        if block is not None or scale is not None:
            raise ValueError("quantize: a state gives the one scale, so pass no block or scale.")
        bins, power_of_two = bins_of("quantize", "state", state), True
    if scale is not None and not isinstance(scale, Tensor):
        if not scales.MIN_SCALE <= scale <= 1 / scales.MIN_SCALE:
            raise ValueError(f"quantize: scale must be from 2**-126 to 2**126, not {scale}.")
        scale = torch.full((), scale, dtype=torch.float32, device=x.device)
    data, grid, carrier = _quantize(x, bins, scale, dtype, block, power_of_two)
    return Quantized(data, grid, carrier, block, power_of_two)


def dequantize(q: Quantized, dtype: torch.dtype | None = None) -> Tensor:
    """data * scale, by default in the dtype that was quantized. Backward: the identity."""
    check_quantized("dequantize", "q", q)
    dtype = q.carrier.dtype if dtype is None else dtype
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise ValueError(f"dequantize: dtype must be a float of 16 bits or more, not {dtype}.")
    static = (extents(q), dtype, q.carrier.dtype)
    return _dequantize(static, q.carrier, q.data.detach(), q.scale.detach())


def check_quantized(where: str, name: str, q: Any) -> None:
    """`q` must be a `Quantized` whose leaves fit each other."""
    if not isinstance(q, Quantized):
        raise TypeError(
            f"{where}: {name} must be Quantized, not {type(q).__name__}. Use quantize({name})."
        )
    check_format(where, f"{name}.data", q.data.dtype)
    check_same_device(where, data=q.data, scale=q.scale)
    expected = blocks.grid(q.shape, extents(q))[: q.scale.ndim if q.block is None else None]
    if list(q.scale.shape) != expected or q.scale.dtype != torch.float32:
        raise ValueError(
            f"{where}: {name} has shape {list(q.shape)} and block {q.block}, so its scale must be "
            f"float32 {expected}, not {q.scale.dtype} {list(q.scale.shape)}."
        )


def extents(q: Quantized) -> Block:
    """The block of `q` for all its dims. Stacking, as `vmap` does, adds dims to a single scale."""
    ndim = q.data.ndim
    return _extents((-1,) * (ndim - q.scale.ndim) if q.block is None else q.block, ndim)


def refined(q: Quantized, steps: Sequence[int]) -> Quantized:
    """The same values, in blocks that each dim's step does not split. A step of 0 splits none."""
    old = extents(q)
    new = tuple([n if n == -1 else math.gcd(n, step) for n, step in zip(old, steps, strict=True)])
    if new == old:
        return q
    scale = blocks.regrid(q.scale, old, new, q.shape).contiguous()
    return Quantized(q.data, scale, q.carrier, new, q.power_of_two)


def with_own_scales(q: Quantized) -> Quantized:
    """The same stack of matrices, in blocks that do not span two of them."""
    old = extents(q)
    new = (1, *old[1:])
    if old == new and q.block is not None:
        return q
    scale = blocks.regrid(q.scale.reshape(blocks.grid(q.shape, old)), old, new, q.shape)
    return Quantized(q.data, scale.contiguous(), q.carrier, new, q.power_of_two)


def full_block(where: str, block: Block | None, x: Tensor) -> Block:
    """`block` for all the dims of `x`."""
    if block is not None and len(block) > x.ndim:
        raise ValueError(f"{where}: block {block} has more dims than x, of shape {list(x.shape)}.")
    return (-1,) * x.ndim if block is None else _extents(block, x.ndim)


def _extents(block: Block, ndim: int) -> Block:
    return (1,) * (ndim - len(block)) + block


@in_graph
def _quantize(
    x: Tensor,
    bins: Tensor | None,
    scale: Tensor | None,
    dtype: torch.dtype,
    block: Block | None,
    power_of_two: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    check_same_device("quantize", x=x, state=bins, scale=scale)
    full = tuple(map(int, full_block("quantize", block, x)))
    grid = blocks.grid(x.shape, full)
    if scale is not None:
        if scale.ndim > 0 and list(scale.shape) != grid and (block or scale.numel() != 1):
            raise ValueError(
                f"quantize: x has shape {list(x.shape)} and block is {block}, so scale must be a "
                f"scalar or have shape {grid}, not {list(scale.shape)}."
            )
        scale = scale.detach().float()
        scale = scale.reshape(()).expand(grid) if block is None else scale.expand(grid)
    # As a matrix, where the blocks allow it: that is what the GPU kernels take.
    if x.ndim == 0 or block is None or all(n == 1 for n in full[:-1]):
        width = x.shape[-1] if x.ndim else 1
        shape = [math.prod(x.shape[:-1]), width]
        full = blocks.TENSOR if block is None else (1, full[-1])
    else:
        shape = list(x.shape)
    if scale is not None:
        scale = scale.reshape(blocks.grid(shape, full))
    how = Cast(dtype, full, power_of_two)
    carrier, (data, scale) = _cast(how, x.reshape(shape), bins, scale)
    return data.view(x.shape), scale.view(() if block is None else grid), carrier.view(x.shape)


def _cast_forward(
    how: Cast, wanted: Any, x: Tensor, bins: Tensor | None, scale: Tensor | None
) -> Any:
    observed = None
    if scale is None:
        spec = OperandSpec(how, stored=True, vendor=False, triton=target_of(x.device).triton)
        operand, _, amax = prepare(x, spec, None, bins, fuse=False)
        assert operand is not None
        data, scale, _ = operand
        observed = None if bins is None or amax is None else ops.observe(amax, how.dtype)
    else:
        scale = scale.clone(memory_format=torch.contiguous_format)
        if how.power_of_two:
            scale = torch.where(scale > 0, scales.round_up_to_power_of_two(scale), scale)
        data = ops.cast_at(x, scale, how.dtype, list(how.block))
    return (x.new_zeros(()).expand(x.shape), (data, scale)), {"observed": observed}


def _cast_backward(how: Cast, wanted: Any, grad: Tensor, observed: Tensor) -> Any:
    _, for_bins, _ = wanted
    return grad, observed.clone() if for_bins else None, None


def _decode(static: Any, wanted: Any, carrier: Tensor, data: Tensor, scale: Tensor) -> Any:
    block, dtype, _ = static
    rows, block = data.unsqueeze(0), (1, *map(int, block))  # a scalar needs a dim for the kernel
    values = ops.decode(rows, scale.reshape(blocks.grid(rows.shape, block)), list(block), dtype)
    return values.squeeze(0).detach(), {}


def _decode_backward(static: Any, wanted: Any, grad: Tensor) -> Any:
    *_, source_dtype = static
    return grad.to(source_dtype), None, None


_cast = custom_vjp(_cast_forward, _cast_backward, has_aux=True, linear=True)
_dequantize = custom_vjp(_decode, _decode_backward, linear=True)
