"""Training mixtures of experts with the command."""

import functools
import json
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._dynamo.backends.registry import lookup_backend

from fp8fn import checkpoint, costs, optim, parallel
from fp8fn.cli import models, step, usage
from fp8fn.cli.batches import IGNORED, Batch
from tests.cli.commands import (
    SMALL,
    assert_refused,
    fp8fn,
    metrics,
    save_model,
    tiny_run,
    train,
    train_on,
)
from tests.experts import VOCABULARY, tiny_moe
from tests.ranks import on_ranks
from tests.support import assert_same, tiny_llama

TOLERANCE = 2e-2 if torch.cuda.is_available() else 1e-4  # activations are bf16 there
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
FIGURES = ("loss", "grad_norm", "balancing_loss", "max_load", "idle_experts", "eval_loss")


def figures(folder):
    return [row[key] for row in metrics(Path(folder)) for key in FIGURES if key in row]


def padded_batch():
    """Rows with 7, 3, 5 and 0 tokens, and a mask of those."""
    tokens = torch.randint(VOCABULARY, (4, 8))
    mask = torch.arange(7) < torch.tensor([[7], [3], [5], [0]])
    return Batch(tokens[:, :-1], tokens[:, 1:].masked_fill(~mask, IGNORED)), mask


def choices(module, batch, mask):
    """The tokens that each expert of the last block gets in transformers' own forward."""
    chosen, experts = [], module.model.layers[-1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1])):
        module(batch.tokens)
    return chosen[0][mask.flatten()].flatten().bincount(minlength=4)


def first_step(module, batch, accumulate=1):
    model, optimizer = (
        parallel.parallelize(module, parallel.make_mesh(dp=1), "none"),
        optim.adamw(0.01, weight_decay=0.5),
    )
    (params, state), biases = model.init(), {n: x for n, x in model.buffers.items() if n == BIAS}
    now = step.Training(params, state, optimizer.init(params), biases=biases)
    return step.Step(model, optimizer, accumulate)(now, batch)


@pytest.mark.parametrize("asked", [False, True])
def test_step_adds_transformers_balancing_loss_without_the_padding(asked):
    module = tiny_moe(num_hidden_layers=1, router_aux_loss_coef=0.5, output_router_logits=asked)
    batch, mask = padded_batch()
    _, found = first_step(module, batch)

    result = module(batch.tokens[:3], attention_mask=mask[:3].long(), output_router_logits=True)
    loss = F.cross_entropy(result.logits.flatten(0, 1), batch.labels[:3].flatten())
    grads = torch.autograd.grad(loss + 0.5 * result.aux_loss, [*module.parameters()])
    counts = choices(module, batch, mask)
    expected = {
        "loss": loss,
        "grad_norm": torch.cat([grad.flatten() for grad in grads]).norm(),
        "balancing_loss": 0.5 * result.aux_loss,
        "max_load": counts.max() / counts.float().mean(),
        "idle_experts": (counts == 0).sum().float(),
    }
    assert_same(found, expected, TOLERANCE)


def test_bias_moves_once_against_the_load_of_all_microbatches():
    module, (batch, mask) = tiny_moe("deepseek_v3"), padded_batch()
    module.get_buffer(BIAS).copy_(torch.tensor([0.0, 0.1, -9.0, 0.05]))
    counts = choices(module, batch, mask)
    now, found = first_step(module, batch, accumulate=3)
    expected = module.get_buffer(BIAS) + 1e-3 * (counts.float().mean() - counts).sign()
    assert_same(now.biases, {BIAS: expected})
    assert (found["idle_experts"], found["max_load"]) == (1, counts.max() * 4 / 30)
    assert "balancing_loss" not in found

    module.lm_head.weight.data[0] = math.inf
    assert_same(first_step(module, batch)[0].biases, {BIAS: module.get_buffer(BIAS)})


