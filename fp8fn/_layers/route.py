"""How a linear layer comes by its operands, and where its results go."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fp8fn.kernels import blocks
from fp8fn.kernels.cast.fused import Casts, WholeAmax, prepare_part
from fp8fn.kernels.gemm.matmul import Matmul, Need, Operand, prepare

GradCasts = tuple[Operand, Operand, Tensor | None]  # G, its transpose, and its amax
Needs = tuple[Need | None, Need | None]  # of W for forward, and of its transpose for backward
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

    def input(
        self, x: Tensor, straight: Need | None, transposed: Need | None, bins: Tensor | None
    ) -> Casts:
        """What `prepare` gives for X."""
        return prepare_part(
            x, straight, transposed, bins, self.whole_amax("x", straight, transposed)
        )

    def whole_amax(self, name: str, *needs: Need | None) -> WholeAmax:
        """How to find the amax for "x" or "grad", if that of a larger tensor must be used."""
        return None

    def input_t(self, kept: Operand, need: Need | None, grad: Tensor) -> Operand:
        """The transpose of X in backward, from what forward kept."""
        return kept

    def weight(self, weight: Tensor, needs: Needs, bins: Tensor | None, ready: Ready) -> Made:
        """W for forward."""
        need, later = needs
        operand, _, amax = prepare(weight, need, None, bins)
        reusable = later is not None and later.cast.block == blocks.TENSOR
        return operand or Operand(weight), amax if reusable else None

    def keep(self, weight: Tensor, ready: Ready) -> Operand:
        """What backward gets of W. It is alive anyway, so it is cast again, not kept twice."""
        return Operand(weight)

    def weight_t(
        self, kept: Operand, need: Need | None, bins: Tensor | None, amax: Any, grad: Tensor
    ) -> Callable[[], Operand]:
        """The transpose of W in backward."""
        return lambda: prepare(kept.data, None, need, bins, amax)[1] or Operand(kept.data.mT)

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
