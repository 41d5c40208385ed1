import copy
import functools
import json
import math
import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
import transformers

from benchmarks.tiny_models import build
from fp8fn import optim, parallel
from fp8fn.cli import step
from fp8fn.cli.batches import IGNORED, Batch
from tests.cli.commands import (
    SMALL,
    TRAIN,
    assert_refused,
    curve,
    metrics,
    save_model,
    tiny_run,
    train,
    train_on,
)
from tests.parallel.models import language_model
from tests.support import assert_same, tiny_llama

TOLERANCE = 2e-2 if torch.cuda.is_available() else 1e-4  # activations are bf16 there


@pytest.mark.slow
def test_default_model_learns_and_reports(tmp_path):
    done = subprocess.run(
        [*TRAIN, "--steps", "30", "--seq-len", "32"],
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


@pytest.mark.slow
@pytest.mark.ranks
def test_default_model_trains_on_its_own_ranks_at_an_odd_length(tmp_path):
    flags = ["--steps", "3", "--seq-len", "17", "--recipe", "none", "--out"]
    train_on(1, *flags, "single")
    train_on(1, *flags, "own", "--tp", "2")  # starting a rank takes seconds
    train_on(4, *flags, "joined", "--dp", "2", "--tp", "2")
    for name in ("own", "joined"):
        assert curve(tmp_path / name) == pytest.approx(curve(tmp_path / "single"), rel=TOLERANCE)


@pytest.mark.slow
@pytest.mark.ranks
def test_mesh_remat_and_uneven_accumulation_do_not_change_the_run(tmp_path):
    flags = [*tiny_run(tmp_path, language_model("qwen3", (4, 2))), "--recipe", "none"]
    flags += ["--batch-size", 5, "--seq-len", 13]

    def run(ranks, *more):
        out = tmp_path / "_".join(map(str, ["run", *more]))
        output = train_on(ranks, *flags, *more, "--out", out)
        return [*curve(out), float(re.search("Held-out loss: (.*)", output)[1])]

    expected = pytest.approx(run(1), rel=TOLERANCE)
    assert run(1, "--remat", "--accumulate", 2) == expected
    assert run(2, "--accumulate", 2) == expected  # --dp takes the job's ranks
    assert run(3, "--cp", 3) == expected
    assert run(4, "--tp", 2, "--cp", 2, "--remat") == expected
    assert run(1, "--seed", 1) != expected


@pytest.mark.slow
@pytest.mark.ranks
def test_a_model_that_numbers_its_own_positions_trains_on_cp(tmp_path):
    module = language_model("opt", (2, 2), layers=1, ffn_dim=8, dropout=0.0, enable_bias=False)
    flags = [*tiny_run(tmp_path, module), "--recipe", "none"]
    train_on(1, *flags, "--out", "single")
    train_on(2, *flags, "--cp", 2, "--out", "ring")
    assert curve(tmp_path / "ring") == pytest.approx(curve(tmp_path / "single"), rel=TOLERANCE)


def test_packed_records_have_the_loss_of_each_on_its_own():
    module, documents = tiny_llama(), [[1, 2, 3], [4, 5, 6, 7, 8], [9, 10]]
    rows = ([*x] for x in documents), ([*x[1:], IGNORED] for x in documents)
    tokens, labels = (torch.tensor([[n for x in row for n in x]]) for row in rows)
    batch = Batch(tokens, labels, torch.cat([torch.arange(len(x)) for x in documents])[None])
    model = parallel.parallelize(module, parallel.make_mesh(dp=1), "none")
    alone = [
        F.cross_entropy(module(x[None, :-1]).logits[0], x[1:], reduction="none")
        for x in map(torch.tensor, documents)
    ]
    loss, _ = step.make_loss(model)(*model.init(), {}, step.my_share(model, batch))
    assert_same(loss, torch.cat(alone).mean(), TOLERANCE)


@pytest.mark.slow
def test_model_from_a_folder_trains_eager_and_compiled(tmp_path, monkeypatch):
    # Inductor would take minutes here, and gets a whole step in test_compile.py.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    flags = [
        *tiny_run(tmp_path, tiny_llama(num_hidden_layers=1)),
        "--recipe",
        "mxfp8",
        "--lr",
        0.05,
    ]
    train_on(1, *flags, "--out", "eager")
    train_on(1, *flags, "--out", "compiled", "--compile")
    eager, compiled = (
        [row["loss"] for row in metrics(tmp_path / n)] for n in ("eager", "compiled")
    )
    assert eager[2] < eager[0]
    assert compiled == pytest.approx(eager, rel=5e-3)


