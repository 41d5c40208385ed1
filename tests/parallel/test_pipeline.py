"""Stages and microbatches, against the module's own autograd in one process."""

import importlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8fn
from benchmarks.tiny_models import build
from fp8fn import checkpoint, optim
from fp8fn.parallel import P, check_mesh, global_norm, parallelize, shard, shard_map, unshard
from tests.experts import tiny_moe
from tests.parallel.models import batch, language_model, own_loss_and_grads
from tests.ranks import every_rank, mesh_of
from tests.support import assert_same, with_lora

FP8 = {"skip": "lm_head"}


def specs_for(model, tree):
    return {name: model.specs[name] for name in tree}


def whole_gradients(model, tokens, labels, params=None, **options):
    """The loss and the whole gradients."""
    tokens, labels, options = shard((tokens, labels, options), model.batch_spec, model.mesh)
    params = params or model.init()[0]
    loss, (grads, _) = model.value_and_grad(params, {}, tokens, labels=labels, **options)
    return loss, unshard(grads, specs_for(model, grads), model.mesh)


@every_rank(
    {"pp": 2},
    {"dp": 2},
    {"pp": 3},
    {"pp": 2, "dp": 2},
    {"pp": 2, "tp": 2},
    {"cp": 2, "pp": 2},
    {"pp": 2, "replica": 2},
)
def test_raw_gradients_match_one_process(mesh):
    """With a tied head, uneven stages, padding, and microbatches of other rows and labels."""
    module, (tokens, labels) = language_model(layers=4 if mesh.size() == 3 else 3), batch(5)
    mask = torch.ones_like(tokens)
    mask[0, :2], labels[0, :3] = 0, -100
    model = parallelize(module, mesh, "none", microbatches=3)
    expected = own_loss_and_grads(module, tokens, labels, attention_mask=mask)
    assert_same(whole_gradients(model, tokens, labels, attention_mask=mask), expected, 2e-5)


@pytest.mark.slow
@every_rank({"pp": 2}, {"pp": 2, "dp": 2})
def test_interleaved_stages_take_batches_of_any_shape(mesh):
    module = language_model(layers=5, tie_word_embeddings=False)
    options = {"stages": [1, 2, 1, 1], "microbatches": 4, "remat": "model.layers"}
    model = parallelize(module, mesh, "none", **options)
    for data in (batch(9), batch(2, length=5)):
        assert_same(whole_gradients(model, *data), own_loss_and_grads(module, *data), 2e-5)
    held = {
        name.split(".")[2] for name, x in model.init()[0].items() if "layers" in name and len(x)
    }
    assert held == [{"0", "3"}, {"1", "2", "4"}][mesh["pp"].get_local_rank()]


@every_rank({"pp": 2})
def test_a_rank_holds_only_its_stage_and_every_rank_gets_loss_and_logits(mesh):
    module, (tokens, labels) = language_model(tie_word_embeddings=False), batch()
    model = parallelize(module, mesh, "none")
    params, state = model.init()
    own = [("model.embed", "model.layers.0"), ("model.layers.1", "model.norm", "lm_head")]
    for name, x in params.items():
        assert bool(x.numel()) == name.startswith(own[mesh.get_local_rank()])
    assert_same(unshard(params, model.specs, mesh), dict(module.named_parameters()))
    expected = module(tokens, labels=labels)
    assert_same(model.loss(params, state, tokens, labels=labels), expected.loss, 1e-6)
    assert_same(model.apply(params, state, tokens).logits, expected.logits, 1e-6)


