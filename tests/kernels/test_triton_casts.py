"""The Triton kernels against their torch twin, bit for bit: on the GPU, or in the interpreter."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp8fn.kernels import reference
from fp8fn.kernels.blocks import COLUMN, ROW, TENSOR
from fp8fn.kernels.formats import Cast
from tests.oracle import E4M3, E5M2

triton_casts = pytest.importorskip("fp8fn.kernels.triton_casts")
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about inf and NaN
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9),
        reason="this GPU has no FP8",
    ),
]

PAIRS = [
    (TENSOR, TENSOR),
    (ROW, COLUMN),
    (ROW, TENSOR),
    (ROW, None),
    (None, COLUMN),
    (None, TENSOR),
]


def bits(x):
    """The bytes, with every fp32 NaN made the same."""
    x = x.nan_to_num(math.nan, math.inf, -math.inf) if x.dtype == torch.float32 else x
    return x.cpu().contiguous().view(-1).view(torch.uint8)


def assert_matches_twin(x, dtype, power_of_two, wanted, bins=None, amax=None):
    results = triton_casts.cast(x, dtype, power_of_two, wanted, bins, amax)
    sides = [(side, block) for side, block in enumerate(wanted) if block]
    for (side, block), result in zip(sides, results, strict=True):
        twin = reference.cast(
            x.cpu(), Cast(dtype, block, power_of_two), bins if bins is None else bins.cpu()
        )
        assert (result[0].mT if side else result[0]).is_contiguous()
        for ours, theirs in zip(result, twin, strict=True):
            assert ours.shape == theirs.shape
            assert torch.equal(bits(ours), bits(theirs))


def bins_at(exponent, device):
    bins = torch.zeros(256, device=device)
    if exponent is not None:
        bins[[127 + exponent, 3]] = 5
    return bins


@pytest.mark.parametrize("wanted", PAIRS)
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dtype", "power_of_two"), [(E4M3, True), (E4M3, False), (E5M2, False)])
def test_ragged_shapes(wanted, source, dtype, power_of_two, device):
    for shape in [(1, 1), (3, 200), (130, 70)]:
        x = torch.randn(shape) * torch.randn(shape).mul(2).exp()
        assert_matches_twin(x.to(device, source), dtype, power_of_two, wanted)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16])
def test_every_16_bit_value(dtype, source, device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source).view(256, 256).to(device)
    assert_matches_twin(x, dtype, True, (TENSOR, TENSOR), bins_at(0, device))
    assert_matches_twin(x, dtype, False, (ROW, COLUMN))


@pytest.mark.parametrize("wanted", PAIRS[:2])
@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("value", [0.0, 1e-42, 3e38, math.inf, -math.inf, math.nan])
def test_extreme_values(wanted, power_of_two, value, device):
    x = torch.zeros(70, 70, device=device)
    x[66, 5] = value
    assert_matches_twin(x, E4M3, power_of_two, wanted)


@pytest.mark.parametrize("wanted", [(TENSOR, TENSOR), (TENSOR, None), (None, TENSOR)])
@pytest.mark.parametrize("exponent", [None, -12, 5])
def test_delayed_scale_empty_or_warm(wanted, exponent, device):
    x = torch.randn(70, 130, device=device)
    assert_matches_twin(x, E4M3, True, wanted, bins_at(exponent, device))
    assert_matches_twin(x, E4M3, True, wanted, bins_at(exponent, device), x.abs().amax().view(1, 1))


def test_views_and_broadcasts(device):
    x = torch.randn(80, 140, device=device)
    for view in (x.mT, x[::2], x[3:, 5:99], x[:, ::2], x[:1].expand(9, -1), x[0, 0].expand(4, 4)):
        assert_matches_twin(view, E4M3, True, (ROW, COLUMN))


def test_kernels_compile_for_each_architecture_with_wide_accesses_and_no_spills():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    printed = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_kernels"],
        cwd=Path(__file__).parents[2],
        env=environment,
        stdout=subprocess.PIPE,
        check=True,
    )
    builds = json.loads(printed.stdout)
    assert {build["sm"] for build in builds} == {89, 90, 100}
    for build in builds:
        used = set(build["instructions"])
        assert build["shared"] <= 48 * 1024, build
        assert not any(name.startswith(("STL", "LDL")) for name in used), build
        assert any(name.startswith("LDG.E.128") for name in used), build
        if build["kernel"] == "cast_kernel":
            assert any(name.startswith("STG.E.128") for name in used), build
            assert not any(name.startswith("STG.E.U8") for name in used), build
