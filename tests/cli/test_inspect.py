import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import fp8fn
from tests.cli import commands
from tests.cli.commands import assert_refused, tiny_run
from tests.experts import tiny_moe
from tests.support import tiny_llama


def saved_records():
    return list(map(json.loads, Path("runs/inspect/records.jsonl").read_text().splitlines()))


def run(*args):
    return commands.fp8fn("inspect", *args)


@pytest.mark.slow
def test_it_prints_the_report_and_saves_the_plots(tmp_path):
    flags = [*tiny_run(tmp_path)[:4], "--seq-len", 16, "--batch-size", 2]
    result = run(*flags, "--recipe", "delayed", "--compare", "delayed")
    assert result.exit_code == 0, result.output
    out, records = Path("runs/inspect"), saved_records()
    assert len(records) == 14 * 3
    lines = [line for line in result.output.splitlines() if " delayed " in line]
    assert [line.split()[-2] for line in lines] == [f"{r['snr']:.1f}" for r in records]
    suggestion = json.loads(result.output.partition("Suggestion:")[2].partition("Saved")[0])
    assert fp8fn.transform(tiny_llama(), suggestion).recipe.delayed
    assert [file.read_bytes()[:4] for file in out.glob("*.png")] == [b"\x89PNG"] * 5


@pytest.fixture
def no_pictures(monkeypatch):
    """Rendering them takes most of the time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_weights_that_only_transformers_reads_give_the_same_report(tmp_path):
    module = tiny_llama(num_hidden_layers=1)
    flags = [*tiny_run(tmp_path, module)[:4], "--seq-len", 16, "--batch-size", 2]
    first = run(*flags)
    (tmp_path / "model/model.safetensors").unlink()
    torch.save(module.state_dict(), tmp_path / "model/pytorch_model.bin")
    assert "Suggestion" in first.output
    assert run(*flags).stdout == first.stdout


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.slow
def test_a_run_is_seen_as_its_next_step_would_see_it():
    shutil.copytree(Path(__file__).with_name("run-version-1"), "run")
    Path("run/checkpoints/step-00000003").mkdir()  # a save that was cut short
    result = run("--model", "run", "--data", "run/data.txt")
    assert "run after step 2" in result.output
    assert "not the text" not in result.output
    unbroken = json.loads(Path("run/unbroken.json").read_text())  # step, loss, norm, step, ...
    loss = float(re.search(r"Loss: (\S+)\. ", result.output)[1])
    assert loss == pytest.approx(unbroken[7], rel=2e-2)  # FP8, on any processor

    names = {r["layer"] for r in saved_records()}
    like = {"state": {name: fp8fn.init_linear_state() for name in names}}
    state = fp8fn.checkpoint.load("run/checkpoints/step-00000002", like, partial=True)["state"]
    own = {(r["layer"], r["tensor"]): r for r in saved_records() if r["active"]}
    assert {r["recipe"] for r in own.values()} == {"delayed"}
    for (layer, tensor), record in own.items():
        assert record["scale"] == 2.0 ** (int(state[layer][tensor].bins.nonzero().max()) - 127)

    Path("other.txt").write_text(Path("run/data.txt").read_text() * 2)
    assert (
        "not the text" in run("--model", "run", "--data", "other.txt", "--recipe", "mxfp8").output
    )
    assert saved_records()[0]["recipe"] == "mxfp8"
    shutil.rmtree("run/checkpoints/step-00000002")
    assert_refused(run("--model", "run"), "no save has finished")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--compare", "fine"], "Unknown recipe"),
        (["--data", "nothing.txt"], "cannot read"),
        (["--out", "file"], "--out must be a folder, but file is a file"),
        (["--out", "file/plots"], "--out must be a folder, but file is a file"),
    ],
)
def test_mistakes_are_named(flags, message):
    Path("file").touch()
    assert_refused(run(*flags), message)


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_it_measures_experts_with_their_delayed_state(tmp_path):
    flags = tiny_run(tmp_path, tiny_moe("gpt_oss", num_hidden_layers=1))[:4]
    result = run(*flags, "--seq-len", 16, "--batch-size", 2, "--recipe", "delayed")
    assert result.exit_code == 0, result.output
    assert "worst expert" in result.output
    assert "scales.png" in result.output
    layers = {r["layer"] for r in saved_records() if r.get("expert") in range(4)}
    assert layers == {f"model.layers.0.mlp.experts.{part}" for part in ("gate_up", "down")}
