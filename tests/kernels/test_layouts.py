"""The layouts of scales, and the bytes that they leave for backward."""

import math

import pytest
import torch

import fp8fn
from fp8fn.kernels import blocks, layouts, targets
from tests.support import assert_same, state_for

CASES = [
    (layouts.EXPONENTS, (1, 32)),
    (layouts.EXPONENTS, (32, 1)),
    (layouts.ROWS, blocks.TENSOR),
    (layouts.RUNS, (1, 128)),
    (layouts.TILES, (128, 128)),
    (layouts.SWIZZLED, (1, 32)),
    (layouts.SWIZZLED, (1, 128)),
    (layouts.SWIZZLED, (128, 128)),
]


@pytest.mark.parametrize(("layout", "block"), CASES)
@pytest.mark.parametrize("shape", [(1, 1), (130, 700), (256, 128)])
def test_each_layout_tells_what_it_is_and_gives_its_grid_back(layout, block, shape):
    grid = 2.0 ** torch.randint(-126, 120, blocks.grid(shape, block))
    grid.view(-1)[1:2] = math.nan
    scale = layouts.arrange(grid, shape, block, layout)
    assert_same(layouts.to_grid(scale, shape, block, layout), grid)


@pytest.mark.filterwarnings("ignore:fp8fn")
@pytest.mark.parametrize("sm", [None, 80, 89, 90, 100])
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"])
def test_linear_keeps_little_more_than_a_byte_for_each_element(sm, recipe):
    x = torch.empty(512, 256, dtype=torch.bfloat16, device="meta")
    weight, saved = torch.empty_like(x).requires_grad_(), []
    with (
        targets.assume(targets.nvidia(sm) if sm else targets.CPU),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        fp8fn.linear(x, weight, recipe=recipe, state=state_for(recipe, "meta"))
    assert 0.5 <= sum(t.nbytes for t in saved) / x.nbytes <= 0.53
