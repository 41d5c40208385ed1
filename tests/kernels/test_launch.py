"""What the Triton kernels read and write, how they are tuned, and what they compile to."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fp8fn.kernels import targets
from fp8fn.kernels.cast import fused
from fp8fn.kernels.cast.prepare import prepare
from tests.kernels.support import bins_at, plan_for
from tests.support import FP8_RECIPES, Watch, assert_same, linear_and_grads

launch = pytest.importorskip("fp8fn.kernels.triton.launch")

READS = {"tensorwise": 2, "delayed": 1, "rowwise": 2, "blockwise": 1, "mxfp8": 1}
NO_TRAFFIC = (
    "new_empty",
    "empty_strided",
    "as_strided",
    "view",
    "transpose",
    "slice",
    "detach",
    "alias",
    "promote_types",
)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def traffic(call, size):
    """The bytes for each of `size` elements that are read and written, by Triton alone."""
    with Watch() as watch:
        call()
    for name, args in watch.calls:
        if name != "fp8fn::traced_launch" and name[6:].split(".")[0] not in NO_TRAFFIC:
            assert name == "aten::zeros", name
            assert torch.Size(args[0]).numel() < size / 100
    launches = watch.arguments("fp8fn::traced_launch")
    return [sum(t.nbytes for one in launches for t in one[i]) / size for i in (1, 2)]


@pytest.mark.parametrize("sm", [89, 90, 100])
@pytest.mark.parametrize("recipe", READS)
def test_casts_read_as_seldom_as_they_can_and_write_only_fp8(recipe, sm):
    plan, x, reads = plan_for(recipe, sm), meta(1024, 1024), READS[recipe]
    bins = meta(256, dtype=torch.float32) if recipe == "delayed" else None
    needs, keep = (plan.grad_input.a, plan.grad_weight.a), fused.residual_spec(plan.target)
    normed = fused.Normed(x, x[0], meta(1024, 1, dtype=torch.float32), True)
    gated = fused.prepare_swiglu(x, x, plan.forward.a, bins, keep)[2]
    expected = [
        (lambda: prepare(x, *needs, bins), 2 * reads, 2),
        (lambda: fused.prepare_rms_norm(normed, plan.forward.a, None, bins), 2 * reads, 1),
        (lambda: fused.prepare_swiglu(x, x, plan.forward.a, bins, keep), 4 * reads, 3),
        (lambda: fused.prepare_swiglu_t(gated, plan.grad_weight.b, bins, x), 2 * reads, 1),
        (lambda: fused.prepare_swiglu_grads(x, gated, *needs, (bins, bins)), 4 * reads, 4),
        (lambda: fused.swiglu_values(gated, x, True, x.dtype, x, plan.forward.a), 4, 6),
    ]
    for call, *least in expected:
        assert traffic(call, x.numel()) == pytest.approx(least, rel=0.04)


@pytest.mark.parametrize("sm", [89, 90, 100])
@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_no_torch_operation_rearranges_data_or_scales(recipe, sm, monkeypatch):
    monkeypatch.setattr(F, "scaled_mm", lambda a, b, *_, **__: meta(len(a), b.shape[1]))
    x, weight, g = meta(256, 384), meta(128, 384), meta(256, 128)
    with targets.assume(targets.nvidia(sm)), Watch() as watch:
        linear_and_grads(x, weight, g, recipe)
    for name, args in watch.calls:
        if any(word in name for word in ("copy", "clone", "pad", "repeat", "shift")):
            assert args[0].numel() == 1, name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_tuning_keeps_the_results_and_is_not_repeated_for_a_new_length(
    recipe, interpreter, device, monkeypatch
):
    plan, timed = plan_for(recipe, 90), []
    bins = bins_at(-3, device) if recipe == "delayed" else None

    def cast(x):
        straight, transposed, amax = prepare(x, plan.forward.a, plan.grad_weight.b, bins)
        return [t.float() for t in (*straight, *transposed, amax) if t is not None]

    def time(call, tile):
        call.start(tile)
        timed.append(call.name)
        return tile.cols

    xs = [torch.randn(tokens, 130, device=device) for tokens in (70, 33)]
    expected = [cast(x) for x in xs]
    for name, value in {"TUNED_FROM": 0, "_fastest": {}, "_time": time, "_can_time": bool}.items():
        monkeypatch.setattr(launch, name, value)
    assert_same([cast(x) for x in xs], expected)
    assert timed == ["amax", "amax", "cast", "cast"]
    assert [tile.cols for tile in launch._fastest.values()] == [64, 64]


@pytest.mark.slow
def test_each_candidate_compiles_well_for_sm90_and_each_gemm_for_every_architecture():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_kernels", "--only", r"^sm90 |^\S+ \w*gemm "],
        cwd=Path(__file__).parents[2],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    )
    builds = done.stdout.splitlines()
    assert [build for build in builds if not build.endswith(": ok")] == []
    assert (done.returncode, len(builds)) == (0, (9 * 2 + 2) + 3 * 2 * 2)
