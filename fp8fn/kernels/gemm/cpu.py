"""What a CPU multiplies fastest. On AMD's with AVX-512, oneDNN beats torch's own MKL in fp32."""

import torch
from torch import Tensor

from fp8fn._internals import onednn_linear

_PREFERS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)

# On a Zen 4, oneDNN took 0.75 to 0.9 of the time from this size on, and no less below it.
_SMALLEST_SIDE = 256


_HAS_BF16 = torch.backends.mkldnn.is_available() and any(
    torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16")
)


def has_bf16(x: Tensor) -> bool:
    """Whether `x` is on a CPU with instructions for bf16 matmuls. Without, they are very slow."""
    return _HAS_BF16 and x.is_cpu


def suits_onednn(a: Tensor, b: Tensor) -> bool:
    """For A [M, K] and B [N, K]. It would copy a column-major A. A symbolic size gets no guard."""
    return (
        _PREFERS_ONEDNN
        and a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and all(isinstance(n, int) and n >= _SMALLEST_SIDE for n in (*a.shape, *b.shape))
        and a.is_contiguous()
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """A [M, K] times the transpose of B [N, K]."""
    with torch.autocast("cpu", enabled=False):
        return onednn_linear(a, b)
