"""Muon's iteration, which moves a matrix's singular values close to 1, in bf16."""

from typing import NamedTuple

import torch
from torch import Tensor

# Without these instructions a bf16 matmul is about 100 times as slow as one in fp32.
_CPU_HAS_BF16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


class NewtonSchulz(NamedTuple):
    """`steps` times, X becomes aX + (bG + cGG)X, where G is X times its transpose."""

    coefficients: tuple[float, float, float]
    steps: int
    eps: float

    def orthogonalize(self, matrices: Tensor) -> Tensor:
        """Each of [count, rows, columns] by itself."""
        (a, b, c), tall = self.coefficients, matrices.shape[1] > matrices.shape[2]
        x = matrices[0] if len(matrices) == 1 else matrices
        x = x.mT if tall else x  # so that G is the smaller square
        x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp_min(self.eps)
        for _ in range(self.steps):
            gram = _multiply(x, x.mT)
            x = _multiply(_multiply(gram, gram, gram, b, c), x, x, a)
        return (x.mT if tall else x).reshape(matrices.shape)


def _multiply(
    left: Tensor, right: Tensor, plus: Tensor | None = None, beta: float = 0, alpha: float = 1
) -> Tensor:
    """beta * plus + alpha * left @ right, rounded once."""
    dtype = torch.float32 if left.is_cpu and not _CPU_HAS_BF16 else left.dtype
    left, right = left.to(dtype), right.to(dtype)
    if plus is None:
        return (left @ right).bfloat16()
    add = torch.addmm if left.ndim == 2 else torch.baddbmm
    return add(plus.to(dtype), left, right, beta=beta, alpha=alpha).bfloat16()
