"""`fp8fn doctor`, and the checks behind it, with sound kernels and with broken ones."""

import math

import pytest
import torch
from typer.testing import CliRunner

import fp8fn
from fp8fn.cli.app import app
from fp8fn.cli.flags import RECIPES
from fp8fn.kernels import ops
from fp8fn.kernels.cast import emulation, fused
from tests.support import EXACT_RECIPES, FP8_RECIPES


def run(*args):
    return CliRunner().invoke(app, ["doctor", "--device", "cpu", *args], catch_exceptions=False)


def wrong(recipe):
    return {
        check.kernel: check.error for check in fp8fn.check_kernels(recipe, "cpu") if not check.ok
    }


def test_sound_machine_shows_every_recipe_and_passes():
    result = run()
    assert result.exit_code == 0, result.output
    assert f"torch {torch.__version__}" in result.output
    assert sorted(RECIPES) == sorted(FP8_RECIPES + EXACT_RECIPES)
    for recipe in RECIPES:
        assert f"{recipe}\n  {fp8fn.describe_kernels(recipe, 'cpu')}\n" in result.output
    assert result.output.count("kernels match their references") == len(RECIPES)


def test_cast_that_truncates_is_caught(monkeypatch):
    monkeypatch.setattr(emulation, "_round_", lambda values, dtype: values.trunc_())
    result = run("--recipe", "rowwise", "--recipe", "none")
    assert result.exit_code == 1
    assert "MISMATCH in weight cast" in result.output
    assert result.stderr == "error: do not train with rowwise on cpu.\n"
    assert run("--recipe", "rowwise", "--no-check").exit_code == 0


def test_matmul_that_drops_a_ragged_edge_is_caught(monkeypatch):
    def broken(a, b, *rest):
        out = matmul(a, b, *rest)
        out[len(out) // 16 * 16 :] = 0
        return out

    matmul = ops.matmul
    monkeypatch.setattr(ops, "matmul", broken)
    assert list(wrong("mxfp8")) == ["forward matmul", "grad_input matmul", "grad_weight matmul"]


def test_fused_kernel_that_hides_an_overflow_is_caught(monkeypatch):
    sound = fused.prepare_swiglu
    monkeypatch.setattr(fused, "prepare_swiglu", lambda x, *rest: sound(x.nan_to_num(0, 0), *rest))
    assert wrong("delayed") == {"SwiGLU": math.inf, "SwiGLU's kept inputs": math.inf}


def test_kernel_that_raises_is_reported_and_the_rest_still_run(monkeypatch):
    def refuse(*args):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(ops, "observe", refuse)
    result = run("--recipe", "delayed", "--recipe", "tensorwise")
    assert result.exit_code == 1
    assert "FAILED to run: RuntimeError: no kernel image" in result.output
    assert "14 of 14 kernels match" in result.output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--recipe", "fp4"], "Unknown recipe 'fp4'"),
        (["--device", "cuda:99"], "this machine has cpu"),
    ],
)
def test_mistakes_are_named(args, message):
    result = run(*args)
    assert result.exit_code == 1
    assert message in result.stderr


def test_checks_take_any_recipe_and_leave_the_random_state_alone():
    odd = fp8fn.Recipe(forward=None, grad_input=((3, 50), None), grad_dtype=torch.float8_e5m2fnuz)
    before = torch.get_rng_state()
    checks = fp8fn.check_kernels(odd, "cpu")
    assert torch.equal(torch.get_rng_state(), before)
    assert "grad_input matmul" in [check.kernel for check in checks]
    assert all(check.ok for check in checks)
    assert fp8fn.check_kernels("none", "cpu") == []
    with pytest.raises(ValueError, match="meta tensors have no values"):
        fp8fn.check_kernels("rowwise", "meta")
