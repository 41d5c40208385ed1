"""Evenly spread numbers for dither and stochastic rounding, which need no generator.

The multiples of an irrational number, modulo 1, fill the unit interval more evenly than random
numbers do. Here they are integers of `BITS` bits, so every device gives the same ones.
"""

import torch
from torch import Tensor

BITS = 24
MASK = 2**BITS - 1
CHUNK = 2**22  # elements to dither at a time, which bounds the temporaries

# Odd integers near 2^24 times an irrational number. Each use has its own, so that none is in step
# with another.
ELEMENTS = 12664745  # 1 / the plastic number
DITHER = 9560333  # its square
PARAM_STEPS = 10368889  # 1 / the golden ratio
MEAN_STEPS = 5079733  # 1 / the bronze ratio
SQUARE_STEPS = 6949351  # 1 / the silver ratio


def ramp(count: int, stride: int, device: torch.device, start: int = 0) -> Tensor:
    """`count` multiples of `stride` from the one at `start`, modulo 2^BITS, as int32."""
    return (torch.arange(start, start + count, device=device) * stride & MASK).int()
