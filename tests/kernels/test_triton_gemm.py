"""The Triton GEMM against fp64 arithmetic on the same FP8 values."""

import dataclasses
import math
import warnings

import pytest
import torch

import fp8fn
from fp8fn.kernels import targets
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.gemm import matmul
from tests import oracle
from tests.kernels.support import RUNS_FP8_KERNELS, operands
from tests.oracle import E4M3, E5M2
from tests.support import error, linear_and_grads

pytestmark = RUNS_FP8_KERNELS

# Tensor cores sum with fewer bits than the interpreter does.
TOLERANCE = 1e-3 if torch.cuda.is_available() else 1e-6


@pytest.fixture(autouse=True)
def without_the_vendor(device):
    target = targets.target_of(device) if device.type == "cuda" else targets.nvidia(89)
    with targets.assume(target := dataclasses.replace(target, gemms=())):
        yield target


@pytest.fixture
def multiply(without_the_vendor, device):
    def product(a, b, cast_a, cast_b, dtype=torch.float32):
        chosen = matmul.choose(without_the_vendor, cast_a, cast_b)
        assert chosen.gemm == "triton"
        a, b = a.to(device), b.to(device)
        return chosen(prepare(a, chosen.a, None)[0], prepare(b, chosen.b, None)[0], dtype)

    return product


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block_a", "block_b", "dtype", "power_of_two"),
    [
        ((1, 128), (128, 128), E4M3, True),
        ((1, 32), (1, 32), E4M3, True),
        ((3, 96), (-1, 64), E5M2, False),
        ((256, 256), (1, -1), E5M2, True),
    ],
)
def test_ragged_shapes(block_a, block_b, dtype, power_of_two, multiply, candidate):
    for shape in [(1, 1, 1), (140, 300, 130)]:
        a, b, _ = operands(*shape)
        casts = [Cast(dtype, block, power_of_two) for block in (block_a, block_b)]
        a_values, b_values = (
            fp8fn.dequantize(
                fp8fn.quantize(x, dtype=dtype, block=cast.block, power_of_two=power_of_two)
            )
            for x, cast in zip((a, b), casts, strict=True)
        )
        assert error(multiply(a, b, *casts), a_values.double() @ b_values.double().T) < TOLERANCE


@pytest.mark.slow
def test_every_tile_is_written_when_the_last_group_is_short(multiply):
    a, b, _ = operands(128 * 9 + 1, 32, 130)
    cast = Cast(E4M3, (-1, 32), True)
    a_values, b_values = (oracle.round_trip(x, E4M3, cast.block, True) for x in (a, b))
    assert error(multiply(a, b, cast, cast, torch.bfloat16), a_values @ b_values.T) < 2**-8


@pytest.mark.parametrize("power_of_two", [True, False])
def test_values_that_are_not_finite_spoil_their_row_or_column_alone(power_of_two, multiply):
    a, b, _ = operands(5, 70, 6)
    a[1, 40], b[4, 69], a[2] = math.inf, math.nan, 0
    cast = Cast(E4M3, (1, 32), power_of_two)
    assert torch.equal(multiply(a, b, cast, cast).isfinite().cpu(), (a @ b.T).isfinite())


def test_small_blocks_are_not_lost_beside_large_ones(multiply):
    a = torch.ones(1, 128 * 9)
    a[0, :128] = 2.0**18
    cast = Cast(E4M3, (1, 128), True)
    assert multiply(a, torch.ones_like(a), cast, cast).item() == 2**25 + 128 * 8


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8", "rowwise_exact", "blockwise_exact"])
@pytest.mark.parametrize("shape", [(70, 140, 33), (0, 32, 8)])
def test_linear_multiplies_in_fp8_without_a_warning(recipe, shape, device):
    x, weight, g = operands(*shape, device=device)
    matmul._warn_once.cache_clear()
    with warnings.catch_warnings(action="error", category=UserWarning):
        results = linear_and_grads(x, weight, g, recipe)
    assert max(map(error, results, oracle.linear(x, weight, g, recipe))) < TOLERANCE
