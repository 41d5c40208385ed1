"""transformers models on the axis "cp", against their own autograd in one process."""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from benchmarks.tiny_models import build, tiny_config
from fp8fn import value_and_grad
from fp8fn.parallel import P, check_mesh, parallelize, shard, shard_map, unshard, unshard_sequence
from tests.parallel.models import batch, language_model, loss_and_grads, own_loss_and_grads
from tests.ranks import Traffic, every_rank
from tests.support import Watch, assert_same

SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}


def assert_like_one_process(module, mesh, *calls, wrap=lambda f: f, **options):
    model = parallelize(module, mesh, "none", **options)
    loss = shard_map(
        lambda params, inputs: model.apply(params, {}, **inputs).loss,
        mesh,
        (model.specs, model.batch_spec),
        P(),
        check=True,
    )
    for inputs in calls:
        own = shard(inputs, model.batch_spec, mesh)
        value, grads = wrap(value_and_grad(loss))(model.init()[0], own)
        others = {name: x for name, x in inputs.items() if name != "input_ids"}
        fresh = copy.deepcopy(module)  # a dynamic rotary embedding remembers its longest call
        expected = own_loss_and_grads(fresh, inputs["input_ids"], use_cache=False, **others)
        assert_same((value, unshard(grads, model.specs, mesh)), expected, 2e-5)


def packed(length=9):
    tokens, labels = batch(2, length)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 0], [0, 0, 1, 2, 3, 4, 5, 6, 7]])
    return {"input_ids": tokens, "labels": labels, "position_ids": positions}


@every_rank({"cp": 3}, {"cp": 2, "tp": 2}, {"dp": 2, "cp": 2})
def test_whole_packed_and_padded_sequences(mesh):
    module = language_model("qwen3", (4, 2), **SLIDING)  # one layer has a window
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
        wrap=lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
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
@pytest.mark.slow
def test_what_the_ring_lacks_is_refused(mesh):
    tokens = batch()[0]
    for module, inputs, message in [
        (language_model(attention_dropout=0.1), {}, "needs dropout"),
        (language_model(), {"attention_mask": torch.ones(4, 1, 7, 7)}, r"must be \[4, 7\]"),
        (language_model(), {"pixel_values": torch.ones(4, 3)}, "cannot take pixel_values"),
        (build("gemma3"), {"token_type_ids": torch.ones_like(tokens)}, "marks images"),
        (build("bart"), {"labels": tokens}, "own loss would be that of one rank's"),
        (language_model(), {"use_cache": True}, "use_cache"),
    ]:
        model = parallelize(module, mesh)
        with pytest.raises(ValueError, match=message):
            model.apply(*model.init(), tokens, **inputs)


DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e2}
LONGROPE = {
    **{"rope_type": "longrope", "rope_theta": 1e2, "original_max_position_embeddings": 6},
    **{"short_factor": [1.0] * 8, "long_factor": [9.0] * 8},
}
WARM = {
    "floor_scale": 2,
    "attn_scale": 1.0,
    "attention_chunk_size": 3,
    "no_rope_layers": [1, 0] * 2,
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def assert_like_one_process_on_any_input(module, mesh, **options):
    """Padding at the end has labels, so it must see what it sees in one process."""
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0, 0]])
    inputs = packed()
    inputs["labels"][0, :3] = -100
    plain = {name: x for name, x in inputs.items() if name != "position_ids"}
    assert_like_one_process(
        module, mesh, plain, inputs, plain | {"attention_mask": mask}, **options
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
        slow("gpt_oss", {}),
        slow("gemma3", {}),  # with a vision tower
        slow("deepseek_v3", {}),
        slow("llama4_text", WARM),
        slow("opt", {"enable_bias": False}),  # that of the keys has a gradient of zero
        slow("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 6}),
        slow("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 6}),
        slow("llama", {"sliding_window": 3}),  # which its mask ignores
    ],
)
@every_rank({"cp": 2})
def test_caps_sinks_chunks_and_positions_go_through_the_ring(mesh, family, options):
    module = build(family, **options)
    with Traffic() as traffic:
        assert_like_one_process_on_any_input(module, mesh, remat="*.layers.[01]")
    assert traffic.of("all_to_all")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "count"), [("bloom", "4 of 4"), ("minimax", "2 of 4")])
