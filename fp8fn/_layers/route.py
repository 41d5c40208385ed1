"""How a linear layer comes by its operands, and where its results go."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fp8fn.kernels.cast.prepare import WholeAmax, prepare, prepare_part
from fp8fn.kernels.cast.specs import Casts, Operand, OperandSpec
from fp8fn.kernels.gemm.matmul import Matmul

GradCasts = tuple[Operand, Operand, Tensor | None]  # G, its transpose, and its amax
Needs = tuple[OperandSpec | None, OperandSpec | None]  # of W, and of its transpose for backward
Made = tuple[Operand, Tensor | None]  # W, and the amax for its transpose if that is known


class Ready(NamedTuple):
    """What was made of a weight before its layer ran. Each route reads the fields that it knows."""

    data: Tensor | None = None
    scale: Tensor | None = None
    data_t: Tensor | None = None
    scale_t: Tensor | None = None
    amax: Tensor | None = None
    amax_t: Tensor | None = None


class Route:
    """The route on one device. On a mesh, a subclass communicates at these points.

    A method that returns a function may have started a transfer, which that function waits for.
    """

    def features(self, weight: Tensor) -> int:
        """The number of rows of W, given what the layer holds of it."""
        return weight.shape[0]

    def input(
        self,
        x: Tensor,
        straight: OperandSpec | None,
        transposed: OperandSpec | None,
        bins: Tensor | None,
    ) -> Casts:
        """What `prepare` gives for X."""
        return prepare_part(
            x, straight, transposed, bins, self.whole_amax("x", straight, transposed)
        )

    def whole_amax(self, name: str, *needs: OperandSpec | None) -> WholeAmax:
        """How to find the amax for "x" or "grad", if that of a larger tensor must be used."""
        return None

    def input_t(self, kept: Operand, need: OperandSpec | None, grad: Tensor) -> Operand:
        """The transpose of X in backward, from what forward kept."""
        return kept

    def weight(self, weight: Tensor, needs: Needs, bins: Tensor | None, ready: Ready) -> Made:
        """W for forward."""
        operand, _, amax = prepare(weight, needs[0], None, bins, later=needs[1])
        return operand or Operand(weight), amax

    def keep(self, weight: Tensor, ready: Ready) -> Operand:
        """What backward gets of W. It is alive anyway, so it is cast again, not kept twice."""
        return Operand(weight)

    def weight_t(
        self, kept: Operand, need: OperandSpec | None, bins: Tensor | None, amax: Any, grad: Tensor
    ) -> Callable[[], Operand]:
        """The transpose of W in backward."""
        weight = kept.data
        return lambda: (
            prepare(weight, None, need, bins, amax, earlier=grad)[1] or Operand(weight.mT)
        )

    def grad(
        self, grad: Tensor, straight: Matmul | None, transposed: Matmul | None, bins: Tensor | None
    ) -> GradCasts:
        """G and its transpose for those of the two matmuls that will run, and its amax."""
        first, second = (None if matmul is None else matmul.a for matmul in (straight, transposed))
        a, b, amax = prepare_part(grad, first, second, bins, self.whole_amax("grad", first, second))
        return a or Operand(grad), b or Operand(grad.mT), amax

    def output(self, y: Tensor) -> Tensor:
        return y

    def grad_weight(self, grad: Tensor) -> Callable[[], Tensor]:
        return lambda: grad


LOCAL = Route()
