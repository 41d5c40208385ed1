"""Each architecture's route: traced on meta tensors, and run on a CPU with a stand-in GEMM."""

import dataclasses
import math
import warnings

import pytest
import torch
import torch.nn.functional as F

import fp8fn
from fp8fn.kernels import targets
from fp8fn.kernels.cast.specs import CastSpec, OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.gemm import matmul
from tests import oracle
from tests.kernels.gemm_rules import Gemm
from tests.kernels.support import operands
from tests.support import (
    EXACT_RECIPES,
    FP8_RECIPES,
    assert_same,
    error,
    inputs_for,
    linear_and_grads,
    tiny_llama,
)

SHAPES = [(7, 32, 2), (1, 10, 5), (144, 272, 130), (128, 640, 256)]
TENSOR, ROW, MX = (("TensorWise",) * 2, ("RowWise",) * 2, ("BlockWise1x32",) * 2)
BY_TILES, BY_RUNS = ("BlockWise1x128", "BlockWise128x128"), ("BlockWise1x128",) * 2


def expected_gemms(recipe, sm):
    kinds = {
        "tensorwise": [TENSOR] * 3,
        "delayed": [TENSOR] * 3,
        "rowwise": [ROW, *[MX if sm >= 100 else ROW] * 2],
        "rowwise_with_gw_hp": [ROW, MX if sm >= 100 else ROW],
        "blockwise": {89: [], 90: [BY_TILES, BY_RUNS, BY_TILES]}.get(sm, [MX] * 3),
        "rowwise_exact": [ROW] * 3,
        "blockwise_exact": [BY_TILES, BY_RUNS, BY_TILES] if sm == 90 else [],
        "mxfp8": [MX] * 3 if sm >= 100 else [],
    }[recipe]
    return [(*kind, i == 0 and kind in (TENSOR, ROW)) for i, kind in enumerate(kinds)]


@pytest.fixture
def on(monkeypatch):
    """Choose kernels as an NVIDIA architecture would, and return its stand-in GEMM."""

    def enter(sm, triton=False):
        monkeypatch.setattr(targets, "_detect", lambda device: targets.nvidia(sm, triton=triton))
        monkeypatch.setattr(F, "scaled_mm", gemm := Gemm(sm))
        return gemm

    matmul._warn_once.cache_clear()
    return enter


@pytest.mark.filterwarnings("ignore:fp8fn")
@pytest.mark.parametrize("sm", [89, 90, 100, 120])
@pytest.mark.parametrize("recipe", FP8_RECIPES + EXACT_RECIPES)
def test_forward_and_backward_trace_within_the_gpu_rules(sm, recipe, on):
    for shape, dtype in zip(
        SHAPES, [torch.float32, torch.float16] + [torch.bfloat16] * 2, strict=True
    ):
        gemm = on(sm, triton=True)
        x, weight, g = operands(*shape, device="meta", dtype=dtype)
        results = linear_and_grads(x, weight, g, recipe)
        assert [(t.shape, t.dtype) for t in results] == [(t.shape, dtype) for t in (g, x, weight)]
        assert gemm.calls == expected_gemms(recipe, sm)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fp8fn")
@pytest.mark.parametrize("sm", [80, 90, 100])
@pytest.mark.parametrize("recipe", FP8_RECIPES + EXACT_RECIPES)
@pytest.mark.parametrize("shape", [*SHAPES, (0, 32, 8)])
def test_padding_and_scale_layouts_keep_the_values(sm, recipe, shape, on):
    on(sm)
    x, weight, g = operands(*shape)
    tolerance = (
        2**-8 if recipe.startswith("rowwise") and sm == 100 else 1e-6
    )  # that GEMM returns bf16
    results = linear_and_grads(x, weight, g, recipe)
    assert max(map(error, results, oracle.linear(x, weight, g, recipe))) < tolerance