@every_rank({"cp": 2})
def test_attention_that_the_ring_lacks_gathers_the_sequence_and_says_so(mesh, family, count):
    with pytest.warns(UserWarning, match=f"{count} attention modules gather the whole"):
        assert_like_one_process_on_any_input(build(family), mesh)


@every_rank({"cp": 2})
def test_an_attention_function_of_the_users_is_kept(mesh):
    def biased(module, q, k, v, mask, **options):
        back = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        bias = (-0.5 * back).masked_fill(back < 0, -torch.inf)
        return nn.functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2), None

    with mock.patch.dict(transformers.AttentionInterface._global_mapping, biased=biased):
        module = language_model(layers=1, attn_implementation="biased")
        with pytest.warns(UserWarning, match="its attention function 'biased'"):
            assert_like_one_process(module, mesh, packed())


@every_rank({"cp": 2})
def test_a_rank_embeds_only_its_tokens_and_returns_shards_of_hidden_states(mesh):
    module, tokens = language_model(), batch(2, 12)[0]
    model = parallelize(module, mesh, "none")
    with Watch() as watch:
        model.apply(*model.init(), tokens)
    assert [ids.shape for _, ids, *_ in watch.arguments("aten::embedding")] == [(2, 6)]
    states = model.apply(*model.init(), tokens, output_hidden_states=True).hidden_states
    expected = module(tokens, output_hidden_states=True).hidden_states
    assert_same(tuple(unshard_sequence(x, mesh, 12) for x in states), expected, 2e-5)


def shifted_in_place(x):
    y = torch.zeros_like(x)
    y[:, 1:] = x[:, :-1]
    return x + y


ALONG_THE_SEQUENCE = {
    "numbers its tokens.*arange": lambda x: x + torch.arange(x.shape[1])[:, None],
    "numbers its tokens.*slice": lambda x: x + torch.ones(2**21, 1)[: x.shape[1]],
    "mixes.*cumsum": lambda x: x * torch.ones_like(x).cumsum(1),
    "mixes.*roll": lambda x: x + x.roll(1, 1),
    "mixes.*pad": lambda x: x + nn.functional.pad(x, (0, 0, 1, -1)),
    "mixes.*slice": shifted_in_place,
    "mixes.*mean": lambda x: x - x.mean(1, keepdim=True),
    "mixes.*view": lambda x: x.view(len(x), x.shape[2], -1).mT,
    "mixes.*max": lambda x: x if x.max() > 0 else -x,
    "computes with the length": lambda x: x / x.shape[1],
    "computes with the length of": lambda x: x * torch.tensor(x.shape[1] ** 0.5),
    "computes with the length of its": lambda x: 2 * x if x.shape[1] > 8192 else x,
}


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "change"), ALONG_THE_SEQUENCE.items())
def test_code_that_needs_other_tokens_or_their_number_is_refused_by_name(cause, change):
    module = language_model(layers=1)
    module.model.layers[0].mlp.register_forward_hook(lambda mlp, args, x: change(x))
    with pytest.raises(ValueError, match=f"'model.layers.0.mlp', a LlamaMLP, {cause}"):
        check_mesh(module, cp=2)


@pytest.mark.slow
@every_rank({"cp": 2})
def test_the_same_code_is_right_before_and_after_the_blocks(mesh):
    def mixed(module, args, x):
        return x.cumsum(1) / x.shape[1] + x.roll(1, 1)

    module = language_model()
    for part in module.model.embed_tokens, module.model.norm:
        part.register_forward_hook(mixed)
    assert_like_one_process(module, mesh, packed())


@pytest.mark.slow
def test_a_model_of_any_size_is_checked_on_meta_without_any_rank():
    with torch.device("meta"):
        config = transformers.DeepseekV3Config(num_hidden_layers=4)
        check_mesh(transformers.AutoModelForCausalLM.from_config(config), cp=64)
        hybrid = transformers.AutoModelForCausalLM.from_config(tiny_config("bamba"))
    with pytest.raises(ValueError, match="BambaMixer, mixes tokens along the sequence"):
        check_mesh(hybrid, cp=2)
    with pytest.raises(ValueError, match="not a transformers causal language model"):
        check_mesh(nn.Linear(2, 2), cp=2)
