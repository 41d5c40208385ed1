"""An all-gather that sends FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn._checks import as_block, check_format, check_same_device, check_source
from fp8fn._internals import in_graph
from fp8fn._quantized import Quantized, full_block
from fp8fn._state import ScaleState, bins_of
from fp8fn.kernels import ops
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.specs import OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.targets import target_of
from fp8fn.parallel._comm.linear_maps import find_sharding, scatter, stand_in
from fp8fn.parallel._comm.mesh import Axis, Sharding, axis_of
from fp8fn.parallel._comm.parcels import Parcel


def all_gather_fp8(
    x: Tensor,
    axis: DeviceMesh,
    state: ScaleState | None = None,
    *,
    dim: int = 0,
    size: int | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: Block | None = None,
    power_of_two: bool = False,
) -> Quantized:
    """`quantize(all_gather(x))`, bit for bit, sending one byte an element plus scales.

    `dim` and `size` are as for `all_gather`, and the rest as for `quantize`. Shards may cut through
    blocks. A scale that is a power of two travels as one byte.

    Backward: `psum_scatter`, in the dtype of `x`. The gradient of `state` is an observation.
    """
    where = "all_gather_fp8"
    check_source(where, "x", x)
    check_format(where, "dtype", dtype)
    block, bins = as_block(where, block), None
    if state is not None:
        if block is not None:
            raise ValueError(f"{where}: a state gives the one scale, so pass no block.")
        bins, power_of_two = bins_of(where, "state", state), True
    cast = (dtype, full_block(where, block, x), power_of_two)
    data, scale, carrier = _gather(x, bins, axis_of(where, axis), dim, size, *cast)
    scale = scale.view(()) if block is None else scale
    return Quantized(data, scale, carrier, block, power_of_two)


@in_graph
def _gather(
    x: Tensor,
    bins: Tensor | None,
    axis: Axis,
    dim: int,
    size: int | None,
    dtype: torch.dtype,
    block: Block,
    power_of_two: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    check_same_device("all_gather_fp8", x=x, state=bins)
    x, sharding = find_sharding("all_gather_fp8", x, axis, dim, size)
    cast = Cast(dtype, tuple(map(int, block)), power_of_two)
    spec = OperandSpec(cast, stored=True, vendor=False, triton=target_of(x.device).triton)
    carrier, (data, scale) = _gather_fp8((sharding, spec), x, bins)
    return data, scale, carrier


def _forward(
    static: tuple[Sharding, OperandSpec], wanted: Any, x: Tensor, bins: Tensor | None
) -> Any:
    parcel, observed = Parcel(x, *static, bins).agreed(), None
    if bins is not None and parcel.amax is not None:
        observed = ops.observe(parcel.amax, parcel.cast.dtype)
    data, scale, _ = parcel.start_gather()()
    return (stand_in(x, parcel.sharding), (data, scale)), {"observed": observed}


def _backward(
    static: tuple[Sharding, OperandSpec], wanted: Any, grad: Tensor, observed: Tensor
) -> Any:
    (sharding, _), (for_x, for_bins) = static, wanted
    return scatter(grad, sharding) if for_x else None, observed.clone() if for_bins else None


_gather_fp8 = custom_vjp(_forward, _backward, has_aux=True, linear=True)