@pytest.mark.slow
@every_rank({"pp": 2})
def test_what_else_crosses_a_stage_is_carried_or_made_again(mesh):
    """Shared keys and values, embeddings for each layer, a shared block, and unshifted labels."""
    for family in ("gemma3n_text", "zamba2", "bart"):
        module, data = build(family), batch(2)
        loss = module(data[0], labels=data[1], use_cache=False).loss
        loss.backward()
        value, grads = whole_gradients(parallelize(module, mesh, "none"), *data)
        assert_same(value, loss, 1e-6)
        for name, x in module.named_parameters():
            expected = torch.zeros_like(x) if x.grad is None else x.grad
            torch.testing.assert_close(grads[name], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@every_rank({"pp": 2})
def test_delayed_state_is_that_of_one_process_on_every_rank(mesh):
    module, (tokens, labels) = language_model(), batch()
    model, alone = (
        parallelize(module, mesh, "delayed", **FP8),
        fp8fn.transform(module, "delayed", **FP8),
    )
    (params, state), (whole, expected) = model.init(), alone.init()
    count = (labels[:, 1:] != -100).sum()

    def loss(params, state):
        parts = zip(tokens.chunk(2), labels.chunk(2), strict=True)
        return sum(
            alone.loss(params, state, x, labels=y, num_items_in_batch=count) for x, y in parts
        )

    for _ in range(2):
        value, (grads, observed) = model.value_and_grad(params, state, tokens, labels=labels)
        reference, (own, seen) = fp8fn.value_and_grad(loss, (0, 1))(whole, expected)
        state, expected = fp8fn.update_state(state, observed), fp8fn.update_state(expected, seen)
        assert_same((value, unshard(grads, model.specs, mesh)), (reference, own), 1e-5)
        assert_same(state, expected)


@pytest.mark.slow
@every_rank({"pp": 2}, {"pp": 2, "ep": 2})
def test_balancing_loss_is_that_of_the_whole_batch(mesh):
    module, (tokens, labels) = tiny_moe(router_aux_loss_coef=1.0), batch(6)
    expected = own_loss_and_grads(module, tokens, labels, output_router_logits=True)
    model = parallelize(module, mesh, "none", remat="model.layers")
    assert_same(whole_gradients(model, tokens, labels, output_router_logits=True), expected, 2e-5)

    alone, (x, y) = fp8fn.transform(module, "none"), shard((tokens, labels), model.batch_spec, mesh)
    reference, counted = alone.loss_with_load(*alone.init(), alone.buffers, tokens, labels=labels)
    (loss, load), _ = model.value_and_grad(*model.init(), x, labels=y, with_load=True)
    assert_same((loss, load.loss), (reference, counted.loss), 1e-6)
    assert_same(load.counts, counted.counts)


@pytest.mark.slow
@every_rank({"pp": 2})
def test_each_microbatch_may_have_its_own_balancing_loss(mesh):
    module, (tokens, labels) = (
        tiny_moe(router_aux_loss_coef=1.0, output_router_logits=True),
        batch(),
    )
    parts = list(zip(tokens.chunk(2), labels.chunk(2), strict=True))
    weights = [int((y[:, 1:] != -100).sum()) for _, y in parts]
    expected = optim.accumulate(lambda x: own_loss_and_grads(module, *x), parts, weights=weights)
    model = parallelize(module, mesh, "none")
    assert_same(whole_gradients(model, tokens, labels, balance_microbatches=True), expected, 2e-5)


@pytest.mark.slow
@every_rank({"pp": 2})
def test_adapters_train_over_a_base_that_is_stored_in_fp8(mesh):
    """Only the last block has any, so the first stage has no backward."""
    module = with_lora(language_model(), target_modules=["q_proj"], layers_to_transform=[1])
    model, alone = parallelize(module, mesh, **FP8), fp8fn.transform(module, **FP8)
    (tokens, labels), whole = batch(2), alone.quantize_frozen(alone.init()[0])
    frozen = {name: whole.pop(name) for name in alone.frozen}

    count = (labels[:, 1:] != -100).sum()

    def loss(trained):
        rows = zip(tokens.chunk(2), labels.chunk(2), strict=True)
        given = trained | frozen, {}
        return sum(alone.loss(*given, x, labels=y, num_items_in_batch=count) for x, y in rows)

    expected = fp8fn.value_and_grad(loss)(whole)
    stored = model.quantize_frozen(model.init()[0])
    assert_same(whole_gradients(model, tokens, labels, stored), expected, 1e-5)


@pytest.mark.slow
@every_rank({"pp": 3})
def test_training_goes_on_from_a_checkpoint_in_one_process(mesh, tmp_path):
    """Two of the three ranks hold the tied embedding, and it counts once in the norm."""
    module, (tokens, labels) = language_model(layers=3), batch(3)
    model = parallelize(module, mesh, "none")

    def optimizer(**sharded):
        return optim.partition({"*_proj.weight": optim.muon(0.01, **sharded), "*": optim.adamw()})

    params, own = (
        checkpoint.from_seed(module, 1, model.specs, mesh)[0],
        optimizer(specs=model.specs, mesh=mesh),
    )
    whole = checkpoint.from_seed(module, 1)[0]
    _, (grads, _) = model.value_and_grad(params, {}, tokens, labels=labels)
    whole_grads = unshard(grads, model.specs, mesh)
    assert_same(global_norm(grads, model.specs, mesh), optim.global_norm(whole_grads), 1e-6)
    tree = own.update(params, grads, own.init(params))
    expected = optimizer().update(whole, whole_grads, optimizer().init(whole))

    specs = model.specs, own.specs(model.specs)
    checkpoint.save(tmp_path / "stages", tree, specs, mesh)
    assert_same(checkpoint.load(tmp_path / "stages", expected), expected, 1e-6)
    assert_same(checkpoint.load(tmp_path / "stages", tree, specs, mesh), tree)


@every_rank({"pp": 2})
def test_misuse_is_refused_on_every_rank(mesh):
    module, (tokens, labels) = language_model(), batch()
    for options, message in [
        ({"stages": 3}, "3 stages cannot be dealt evenly to pp=2"),
        ({"stages": 4}, "it has 2 blocks for 4 stages"),
        ({"stages": [2, 1]}, "3 blocks in all, but the model has 2"),
        ({"microbatches": 1}, "microbatches must be at least pp=2"),
        ({"remat": "model"}, "'model' holds the blocks of several stages"),
    ]:
        with pytest.raises(ValueError, match=message):
            parallelize(module, mesh, **options)
    model = parallelize(module, mesh, "none")
    params, state = model.init()

    def loss(params):
        return model.loss(params, state, tokens, labels=labels)

    for f in (loss, shard_map(loss, mesh, (model.specs,), P())):
        with pytest.raises(ValueError, match=r"model\.value_and_grad\(params"):
            fp8fn.value_and_grad(f)(params)
    with pytest.raises(ValueError, match="but not pixel_values"):
        model.value_and_grad(params, state, tokens, labels=labels, pixel_values=torch.ones(4, 3))
    with torch.inference_mode(), pytest.raises(ValueError, match=r"under torch\.inference_mode"):
        model.value_and_grad(params, state, tokens, labels=labels)
    module.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.raises(NotImplementedError, match="own loss is no plain cross-entropy"):
        parallelize(module, mesh, "none").value_and_grad(params, state, tokens, labels=labels)


def test_a_tensor_that_goes_round_a_stage_is_refused():
    module, kept = language_model(layers=4), []
    module.model.layers[0].mlp.register_forward_hook(lambda _, __, y: kept.append(y))
    module.model.layers[2].mlp.register_forward_hook(lambda _, __, y: y + kept.pop())
    cause = "'model.layers.2' reads a tensor of 'model.layers.0'.* can start at block 3"
    with pytest.raises(ValueError, match=cause):
        check_mesh(module, pp=2)
    with pytest.raises(ValueError, match="not a transformers language model"):
        check_mesh(nn.Linear(2, 2), pp=2)


def test_microbatches_of_bf16_are_summed_in_fp32():
    module, (tokens, _) = language_model(layers=1).bfloat16(), batch(1, length=3)
    expected = own_loss_and_grads(module, tokens, tokens)[1]["model.norm.weight"]
    model = parallelize(module, mesh_of(dp=1), "none", microbatches=32)
    many = tokens.expand(32, -1)
    _, (grads, _) = model.value_and_grad(
        *model.init(), many, shift_labels=F.pad(many[:, 1:], (0, 1), value=-100)
    )
    one = parallelize(module, mesh_of(dp=1), "none").value_and_grad(
        *model.init(), tokens, labels=tokens
    )
    assert_same(grads, one[1][0])
    assert_same(grads["model.norm.weight"], expected, 0.05)


@pytest.mark.slow
def test_each_of_two_ranks_needs_little_over_half_the_memory(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    peak = importlib.import_module("pipeline_memory").peak
    module = language_model(tie_word_embeddings=False, hidden_size=240, intermediate_size=512)
    tokens, options = batch(2)[0], {"microbatches": 2, "recipe": "none"}
    alone = peak(module, tokens, 1, 0, **options)
    assert all(0.4 < peak(module, tokens, 2, rank, **options) / alone <= 0.6 for rank in (0, 1))
