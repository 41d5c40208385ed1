import fcntl
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import transformers

from fp8fn import checkpoint
from fp8fn.cli import runs
from tests.cli.commands import TRAIN, assert_refused, curve, fp8fn, tiny_run, train, train_on
from tests.support import tiny_llama


@pytest.fixture
def flags(tmp_path):
    module = tiny_llama(attention_dropout=0.1, tie_word_embeddings=True)
    return [*tiny_run(tmp_path, module), "--recipe", "delayed", "--lr", 0.01]


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [1, 2])
def test_resumed_run_is_the_unbroken_one_bit_for_bit(flags, ranks, tmp_path):
    train_on(ranks, *flags, "--steps", 6, "--out", "whole")
    train_on(ranks, *flags, "--steps", 4, "--save-every", 3, "--out", "broken", "--resume")
    (runs.checkpoint_path(tmp_path / "broken", 4) / "fp8fn-checkpoint.json").unlink()  # cut short
    with (tmp_path / "broken/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    output = train_on(ranks, *flags, "--steps", 6, "--out", "broken", "--resume")
    assert "Resuming after step 3" in output
    assert curve(tmp_path / "broken") == curve(tmp_path / "whole")
    assert "Held-out loss" in train_on(ranks, *flags, "--steps", 6, "--out", "broken", "--resume")
    assert curve(tmp_path / "broken") == curve(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.ranks
def test_resumes_on_another_mesh_and_under_another_recipe(tmp_path):
    flags = [*tiny_run(tmp_path), "--lr", 0.01]
    train_on(1, *flags, "--recipe", "none", "--steps", 4, "--out", "whole")
    for steps, ranks, mesh in [(1, 2, []), (2, 3, []), (3, 2, ["--tp", 2]), (4, 1, ["--dp", 1])]:
        train_on(
            ranks, *flags, *mesh, "--recipe", "none", "--steps", steps, "--out", "run", "--resume"
        )
    assert curve(tmp_path / "run") == pytest.approx(curve(tmp_path / "whole"), rel=1e-4)
    output = train_on(1, *flags, "--recipe", "delayed", "--steps", 5, "--out", "run", "--resume")
    assert "scale state starts fresh" in output
    like = {"opt_state": checkpoint_like(tmp_path / "model")}
    saved = checkpoint.load(runs.checkpoint_path(tmp_path / "run", 5), like, partial=True)
    assert saved["opt_state"]["step"] == 5


def checkpoint_like(model):
    params = dict(transformers.AutoModelForCausalLM.from_pretrained(model).named_parameters())
    return {"step": torch.tensor(0), "mean": params, "square": params}


@pytest.mark.slow
def test_keeps_the_newest_and_passes_over_a_damaged_one(flags, tmp_path):
    flags, run = [*flags, "--out", "run", "--save-every", 2, "--keep", 2], tmp_path / "run"
    train_on(1, *flags, "--steps", 7)
    assert sorted(p.name for p in (run / "checkpoints").iterdir()) == [
        "step-00000006",
        "step-00000007",
    ]
    before = curve(run)
    assert_refused(train(*flags), "already holds a run")
    assert_refused(train(*flags, "--resume", "--seed", 1), "--seed was 0 and is now 1")

    def damage(step):
        file = next(runs.checkpoint_path(run, step).rglob("*.safetensors"))
        file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
        return file.name

    name = damage(7)
    assert re.search(f"Passing over .*{name}", train_on(1, *flags, "--steps", 7, "--resume"))
    assert len(list(run.glob("checkpoints/damaged-step-00000007-*"))) == 1
    damage(6), damage(7)
    assert_refused(train(*flags, "--resume"), "every checkpoint in run is damaged")
    assert curve(run) == before


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [1, 2])
def test_signals_and_kills_leave_a_run_that_ends_like_an_unbroken_one(flags, ranks, tmp_path):
    flags, lines = [*flags, "--dp", ranks, "--steps", 60], tmp_path / "run/metrics.jsonl"
    command = [*TRAIN, *map(str, flags), "--out", "run", "--resume", "--keep", "2"]

    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())} if ranks == 1 else {}

    def count():
        return len(lines.read_bytes().splitlines()) if lines.exists() else 0

    for number in (signal.SIGKILL, signal.SIGINT if ranks == 1 else signal.SIGTERM):
        more = ["--save-every", "1"] if number == signal.SIGKILL else []  # so mostly inside a save
        goal = count() + 3
        with subprocess.Popen(
            [*command, *more], env=os.environ | threads, stdout=subprocess.PIPE
        ) as process:
            while count() < goal and process.poll() is None:
                time.sleep(0.002)
            time.sleep(random.Random(ranks).uniform(0, 0.02))
            process.stdout.close()  # as when the output is piped to a program that Ctrl-C ends
            process.send_signal(number)
    assert process.returncode == 128 + number
    assert runs.saved_steps(tmp_path / "run")[0] == count() < 60

    flags += ["--steps", count() + 2]
    train_on(ranks, *flags, "--out", "run", "--resume")
    train_on(ranks, *flags, "--out", "whole")
    assert curve(tmp_path / "run") == curve(tmp_path / "whole")


