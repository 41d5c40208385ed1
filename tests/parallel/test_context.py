"""transformers models on the axis "cp", against their own autograd in one process."""

import pytest
import torch
import transformers
from torch import nn

from fp8fn import value_and_grad
from fp8fn.parallel import P, check_mesh, parallelize, shard, shard_map, unshard
from tests.parallel.models import batch, language_model, loss_and_grads, own_loss_and_grads
from tests.ranks import Traffic, every_rank
from tests.support import assert_same

SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}


def assert_like_one_process(module, mesh, inputs, wrap=lambda f: f, **options):
    model = parallelize(module, mesh, "none", **options)
    loss = shard_map(
        lambda params, inputs: model.apply(params, {}, **inputs).loss,
        mesh,
        (model.specs, model.batch_spec),
        P(),
        check=True,
    )
    value, grads = wrap(value_and_grad(loss))(
        model.init()[0], shard(inputs, model.batch_spec, mesh)
    )
    expected = own_loss_and_grads(module, inputs.pop("input_ids"), **inputs)
    assert_same((value, unshard(grads, model.specs, mesh)), expected, 2e-5)


def packed(length=9):
    tokens, labels = batch(2, length)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 0], [0, 0, 1, 2, 3, 4, 5, 6, 7]])
    return {"input_ids": tokens, "labels": labels, "position_ids": positions}


@pytest.mark.parametrize(
    ("family", "options"), [("qwen3", {}), ("qwen3", SLIDING), ("mistral", {"sliding_window": 3})]
)
@every_rank({"cp": 3}, {"cp": 2, "tp": 2}, {"dp": 2, "cp": 2})
def test_whole_packed_and_padded_sequences(mesh, family, options):
    module = language_model(family, (4, 2), **options)
    for length in (3, 8, 13):  # at 8 on two ranks, one holds the positions 0, 1, 6 and 7
        tokens = batch(2, length)[0]
        assert_like_one_process(module, mesh, {"input_ids": tokens, "labels": tokens})
    assert_like_one_process(module, mesh, packed(), remat="model.layers.*")
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0]])
    tokens = batch(2, 7)[0]
    labels = tokens.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    assert_like_one_process(
        module, mesh, {"input_ids": tokens, "labels": labels, "attention_mask": mask}
    )


@pytest.mark.slow
@every_rank({"cp": 2, "tp": 2})
def test_compiles_as_one_graph(mesh):
    assert_like_one_process(
        language_model("qwen3", (4, 2), layers=1),
        mesh,
        packed(),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
        remat="model.layers.*",
    )


@pytest.mark.parametrize("valid", [[1, 2, 3, 7], [1], [], range(8)], ids=str)
@every_rank({"cp": 2})
def test_loss_is_the_sum_over_the_count_of_labels_that_were_shifted_whole(mesh, valid):
    module, tokens = language_model(layers=1), torch.arange(8)[None]
    labels = torch.full_like(tokens, -100)
    labels[0, list(valid)] = tokens[0, list(valid)]
    loss, _ = loss_and_grads(parallelize(module, mesh, "none"), tokens, labels)
    assert_same(loss, module(tokens, labels=labels).loss.nan_to_num(0), 1e-6)


@every_rank({"cp": 2})
def test_gpt2_with_learned_positions(mesh):
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, use_cache=False)
    assert_like_one_process(transformers.GPT2LMHeadModel(config).eval(), mesh, packed())


@every_rank({"cp": 2})
def test_fp8_ring_sends_bytes(mesh):
    model = parallelize(language_model(layers=1), mesh, fp8_ring=True)
    with Traffic() as traffic:
        model.apply(*model.init(), batch()[0])
    assert [dtype for dtype, _ in traffic.of("all_to_all")] == [torch.uint8]


@every_rank({"cp": 2})
def test_what_the_ring_lacks_is_refused(mesh):
    tokens = batch()[0]
    for module, inputs, message in [
        (language_model(attention_dropout=0.1), {}, "needs dropout"),
        (language_model("gemma2"), {}, "needs softcap"),
        (language_model(), {"attention_mask": torch.ones(4, 1, 7, 7)}, r"must be \[4, 7\]"),
        (language_model(sliding_window=3), {}, "does not say whether it applies"),
        (language_model("opt", ffn_dim=8), {}, "pass position_ids"),
        (language_model(), {"use_cache": True}, "use_cache"),
    ]:
        model = parallelize(module, mesh)
        with pytest.raises(ValueError, match=message):
            model.apply(*model.init(), tokens, **inputs)


def test_models_that_the_ring_cannot_serve_are_refused_without_any_rank():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(ValueError, match="depends on the longest position"):
        check_mesh(language_model(rope_parameters=rope), cp=2)
    with pytest.raises(ValueError, match="not a transformers causal language model"):
        check_mesh(nn.Linear(2, 2), cp=2)
