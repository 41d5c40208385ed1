"""The grouped kernels in the interpreter, against the CPU's loop over groups."""

import functools

import pytest
import torch

import fp8fn
from fp8fn._layers.grouped import check
from fp8fn.kernels import targets
from tests.grouped.support import grouped_and_grads, mlp_and_grads, mlp_problem, problem, state_for
from tests.kernels.support import RUNS_FP8_KERNELS
from tests.support import assert_same

pytestmark = [*RUNS_FP8_KERNELS, pytest.mark.slow]

# Tensor cores sum with fewer bits than the interpreter does.
TOLERANCE = 1e-3 if torch.cuda.is_available() else 2e-6
SIZES = [3, 0, 131]


@pytest.fixture
def compare(device):
    """Checks that `f` gives the same by kernels as group by group."""

    def same(f, *tensors, sm=90, tolerance=TOLERANCE):
        expected = f(*tensors)
        with targets.assume(targets.nvidia(sm) if device.type == "cpu" else None):
            actual = f(*(x.to(device) for x in tensors))
        assert_same(actual, expected, tolerance)

    return same


@pytest.mark.parametrize(
    "recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise_exact", "mxfp8", "none"]
)
def test_kernels_give_what_the_loop_over_groups_gives(compare, recipe):
    x, weight, grad, sizes = problem(SIZES, k=136, n=40)
    compare(functools.partial(grouped_and_grads, recipe=recipe), x, weight, grad, sizes)


def test_a_transposed_stack_and_a_bias_go_through_either_tile(compare, candidate):
    x, weight, grad, sizes = problem([70, 2], k=24, n=72)

    def run(x, weight, bias, grad, sizes):
        layer = functools.partial(fp8fn.grouped_linear, sizes=sizes, recipe="blockwise")
        y, pullback = torch.func.vjp(lambda x, w, b: layer(x, w.mT, bias=b), x, weight, bias)
        return y, *pullback(grad)

    compare(run, x, weight.mT.contiguous(), torch.randn(2, 72), grad, sizes)


def test_each_expert_is_cast_by_its_own_state(compare):
    x, weight, grad, sizes = problem(SIZES)

    def run(x, weight, grad, sizes):
        state = state_for("delayed", 3, device=x.device)
        for one in state.values():
            one.bins[0, 120] = 1  # which saturates
        layer = functools.partial(fp8fn.grouped_linear, sizes=sizes, recipe="delayed")
        y, pullback = torch.func.vjp(lambda x, w, s: layer(x, w, state=s), x, weight, state)
        return y, *pullback(grad)

    compare(run, x, weight, grad, sizes)


def test_tokens_are_permuted_from_fp8_and_summed(compare):
    def mlp(x, gate_up, *rest):
        x, gate_up = (fp8fn.quantize(t, block=(1, 32), power_of_two=True) for t in (x, gate_up))
        return fp8fn.expert_mlp(x, gate_up, *rest)

    compare(functools.partial(mlp_and_grads, mlp), *mlp_problem(count=3))


def test_a_batch_of_matmuls_needs_no_groups(compare):
    def run(a, b):
        y, pullback = torch.func.vjp(functools.partial(fp8fn.einsum, "bmk,bkn->bmn"), a, b)
        return y, *pullback(torch.ones_like(y))

    compare(run, torch.randn(2, 70, 20), torch.randn(2, 20, 9))


def test_a_rank_without_tokens_launches_on_padding_alone(compare):
    compare(functools.partial(mlp_and_grads, fp8fn.expert_mlp), *mlp_problem(0, count=2, k=1))


def scaled_grouped_mm(a, b, scale_a, scale_b, *, offs, out_dtype, use_fast_accum, calls):
    """A stand-in that enforces what CUDA's does, and reads scales where it does."""
    assert (a.stride(-1), b.stride(-2), offs.dtype, out_dtype) == (
        1,
        1,
        torch.int32,
        torch.bfloat16,
    )
    assert all(x.is_contiguous() for x in (scale_a, scale_b))
    is_mx, ends = scale_a.dtype == torch.float8_e8m0fnu, offs.tolist()
    assert scale_a.ndim == 1 + is_mx
    assert scale_b.ndim == (2 if is_mx else b.ndim - 1)
    calls.append(is_mx)
    used = [0, 0]

    def values(side, x, scale):
        """Each group's scales follow those of the last."""
        (rows, depth), flat = x.shape, scale.flatten()[used[side] :]
        if not is_mx:
            used[side] += rows
            return x.double() * flat[:rows, None]
        r, c, tiles = torch.arange(rows)[:, None], torch.arange(depth) // 32, -(-depth // 128)
        used[side] += -(-rows // 128) * tiles * 512
        at = 512 * (r // 128 * tiles + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
        return x.double() * 2 ** (flat.view(torch.uint8)[at].double() - 127)

    parts = []
    for g, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        assert end > start
        assert (end - start) % 32 == 0
        left, right = (a[start:end], b[g]) if b.ndim == 3 else (a[:, start:end], b[start:end])
        parts.append(values(0, left, scale_a) @ values(1, right.T, scale_b).T)
    if b.ndim == 2:
        return torch.stack(parts).to(out_dtype)
    unwritten = torch.full((len(a) - ends[-1], b.shape[2]), torch.nan)
    return torch.cat([*parts, unwritten]).to(out_dtype)


@pytest.mark.skipif(torch.cuda.is_available(), reason="check_kernels runs the real GEMM")
@pytest.mark.parametrize(("sm", "recipe"), [(90, "rowwise"), (100, "mxfp8")])
def test_the_vendor_finds_each_groups_scales(compare, monkeypatch, sm, recipe):
    calls = []
    monkeypatch.setattr(
        torch, "_scaled_grouped_mm", functools.partial(scaled_grouped_mm, calls=calls)
    )
    run = functools.partial(grouped_and_grads, recipe=recipe)
    compare(run, *problem([131, 0, 126], k=160, n=32, dtype=torch.bfloat16), sm=sm, tolerance=1e-3)
    assert calls == [recipe == "mxfp8"] * 3


def test_the_check_of_a_machine_passes_on_right_kernels(device, monkeypatch):
    monkeypatch.setattr(check, "_WIDTH", 32)
    with targets.assume(targets.nvidia(89) if device.type == "cpu" else None):
        errors = dict(check.grouped_errors(fp8fn.Recipe.named("blockwise"), device))
    assert list(errors) == ["grouped matmuls", "experts"]
    assert max(errors.values()) < 2**-8


def test_a_gpu_without_grouped_kernels_says_so():
    with targets.assume(targets.nvidia(80)), pytest.warns(UserWarning, match="group by group"):
        grouped_and_grads(*problem([2, 3]), "mxfp8")
