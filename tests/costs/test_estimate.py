"""Whole steps, and the layers that are too small."""

import dataclasses

import pytest
import torch
import transformers
from torch import nn

import fp8fn
from fp8fn import costs, parallel
from fp8fn.costs import _depth
from tests.cli.commands import assert_refused
from tests.cli.commands import fp8fn as command
from tests.support import tiny_llama

WIDTH, HIDDEN, SHARED, WORDS = 256, 512, 128, 1024
MATRICES = 2 * WIDTH * (WIDTH + SHARED) + 3 * WIDTH * HIDDEN  # the elements in a block's


def llama(blocks, dtype=torch.bfloat16, **options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "vocab_size": WORDS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    with torch.device("meta"):
        return tiny_llama(num_hidden_layers=blocks, **sizes | heads | options).to(dtype)


@pytest.mark.slow
def test_flops_of_a_step_have_their_closed_form():
    module, (batch, length) = llama(40), (3, 128)
    found = costs.estimate(module, "delayed", batch_size=batch, seq_len=length, skip="lm_head")
    blocks = 6 * batch * length * 40 * MATRICES
    attention = 40 * 7 * batch * length * (length + 1) * WIDTH
    rest = attention + 6 * batch * length * WIDTH * WORDS
    assert (found.fp8.fp8_flops, found.bf16.fp8_flops) == (blocks, 0)
    for cost in (found.fp8, found.bf16):  # the rotary angles are a matmul too
        assert cost.flops == pytest.approx(blocks + rest, abs=2 * batch * length * 32)
    assert (len(module.model.layers), module.config._attn_implementation) == (40, "sdpa")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "optimizer", "each"),
    [
        (torch.bfloat16, "adamw", 12),
        (torch.float32, "adamw", 16),
        (torch.bfloat16, "compact", 7),
        (torch.float32, "muon", 12.06),
    ],  # the embedding and the head have two moments
)
def test_peak_on_few_tokens_is_parameters_gradients_and_moments(dtype, optimizer, each):
    module, options = llama(60, dtype), {"skip": "lm_head", "optimizer": optimizer}
    found = costs.estimate(module, "tensorwise", batch_size=1, seq_len=16, **options)
    assert found.fp8.peak_memory == pytest.approx(each * module.num_parameters(), rel=0.01)
    exact = dataclasses.replace(found.gpu, memory=found.fp8.peak_memory, usable_memory=1)
    assert dataclasses.replace(found, gpu=exact).fits
    assert not dataclasses.replace(found, gpu=dataclasses.replace(exact, usable_memory=0.99)).fits


@pytest.mark.slow
@pytest.mark.parametrize("dp", [1, 2])
def test_muon_adds_the_flops_of_this_ranks_matrices(dp):
    module, options = llama(2), {"batch_size": dp, "seq_len": 16, "dp": dp, "skip": "lm_head"}
    plain, muon = (
        costs.estimate(module, optimizer=name, **options).fp8 for name in ("adamw", "muon")
    )
    sides = [(WIDTH, WIDTH)] * 2 + [(SHARED, WIDTH)] * 2 + [(WIDTH, HIDDEN)] * 3
    assert (
        muon.flops - plain.flops == 2 * sum(5 * (4 * a * a * b + 2 * a**3) for a, b in sides) / dp
    )
    assert muon.wire - plain.wire == (dp - 1) * 2 * MATRICES  # half a bf16 shard, there and back


def test_frozen_weights_have_no_gradient_and_no_moments():
    module = llama(60).requires_grad_(False)
    module.lm_head.requires_grad_(True)
    found = costs.estimate(module, "none", batch_size=1, seq_len=16)
    held = 2 * module.num_parameters() + 10 * WIDTH * WORDS
    assert found.bf16.peak_memory == pytest.approx(held, rel=0.01)


@pytest.mark.slow
def test_sharded_weights_are_gathered_twice_and_their_gradients_scattered():
    options = {"batch_size": 4, "seq_len": 16, "dp": 4, "skip": "lm_head"}
    found = costs.estimate(llama(40, vocab_size=16), "tensorwise", **options)
    for cost, each in ((found.fp8, 1 + 1 + 2), (found.bf16, 2 + 2 + 2)):
        assert cost.wire == pytest.approx(each * 40 * MATRICES * 3 / 4, rel=0.01)
    assert not torch.distributed.is_initialized()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 8, "seq_len": 512},  # activations make the peak
        {"batch_size": 1, "seq_len": 256, "remat": "model.layers"},  # the loss, then gradients
        {"batch_size": 2, "seq_len": 128, "dp": 2, "tp": 2},
    ],
)
def test_two_shallow_traces_give_what_the_whole_depth_does(options, monkeypatch):
    recipe = "none" if "dp" in options else "rowwise"
    extended = costs.estimate(llama(5), recipe, **options).fp8
    monkeypatch.setattr(_depth, "like_blocks", lambda *_: None)
    whole = costs.estimate(llama(5), recipe, **options).fp8
    assert dataclasses.replace(extended, times={}) == dataclasses.replace(whole, times={})
    assert extended.seconds == pytest.approx(whole.seconds)


def test_blocks_that_differ_are_all_traced():
    skip = ["lm_head", "model.layers.3"]
    found = costs.estimate(llama(4), "tensorwise", batch_size=1, seq_len=16, skip=skip)
    assert found.fp8.fp8_flops == 6 * 16 * 3 * MATRICES


