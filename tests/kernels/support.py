"""What the tests of the kernels share."""

import pytest
import torch

from fp8fn._layers.plan import make_plan
from fp8fn._recipe import Recipe
from fp8fn.kernels import targets

RUNS_FP8_KERNELS = [
    pytest.mark.usefixtures("interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about inf and NaN
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9),
        reason="this GPU has no FP8",
    ),
]


def plan_for(recipe, sm):
    return make_plan(Recipe.named(recipe), targets.nvidia(sm))


def bins_at(exponent, device):
    bins = torch.zeros(256, device=device)
    if exponent is not None:
        bins[[127 + exponent, 3]] = 5
    return bins


def operands(m, k, n, **options):
    """An input, a weight and an output gradient, with rows and columns of many magnitudes."""
    shapes = [(m, k), (n, k), (m, n)]
    spread = [torch.randn(s) * torch.randn(s[0], 1).exp() * torch.randn(s[1]).exp() for s in shapes]
    return [t.to(**options) for t in spread]
