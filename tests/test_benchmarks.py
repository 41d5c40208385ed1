"""The scripts in benchmarks/ that compare recipes, at tiny sizes."""

import dataclasses
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch

from fp8fn.cli.data import corpus

ROOT = Path(__file__).parents[1]
FP8_RECIPES = ["tensorwise", "delayed", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def convergence(script, monkeypatch):
    text = corpus.builtin_text()[:4000]
    monkeypatch.setattr(corpus, "builtin_text", lambda: text)
    return script("convergence")


@pytest.fixture
def tiny(convergence):
    sizes = {"steps": 4, "batch_size": 2, "seq_len": 16, "held_out": 4, "evaluations": 2}
    return dataclasses.replace(convergence.PRETRAIN, warmup=1, **sizes)


@pytest.mark.parametrize("count", [3, 40])
def test_held_out_text_is_the_end_and_is_never_trained_on(convergence, tiny, count, monkeypatch):
    text = "".join(f"{n:16}" for n in range(100))  # each sequence holds its own number
    monkeypatch.setattr(corpus, "builtin_text", lambda: text)
    trainer = convergence.Trainer(dataclasses.replace(tiny, held_out=count))
    batches, held_out = trainer.data(seed=0)
    assert [int(bytes(row)) for row in held_out.tokens.tolist()] == list(range(100 - count, 100))
    assert torch.equal(held_out.labels[:, :-1], held_out.tokens[:, 1:])
    trained = [int(bytes(row)) for step in range(100) for row in batches[step].tokens.tolist()]
    assert max(trained) < 100 - count


@pytest.mark.slow
def test_runs_are_paired_saved_and_not_repeated(script, convergence, tiny, tmp_path, capsys):
    path, report = tmp_path / "results.jsonl", script("convergence_report")
    convergence.run_missing(path, tiny, ["none"], [0, 1])
    capsys.readouterr()
    convergence.run_missing(path, tiny, ["none", "delayed"], [0])
    assert set(re.findall(r"^(\w+), seed", capsys.readouterr().out, re.M)) == {"delayed"}
    assert not convergence.finished(path, dataclasses.replace(tiny, steps=5))

    results = convergence.finished(path, tiny)
    base, other_seed, in_fp8 = results["none", 0], results["none", 1], results["delayed", 0]
    assert base["curve"][0]["held_out"] > base["curve"][1]["held_out"] == base["own"]
    assert 0 < abs(in_fp8["own"] - base["own"]) < abs(other_seed["own"] - base["own"])
    assert in_fp8["own"] != in_fp8["curve"][-1]["held_out"]
    assert f"{100 * (in_fp8['own'] / base['own'] - 1):+.2f}%" in report.table(results)
    drawn = report.picture(results).axes[0].lines
    assert list(drawn[1].get_ydata()) == [point["held_out"] for point in in_fp8["curve"]]


def test_manual_shows_the_recorded_results(script, convergence):
    report, page = script("convergence_report"), (ROOT / "docs/convergence.md").read_text()
    longer = dataclasses.replace(convergence.PRETRAIN, steps=3200)
    for task in (convergence.PRETRAIN, longer, convergence.FINETUNE, convergence.CHAT):
        results = convergence.finished(ROOT / "benchmarks/convergence.jsonl", task)
        assert results
        assert report.table(results, spread_counts=task.model is None) in page
        assert task.model is None or report.cosines(results) in page


def test_manual_shows_the_recorded_runs_of_experts(script):
    experts = script("experts_convergence")
    runs = experts.read(ROOT / "benchmarks/experts_convergence.jsonl")
    assert {run["steps"] for run in runs} == {experts.STEPS}
    assert experts.table(runs) in (ROOT / "docs/convergence.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("linear", "--shapes 64x32x160 --modes eager"), ("step", "--width 64 --sequences 1 --eager")],
)
def test_timings_cover_every_recipe_and_agree_with_torchao(
    script, name, arguments, monkeypatch, capsys
):
    monkeypatch.setattr(script("contest"), "WARM_UP", 0)
    monkeypatch.setattr(sys, "argv", [name, "--rounds", "1", *arguments.split()])
    script(name).main()  # it asserts that the contenders compute the same
    rows = re.findall(r"\| (\w+) \| [\w ]+(?: \| [\d.]+){5} \|", capsys.readouterr().out)
    assert rows == FP8_RECIPES
