"""Schedules, validation, logs, and where options come from."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fp8fn import costs, parallel
from fp8fn.cli import models, usage
from fp8fn.cli.batches import Batch
from fp8fn.cli.job import Job
from fp8fn.cli.options import Options
from tests.cli.commands import (
    assert_refused,
    curve,
    fp8fn,
    metrics,
    save_model,
    tiny_run,
    train,
    train_on,
)
from tests.support import assert_same, tiny_llama


@pytest.fixture
def flags(tmp_path):
    """Without --steps."""
    flags = tiny_run(tmp_path, tiny_llama(num_hidden_layers=1))
    return [*flags[:4], *flags[6:], "--recipe", "none"]


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        ("constant", None, [0.1, 0.2, 0.3, 0.4, 0.5]),
        ("constant", 0, [1] * 5),
        ("linear", 0.4, [0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", 2, [0.5, 1, *((1 + math.cos(math.pi * n / 4)) / 2 for n in (1, 2, 3))]),
        ("wsd", None, [0.5, 1, 1, 1, 0.5]),
    ],
)
def test_rate_of_each_step(schedule, warmup, expected, flags):
    sizes = {"steps": 5, "batch_size": 2, "seq_len": 8, "lr": 1.0}
    job = Job(
        Options(model="model", data=["data.jsonl"], **sizes, schedule=schedule, warmup=warmup)
    )
    assert job.rate(torch.arange(5)).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_schedule_and_decay_reach_the_weights(flags, tmp_path):
    """No gradient reaches the embedding of a token that is not in the data."""
    more = ["--lr", 0.1, "--schedule", "linear", "--warmup", 1, "--weight-decay", 2, "--steps", 4]
    train_on(1, *flags, *more, "--out", "run")
    rates = [0.1, 0.075, 0.05, 0.025]
    assert [row["lr"] for row in metrics(tmp_path / "run")] == pytest.approx(rates)
    assert fp8fn("export", "run", "out").exit_code == 0
    before, after = (
        load_file(f"{name}/model.safetensors")["model.embed_tokens.weight"][-1]
        for name in ("model", "out")
    )
    assert_same(after, before * math.prod(1 - 2 * rate for rate in rates), 1e-6)


@pytest.mark.slow
def test_validation_is_the_plain_modules_loss_and_changes_no_step(flags, tmp_path):
    rows = [[2, 3, 4, 5, 2], [5, 4, 3], [3, 3, 2, 4]]
    records = [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in rows]
    Path("eval.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    flags += ["--eval-data", "eval.jsonl", "--steps", 3, "--lr", 0.1]
    output = train_on(1, *flags, "--eval-every", 2, "--tensorboard", "--out", "run")
    train_on(1, *flags, "--out", "rare")
    assert curve(tmp_path / "run") == curve(tmp_path / "rare")

    def plain_loss(folder):
        module = transformers.AutoModelForCausalLM.from_pretrained(folder)
        logits = torch.cat([module(torch.tensor([row])).logits[0, 1:-1] for row in rows])
        return F.cross_entropy(logits, torch.tensor([n for row in rows for n in row[2:]])).item()

    assert fp8fn("export", "run", "out").exit_code == 0
    lines = metrics(tmp_path / "run")
    assert ["eval_loss" in line for line in lines] == [False, True, True]
    assert lines[-1]["eval_loss"] == pytest.approx(plain_loss("out"), rel=1e-4)
    assert f"Held-out loss: {lines[-1]['eval_loss']:.4f}" in output
    assert re.search(r"Step 3/3: loss .*, [\d,]+ tokens/s, peak memory [\d.]+ [MG]iB", output)

    board = EventAccumulator("run/tensorboard").Reload()
    assert [x.value for x in board.Scalars("loss")] == [line["loss"] for line in lines]
    assert [x.step for x in board.Scalars("eval_loss")] == [0, 2, 3]
    assert board.Scalars("eval_loss")[0].value == pytest.approx(plain_loss("model"), rel=1e-4)


@pytest.mark.slow
def test_files_give_the_run_of_the_flags_and_flags_override_them(flags, tmp_path):
    train_on(1, *flags, "--epochs", 0.5, "--lr", 1e-2, "--remat", "--out", "flags")
    Path("a.toml").write_bytes(
        '# Grüße\r\nmodel = "model"\r\ndata = ["data.jsonl"]\r\nrecipe = "none"\r\nlr = 1e-2\r\n'
        'batch-size = 3\r\nseq_len = 16\r\nepochs = 0.5\r\nremat = true\r\nout = "toml"'.encode(
            "utf-8-sig"
        )
    )
    Path("b.yml").write_text(
        "model: model\ndata: data.jsonl\nrecipe: none\nlr: 1e-2\nbatch_size: 3\nseq-len: 8\n"
        "steps: 99\nkeep:\nout: elsewhere"
    )
    assert "recomputed in backward" in train_on(1, "--config", "a.toml")
    train_on(1, "--config", "b.yml", "--seq-len", 16, "--epochs", 0.5, "--out", "yaml")
    assert curve(tmp_path / "toml") == curve(tmp_path / "yaml") == curve(tmp_path / "flags")
    assert len(metrics(tmp_path / "toml")) == 4  # 356 tokens are 7 batches of 3 x 16


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "learning_rate = 1", "no option 'learning_rate'"),
        ("a.toml", "steps = 1.5", "steps: .*valid integer"),
        ("a.toml", "steps = [1]", "steps must be one value"),
        ("a.toml", "seq-len = 8\nseq_len = 9", "twice"),
        ("a.toml", "steps =", "cannot read a.toml"),
        ("a.yaml", "steps: 0", "steps: .*1"),
        ("a.yaml", "dp: " + "9" * 20, "must be below"),
        ("a.yaml", "schedule: step", "not one of"),
        ("a.yaml", "data: a.txt\ndata: b.txt", "twice"),
        ("a.yaml", "- steps", "must map"),
        ("a.yaml", "skip: *.mlp", "cannot read a.yaml"),
        ("a.ini", "", "must end in"),
    ],
)
def test_mistake_in_a_file_is_named(name, text, message):
    Path(name).write_text(text)
    assert_refused(train("--config", name), message)


@pytest.mark.slow
def test_resume_needs_only_the_folder_from_anywhere(flags, tmp_path, monkeypatch):
    flags[1], flags[3] = "model", "data.jsonl"
    flags += ["--recipe", "delayed", "--skip", "*.mlp", "--schedule", "cosine", "--steps", 4]
    flags += ["--lr", 0.01, "--seed", 3, "--save-every", 2]
    assert "4 of 8 linear layers in FP8" in train_on(1, *flags, "--out", "run")
    expected = curve(tmp_path / "run")
    shutil.rmtree("run/checkpoints/step-00000004")
    shutil.rmtree("model")
    monkeypatch.chdir("run")
    assert "Resuming after step 2" in train_on(1, "--resume", "--out", ".")
    assert curve(tmp_path / "run") == expected
    output = train_on(1, "--resume", "--out", ".", "--steps", 5, "--skip", "*.self_attn")
    assert re.search("--skip was.*number of steps was 4 and is now 5.*starts fresh", output, re.S)


def test_share_of_the_peak_holds_each_matmul_against_its_own_format(tmp_path, monkeypatch):
    source = models.pretrained(str(save_model(tmp_path / "model")))
    config, gpu = source.config, costs.GPU.named("h100")
    model = parallel.parallelize(source.module, parallel.make_mesh(dp=1), skip=source.head)
    meter = usage.Usage(source, model)
    monkeypatch.setattr(meter, "_at_peak", usage._seconds_at_peak(source, model, gpu))
    in_fp8 = sum(x.numel() for name, x in source.module.named_parameters() if "_proj" in name)
    head, tokens = config.vocab_size * config.hidden_size, torch.zeros(2, 4)
    keys = 2 * (1 + 2 + 1 + 2)
    attention = 3 * 2 * 2 * keys * config.hidden_size * config.num_hidden_layers
    seconds = 8 * 6 * in_fp8 / gpu.fp8_flops + (8 * 6 * head + attention) / gpu.bf16_flops
    batch = Batch(tokens, tokens, torch.tensor([[0, 1, 0, 1]] * 2))
    assert meter.of_step(batch, 2 * seconds)["mfu"] == pytest.approx(0.5)
