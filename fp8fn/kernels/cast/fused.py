"""RMSNorm and SwiGLU together with the casts of their results.

The functions that return values are the specification. Each `prepare_*` gives what `prepare` gives
for those values. Where Triton has the casts, its kernels compute the values and never write them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn.kernels import blocks, ops
from fp8fn.kernels.cast import fusible
from fp8fn.kernels.cast.prepare import (
    WholeAmax,
    by_triton,
    prepare,
    prepare_by_triton,
)
from fp8fn.kernels.cast.specs import Casts, Join, Operand, OperandSpec
from fp8fn.kernels.formats import SOURCE_DTYPES, Cast
from fp8fn.kernels.targets import Target

_RUN = (1, 128)


class Normed(NamedTuple):
    """RMSNorm of `x` [..., K], with `weight` [K] and the fp32 reciprocal root `rstd` [..., 1].

    With `rounds_twice`, the normalized `x` is rounded to its dtype before the weight is applied.
    """

    x: Tensor
    weight: Tensor
    rstd: Tensor
    rounds_twice: bool

    def values(self, earlier: Tensor | None = None) -> Tensor:
        """The result, which a compiled graph makes only once `earlier` exists."""
        unit = self.x.float() * (self.rstd if earlier is None else ops.after(self.rstd, earlier))
        if self.rounds_twice:
            return self.weight * unit.to(self.x.dtype)
        return (unit * self.weight).to(self.x.dtype)


def prepare_rms_norm(
    normed: Normed,
    straight: OperandSpec | None,
    transposed: OperandSpec | None,
    bins: Tensor | None,
    amax: Tensor | None = None,
    *,
    values: Tensor | None = None,
    later: OperandSpec | None = None,
    earlier: Tensor | None = None,
) -> Casts:
    """The casts of a normalized matrix. `values` may be given if they cost nothing to have."""
    x, weight, rstd, rounds_twice = normed
    if by_triton(x, straight, transposed) and {x.dtype, weight.dtype} <= set(SOURCE_DTYPES):
        source = "rms_norm_rounded_twice" if rounds_twice else "rms_norm"
        return prepare_by_triton(
            *((x, weight, rstd), straight, transposed, [bins], [amax]),
            source=source,
            later=later,
            earlier=earlier,
        )[0]
    values = normed.values(earlier) if values is None else values
    return prepare(values, straight, transposed, bins, amax, later=later)


class Gated(NamedTuple):
    """SwiGLU's two matrices as backward has them: in FP8 as `saved_as` says, or as they were."""

    gate: Operand
    up: Operand
    saved_as: OperandSpec | None

    def values(self, earlier: Tensor) -> tuple[Tensor, Tensor]:
        """Both in fp32. A compiled graph decodes them only once `earlier` exists."""
        return self._decode(self.gate, earlier), self._decode(self.up, earlier)

    def after(self, earlier: Tensor) -> "Gated":
        """The same, or a compiled graph would make the product in forward already, and keep it."""
        data, scale, _ = self.gate  # a grid
        if scale is None:
            return self._replace(gate=Operand(ops.after(data, earlier)))
        return self._replace(gate=Operand(data, ops.after(scale, earlier)))

    def inputs_for(self, *specs: OperandSpec | None) -> list[Tensor]:
        """What a Triton kernel reads to make these casts, or nothing if there is no such kernel."""
        in_runs = self.saved_as is None or self.saved_as.cast.block == _RUN
        if not (in_runs and by_triton(self.gate.data, *specs)):
            return []
        return [tensor for tensor in (*self.gate[:2], *self.up[:2]) if tensor is not None]

    def _decode(self, operand: Operand, earlier: Tensor) -> Tensor:
        data, scale, _ = operand
        if self.saved_as is None or scale is None:
            return data.float()
        if fusible.supports(data, data.dtype, self.saved_as.cast.block):
            return fusible.decode(data, scale, after=earlier)
        return ops.decode(data, scale, list(self.saved_as.cast.block), torch.float32)


