"""Values that FP8 finds hard, and what a rounding lost."""

import math

import torch

from tests.support import error


def wide_ranged(*shape):
    return torch.randn(shape) * (4 * torch.randn(shape)).exp() * (torch.rand(shape) > 0.1)


def figures(x, rounded):
    x = x.double()
    flushed = ((rounded == 0) & (x != 0)).sum() / (x != 0).sum()
    return float(flushed), -20 * math.log10(error(rounded, x))