@pytest.mark.slow
@pytest.mark.ranks
def test_bias_that_is_a_sharded_parameter_moves_and_does_not_decay():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 8}
    config = transformers.Ernie4_5_MoeConfig(
        **sizes, **experts, vocab_size=VOCABULARY, num_hidden_layers=1, moe_layer_start_index=0
    )
    module, (batch, mask) = transformers.Ernie4_5_MoeForCausalLM(config), padded_batch()
    ((name, bias),) = [(n, x) for n, x in module.named_parameters() if "correction" in n]
    bias.data.fill_(0.5)
    counts = choices(module, batch, mask)

    def moved():
        model = parallel.parallelize(module, mesh := parallel.make_mesh(dp=2), "none")
        (params, state), optimizer = model.init(), optim.adamw(0.01, weight_decay=0.5)
        now, _ = step.Step(model, optimizer)(
            step.Training(params, state, optimizer.init(params)), batch
        )
        return parallel.unshard(now.params, model.specs, mesh)[name].cpu()

    assert_same(on_ranks(2, moved)[0], bias + 1e-3 * (counts.float().mean() - counts).sign())


@pytest.mark.slow
@pytest.mark.ranks
def test_mesh_does_not_change_the_losses_or_the_load(tmp_path):
    module = tiny_moe(num_hidden_layers=1, router_aux_loss_coef=0.5)
    flags = [*tiny_run(tmp_path, module), "--recipe", "none", "--batch-size", 5, "--seq-len", 13]
    flags += ["--steps", 2, "--eval-every", 2]
    Path("ep.toml").write_text("ep = 2")

    def run(ranks, *more):
        out = "_".join(map(str, ["run", ranks, *more]))
        return train_on(ranks, *flags, *more, "--out", out).split("Sample:")[1], figures(out)

    sample, expected = run(1)
    expected = sample, pytest.approx(expected, rel=TOLERANCE)
    assert run(4, "--config", "ep.toml", "--remat") == expected  # --dp takes the ranks left
    assert run(4, "--ep", 2, "--cp", 2) == expected
    assert run(4, "--ep", 2, "--tp", 2) == expected


@pytest.mark.slow
@pytest.mark.ranks
def test_biases_are_resumed_evaluated_and_exported(tmp_path):
    module = tiny_moe("deepseek_v3")
    module.get_buffer(BIAS).zero_()
    module.model.layers[1].mlp.gate.weight.data *= 1e-3  # so that a step of the bias matters
    Path("eval.jsonl").write_text(json.dumps({"input_ids": (held := [2, 3, 4, 5, 3, 2, 5])}))
    flags = [*tiny_run(tmp_path, module), "--recipe", "none", "--eval-data", "eval.jsonl"]
    flags += ["--batch-size", 4, "--accumulate", 2, "--eval-every", 1, "--lr", 1e-5]
    assert "biases move against the load" in train_on(1, *flags, "--out", "whole")
    train_on(1, *flags, "--steps", 1, "--out", "parts")
    train_on(1, "--resume", "--steps", 2, "--out", "parts")
    assert figures("parts") == figures("whole")[:10]
    assert "ep=2" in train_on(2, "--resume", "--steps", 3, "--ep", 2, "--out", "parts")
    assert figures("parts") == pytest.approx(figures("whole"), rel=TOLERANCE)

    assert fp8fn("export", "parts", "out").exit_code == 0
    exported, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained("out"),
        torch.tensor([held]),
    )
    logged = pytest.approx(figures("parts")[-1], rel=TOLERANCE)
    assert exported(tokens, labels=tokens).loss.item() == logged
    exported.get_buffer(BIAS).zero_()
    assert exported(tokens, labels=tokens).loss.item() != logged


@pytest.mark.slow
@pytest.mark.ranks
def test_adapters_train_over_spread_experts_and_leave_the_bias(tmp_path):
    flags = [*tiny_run(tmp_path, module := tiny_moe("deepseek_v3")), "--lora", 2, "--steps", 2]
    assert "biases stay fixed" in train_on(2, *flags, "--ep", 2, "--out", "spread")
    train_on(1, *flags, "--out", "alone")
    losses = [[row["loss"] for row in metrics(tmp_path / run)] for run in ("spread", "alone")]
    assert losses[0] == pytest.approx(losses[1], rel=TOLERANCE)
    like = {"buffers": {f"base_model.model.{BIAS}": module.get_buffer(BIAS)}}
    assert_same(checkpoint.load("spread/checkpoints/step-00000002", like, partial=True), like)


