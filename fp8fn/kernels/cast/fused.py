"""RMSNorm and SwiGLU together with the casts of their results.

The functions that return values are the specification. Each `prepare_*` gives what `prepare` gives
for those values. Where Triton has the casts, its kernels compute the values and never write them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn.kernels import blocks, ops
from fp8fn.kernels.cast import computed, fusible
from fp8fn.kernels.cast.computed import Wanted
from fp8fn.kernels.formats import SOURCE_DTYPES, Cast
from fp8fn.kernels.gemm.matmul import Casts as Casts
from fp8fn.kernels.gemm.matmul import Need, Operand, prepare
from fp8fn.kernels.targets import Target

# For a matrix that is one rank's part of a tensor: the amax of the whole, from that part.
WholeAmax = Callable[[Tensor], Tensor] | None

_RUN = (1, 128)


class Normed(NamedTuple):
    """RMSNorm of `x` [..., K], with `weight` [K] and the fp32 reciprocal root `rstd` [..., 1].

    With `rounds_twice`, the normalized `x` is rounded to its dtype before the weight is applied.
    """

    x: Tensor
    weight: Tensor
    rstd: Tensor
    rounds_twice: bool

    def values(self) -> Tensor:
        unit = self.x.float() * self.rstd
        if self.rounds_twice:
            return self.weight * unit.to(self.x.dtype)
        return (unit * self.weight).to(self.x.dtype)


def prepare_rms_norm(
    normed: Normed,
    straight: Need | None,
    transposed: Need | None,
    bins: Tensor | None,
    amax: Tensor | None = None,
    values: Tensor | None = None,
) -> Casts:
    """The casts of a normalized matrix. `values` may be given if they cost nothing to have."""
    wanted, (x, weight, rstd, rounds_twice) = [Wanted(straight, transposed, bins, amax)], normed
    if computed.supports(x, wanted) and {x.dtype, weight.dtype} <= set(SOURCE_DTYPES):
        prologue = "rms_norm_rounded_twice" if rounds_twice else "rms_norm"
        return computed.prepare(prologue, (x, weight, rstd), wanted)[0]
    return prepare(normed.values() if values is None else values, straight, transposed, bins, amax)


class Gated(NamedTuple):
    """SwiGLU's two matrices as backward has them: in FP8 as `kept_as` says, or as they were."""

    gate: Operand
    up: Operand
    kept_as: Need | None

    def values(self, earlier: Tensor) -> tuple[Tensor, Tensor]:
        """Both in fp32. A compiled graph decodes them only once `earlier` exists."""
        return self._decode(self.gate, earlier), self._decode(self.up, earlier)

    def inputs_for(self, wanted: list[Wanted]) -> list[Tensor]:
        """What a Triton kernel reads to make these casts, or nothing if there is no such kernel."""
        in_runs = self.kept_as is None or self.kept_as.cast.block == _RUN
        if not (in_runs and computed.supports(self.gate.data, wanted)):
            return []
        return [tensor for tensor in (*self.gate, *self.up) if tensor is not None]

    def _decode(self, operand: Operand, earlier: Tensor) -> Tensor:
        data, scale = operand
        if self.kept_as is None or scale is None:
            return data.float()
        if fusible.supports(data, data.dtype, self.kept_as.cast.block):
            return fusible.decode(data, scale, after=earlier)
        return ops.decode(data, scale, list(self.kept_as.cast.block), torch.float32)


def kept_for_backward(target: Target) -> Need:
    """How gate and up are kept. With powers of two, the block decides only what underflows."""
    block = _RUN if target.triton else blocks.ROW
    return Need(Cast(torch.float8_e4m3fn, block, True), True, False, target.triton)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu_grads(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`, which are fp32 like them."""
    grad = grad.float()
    return torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)


def prepare_swiglu(
    gate: Tensor,
    up: Tensor,
    need: Need | None,
    bins: Tensor | None,
    keep: Need | None,
    whole_amax: WholeAmax = None,
) -> tuple[Operand, Tensor | None, Gated]:
    """Forward: the product as an operand, its amax as for `prepare`, and what backward needs."""
    wanted = [Wanted(need, None, bins), *([Wanted(keep)] * 2 if keep else [])]
    if computed.supports(gate, wanted) and gate.dtype == up.dtype:
        (operand, _, amax), *pair = computed.prepare("swiglu", (gate, up), wanted, whole_amax)
        assert operand is not None
        kept = [casts[0] for casts in pair if casts[0]] or [Operand(gate), Operand(up)]
        return operand, amax, Gated(kept[0], kept[1], keep)
    hidden = swiglu(gate, up)
    operand, _, amax = prepare_part(hidden, need, None, bins, whole_amax)
    kept = [prepare(x, keep, None)[0] or Operand(x) for x in (gate, up)]
    return operand or Operand(hidden), amax, Gated(kept[0], kept[1], keep)


def prepare_swiglu_t(
    gated: Gated, need: Need, bins: Tensor | None, earlier: Tensor, whole_amax: WholeAmax = None
) -> Operand:
    """Backward: the transpose of the product, which is made anew from what was kept."""
    wanted = [Wanted(None, need, bins)]
    if inputs := gated.inputs_for(wanted):
        ((_, operand, _),) = computed.prepare("swiglu_in_fp32", inputs, wanted, whole_amax)
    else:
        _, operand, _ = prepare_part(swiglu(*gated.values(earlier)), None, need, bins, whole_amax)
    assert operand is not None
    return operand


def prepare_swiglu_grads(
    grad: Tensor,
    gated: Gated,
    straight: Need | None,
    transposed: Need | None,
    bins: tuple[Tensor | None, Tensor | None],
    whole_amax: WholeAmax = None,
) -> tuple[Casts, Casts]:
    """Backward: the casts of the gradients of gate and up, from that of their product."""
    wanted = [Wanted(straight, transposed, state) for state in bins]
    if inputs := gated.inputs_for(wanted):
        first, second = computed.prepare("swiglu_grads", [*inputs, grad], wanted, whole_amax, 2)
        return first, second
    of_gate, of_up = swiglu_grads(grad, *gated.values(grad))
    return (
        prepare_part(of_gate, straight, transposed, bins[0], whole_amax),
        prepare_part(of_up, straight, transposed, bins[1], whole_amax),
    )


def prepare_part(
    x: Tensor, straight: Need | None, transposed: Need | None, bins: Tensor | None, whole: WholeAmax
) -> Casts:
    """`prepare`, for a matrix that may be one rank's part of a tensor."""
    return prepare(x, straight, transposed, bins, None if whole is None else whole(x))
