"""The product of two quantized matrices."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.functions import Final, PerExample, new_anchor
from fp8fn._checks import check_same_device
from fp8fn._internals import in_graph, is_tracked
from fp8fn._layers.plan import Plan, make_plan
from fp8fn._quantized import Quantized, check_quantized, extents
from fp8fn._recipe import Recipe
from fp8fn._state import ScaleState, bins_of
from fp8fn.kernels import blocks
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
    x_carrier, x_data, x_scale, x_cast = _as_matrix(*a)
    *b_leaves, b_cast = _as_matrix(*b)
    w_carrier, w_data, w_scale = (leaf.mT for leaf in b_leaves)  # type: ignore[attr-defined]
    plan = _plan(x_cast, b_cast.transposed, bins is not None, x_data.device)
    static = (plan, out_dtype, is_tracked(w_carrier), is_tracked(x_carrier))
    y, _ = _ScaledMatmul.apply(static, x_carrier, w_carrier, bins, x_data, x_scale, w_data, w_scale)
    return y.view(*a[0].shape[:-1], w_data.shape[0])


class _ScaledMatmul(PerExample):
    @staticmethod
    def forward(static: Any, x: Tensor, weight: Tensor, bins: Any, *operands: Tensor) -> Any:
        plan, out_dtype, _, _ = static
        y = plan.output(Operand(*operands[:2]), Operand(*operands[2:]), out_dtype)
        return y, new_anchor(y)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        (ctx.plan, _, keep_x, keep_weight), x, weight, bins, *operands = inputs
        ctx.dtypes = (x.dtype, weight.dtype)
        ctx.set_materialize_grads(False)
        keep = (keep_x, keep_x, keep_weight, keep_weight)
        kept = [t if needed else None for t, needed in zip(operands, keep, strict=True)]
        ctx.save_for_backward(output[1], bins, *kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> Any:
        if grad is None:
            return (None,) * 8
        anchor, *saved = ctx.saved_tensors
        static = (ctx.plan, ctx.dtypes, ctx.needs_input_grad[1:4])
        return None, *_ScaledMatmulGradients.apply(static, anchor, grad, *saved), *(None,) * 4


class _ScaledMatmulGradients(Final):
    @staticmethod
    def forward(static: Any, anchor: Tensor, grad: Tensor, bins: Any, *operands: Tensor) -> Any:
        plan, dtypes, (need_x, need_weight, observe) = static
        x, weight = Operand(*operands[:2]), Operand(*operands[2:])
        weight_t = functools.partial(transpose, weight, plan.forward.b, plan.grad_input.b)
        input_t = transpose(x, plan.forward.a, plan.grad_weight.b) if need_weight else None
        return plan.gradients(grad, weight_t if need_x else None, input_t, dtypes, bins, observe)