@pytest.mark.slow
@pytest.mark.ranks
def test_blocks_with_spread_experts_share_one_graph_for_any_routing(tmp_path):
    flags = [*tiny_run(tmp_path, tiny_moe()), "--ep", 2, "--batch-size", 4, "--recipe", "none"]

    def count_graphs():
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return lookup_backend("aot_eager")(graph, inputs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
            result = train(*flags, "--compile", "--out", tmp_path / "compiled")
        assert result.exit_code == 0, result.output
        return len(graphs)

    assert on_ranks(2, count_graphs) == [1, 1]
    train_on(2, *flags, "--out", "eager")
    assert figures("compiled") == pytest.approx(figures("eager"), rel=TOLERANCE)


@pytest.mark.slow
def test_config_alone_gives_a_new_model_that_outlives_the_file(tmp_path):
    tiny_moe("qwen3_moe", vocab_size=256, initializer_range=0.02).config.save_pretrained("new")
    Path("text.txt").write_text("A few words, over and over. " * 9)
    flags = ["--model", "new/config.json", "--data", "text.txt", *SMALL]
    output = train_on(1, *flags, "--steps", 1, "--out", "run")
    assert re.search(r"random weights, and has bytes.*max load \d\.\d\d, \d+ idle", output, re.S)
    train_on(1, "--resume", "--steps", 2, "--out", "run")
    Path("new/config.json").unlink()
    train_on(1, "--resume", "--steps", 3, "--out", "run")
    rows = metrics(tmp_path / "run")
    assert rows[0]["loss"] == pytest.approx(math.log(256), rel=0.02)
    assert [row["lr"] for row in rows] == pytest.approx([3e-4, 6e-4, 9e-4])


def test_new_model_takes_the_tokenizer_beside_its_config_but_not_the_weights(tmp_path):
    source = models.load(str(save_model(tmp_path, module := tiny_llama()) / "config.json"))
    assert source.decode([2, 3]) == "the a"
    assert not torch.equal(source.init(0)[0]["lm_head.weight"], module.lm_head.weight)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ep", 2], "--ep shards stacked experts, and a small Llama has none"),
        (["--ep", 3, "--accumulate", 3], "--dp 1 --ep 3 split each batch into 9 parts"),
        (["--model", "new"], "only a config. For a new model, give --model new/config.json"),
        (["--model", "new/config.json"], "vocab_size of 50, and no tokenizer beside it"),
        (["--model", "absent.json"], "there is no such file"),
    ],
)
def test_mistake_gets_one_line_that_names_it(flags, message):
    tiny_moe().config.save_pretrained("new")
    assert_refused(train(*flags), message)


def test_mesh_must_have_the_ranks_of_the_job(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert_refused(train("--ep", 2), "--dp 1 --ep 2 --cp 1 --tp 1 needs 2 ranks, but the job has 3")


@pytest.mark.parametrize("skip", [[], ["*.experts"]])
def test_share_of_the_peak_counts_a_tokens_own_experts(skip):
    module, gpu = tiny_moe(num_hidden_layers=1), costs.GPU.named("h100")
    model = parallel.parallelize(module, parallel.make_mesh(dp=1), skip=["lm_head", *skip])
    per_token, _ = usage._seconds_at_peak(models.LanguageModel("", module, None), model, gpu)
    attention, experts, head = 32 * (32 + 16 + 16 + 32), 2 * 3 * 32 * 24, 32 * VOCABULARY
    seconds = attention / gpu.fp8_flops + head / gpu.bf16_flops
    seconds += experts / (gpu.bf16_flops if skip else gpu.fp8_flops)
    assert per_token / seconds == pytest.approx(6)
