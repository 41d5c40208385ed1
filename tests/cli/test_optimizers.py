"""--optimizer, and the dither of a new run."""

import pytest
import torch
from safetensors.torch import load_file

from fp8fn.optim import _presets
from tests.checkpoint.models import tiny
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


def test_run_whose_routers_have_muons_state_resumes_bit_for_bit(tmp_path, monkeypatch):
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 2}
    module = tiny("qwen2_moe", num_key_value_heads=1, num_experts_per_tok=1, **sizes)
    flags = [*tiny_run(tmp_path, module), "--recipe", "none", "--optimizer", "muon"]
    with monkeypatch.context() as earlier:  # which gave Muon every linear layer
        earlier.setattr(_presets, "routers_of", lambda *_: [])
        train_on(1, *flags, "--steps", 3, "--out", "whole")
        train_on(1, *flags, "--steps", 1, "--out", "run")
    for steps in (2, 3):
        train_on(1, *flags, "--steps", steps, "--out", "run", "--resume")
    assert curve(tmp_path / "run") == curve(tmp_path / "whole")
