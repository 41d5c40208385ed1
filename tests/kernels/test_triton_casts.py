"""The Triton kernels against their references, bit for bit: on the GPU, or in the interpreter."""

import math

import pytest
import torch

from fp8fn.kernels import layouts, ops, scales
from fp8fn.kernels.blocks import COLUMN, ROW, TENSOR
from fp8fn.kernels.cast import reference
from fp8fn.kernels.cast.prepare import by_triton, prepare
from fp8fn.kernels.cast.specs import OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.layouts import EXPONENTS, GRID, ROWS, RUNS, SWIZZLED, TILES
from tests.kernels.support import RUNS_FP8_KERNELS, bins_at
from tests.oracle import E4M3, E5M2

triton_casts = pytest.importorskip("fp8fn.kernels.triton.casts")
pytestmark = RUNS_FP8_KERNELS

PAIRS = [
    (TENSOR, TENSOR),
    (ROW, COLUMN),
    (ROW, TENSOR),
    (ROW, None),
    (None, COLUMN),
    (None, TENSOR),
]

BLOCKS = [
    (((1, 128), (128, 1)), (RUNS, RUNS)),
    (((128, 128), (128, 128)), (TILES, TILES)),
    (((1, 32), (32, 1)), (SWIZZLED, SWIZZLED)),
    (((1, 128), (128, 128)), (SWIZZLED, SWIZZLED)),
    (((1, 32), (32, 1)), (EXPONENTS, EXPONENTS)),
    (((4, 256), (64, 16)), (EXPONENTS, GRID)),
    ((TENSOR, TENSOR), (ROWS, ROWS)),
    ((ROW, COLUMN), (SWIZZLED, SWIZZLED)),
]


def bits(x):
    """The bytes, with every fp32 NaN made the same."""
    x = x.nan_to_num(math.nan, math.inf, -math.inf) if x.dtype == torch.float32 else x
    return x.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def spec_in(cast, layout):
    """The spec of an operand whose scales get `layout`."""
    gemm_block = next((block for block, flat in layouts.OF_GEMM.items() if flat == layout), None)
    spec = OperandSpec(cast, True, True, True, gemm_block, compact=layout != GRID)
    assert spec.layout == layout
    return spec


def assert_matches_reference(
    x, dtype, power_of_two, wanted, bins=None, amax=None, layout=(None, None)
):
    """`wanted` has a block for row-major data and one for column-major data."""
    casts = [block and Cast(dtype, block, power_of_two) for block in wanted]
    casts[1] = casts[1] and casts[1].transposed
    specs = [c and spec_in(c, n) for c, n in zip(casts, layout, strict=True)]
    assert by_triton(x, *specs)
    *operands, found = prepare(x, *specs, bins, amax)
    for operand, matrix, spec in zip(operands, (x.cpu(), x.cpu().mT), specs, strict=True):
        if spec is None:
            continue
        (data, scale, _), how = operand, spec.cast
        expected = reference.cast(matrix, how, bins if bins is None else bins.cpu())
        assert data.is_contiguous()
        assert torch.equal(bits(data), bits(expected[0]))
        if spec.layout in layouts.FLAT:
            values = scale if scale.dtype == torch.float32 else layouts.powers(scale)
            assert values.isfinite().all() or not x.isfinite().all()  # in the padding too
        scale = operand.grid(how.block)
        assert scale.shape == expected[1].shape
        assert torch.equal(bits(scale), bits(expected[1]))
        if how.block == TENSOR:
            assert torch.equal(bits(found), bits(expected[2]))


@pytest.fixture(params=["rounding in fp32", "native conversion"])
def either_conversion(request, monkeypatch, device):
    if device.type == "cpu" and request.param == "native conversion":
        monkeypatch.setattr(triton_casts, "converts_natively", lambda device: True)


@pytest.mark.parametrize("wanted", PAIRS)
@pytest.mark.parametrize(
    ("source", "dtype", "power_of_two"),
    [(torch.bfloat16, E4M3, True), (torch.float32, E4M3, False), (torch.float16, E5M2, False)],
)
def test_ragged_shapes(wanted, source, dtype, power_of_two, device):
    for shape in [(1, 1), (3, 200), (130, 70)]:
        x = torch.randn(shape) * torch.randn(shape).mul(2).exp()
        assert_matches_reference(x.to(device, source), dtype, power_of_two, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16])
