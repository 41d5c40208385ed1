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
        return prepare(
            x, straight, transposed, bins, self.agreed_amax("x", x, straight, transposed)
        )

    def agreed_amax(self, name: str, x: Tensor, *needs: Need | None) -> Tensor | None:
        """The amax of "x" or "grad", if that is a part of a tensor whose amax must be used."""
        return None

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
        first, second = (None if matmul is None else matmul.a for matmul in (straight, transposed))
        a, b, amax = prepare(
            grad, first, second, bins, self.agreed_amax("grad", grad, first, second)
        )
        return a or Operand(grad), b or Operand(grad.mT), amax

    def output(self, y: Tensor) -> Tensor:
        return y

    def grad_weight(self, grad: Tensor) -> Callable[[], Tensor]:
        return lambda: grad


LOCAL = Route()
