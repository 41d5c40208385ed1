import json
import math
import re
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from typer.testing import CliRunner

import fp8fn
from fp8fn.cli import models, step
from fp8fn.cli.app import app
from tests.support import assert_same, tiny_llama

SMALL = ["--steps", "3", "--batch-size", "3", "--seq-len", "16"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder_with_short_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models, "BYTES_IN_SAMPLE", 4)


def train(*args):
    return CliRunner().invoke(app, ["train", *map(str, args)], catch_exceptions=False)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def save_model(folder, module=None, tokenizer=True):
    (module or tiny_llama(max_position_embeddings=32)).save_pretrained(folder)
    if tokenizer:
        vocabulary = {word: i for i, word in enumerate(["<eos>", "<unk>", "the", "a", "of", "is"])}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.TokenizersBackend(tokenizer_object=words, eos_token="<eos>").save_pretrained(
            folder
        )
    return folder


def test_default_model_learns_and_reports(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "fp8fn", "train", "--steps", "30", "--seq-len", "32"],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    (run,) = (tmp_path / "runs").iterdir()
    rows = metrics(run)
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert all(row["grad_norm"] > 0 and row["tokens_per_second"] > 0 for row in rows)
    assert rows[0]["loss"] == pytest.approx(math.log(256), rel=0.02)
    assert float(re.search(r"Held-out loss: (.*)", done.stdout)[1]) < 0.7 * rows[0]["loss"]
    assert re.search(
        r"21 of 22 linear layers in FP8.*Kernels: .*30/30.*Sample:\n.", done.stdout, re.S
    )


def test_remat_and_uneven_accumulation_do_not_change_the_run(tmp_path):
    def run(name, *flags):
        assert train(*SMALL, "--recipe", "none", "--out", name, *flags).exit_code == 0
        return [
            value for row in metrics(tmp_path / name) for value in (row["loss"], row["grad_norm"])
        ]

    plain, tolerance = run("plain"), 2e-2 if torch.cuda.is_available() else 1e-4  # bf16 there
    assert run("split", "--remat", "--accumulate", 2) == pytest.approx(plain, rel=tolerance)
    assert run("seeded", "--seed", 1) != plain


def test_model_from_a_folder_trains_on_json_lines_eager_and_compiled(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "the end of a day is a start"}\n' * 20)
    flags = ["--model", save_model(tmp_path / "model", tiny_llama(num_hidden_layers=1)), *SMALL]
    flags += ["--data", "data.jsonl", "--recipe", "mxfp8", "--lr", 0.05]
    assert train(*flags, "--out", "eager").exit_code == 0
    assert train(*flags, "--out", "compiled", "--compile").exit_code == 0
    eager, compiled = (
        [row["loss"] for row in metrics(tmp_path / n)] for n in ("eager", "compiled")
    )
    assert eager[2] < eager[0]
    assert compiled == pytest.approx(eager, rel=5e-3)


def test_non_finite_step_harms_neither_parameters_nor_state():
    module = tiny_llama()
    module.model.embed_tokens.weight.data[7] = math.inf
    model, optimizer = fp8fn.transform(module, "delayed"), step.make_optimizer(0.1)
    run = step.make_step(model, optimizer, accumulate=2, compile=False)
    before, _, _ = run(
        step.start(model, optimizer, torch.device("cpu")), torch.tensor([[1, 2, 3]] * 2)
    )
    after, loss, _ = run(before, torch.tensor([[4, 5, 6], [4, 7, 6]]))
    assert before.opt_state["step"] == 1
    assert loss.isnan()
    assert_same(after, before)


def test_skipped_steps_are_reported_in_valid_json(tmp_path):
    result = train(*SMALL, "--lr", 1e30, "--out", "run")
    assert re.search("Step . skipped.*Skipped . of 3 steps", result.output, re.S)
    assert "NaN" not in (tmp_path / "run/metrics.jsonl").read_text()
    rows = metrics(tmp_path / "run")
    assert (rows[0]["skipped"], rows[-1]["skipped"], rows[-1]["grad_norm"]) == (False, True, None)


def assert_refused(result, message):
    assert result.exit_code == 1
    assert re.search(f"^error: .*{message}.*$", result.stderr, re.M), result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "absent.txt"], "cannot read absent.txt: No such file"),
        (["--data", "short.txt"], "too little data: short.txt has 6 tokens"),
        (["--recipe", "int4"], "Unknown recipe 'int4'"),
        (["--model", "./absent"], "'./absent': there is no such folder"),
        (["--model", "not an id"], "cannot load the model 'not an id'"),
        (["--model", "."], "cannot load the model '.'"),
        (["--accumulate", "9"], "--batch-size is only 8"),
        (["--lr", "nan"], "--lr must be finite"),
        (["--out", "short.txt"], "cannot write to short.txt"),
        (["--out", "old"], "old already holds a run"),
    ],
)
def test_mistake_gets_one_line_that_names_it(flags, message, tmp_path):
    (tmp_path / "short.txt").write_text("short")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/metrics.jsonl").write_text("{}\n")
    assert_refused(train(*flags), message)
    assert metrics(tmp_path / "old") == [{}]
    assert not (tmp_path / "runs").exists()


def test_unfit_models_are_refused(tmp_path):
    assert_refused(train("--model", save_model(tmp_path / "short")), "takes at most 32")
    assert_refused(train("--model", save_model(tmp_path / "bare", tokenizer=False)), "tokenizer")
    assert_refused(train("--model", save_model(tmp_path / "body", tiny_llama().model)), "lm_head")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, initializer_range=0.5))
    assert_refused(train("--model", save_model(tmp_path / "bert", bert)), "sees later tokens")


def test_models_own_code_is_never_run(tmp_path):
    (folder := tmp_path / "custom").mkdir()
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert_refused(train("--model", folder), "never runs")
    assert not (tmp_path / "ran").exists()