def test_every_16_bit_value(dtype, source, device, either_conversion):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source).view(256, 256).to(device)
    assert_matches_reference(x, dtype, True, (TENSOR, TENSOR), bins_at(0, device))
    assert_matches_reference(x, dtype, False, (ROW, COLUMN))


@pytest.mark.slow
@pytest.mark.parametrize("wanted", PAIRS[:2])
@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("value", [0.0, 1e-42, 3e38, math.inf, -math.inf, math.nan])
def test_extreme_values(wanted, power_of_two, value, device, either_conversion):
    x = torch.zeros(70, 70, device=device)
    x[66, 5] = value
    assert_matches_reference(x, E4M3, power_of_two, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [(TENSOR, TENSOR), (TENSOR, None), (None, TENSOR)])
@pytest.mark.parametrize("exponent", [None, -12, 5])
def test_delayed_scale_empty_or_warm(wanted, exponent, device):
    x = torch.randn(70, 130, device=device)
    assert_matches_reference(x, E4M3, True, wanted, bins_at(exponent, device))
    assert_matches_reference(
        x, E4M3, True, wanted, bins_at(exponent, device), x.abs().amax().view(1, 1)
    )


def test_empty_state_is_measured_by_fewer_programs_than_tiles(device, monkeypatch):
    monkeypatch.setattr(triton_casts, "_IDLE_PROGRAMS", 2)
    x = torch.randn(70, 130, device=device)
    x[69, 129] = 1000
    assert_matches_reference(x, E4M3, True, (TENSOR, None), bins_at(None, device))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_observation(dtype, device):
    for value in [0.0, 1e-42, 1.0, 448.0, 448.1, 3e38, math.inf, math.nan]:
        amax = torch.full((1, 1), value)
        (found,) = triton_casts.observe([amax.to(device)], (dtype,))
        assert torch.equal(found.cpu(), scales.observe(amax.reshape(()), dtype))


def test_views_and_broadcasts(device):
    x = torch.randn(80, 140, device=device)
    for view in (x.mT, x[::2], x[3:, 5:99], x[:, ::2], x[:1].expand(9, -1), x[0, 0].expand(4, 4)):
        assert_matches_reference(view, E4M3, True, (ROW, COLUMN))


@pytest.mark.slow
@pytest.mark.parametrize(("wanted", "layout"), BLOCKS)
def test_blocks_in_each_layout(wanted, layout, candidate, device, monkeypatch):
    # Whatever the kernel leaves unwritten is NaN, or the byte for it.
    empty = torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda *a, **k: poisoned(empty(*a, **k)))
    for shape in [(1, 1), (128, 256), (150, 290)]:
        x = (torch.randn(shape) * torch.randn(shape).mul(4).exp()).to(device, torch.bfloat16)
        assert_matches_reference(x, E4M3, True, wanted, layout=layout)
    x[3, 5], x[149, 289], x[64:128, 128:] = math.inf, math.nan, 0
    assert_matches_reference(x, E4M3, True, wanted, layout=layout)


def poisoned(x):
    if not x.is_meta:
        x.untyped_storage().fill_(255)
    return x


@pytest.mark.parametrize("wanted", [((1, 128), (128, 1)), ((1, 256), (32, -1))])
def test_blocks_with_any_scale_and_a_given_amax(wanted, device):
    x = torch.randn(70, 300, device=device)
    assert_matches_reference(x, E5M2, False, wanted)
    amax = ops.amax(x, list(wanted[0]), True)
    assert_matches_reference(x, E4M3, False, (wanted[0], None), amax=amax)


def test_powers_of_two_change_exactly_at_the_largest_value(device):
    edges = torch.tensor([[448.0], [57344.0]]) * 2.0 ** torch.arange(-140, 110, 7)
    x = torch.cat([edges.nextafter(edges * k) for k in (0, 1, 2)]).view(-1, 1).to(device)
    for dtype in (E4M3, E5M2):
        assert_matches_reference(x, dtype, True, (ROW, None))


def test_offsets_beyond_32_bits(device, tmp_path):
    """The last row starts past element 2^31, in a sparse file."""
    size = 2**31 + 2**24 * 64
    if device.type == "cpu":
        storage = torch.from_file(str(tmp_path / "sparse"), True, size, dtype=torch.bfloat16)
    else:
        storage = torch.empty(size, dtype=torch.bfloat16, device=device)
    x = storage.as_strided((3, 40), (2**30 + 2**24, 1)).copy_(torch.randn(3, 40))
    assert_matches_reference(x, E4M3, True, (ROW, COLUMN))
