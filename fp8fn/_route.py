"""How a linear layer comes by its operands, and where its results go."""

from collections.abc import Callable

from torch import Tensor

from fp8fn.kernels import blocks
from fp8fn.kernels.matmul import Matmul, Need, Operand, prepare

Casts = tuple[Operand | None, Operand | None, Tensor | None]
Ready = tuple[Tensor | None, Tensor | None, Tensor | None]
NOT_READY: Ready = (None, None, None)


class Route:
    """The route on one device. On a mesh, a subclass communicates at these points.

    A method that returns a function may have started a transfer, which that function waits for.
    """

    def input(
        self, x: Tensor, straight: Need | None, transposed: Need | None, bins: Tensor | None
    ) -> Casts:
        """What `prepare` gives for X."""
        return prepare(x, straight, transposed, bins)

    def input_t(self, kept: Operand, need: Need | None, grad: Tensor) -> Operand:
        """The transpose of X in backward, from what forward kept."""
        return kept

    def weight(
        self,
        weight: Tensor,
        need: Need | None,
        later: Need | None,
        bins: Tensor | None,
        ready: Ready,
    ) -> tuple[Operand, Tensor | None]:
        """W for forward, and the amax for the `later` cast of its transpose if that is known."""
        operand, _, amax = prepare(weight, need, None, bins)
        reusable = later is not None and later.cast.block == blocks.TENSOR
        return operand or Operand(weight), amax if reusable else None

    def weight_t(
        self,
        weight: Tensor,
        need: Need | None,
        bins: Tensor | None,
        amax: Tensor | None,
        grad: Tensor,
    ) -> Callable[[], Operand]:
        """The transpose of W in backward."""
        return lambda: prepare(weight, None, need, bins, amax)[1] or Operand(weight.mT)

    def grad(
        self, grad: Tensor, straight: Matmul | None, transposed: Matmul | None, bins: Tensor | None
    ) -> tuple[Operand, Operand, Tensor | None]:
        """G and its transpose for those of the two matmuls that will run, and its amax."""
        a, b, amax = prepare(grad, straight and straight.a, transposed and transposed.a, bins)
        return a or Operand(grad), b or Operand(grad.mT), amax

    def output(self, y: Tensor) -> Tensor:
        return y

    def grad_weight(self, grad: Tensor) -> Callable[[], Tensor]:
        return lambda: grad


LOCAL = Route()
