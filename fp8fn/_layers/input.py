"""A layer's input on its way through: cast for forward, saved, and transposed for backward."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fp8fn._layers.memo import Memo, Table, notes_on, stamp, table
from fp8fn._layers.rms_norm import origin
from fp8fn._layers.route import Route
from fp8fn.kernels.cast import fused
from fp8fn.kernels.cast.fused import Normed
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.specs import Casts, Operand


class Input(NamedTuple):
    """X [M, K], for the layers that multiply it.

    Attributes:
        bins: the state that its scale comes from, in both directions.
        casts: its operands, if they exist already. Then `values` are not read.
        normed: what RMSNorm made it from. The norm saves that anyway, so such an input is not
            saved, but made anew in backward.
        shared: where layers note what they make of it in backward, so that they make it once.
    """

    values: Tensor
    bins: Tensor | None = None
    casts: Casts | None = None
    normed: Normed | None = None
    shared: Table | None = None

    @staticmethod
    def of(
        x: Tensor, route: Route, bins: Tensor | None, memo: Memo | None, casts: Casts | None
    ) -> "Input":
        """For `x` [..., K]. Call it from a function that is marked `in_graph`."""
        spec = route.plan.forward.a
        casts_alone = spec and not (casts or route.gathers_input or route.whole_amax("x", spec))
        normed = origin(x, memo) if casts_alone else None
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return Input(rows, bins, casts, normed, table(memo, "backward"))

    @property
    def amax(self) -> Tensor | None:
        return self.casts.amax if self.casts else None

    def cast(self, route: Route, keep: bool) -> Casts:
        """The operand for forward and, with `keep`, what the weight's gradient needs."""
        if self.casts:
            return self.casts
        spec, later = route.plan.forward.a, route.plan.grad_weight.b if keep else None
        if self.normed:
            normed = _as_matrix(self.normed)
            return fused.prepare_rms_norm(
                normed, spec, None, self.bins, values=self.values, later=later
            )
        return prepare(
            self.values, spec, later, self.bins, whole_amax=route.whole_amax("x", spec, later)
        )

    def residual(self, casts: Casts, keep: bool) -> "Input":
        """The amax, and with `keep` one source of X.mT: the norm, else its cast, else X."""
        normed, transposed = (self.normed, casts.transposed) if keep else (None, None)
        values: Any = self.values if keep and not (normed or transposed) else None
        bins = self.bins if normed else None
        return Input(values, bins, Casts(None, transposed, casts.amax), normed, self.shared)

    def transposed(self, route: Route, grad: Tensor) -> Operand:
        """X.mT from a `residual`. A compiled graph makes it after `grad`."""
        assert self.casts is not None
        _, saved, amax = self.casts
        if self.normed is None:
            return route.input_t(saved or Operand(self.values.mT), grad, self.shared)
        # The note goes with `rstd`, when the norm's backward has run.
        spec, notes = route.plan.grad_weight.b, notes_on(self.normed.rstd, self.shared)
        if (key := (spec, stamp(self.bins))) not in notes:
            normed, bins = _as_matrix(self.normed), self.bins
            casts = spec and fused.prepare_rms_norm(normed, None, spec, bins, amax, earlier=grad)
            notes[key] = casts.transposed if casts else Operand(normed.values(grad).mT)
        return notes[key]


def _as_matrix(normed: Normed) -> Normed:
    x, weight, rstd, rounds_twice = normed
    rows = rstd.numel()
    return Normed(x.reshape(rows, len(weight)), weight, rstd.view(rows, 1), rounds_twice)