@pytest.mark.slow
def test_export_of_the_default_model_loads_in_transformers_with_its_tokenizer():
    train_on(1, "--steps", 12, "--seq-len", 16, "--out", "run")
    text = "the value of the name é"
    for format in ("hf", "compressed-tensors", "fine-grained"):
        assert fp8fn("export", "run", format, "--format", format).exit_code == 0
        module = transformers.AutoModelForCausalLM.from_pretrained(format, use_kernels=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(format)
        tokens = tokenizer(text, return_tensors="pt").input_ids
        assert bytes(tokens[0].tolist()).decode() == tokenizer.decode(tokens[0]) == text
        assert module(tokens[:, :-2], labels=tokens[:, :-2]).loss < 4  # 5.5 before training
    assert_refused(fp8fn("export", "run", "hf"), "hf exists")
    assert_refused(fp8fn("export", "absent", "other"), "absent holds no checkpoint")


@pytest.mark.slow
def test_files_of_the_user_and_the_models_settings_are_kept(flags, tmp_path):
    transformers.GenerationConfig(eos_token_id=[0, 5]).save_pretrained(tmp_path / "model")
    train_on(1, *flags, "--out", "run")
    inside = runs.checkpoint_path(tmp_path / "run", 3) / "served"
    assert fp8fn("export", "run", inside, "--dtype", "bfloat16").exit_code == 0
    train_on(1, *flags, "--out", "run", "--resume", "--steps", 4, "--keep", 1)
    assert list(inside.parent.iterdir()) == [inside]
    served = transformers.AutoModelForCausalLM.from_pretrained(inside)
    assert (served.dtype, served.generation_config.eos_token_id) == (torch.bfloat16, [0, 5])

    config = tmp_path / "model/config.json"
    config.write_text(config.read_text().replace("silu", "relu"))
    assert_refused(train(*flags, "--out", "run", "--resume"), "hidden_act was silu and is now relu")


def test_run_of_version_1_resumes_and_exports(tmp_path):
    shutil.copytree(Path(__file__).with_name("run-version-1"), tmp_path / "run")
    flags = ["--model", "run/model", "--data", "run/data.txt", "--recipe", "delayed", "--lr", 0.1]
    flags += ["--batch-size", 2, "--seq-len", 8, "--steps", 4, "--out", "run", "--resume"]
    assert_refused(train(*flags, "--no-pack"), "--pack was True")
    train_on(1, *flags)
    expected = json.loads((tmp_path / "run/unbroken.json").read_text())
    assert curve(tmp_path / "run") == pytest.approx(expected, rel=2e-2)  # FP8, on any processor
    assert fp8fn("export", "run", "out").exit_code == 0


@pytest.mark.parametrize(("run", "data"), [("lora", "chats.jsonl"), ("whole", "notes.txt")])
def test_run_of_version_2_resumes_and_exports_in_another_place(run, data, tmp_path):
    shutil.copytree(Path(__file__).with_name("run-version-2"), tmp_path, dirs_exist_ok=True)
    train_on(1, "--resume", "--out", run, "--model", "base", "--data", data)
    expected = json.loads((tmp_path / "unbroken.json").read_text())[run]
    assert curve(tmp_path / run) == pytest.approx(expected, rel=2e-2)  # FP8, on any processor
    assert fp8fn("export", run, "out", *["--model", "base"] * (run == "lora")).exit_code == 0


def test_run_that_another_command_holds_is_refused(flags):
    Path("run").mkdir()
    with Path("run/metrics.jsonl").open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # as every release does
        assert_refused(train(*flags, "--out", "run", "--resume"), "another command is training")
    assert [path.name for path in Path("run").iterdir()] == ["metrics.jsonl"]
