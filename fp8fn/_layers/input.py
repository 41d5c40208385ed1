"""A layer's input on its way through: cast for forward, kept, and transposed for backward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fp8fn._layers.parts import Call, Kept
from fp8fn.kernels.cast import fused
from fp8fn.kernels.cast.fused import Normed
from fp8fn.kernels.cast.specs import Operand


class InputCasts(NamedTuple):
    """Data and scale for forward, the same for backward, and the amax."""

    data: Tensor | None
    scale: Tensor | None
    data_t: Tensor | None
    scale_t: Tensor | None
    amax: Tensor | None


NORM_TENSORS, KEPT_TENSORS = 3, 5


@dataclass(frozen=True)
class Input:
    """The input of a `call`. If RMSNorm made it, `norm` is that one's `x`, weight and `rstd`.

    The norm keeps those anyway. So such an input is not kept, but made anew in backward.
    """

    call: Call
    rounds_twice: bool = False

    def cast(self, x: Tensor, bins: Tensor | None, norm: Sequence[Any]) -> InputCasts:
        plan = self.call.plan
        later = plan.grad_weight.b if self.call.keep_input else None
        if norm[0] is None:
            straight, transposed, amax = self.call.route.input(x, plan.forward.a, later, bins)
        else:
            straight, transposed, amax = fused.prepare_rms_norm(
                self._normed(*norm), plan.forward.a, None, bins, values=x, later=later
            )
        (data, scale), (data_t, scale_t) = straight or (None, None), transposed or (None, None)
        return InputCasts(data, scale, data_t, scale_t, amax)

    @staticmethod
    def operand(x: Tensor, casts: InputCasts) -> Operand:
        return Operand(x) if casts.data is None else Operand(casts.data, casts.scale)

    def keep(self, x: Tensor, casts: InputCasts, norm: Sequence[Any]) -> Sequence[Tensor | None]:
        if not self.call.keep_input:
            return (None,) * KEPT_TENSORS
        if norm[0] is not None:
            return None, None, *norm
        return x.mT if casts.data_t is None else casts.data_t, casts.scale_t, None, None, None

    def transposed(self, saved: Sequence[Any], kept: Kept, grad: Tensor) -> Operand:
        """The operand for the weight's gradient, from what `keep` gave."""
        data, scale, x, weight, rstd = saved
        need = self.call.plan.grad_weight.b
        if rstd is None:
            return self.call.route.input_t(Operand(data, scale), need, grad)
        # The layers that share the norm make this once. It goes when the norm's backward has run.
        made = vars(rstd).setdefault("transposes", {})
        if need not in made:
            normed, args = self._normed(x, weight, rstd), (None, need, kept.x_bins, kept.x_amax)
            cast = need and fused.prepare_rms_norm(normed, *args, earlier=grad).transposed
            made[need] = cast or Operand(normed.values(grad).mT)
        return made[need]

    def _normed(self, x: Tensor, weight: Tensor, rstd: Tensor) -> Normed:
        rows = rstd.numel()
        return Normed(x.reshape(rows, len(weight)), weight, rstd.view(rows, 1), self.rounds_twice)
