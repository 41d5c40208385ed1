import io
import math
import random

import numpy as np
import optree
import pytest
import torch

import fp8fn
from fp8fn import dequantize, quantize
from tests import oracle
from tests.oracle import E4M3, E5M2
from tests.support import assert_same, error

BLOCKS = [None, (1, -1), (-1, 1), (1, 128), (128, 128), (1, 32), (3, 5)]


def every(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    return values[values.isfinite()]


@pytest.mark.parametrize("dtype", oracle.NUMPY_DTYPES)
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16])
def test_every_finite_value_casts_as_in_ml_dtypes(dtype, source, device):
    x = every(source)
    expected = oracle.to_grid(x.float().numpy(), dtype).view(np.uint8)
    given = quantize(x.to(device), dtype=dtype, scale=1.0)
    assert np.array_equal(given.data.view(torch.uint8).cpu().numpy(), expected)

    # Values up to the format's maximum find the scale 1 by themselves, through other kernels.
    inside = x.float().abs() <= oracle.largest(dtype)
    found = quantize(x[inside].to(device), dtype=dtype)
    assert found.scale == 1
    assert np.array_equal(found.data.view(torch.uint8).cpu().numpy(), expected[inside.numpy()])


@pytest.mark.parametrize("dtype", oracle.NUMPY_DTYPES)
def test_every_byte_dequantizes_as_in_ml_dtypes(dtype):
    data = torch.arange(256, dtype=torch.uint8)
    q = fp8fn.Quantized(data.view(dtype), torch.tensor(0.5), torch.zeros(256))
    expected = data.numpy().view(oracle.NUMPY_DTYPES[dtype]).astype(np.float32) / 2
    np.testing.assert_array_equal(dequantize(q).numpy(), expected)


