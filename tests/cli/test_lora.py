"""--lora, and training on chats."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from fp8fn import checkpoint
from fp8fn.cli import runs
from tests.checkpoint.models import tiny
from tests.cli.commands import assert_refused, curve, fp8fn, metrics, save_model, train, train_on
from tests.parallel.models import language_model
from tests.support import tiny_llama

pytestmark = pytest.mark.slow

# In the words of `save_model`'s tokenizer: "the" opens the user's turn, and "a" the assistant's.
TEMPLATE = (
    "{% for m in messages %}{{ 'the' if m.role == 'user' else 'a' }} {{ m.content }} <eos> "
    "{% endfor %}{% if add_generation_prompt %}a {% endif %}"
)
ANSWERS = {"of": "is is of", "is": "of the", "of of is": "is a", "is of": "of of"}


def chat(question):
    turns = (("user", question), ("assistant", ANSWERS[question]))
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture
def flags(tmp_path):
    save_model(tmp_path / "model", language_model("llama", (4, 2)))
    (tmp_path / "model/chat_template.jinja").write_text(TEMPLATE)
    lines = (json.dumps({"messages": chat(question)}) + "\n" for question in ANSWERS)
    Path("chats.jsonl").write_text("".join(lines))
    data = ["--data", "chats.jsonl", "--eval-data", "chats.jsonl"]
    return ["--model", "model", *data, "--batch-size", 2, "--seq-len", 21, "--lora", 3]


def plain_loss(module):
    tokenizer, logits, labels = transformers.AutoTokenizer.from_pretrained("model"), [], []
    for question, answer in ANSWERS.items():
        tokens = tokenizer(f"the {question} <eos> a {answer} <eos>", return_tensors="pt").input_ids
        counted = len(answer.split()) + 1
        logits.append(module(tokens, use_cache=False).logits[0, -counted - 1 : -1])
        labels.append(tokens[0, -counted:])
    return F.cross_entropy(torch.cat(logits), torch.cat(labels)).item()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_first_loss_is_the_plain_modules_and_exports_have_the_last(flags):
    train_on(1, *flags, "--recipe", "none", "--steps", 3, "--lr", 0.05, "--out", "run")
    first, *_, last = metrics(Path("run"))
    assert first["loss"] == pytest.approx(plain_loss(load("model")), rel=1e-4)
    assert last["eval_loss"] < first["loss"]
    for format in ("hf", "adapter"):
        assert fp8fn("export", "run", format, "--format", format).exit_code == 0
    for module in (load("hf"), peft.PeftModel.from_pretrained(load("model"), "adapter")):
        assert plain_loss(module) == pytest.approx(last["eval_loss"], rel=1e-4)


def test_adapters_over_an_fp8_base_teach_an_answer(flags):
    flags += ["--lora", 8, "--lr", 0.02, "--schedule", "cosine", "--epochs", 40]
    output = train_on(1, *flags, "--out", "run")
    assert re.search(r"Sample:\nthe (of|is) .*<eos> a \w+", output)
    assert fp8fn("export", "run", "out").exit_code == 0
    module, tokenizer = load("out"), transformers.AutoTokenizer.from_pretrained("out")
    for question, answer in ANSWERS.items():
        prompt = tokenizer.apply_chat_template(
            chat(question)[:1], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = module.generate(**prompt, max_new_tokens=5, do_sample=False, eos_token_id=0)
        assert tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :]) == f"{answer} <eos>"


def shared_expert():
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    return tiny("qwen2_moe", num_key_value_heads=1, num_experts=2, num_experts_per_tok=1, **sizes)


def convolutions():
    layers = {"num_hidden_layers": 1, "layer_types": ["conv"]}
    return tiny("lfm2", num_key_value_heads=1, initializer_range=0.5, **layers)


def longrope():
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 12, **factors}
    return tiny_llama(head_dim=8, rope_parameters=rope, initializer_range=0.5)


@pytest.mark.parametrize(
    ("build", "more"),
    [
        (shared_expert, []),
        (convolutions, ["--no-pack"]),
        (longrope, ["--lora-targets", "embed_tokens,q_proj"]),
    ],
)
def test_other_models_have_the_loss_of_each_record_alone(flags, build, more):
    build().save_pretrained("model")
    flags += ["--recipe", "none", "--steps", 1, "--lr", 0.05, "--batch-size", 5]
    if "--no-pack" in more:
        assert_refused(train(*flags), "cannot keep packed documents apart. Add --no-pack")
    assert "Trained on too: 1 file" in train_on(1, *flags, *more, "--out", "run")
    (step,) = metrics(Path("run"))
    assert step["loss"] == pytest.approx(plain_loss(load("model")), rel=1e-4)
    assert fp8fn("export", "run", "adapter", "--format", "adapter").exit_code == 0
    adapted = peft.PeftModel.from_pretrained(load("model"), "adapter")
    assert not adapted.peft_config["default"].target_parameters
    assert plain_loss(adapted) == pytest.approx(step["eval_loss"], rel=1e-4)


def test_run_finds_its_data_from_any_working_directory(flags, monkeypatch):
    (home := Path("home [1]").absolute()).mkdir()
    monkeypatch.setenv("HOME", str(home))
    Path("chats.jsonl").rename(home / "São.jsonl")
    Path("a.yaml").write_text("eval-data: ~/São.jsonl\nout: ~/run\n")
    monkeypatch.chdir(home)
    train_on(
        1,
        "--model",
        "../model",
        "--data",
        "*.jsonl",
        *flags[6:],
        "--config",
        "../a.yaml",
        "--steps",
        1,
    )
    monkeypatch.chdir("..")
    train_on(1, "--resume", "--out", home / "run", "--steps", 2)
    assert "step-00000001" in fp8fn("export", home / "run", "out", "--step", 1).output
    assert_refused(fp8fn("export", home / "run", "other", "--step", 3), "no checkpoint of step 3")


@pytest.mark.parametrize(("recipe", "optimizer"), [("delayed", "compact"), ("blockwise", "muon")])
def test_run_saves_only_adapters_and_resumes_bit_for_bit(flags, recipe, optimizer):
    flags += ["--recipe", recipe, "--optimizer", optimizer, "--lr", 0.01, "--accumulate", 2]
    flags += ["--lora-targets", "q_proj,down_proj", "--lora-alpha", 5, "--remat"]
    train_on(1, *flags, "--steps", 3, "--out", "whole")
    train_on(1, *flags, "--steps", 1, "--out", "run")
    assert_refused(train("--resume", "--out", "run", "--lora", 4), "--lora was 3 and is now 4")
    train_on(1, "--resume", "--out", "run", "--steps", 3)
    assert curve(Path("run")) == curve(Path("whole"))
    manifest = runs.checkpoint_path(Path("run"), 3) / checkpoint._manifest.MANIFEST
    saved = [name for name in json.loads(manifest.read_text())["leaves"] if "params" in name]
    assert saved
    assert all(re.search(r"(q|down)_proj\.lora_[AB]", name) for name in saved)


def test_run_resumes_on_another_day_though_its_template_writes_the_date(flags, monkeypatch):
    dated = "{{ 'of ' if strftime_now('%d') == '01' else 'is ' }}"
    Path("model/chat_template.jinja").write_text(dated + TEMPLATE)
    monkeypatch.setattr("fp8fn.cli.data.loading.today", lambda: "2030-01-01")
    train_on(1, *flags, "--steps", 1, "--out", "run")
    monkeypatch.setattr("fp8fn.cli.data.loading.today", lambda: "2030-01-02")
    assert "Sample:\nof the" in train_on(1, "--resume", "--out", "run", "--steps", 2)


@pytest.mark.ranks
def test_run_moves_between_meshes(flags):
    flags += ["--recipe", "none", "--lr", 0.05, "--warmup", 0]
    train_on(1, *flags, "--steps", 5, "--out", "whole")
    meshes = [(1, ["--dp", 1]), (2, ["--tp", 2]), (2, ["--cp", 2]), (4, ["--tp", 2])]
    for steps, (ranks, mesh) in enumerate(meshes, 1):
        train_on(ranks, *flags, *mesh, "--steps", steps, "--out", "run", "--resume")
    more = ["--dp", 2, "--cp", 2, "--recipe", "rowwise", "--fp8-ring", "--steps", 5]
    train_on(4, "--resume", "--out", "run", *more)
    ours, whole = curve(Path("run")), curve(Path("whole"))
    assert ours[:-3] == pytest.approx(whole[:-3], rel=1e-3)
    assert ours[-2] == pytest.approx(whole[-2], rel=0.05)  # the loss in FP8
