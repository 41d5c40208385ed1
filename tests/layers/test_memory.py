"""Bytes that stay allocated from forward until backward, for each token."""

import pytest

from benchmarks import memory
from tests.support import FP8_RECIPES

# In one worker, which compiles the baseline once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kept-bytes")]

# rowwise_with_gw_hp keeps its inputs in high precision by definition.
RECIPES = [recipe for recipe in FP8_RECIPES if recipe != "rowwise_with_gw_hp"]
WIDTH, HIDDEN = 128, 448


@pytest.fixture(scope="module")
def compiled_bf16():
    return {
        part: memory.kept(*memory.PARTS[part](WIDTH, HIDDEN, "none"), compiled=True)
        for part in ("gated_mlp", "block")
    } | {"linear": 2 * WIDTH}


@pytest.mark.parametrize(("part", "most"), [("linear", 0.55), ("gated_mlp", 0.4), ("block", 0.65)])
@pytest.mark.parametrize(
    ("recipe", "compiled"), [*((r, False) for r in RECIPES), ("rowwise", True)]
)
def test_kept_bytes(part, most, recipe, compiled, compiled_bf16):
    kept = memory.kept(*memory.PARTS[part](WIDTH, HIDDEN, recipe), compiled=compiled)
    assert 0.3 < kept / compiled_bf16[part] <= most
