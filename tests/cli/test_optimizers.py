"""--optimizer, and the dither of a new run."""

import pytest
import torch
from safetensors.torch import load_file

from tests.cli.commands import assert_refused, curve, fp8fn, metrics, tiny_run, train, train_on
from tests.support import assert_same, tiny_llama

pytestmark = pytest.mark.slow

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize("optimizer", ["compact", "muon"])
def test_run_learns_resumes_bit_for_bit_and_exports(optimizer, tmp_path):
    flags = [*tiny_run(tmp_path), "--lr", 0.03, "--optimizer", optimizer, "--accumulate", 2]
    train_on(1, *flags, "--steps", 8, "--out", "whole")
    assert metrics(tmp_path / "whole")[-1]["loss"] < 0.8 * metrics(tmp_path / "whole")[0]["loss"]
    train_on(1, *flags, "--out", "run")
    refused = train(*flags, "--optimizer", "adamw", "--out", "run", "--resume")
    assert_refused(refused, f"--optimizer was {optimizer} and is now adamw")
    train_on(1, *flags, "--steps", 8, "--out", "run", "--resume")
    assert curve(tmp_path / "run") == curve(tmp_path / "whole")
    assert fp8fn("export", "run", "out").exit_code == 0
    weight = load_file(tmp_path / "out/model.safetensors")[UP]
    assert torch.equal(weight, weight.bfloat16().float()) == (optimizer == "compact")


@pytest.mark.ranks
@pytest.mark.parametrize("optimizer", ["compact", "muon"])
def test_run_moves_between_meshes(optimizer, tmp_path):
    flags = [*tiny_run(tmp_path), "--lr", 0.01, "--recipe", "none", "--optimizer", optimizer]
    train_on(1, *flags, "--steps", 4, "--out", "whole")
    for steps, ranks, mesh in [(1, 2, []), (3, 2, ["--tp", 2]), (4, 1, ["--dp", 1])]:
        train_on(ranks, *flags, *mesh, "--steps", steps, "--out", "run", "--resume")
    assert curve(tmp_path / "run") == pytest.approx(curve(tmp_path / "whole"), rel=5e-3)  # bf16


@pytest.mark.parametrize("recipe", ["rowwise", "none"])
def test_new_run_in_fp8_dithers_weights_from_bf16(recipe, tmp_path):
    module = tiny_llama().bfloat16()
    train_on(1, *tiny_run(tmp_path, module), "--recipe", recipe, "--lr", 0, "--out", "run")
    assert fp8fn("export", "run", "out").exit_code == 0
    weights = load_file(tmp_path / "out/model.safetensors")
    assert_same({name: x.bfloat16() for name, x in weights.items()}, dict(module.state_dict()))
    assert torch.equal(weights[UP], module.state_dict()[UP].float()) == (recipe == "none")