def test_only_a_model_whose_head_is_not_plain_holds_all_its_logits():
    def peak(hooked):
        config = transformers.Gemma2Config(
            **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8},
            vocab_size=2**14,
            final_logit_softcapping=30.0,
        )
        with torch.device("meta"):
            module = transformers.Gemma2ForCausalLM(config)
        if hooked:
            module.lm_head.register_forward_hook(lambda *_: None)
        return costs.estimate(module, "none", batch_size=128, seq_len=64).fp8.peak_memory

    logits = 4 * 2048 * 2**14 * 2
    assert peak(hooked=False) < 2 * logits < peak(hooked=True)


def test_attention_costs_what_the_kernel_that_runs_does():
    def flops(length=512, **options):
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
        with torch.device("meta"):
            config = transformers.MistralConfig(
                **sizes | heads | {"sliding_window": None} | options
            )
            module = transformers.MistralForCausalLM(config)
        return costs.estimate(module, "none", batch_size=1, seq_len=length).bf16.flops

    causal, per_pair = flops(), 7 * 2 * 64  # two matmuls forward and five backward
    hidden = torch.ones(512, 512).tril(-100).sum()
    assert causal - flops(sliding_window=100) == per_pair * int(hidden)
    assert flops(attention_dropout=0.1) - causal == per_pair * 512 * 511 // 2  # it gets a mask


def test_documents_are_counted_as_one_and_their_backward_has_seven_matmuls():
    q, documents = torch.empty(1, 4, 512, 16).bfloat16(), torch.zeros(1, 512, dtype=torch.int32)
    run = fp8fn.value_and_grad(lambda q, ids: fp8fn.attention(q, q, q, documents=ids).sum())
    cost = costs.trace(run, q, documents)
    assert (cost.flops, cost.fp8_flops) == (9 * 2 * 64 * 512 * 513 // 2, 0)
    assert cost.times["attention"] > 0 == cost.times["matmuls"]


def test_what_cannot_be_estimated_is_refused():
    options = {"batch_size": 2, "seq_len": 16}
    with pytest.raises(TypeError, match=r"pass its step to fp8fn\.costs\.trace"):
        costs.estimate(nn.Linear(2, 2), **options)
    with pytest.raises(ValueError, match="leaves some of dp=4 nothing"):
        costs.estimate(llama(1), dp=4, **options)
    with pytest.raises(ValueError, match="tokens must be a positive integer"):
        costs.too_small(llama(1), tokens=0)
    parallel.make_mesh(dp=1)
    with pytest.raises(RuntimeError, match="in a group already"):
        costs.estimate(llama(1), dp=2, **options)
    assert torch.distributed.is_initialized()


def test_too_small_layers_go_straight_into_skip():
    with torch.device("meta"):
        sizes = {"wide": (8192, 8192), "thin[0]": (8192, 64), "thin0": (8192, 8192)}
        module = nn.ModuleDict({name: nn.Linear(*size).bfloat16() for name, size in sizes.items()})
    skip = costs.too_small(module, "rowwise", tokens=8192)
    assert fp8fn.transform(module, skip=skip).layers == ("wide", "thin0")
    assert len(costs.too_small(module, "rowwise", tokens=64)) == 3
    assert costs.too_small(module, "none", tokens=64) == []


def test_layer_that_finds_its_input_cast_gains_sooner():
    with torch.device("meta"):
        sizes = {"q_proj": 8192, "k_proj": 512, "other": 512}
        module = nn.ModuleDict({name: nn.Linear(8192, n).bfloat16() for name, n in sizes.items()})
    assert costs.too_small(module, "tensorwise", tokens=32768) == ["other"]


def test_command_needs_only_a_config_and_says_that_it_predicts(tmp_path):
    transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, n_positions=32).save_pretrained(
        tmp_path
    )
    result = command("estimate", "--model", tmp_path / "config.json")
    assert result.exit_code == 0, result.output
    for words in ("This is a prediction", "1 x 32 tokens", "The step fits", "h.0.attn.c_attn"):
        assert words in result.output


@pytest.mark.slow
def test_command_says_what_does_not_fit():
    output = command("estimate", "--model", "llama-3-8b", "--recipe", "delayed").output
    assert "8,030,261,248 parameters" in output
    assert "The step does not fit" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "tpu"], "Unknown GPU 'tpu'"),
        (["--skip-small", "--seq-len", 16], "every layer is too small"),
        (["--recipe", "fast"], "Unknown recipe"),
        (["--tp", 5], "tp=5 would cut through a head"),
        (["--model", "./nowhere"], "The built-in models are llama-2-7b"),
    ],
)
def test_command_refuses_mistakes(flags, message):
    assert_refused(command("estimate", "--model", "llama-2-7b", *flags), message)


@pytest.mark.slow
def test_pipeline_counts_the_slowest_stage_and_its_bubble():
    module, sizes = llama(4), {"batch_size": 6, "seq_len": 128, "skip": "lm_head"}
    alone = costs.estimate(module, **sizes | {"batch_size": 1}).fp8
    plain, looped = (
        costs.estimate(module, pp=2, microbatches=6, stages=stages, **sizes).fp8
        for stages in (2, 4)
    )
    assert plain.fp8_flops == looped.fp8_flops == 6 * 6 * 128 * 2 * MATRICES
    hidden = 128 * WIDTH * 2  # bytes, which a rank sends once, and with two stages three times
    assert (plain.wire, looped.wire) == pytest.approx((6 * hidden, 18 * hidden), abs=100)
    for cost, stages in ((plain, 1), (looped, 2)):
        work = cost.seconds - cost.times["bubble"]  # with the update, which has no bubble
        assert 0.7 < cost.times["bubble"] / work * (6 * stages) < 1
        assert 0.5 < cost.peak_memory / alone.peak_memory < 0.8