@pytest.mark.parametrize("seed", range(60))
def test_round_trip_matches_the_oracle_for_any_shape_dtype_and_magnitude(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    source = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    shape = [rng.choice([1, 2, 7, 33, 130]) for _ in range(2)]
    shape = [rng.choice([0, 1, 3]) for _ in range(rng.randint(0, 1))] + shape
    magnitude = 10 ** (rng.uniform(-3, 3) if source == torch.float16 else rng.uniform(-28, 30))
    x = (torch.randn(shape) * torch.randn(*shape[:-1], 1).exp().clamp_max(4) * magnitude).to(source)
    dtype, block, power_of_two = rng.choice([E4M3, E5M2]), rng.choice(BLOCKS), rng.random() < 0.5

    q = quantize(x.to(device), dtype=dtype, block=block, power_of_two=power_of_two)

    full = (-1,) * x.ndim if block is None else (1,) * (x.ndim - 2) + block
    expected = oracle.round_trip(x, dtype, full, power_of_two)
    assert (q.data.dtype, q.scale.dtype, q.shape) == (dtype, torch.float32, x.shape)
    assert dequantize(q).dtype == source
    assert error(dequantize(q, torch.float32), expected) < 1e-6
    assert_same(dequantize(q.mT), dequantize(q).mT)


@pytest.mark.parametrize(
    ("shape", "block", "scales"),
    [
        ((), None, ()),
        ((5,), (2,), (3,)),
        ((4, 70), (32,), (4, 3)),
        ((2, 4, 70), (1, -1), (2, 4, 1)),
        ((2, 200, 70), (128, 128), (2, 2, 1)),
        ((3, 4, 5), (2, -1, 2), (2, 1, 3)),
        ((0, 8), (1, -1), (0, 1)),
        ((8, 0), (1, -1), (8, 1)),
    ],
)
def test_there_is_one_scale_for_each_block(shape, block, scales):
    x = torch.randn(shape)
    q = quantize(x, block=block)
    assert q.scale.shape == scales
    assert error(dequantize(q), x) < 0.05
    assert_same(quantize(x, block=block, scale=q.scale).data, q.data)


def test_scale_is_amax_over_the_formats_maximum():
    x = torch.tensor([[1.0, -3.0], [0.5, 0.25]], dtype=torch.bfloat16)
    assert quantize(x, dtype=E5M2).scale == np.float32(3) / np.float32(57344)
    assert quantize(x, block=(1, -1)).scale.tolist() == [[np.float32(a / 448)] for a in (3, 0.5)]


@pytest.mark.parametrize("exponent", [-100, -20, 0, 23, 100])
def test_power_of_two_rounds_up_even_one_bit_above_a_power(exponent):
    exact = torch.tensor(448 * 2.0**exponent)
    assert quantize(exact, power_of_two=True).scale == 2.0**exponent
    assert quantize(exact.nextafter(2 * exact), power_of_two=True).scale == 2.0 ** (exponent + 1)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("value", [0.0, 1e-45, 1e-38, 1e-20, torch.finfo(torch.float32).max])
def test_scale_and_its_reciprocal_are_finite_for_every_finite_input(value, power_of_two, dtype):
    q = quantize(torch.tensor([value, 0.0]), dtype=dtype, power_of_two=power_of_two)
    assert 0 < q.scale < math.inf
    assert 0 < 1 / q.scale < math.inf
    assert dequantize(q).tolist() == pytest.approx([value, 0], rel=0.13, abs=1e-44)


def test_largest_half_precision_value_stays_finite():
    x = torch.tensor([65504.0], dtype=torch.float16)
    assert dequantize(quantize(x, power_of_two=True)) == x


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_finite_values_saturate_and_others_stay_non_finite(dtype, device):
    x = torch.tensor([448, 465, 7e4, -3e38, math.inf, -math.inf, math.nan], device=device)
    values = dequantize(quantize(x, dtype=dtype, scale=1.0))
    top = oracle.largest(dtype)
    assert values[:4].tolist() == [448, 448, top, -top]
    assert not values[4:].isfinite().any()


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_non_finite_value_spoils_its_own_block_only(bad, power_of_two, device):
    x = torch.tensor([[1, bad], [1, 2]], device=device)
    values = dequantize(quantize(x, block=(1, -1), power_of_two=power_of_two))
    assert values.isfinite().tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("scale", [0.0, -1.0, math.inf, math.nan])
def test_unusable_scale_never_gives_a_finite_number(scale, power_of_two):
    with pytest.raises(ValueError, match="scale must be"):
        quantize(torch.ones(2), scale=scale)
    q = quantize(torch.ones(2), scale=torch.tensor(scale), power_of_two=power_of_two)
    assert dequantize(q).isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_gradient_passes_straight_through_in_high_precision(source):
    x, cotangent = torch.randn(4, 8, dtype=source), (torch.randn(8, 4) * 1e-12).to(source)

    def f(x):
        return (dequantize(quantize(x, block=(1, -1)).mT) * cotangent).sum()

    assert_same(torch.func.grad(f)(x), cotangent.mT)
    assert_same(torch.compile(torch.func.grad(f), fullgraph=True)(x), cotangent.mT)


def test_carrier_takes_no_memory():
    assert quantize(torch.randn(3, 64, 64)).carrier.untyped_storage().nbytes() == 4


@pytest.mark.parametrize("block", [None, (1, -1)])
def test_vmap_gives_each_example_its_own_scales(block):
    x = torch.randn(4, 4, 4) * torch.tensor([1e-4, 1, 10, 1e4]).view(4, 1, 1)
    stacked = torch.func.vmap(lambda x: quantize(x, block=block))(x)
    expected = torch.stack([dequantize(quantize(example, block=block)) for example in x])
    assert_same(dequantize(stacked), expected)
    assert_same(dequantize(stacked.mT), expected.mT)
    assert_same(torch.func.vmap(dequantize)(stacked), expected)


@pytest.mark.slow
def test_quantized_is_a_pytree_that_survives_saving_and_compiling():
    q = quantize(torch.randn(4, 8), block=(1, -1))
    assert len(optree.tree_leaves(q)) == 3
    assert_same(optree.tree_map(torch.clone, q), q)
    torch.save(q, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), q)
    through = torch.compile(lambda q: quantize(dequantize(q.mT)), fullgraph=True)
    assert_same(through(q), quantize(dequantize(q.mT)))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(2, dtype=torch.int64), {}, "x is torch.int64"),
        (torch.ones(2, dtype=torch.float64), {}, "x is torch.float64"),
        (torch.ones(2), {"dtype": torch.int8}, "dtype is torch.int8"),
        (torch.ones(2), {"block": (1, -1)}, "more dims than x"),
        (torch.ones(2), {"block": (0,)}, "each positive or -1"),
        (torch.ones(2), {"block": 32}, "tuple of extents"),
        (torch.ones(2, 2), {"block": (1, -1), "scale": torch.ones(2)}, r"shape \[2, 1\]"),
        (torch.ones(2), {"state": fp8fn.init_scale_state(), "block": (1,)}, "no block or scale"),
        (torch.ones(2), {"state": fp8fn.init_linear_state()}, "init_scale_state"),
        (torch.ones(2), {"state": fp8fn.init_scale_state(device="meta")}, "state is on meta"),
    ],
)
def test_bad_argument_is_named(x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(x, **options)


def test_scales_that_do_not_fit_the_data_are_refused():
    q = quantize(torch.ones(4, 8), block=(1, -1))
    with pytest.raises(ValueError, match=r"must be float32 \[4, 1\]"):
        dequantize(fp8fn.Quantized(q.data, q.scale.mT, q.carrier, q.block))
