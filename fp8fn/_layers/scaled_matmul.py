"""The product of two quantized matrices."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn._checks import check_same_device
from fp8fn._internals import in_graph
from fp8fn._layers.plan import Plan, make_plan
from fp8fn._layers.route import Route
from fp8fn._quantized import Quantized, check_quantized, extents
from fp8fn._recipe import Recipe
from fp8fn._state import ScaleState, bins_of
from fp8fn.kernels import blocks, ops
from fp8fn.kernels.blocks import TENSOR, Block
from fp8fn.kernels.cast.recast import transpose
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.formats import SOURCE_DTYPES, Cast
from fp8fn.kernels.targets import target_of

_E5M2_FOR = {
    torch.float8_e4m3fn: torch.float8_e5m2,
    torch.float8_e4m3fnuz: torch.float8_e5m2fnuz,
}
_E4M3_FOR = {e5m2: e4m3 for e4m3, e5m2 in _E5M2_FOR.items()}


def scaled_matmul(
    a: Quantized,
    b: Quantized,
    state: ScaleState | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """a [..., K] @ b [K, N], for any sizes, by default in the dtype that `a` was quantized from.

    Backward: two FP8 matmuls, whose results reach the sources of `a` and `b` in high precision.
    The output gradient is cast in blocks like those of `a`, or with one scale from `state`, whose
    gradient is then an observation. It is e5m2 if it has one scale and both operands are e4m3, and
    otherwise e4m3.

    Backward contracts other dims. One scale and square blocks serve there too, but an operand with
    other blocks has to be cast again from its FP8 values, which can round twice. `linear` avoids
    that, by casting each direction from high precision.

    >>> from fp8fn import quantize
    >>> scaled_matmul(quantize(torch.ones(1, 7)), quantize(torch.ones(2, 7)).mT)
    tensor([[7., 7.]])
    """
    check_quantized("scaled_matmul", "a", a)
    check_quantized("scaled_matmul", "b", b)
    if len(a.shape) < 1 or len(b.shape) != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(
            f"scaled_matmul: a must be [..., K] and b [K, N], but a is {list(a.shape)} and b is "
            f"{list(b.shape)}. For a weight of shape [N, K], pass b.mT."
        )
    out_dtype = a.carrier.dtype if out_dtype is None else out_dtype
    if out_dtype not in SOURCE_DTYPES:
        raise ValueError(
            f"scaled_matmul: out_dtype must be float32, bfloat16 or float16, not {out_dtype}."
        )
    bins = None if state is None else bins_of("scaled_matmul", "state", state)
    check_same_device("scaled_matmul", a=a.data, b=b.data, state=bins)
    return _scaled_matmul(
        (a.data, a.scale, a.carrier, extents(a), a.power_of_two),
        (b.data, b.scale, b.carrier, extents(b), b.power_of_two),
        bins,
        out_dtype,
    )


def _as_matrix(
    data: Tensor, scale: Tensor, carrier: Tensor, block: Block, power_of_two: bool
) -> tuple[Tensor, Tensor, Tensor, Cast]:
    """Flatten the leading dims. Blocks that this would cut apart become blocks of one row."""
    block = tuple(map(int, block))
    data, scale = data.detach(), scale.detach().reshape(blocks.grid(data.shape, block))
    if data.ndim != 2:
        if set(block) == {-1}:
            block = TENSOR
        else:
            by_row = (1,) * (data.ndim - 1) + block[-1:]
            scale, block = blocks.regrid(scale, block, by_row, data.shape), (1, block[-1])
        shape = (math.prod(data.shape[:-1]), data.shape[-1])
        data, carrier = data.reshape(shape), carrier.reshape(shape)
        scale = scale.reshape(blocks.grid(shape, block))
    return carrier, data, scale, Cast(data.dtype, block, power_of_two)


def _plan(x: Cast, weight: Cast, delayed: bool, device: torch.device) -> Plan:
    grad_block = TENSOR if delayed else x.block
    e4m3 = _E4M3_FOR.get(x.dtype, x.dtype)
    wide_range = grad_block == TENSOR and x.dtype == weight.dtype == e4m3
    recipe = Recipe(
        forward=(x.block, weight.block),
        grad_input=(grad_block, weight.block),
        grad_weight=(grad_block, x.block),
        input_dtype=x.dtype,
        weight_dtype=weight.dtype,
        grad_dtype=_E5M2_FOR[e4m3] if wide_range else e4m3,
        power_of_two=x.power_of_two and weight.power_of_two,
    )
    return make_plan(recipe, target_of(device), delayed_grad=delayed)


@in_graph
def _scaled_matmul(
    a: tuple[Any, ...], b: tuple[Any, ...], bins: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    x, x_data, x_scale, x_cast = _as_matrix(*a)
    carrier, data, scale, cast = _as_matrix(*b)
    plan = _plan(x_cast, cast.transposed, bins is not None, x_data.device)
    route = Route(plan, x.dtype, carrier.dtype, out_dtype)
    y = _matmul(route, x, carrier.mT, bins, Operand(x_data, x_scale), Operand(data.mT, scale.mT))
    return y.view(*a[0].shape[:-1], data.shape[1])


def _forward(
    route: Route,
    wanted: Any,
    _x: Tensor,
    _weight: Tensor,
    bins: Tensor | None,
    x: Operand,
    weight: Operand,
) -> Any:
    """The two unread arguments are the carriers, which get the gradients."""
    for_x, for_weight, *_ = wanted
    residuals = {"x": x if for_weight else None, "weight": weight if for_x else None, "bins": bins}
    return route.output(x, weight), residuals


def _backward(
    route: Route, wanted: Any, grad: Tensor, x: Operand, weight: Operand, bins: Tensor | None
) -> Any:
    plan: Any = route.plan  # all three matmuls are in FP8, so none lacks a spec
    for_x, for_weight, for_bins, *_ = wanted
    weight_t = functools.partial(transpose, weight, plan.forward.b, plan.grad_input.b)
    input_t = transpose(x, plan.forward.a, plan.grad_weight.b) if for_weight else None
    grad_x, grad_weight, amax = route.gradients(grad, weight_t if for_x else None, input_t, bins)
    observed = ops.observe(amax, plan.recipe.grad_dtype) if for_bins and amax is not None else None
    return grad_x, grad_weight, observed, None, None


_matmul = custom_vjp(_forward, _backward)