def residual_spec(target: Target) -> OperandSpec:
    """How gate and up are saved. With powers of two, the block decides only what underflows."""
    block = _RUN if target.triton else blocks.ROW
    return OperandSpec(Cast(torch.float8_e4m3fn, block, True), True, False, target.triton)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu_grads(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`, which are fp32 like them."""
    grad = grad.float()
    return torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)


def swiglu_values(
    gated: Gated,
    grad: Tensor | None,
    product: bool,
    dtype: torch.dtype,
    earlier: Tensor,
    spec: OperandSpec | None,
) -> list[Tensor]:
    """Backward, in `dtype`: the `product`, and given its `grad`, the gradients of gate and up.

    It is one kernel wherever Triton makes the cast `spec`.
    """
    if inputs := gated.inputs_for(spec):
        return ops.swiglu_values(earlier, inputs, grad, product, dtype)
    gate, up = gated.after(earlier).values(earlier)
    results = [swiglu(gate, up)] if product else []
    results += () if grad is None else swiglu_grads(grad, gate, up)
    return [x.to(dtype) for x in results]


def prepare_swiglu(
    gate: Tensor,
    up: Tensor,
    spec: OperandSpec | None,
    bins: Tensor | None,
    residual: OperandSpec | None,
    whole_amax: WholeAmax = None,
) -> tuple[Operand, Tensor | None, Gated]:
    """Forward: the product as an operand, its amax as for `prepare`, and what backward needs."""
    if spec and by_triton(gate, spec, residual) and gate.dtype == up.dtype:
        (operand, _, amax), *pair = prepare_by_triton(
            (gate, up),
            spec,
            None,
            [bins],
            source="swiglu",
            residual=residual,
            whole_amax=whole_amax,
        )
        assert operand is not None
        saved = [casts[0] for casts in pair if casts[0]] or [Operand(gate), Operand(up)]
        return operand, amax, Gated(saved[0], saved[1], residual)
    hidden = swiglu(gate, up)
    operand, _, amax = prepare(hidden, spec, None, bins, whole_amax=whole_amax)
    saved = [prepare(x, residual, None)[0] or Operand(x) for x in (gate, up)]
    return operand or Operand(hidden), amax, Gated(saved[0], saved[1], residual)


def prepare_swiglu_t(
    gated: Gated,
    spec: OperandSpec,
    bins: Tensor | None,
    earlier: Tensor,
    whole_amax: WholeAmax = None,
) -> Operand:
    """Backward: the transpose of the product, which is made anew from the residuals."""
    if inputs := gated.inputs_for(spec):
        ((_, operand, _),) = prepare_by_triton(
            *(inputs, None, spec, [bins]),
            source="swiglu_in_fp32",
            whole_amax=whole_amax,
            earlier=earlier,
        )
    else:
        hidden = swiglu(*gated.after(earlier).values(earlier))
        _, operand, _ = prepare(hidden, None, spec, bins, whole_amax=whole_amax)
    assert operand is not None
    return operand


def prepare_swiglu_grads(
    grad: Tensor,
    gated: Gated,
    straight: OperandSpec | None,
    transposed: OperandSpec | None,
    bins: tuple[Tensor | None, Tensor | None],
    whole_amax: WholeAmax = None,
    join: Join | None = None,
) -> tuple[Casts, Casts]:
    """Backward: the casts of the gradients of gate and up, from that of their product.

    Only Triton's casts can `join`.
    """
    if inputs := gated.inputs_for(straight, transposed):
        first, second = prepare_by_triton(
            *([*inputs, grad], straight, transposed, bins),
            source="swiglu_grads",
            join=join,
            whole_amax=whole_amax,
        )
        return first, second
    assert join is None
    of_gate, of_up = swiglu_grads(grad, *gated.values(grad))
    return (
        prepare(of_gate, straight, transposed, bins[0], whole_amax=whole_amax),
        prepare(of_up, straight, transposed, bins[1], whole_amax=whole_amax),
    )