@pytest.mark.slow
def test_weights_that_only_transformers_can_read_still_load(tmp_path):
    flags = tiny_run(tmp_path, module := tiny_llama())
    train_on(1, *flags, "--out", "plain")
    (tmp_path / "model/model.safetensors").unlink()
    torch.save(module.state_dict(), tmp_path / "model/pytorch_model.bin")
    train_on(1, *flags, "--out", "pickled")
    assert curve(tmp_path / "pickled") == curve(tmp_path / "plain")


def test_non_finite_step_harms_neither_parameters_nor_state():
    module, optimizer = tiny_llama(), optim.adamw(0.01)
    module.model.embed_tokens.weight.data[7] = math.inf
    model = parallel.parallelize(module, parallel.make_mesh(dp=1), "delayed")
    run, (params, state) = step.Step(model, optimizer, accumulate=2), model.init()
    good, bad = torch.tensor([[1, 2, 3]] * 2), torch.tensor([[4, 5, 6], [4, 7, 6]])
    now, _ = run(step.Training(params, state, optimizer.init(params)), Batch(good, good))
    before = copy.deepcopy(now[:3])
    after, figures = run(now, Batch(bad, bad))
    assert now.updates == after.updates == 1
    assert figures["loss"].isnan()
    assert_same(after[:3], before)


@pytest.mark.slow
def test_skipped_steps_are_reported_in_valid_json(tmp_path):
    result = train(*SMALL, "--lr", 1e30, "--out", "run")
    assert re.search("Step . skipped.*Skipped . of 3 steps", result.output, re.S)
    assert "NaN" not in (tmp_path / "run/metrics.jsonl").read_text()
    rows = metrics(tmp_path / "run")
    assert (rows[0]["skipped"], rows[-1]["skipped"], rows[-1]["grad_norm"]) == (False, True, None)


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
        (["--dp", "9"], "into 9 parts, but --batch-size is only 8"),
        (["--tp", "3"], "tp=3 would cut .* 4 query heads and 2 key-value heads"),
        (["--resume"], "--resume needs --out"),
        (["--lr", "nan"], "--lr must be finite"),
        (["--batch-size", "9" * 20], "--batch-size is 9{20}, but must be below"),
        (["--steps", "2", "--epochs", "1"], "Give one"),
        (["--epochs", "0"], "--epochs must be finite and positive"),
        (["--warmup", "2.5"], "a number of steps or a share"),
        (["--schedule", "cosine", "--warmup", "151"], "no room in 150 steps"),
        (["--lora-alpha", "2"], "need --lora"),
        (["--lora", "2"], "--model"),
        (["--fp8-ring"], "needs --cp"),
        (["--overlap"], "needs --tp"),
        (["--skip", "*.attention"], "matches no linear layer"),
        (["--out", "short.txt"], "cannot write to short.txt"),
        (["--out", "old"], "old is not a run's folder"),
        (["--out", "old", "--resume"], "old is not a run's folder"),
        (["--out", "long" * 99], "too long"),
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


@pytest.mark.slow
@pytest.mark.ranks
def test_a_head_that_stays_whole_on_tp_gives_one_process_sample(tmp_path):
    flags = [*tiny_run(tmp_path, build("bart")), "--recipe", "none", "--no-pack"]
    alone, sharded = (train_on(n, *flags, "--tp", n, "--out", f"tp{n}") for n in (1, 2))
    assert sharded.partition("Training loss")[2] == alone.partition("Training loss")[2] != ""