@pytest.mark.parametrize(("sm", "recipe"), [(90, "blockwise"), (100, "mxfp8"), (100, "blockwise")])
def test_overflow_survives_the_scale_layouts(sm, recipe, on):
    on(sm)
    x, weight, _ = operands(4, 64, 8)
    x[1, 40] = math.inf
    finite = fp8fn.linear(x, weight, recipe=recipe).isfinite()
    assert finite.any(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("sm", "block_a", "block_b"),
    [(90, None, None), (90, (1, -1), None), (90, (1, 256), (1, -1)), (100, (1, 32), (128, 128))],
)
def test_scaled_matmul_repeats_coarse_scales_for_a_finer_gemm(sm, block_a, block_b, on):
    x, weight, g = operands(20, 300, 24)

    def product(x, weight):
        a = fp8fn.quantize(x, block=block_a, power_of_two=True)
        return fp8fn.scaled_matmul(a, fp8fn.quantize(weight, block=block_b, power_of_two=True).mT)

    def run():
        y, pullback = torch.func.vjp(product, x, weight)
        return y, pullback(g)

    expected, gemm = run(), on(sm)
    assert_same(run(), expected, 2**-8)
    assert len(gemm.calls) == 3


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs this route itself")
@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
@pytest.mark.usefixtures("interpreter")
def test_triton_route_compiles_as_one_graph(recipe, on):
    pytest.importorskip("triton")
    gemm = on(90, triton=True)
    compiled = torch.compile(linear_and_grads, fullgraph=True, dynamic=True)
    for tokens in (17, 32):
        x, weight, g = operands(tokens, 40, 24)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = compiled(x, weight, g, recipe)
        assert max(map(error, results, oracle.linear(x, weight, g, recipe))) < 2**-8
    assert len(gemm.calls) == 6


def test_whole_model_traces_on_meta(on):
    gemm = on(90, triton=True)
    with torch.device("meta"):
        model = fp8fn.transform(tiny_llama().bfloat16(), "delayed")
        tokens = torch.zeros(1, 7, dtype=torch.long)
    params, state = model.init()
    fp8fn.value_and_grad(lambda p: model.apply(p, state, **inputs_for(tokens)).loss)(params)
    assert len(gemm.calls) == 3 * len(model.layers)


@pytest.mark.parametrize(
    ("target", "recipe", "reason"),
    [
        (targets.nvidia(80), "rowwise", "sm80 has no FP8 matmul"),
        (targets.nvidia(90), "mxfp8", r"sm90 has no FP8 matmul for .* blocks of \(1, 32\)"),
        (targets.amd("gfx942"), "tensorwise", "multiplies only torch.float8_e4m3fnuz"),
    ],
)
def test_gpu_without_the_recipe_warns_once_with_the_reason(target, recipe, reason):
    matmul._warn_once.cache_clear()
    x, weight, g = operands(4, 32, 8)
    expected = linear_and_grads(x, weight, g, recipe)
    with targets.assume(dataclasses.replace(target, triton=False)):
        with pytest.warns(UserWarning, match=reason) as caught:
            results = [linear_and_grads(x, weight, g, recipe) for _ in range(2)]
        assert f"multiplied in {'bf16' if target.sm else 'fp32'}" in fp8fn.describe_kernels(
            recipe, "cpu"
        )
    assert len(caught) == 1
    assert_same(results[0], expected)


def test_cpu_does_not_warn_and_a_gpu_names_its_kernels():
    with warnings.catch_warnings(action="error"):
        fp8fn.linear(torch.ones(2, 2), torch.ones(2, 2))
    with targets.assume(targets.nvidia(90)):
        assert fp8fn.describe_kernels("rowwise_with_gw_hp", "meta") == (
            "sm90: Triton casts and the vendor's FP8 GEMM with row scales (forward, grad_input); "
            "high precision (grad_weight)"
        )
    with targets.assume(targets.nvidia(90, cuda=(12, 8))):
        assert fp8fn.describe_kernels("blockwise", "meta") == (
            "sm90: Triton casts and a Triton FP8 GEMM"
        )
        odd = fp8fn.Recipe(forward=((1, 96), (1, 32)), grad_input=((1, 48),) * 2, grad_weight=None)
        assert fp8fn.describe_kernels(odd, "meta") == (
            "sm90: Triton and torch casts and a Triton FP8 GEMM (forward); "
            "FP8 values multiplied in fp32 (grad_input); high precision (grad_weight)"
        )


@pytest.mark.parametrize("shape", [(5, 40), (1, 40), (40, 1), (0, 8)])
@pytest.mark.parametrize("forms", [(True, True), (False, False)], ids=["vendor", "values"])
@pytest.mark.parametrize("block", [(-1, -1), (1, -1), (1, 32)])
def test_cast_operator_tells_the_compiler_the_truth(shape, forms, block):
    x, cast = torch.randn(shape[::-1]).mT, Cast(torch.float8_e4m3fn, block, True)
    spec = CastSpec(
        OperandSpec(cast, *forms, False), OperandSpec(cast, True, forms[1], False), False
    )
    args = (x, [], [], [], spec.text, None)
    checks = ("test_schema", "test_faketensor")
    assert set(torch.library.opcheck(torch.ops.fp8fn.cast, args, test_utils=checks).values()) == {
        "SUCCESS"
    }
