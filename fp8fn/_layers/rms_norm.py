"""RMSNorm that keeps only its input, and whose result a linear layer can cast without reading it.

The result is an ordinary tensor, so any code may use it. A layer that gets that very tensor looks
up in the memo how it was made. If only such layers use it, a compiled graph never writes it.
"""

from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.functions import PerExample
from fp8fn._internals import (
    fused_rms_norm,
    fused_rms_norm_backward,
    in_graph,
    is_tracked,
    is_transformed,
    version,
)
from fp8fn._layers.memo import Memo, notes_on, table
from fp8fn.kernels.cast.fused import Normed
from fp8fn.kernels.cast.fusible import is_traced


@in_graph
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, rounds_twice: bool, memo: Memo | None = None
) -> Tensor:
    """RMSNorm over the last dim, computed in fp32. `rounds_twice` is as in `Normed`."""
    if x.dtype != torch.float32 and (is_tracked(x) or is_tracked(weight)):
        x = x.clone()  # a module keeps an fp32 copy, so its caller may go on to change `x` in place
    y, rstd = _RmsNorm.apply(x, weight, eps, rounds_twice)
    if None not in (versions := [version(x), version(weight)]):
        notes_on(y, table(memo, "norms"))["origin"] = (
            Normed(x, weight, rstd, rounds_twice),
            versions,
        )
    return y


def origin(y: Tensor, memo: Memo | None) -> Normed | None:
    """What `rms_norm` made `y` from, if it did and nothing has been changed in place since."""
    normed, versions = notes_on(y, table(memo, "norms")).get("origin", (None, None))
    return normed if normed and versions == [version(normed.x), version(normed.weight)] else None


def _has_kernel(x: Tensor, *others: Tensor) -> bool:
    """Whether this is eager code on a GPU, with tensors that torch's fused kernels take."""
    usual = x.is_cuda and x.numel() > 0 and all(t.dtype == x.dtype for t in others)
    return usual and not (is_traced(x) or is_transformed())


class _RmsNorm(PerExample):
    @staticmethod
    def forward(x: Tensor, weight: Tensor, eps: float, rounds_twice: bool) -> tuple[Tensor, Tensor]:
        if rounds_twice and _has_kernel(x):
            unit, rstd = fused_rms_norm(x, weight.shape, None, eps)
            return weight * unit, rstd
        if _has_kernel(x, weight):
            return fused_rms_norm(x, weight.shape, weight, eps)
        rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
        return Normed(x, weight, rstd, rounds_twice).values(), rstd

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:2], output[1])
        ctx.save_for_forward(*inputs[:2], output[1])
        ctx.dtype = output[0].dtype

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor | None, of_weight: Tensor | None, *_: Any) -> Any:  # type: ignore[override]
        x, weight, rstd = ctx.saved_tensors
        unit = x.float() * rstd
        moved = torch.zeros_like(unit) if of_x is None else of_x.float() * rstd
        along = (unit * moved).mean(-1, keepdim=True)
        of_y = (moved - unit * along) * weight
        of_y = of_y if of_weight is None else of_y + unit * of_weight
        return of_y.to(ctx.dtype), -along * rstd

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_rstd: Tensor | None) -> Any:
        x, weight, rstd = ctx.saved_tensors
        is_last = grad_rstd is None and not torch.is_grad_enabled()  # no derivative of this one
        if grad is not None and is_last and _has_kernel(x, weight, grad):
            operands = (grad.contiguous(), x, weight.shape, rstd, weight)
            return *fused_rms_norm_backward(*operands, ctx.needs_input_grad[:2]), None, None
        # Plain operations, which Inductor fuses. Only their own derivative sends `grad_rstd`.
        unit = x.float() * rstd
        grad = torch.zeros_like(unit) if grad is None else grad.float()
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_unit = grad * weight
            along = (grad_unit * unit).sum(-1, keepdim=True)
            along = along if grad_rstd is None else along + grad_rstd * rstd
            grad_x = ((grad_unit - unit * (along / x.shape[-1])) * rstd).to(x.dtype)
        if ctx.needs_input_grad[1]:
            grad_weight = (grad * unit).sum_to_size(weight.shape).to(weight.dtype)
        return grad_x, grad_weight, None, None
