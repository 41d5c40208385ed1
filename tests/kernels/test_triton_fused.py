"""RMSNorm and SwiGLU within the Triton casts, against their definitions and the oracle's cast."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fp8fn import dequantize, quantize
from fp8fn._layers.check_kernels import _values, check_kernels
from fp8fn.kernels import targets
from fp8fn.kernels.cast import fused
from fp8fn.kernels.cast.recast import recast
from fp8fn.kernels.cast.specs import Operand
from tests import oracle
from tests.kernels.gemm_rules import Gemm
from tests.kernels.support import RUNS_FP8_KERNELS, plan_for
from tests.support import Watch, error

pytestmark = RUNS_FP8_KERNELS

ROUTES = [("tensorwise", 89), ("rowwise", 90), ("blockwise", 90), ("mxfp8", 100)]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def cast_error(operand, need, values):
    how = need.cast
    return error(
        _values(operand, need), oracle.round_trip(values, how.dtype, how.block, how.power_of_two)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "sm"), ROUTES[1:])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "rounds_twice"),
    [(BF16, BF16, True), (BF16, FP32, True), (FP16, FP32, False)],
)
def test_rms_norm(recipe, sm, dtype, weight_dtype, rounds_twice, device):
    plan = plan_for(recipe, sm)
    x = torch.randn(37, 150, device=device).to(dtype)
    weight = torch.randn(150, device=device).to(weight_dtype)
    rstd = x.float().square().mean(-1, keepdim=True).rsqrt()
    unit = x.float() * rstd
    expected = weight * unit.to(dtype) if rounds_twice else (unit * weight).to(dtype)
    needs = plan.forward.a, plan.grad_weight.b
    with Watch() as watch:
        casts = fused.prepare_rms_norm(fused.Normed(x, weight, rstd, rounds_twice), *needs, None)
    assert len(watch.arguments("fp8fn::cast")) == 1
    assert (
        cast_error(casts[0], needs[0], expected) == cast_error(casts[1], needs[1], expected.T) == 0
    )


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "sm"), ROUTES)
@pytest.mark.parametrize(("dtype", "keeps_fp8"), [(BF16, True), (FP32, False)])
def test_swiglu_forward_and_backward(recipe, sm, dtype, keeps_fp8, device):
    plan = plan_for(recipe, sm)
    keep = fused.residual_spec(plan.target) if keeps_fp8 else None
    gate, up, grad = (3 * torch.randn(3, 37, 150, device=device)).to(dtype)
    needs = plan.grad_input.a, plan.grad_weight.a
    with Watch() as watch:
        hidden, _, gated = fused.prepare_swiglu(gate, up, plan.forward.a, None, keep)
        hidden_t = fused.prepare_swiglu_t(gated, plan.grad_weight.b, None, grad)
        grads = fused.prepare_swiglu_grads(grad, gated, *needs, (None, None))
    assert len(watch.arguments("fp8fn::cast")) == 3
    assert cast_error(hidden, plan.forward.a, F.silu(gate) * up) < 5e-3

    kept = [oracle.round_trip(x, oracle.E4M3, (1, 128), True) if keep else x for x in (gate, up)]
    product, pullback = torch.func.vjp(
        lambda g, u: F.silu(g) * u, *(x.double().cpu() for x in kept)
    )
    assert cast_error(hidden_t, plan.grad_weight.b, product.T) < 5e-3
    for casts, expected in zip(grads, pullback(grad.double().cpu()), strict=True):
        assert cast_error(casts[0], needs[0], expected) < 5e-3
        assert cast_error(casts[1], needs[1], expected.T) < 5e-3

    # As adapters read them.
    exact = product, *pullback(grad.double().cpu())
    for given, wanted, part in [
        (grad, True, exact),
        (grad, False, exact[1:]),
        (None, True, exact[:1]),
    ]:
        with Watch() as watch:
            written = fused.swiglu_values(gated, given, wanted, dtype, grad, plan.forward.a)
        assert len(watch.arguments("fp8fn::swiglu_values")) == 1
        for ours, expected in zip(written, part, strict=True):
            assert error(ours, expected) < (2**-8 if dtype == BF16 else 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "sm"), ROUTES)
@pytest.mark.parametrize("block", [(1, -1), (-1, -1), (1, 32), (5, 7)])
def test_fp8_is_cast_into_other_blocks_without_being_decoded_first(recipe, sm, block, device):
    need, x = plan_for(recipe, sm).grad_input.b, torch.randn(37, 150) * torch.randn(37, 1).exp()
    q = quantize(x, block=block)
    with Watch() as watch:
        cast = recast(Operand(q.data.to(device), q.scale.to(device)), block, need, transposed=True)
    assert not watch.arguments("fp8fn::decode")
    assert cast_error(cast, need, dequantize(q).T) < 1e-7  # the oracle multiplies by scales in fp64


def test_a_part_is_cast_with_the_amax_of_the_whole(device):
    need = plan_for("tensorwise", 90).forward.a
    gate, up = torch.randn(2, 5, 40, device=device)
    hidden, amax, _ = fused.prepare_swiglu(
        gate, up, need, None, None, lambda part: 3 * part.abs().amax().view(1, 1)
    )
    expected = 3 * (F.silu(gate) * up).abs().amax().item()
    assert math.isclose(amax.item(), expected, rel_tol=1e-5)
    assert math.isclose(hidden.scale.item(), expected / 448, rel_tol=1e-5)
    assert error(_values(hidden, need), F.silu(gate) * up) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "sm"), [("delayed", 90), ("blockwise", 90), ("mxfp8", 89)])
def test_each_candidate_matches_its_reference_on_values_that_are_not_finite(
    recipe, sm, device, monkeypatch
):
    monkeypatch.setattr("fp8fn._layers.check_kernels._RAGGED", (5, 131, 7))
    monkeypatch.setattr("fp8fn._layers.check_kernels._ALIGNED", (16, 48, 16))
    monkeypatch.setattr("fp8fn._layers.check_kernels._WHOLE", (128, 128, 256))
    monkeypatch.setattr("fp8fn._layers.check_kernels.check_step_kernels", lambda device: [])
    if device.type == "cpu":
        monkeypatch.setattr(targets, "_detect", lambda device: targets.nvidia(sm))
        monkeypatch.setattr(F, "scaled_mm", Gemm(sm))
    checks = check_kernels(recipe, device)
    assert len(checks) == 14 + (recipe != "delayed") + 3 * (device.type == "cuda")
    assert [check for check in checks if not check.ok] == []


@pytest.mark.slow
def test_fused_casts_trace_for_any_token_count(device):
    plan = plan_for("mxfp8", 100)
    keep, needs = fused.residual_spec(plan.target), (plan.grad_input.a, plan.grad_weight.a)
    gate, up = torch.randn(2, 9, 40, device=device)

    def step(gate, up):
        hidden, _, gated = fused.prepare_swiglu(gate, up, plan.forward.a, None, keep)
        of_gate, of_up = fused.prepare_swiglu_grads(up, gated, *needs, (None, None))
        return [*hidden[:2], *of_gate[1][:2], *of_up[0][:2]]

    traced = make_fx(step, tracing_mode="symbolic")(gate, up)
    gate, up = torch.randn(2, 130, 40, device=device)
    for ours, eager in zip(traced(gate, up), step(gate, up), strict=True):
        assert torch.equal(ours.view(torch.uint8), eager.view(torch.uint8))
