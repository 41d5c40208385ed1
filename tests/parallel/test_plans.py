"""Derived tensor-parallel plans. tests/parallel/test_families.py has more types."""

import fnmatch
import functools

import peft
import pytest
import torch
import transformers

import fp8fn
from benchmarks.tiny_models import build, tiny_config
from fp8fn import checkpoint
from fp8fn.parallel import P, check_mesh, parallelize, unshard
from fp8fn.parallel._pipeline.probe import label_shift
from fp8fn.parallel._plan.assign import assign
from fp8fn.parallel._plan.repeats import find_repeats
from tests.parallel.adapters import gradients, own_gradients, packed
from tests.parallel.models import batch, language_model, loss_and_grads, own_loss_and_grads
from tests.ranks import every_rank
from tests.support import assert_same, with_lora

NO_TOKENS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])


def phi3(heads=(6, 2), **options):
    sizes = {"hidden_size": 24, "intermediate_size": 24, "layers": 1}
    return language_model("phi3", heads, **sizes | NO_TOKENS | options)


def on_meta(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_neox", "cohere", "starcoder2"])
def test_it_agrees_with_the_plan_of_the_config(name):
    module = on_meta(tiny_config(name))
    styles = assign(module, None, 2, 0).styles
    # Loading a compressed-tensors model adds experts to the plan of the config's class.
    plan = {k: v for k, v in module.config.base_model_tp_plan.items() if "experts" not in k}
    for glob, theirs in plan.items():
        layers = fnmatch.filter(dict(module.named_modules()), f"*.{glob}")
        ours = "vocabulary" if "embed" in glob else "row" if "row" in theirs else "column"
        assert {styles[layer] for layer in layers} == {ours}
    assert "split" in styles.values()


def test_a_full_size_model_needs_no_weights_and_leaves_no_trace():
    module = on_meta(transformers.Phi3Config(num_hidden_layers=2, num_key_value_heads=8))
    before = torch.get_rng_state(), module.config.to_dict()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        plan = assign(module, None, 8, 3)
    assert plan.parts["model.layers.1.self_attn.qkv_proj"] == (3072, 768, 768)
    assert plan.parts["model.layers.1.mlp.gate_up_proj"] == (8192, 8192)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == module.config.to_dict()


@every_rank({"tp": 2}, {"tp": 3}, {"dp": 2, "tp": 2})
def test_fused_projections_and_what_belongs_to_each_head(mesh):
    modules = [
        phi3((6, 6)),
        phi3((6, 1), intermediate_size=22),  # every rank needs the one key-value head
        language_model("cohere", layers=1, use_qk_norm=True, **NO_TOKENS),
        language_model("olmo2", layers=1, hidden_size=24, **NO_TOKENS),
        language_model("stablelm", (6, 1), 1, hidden_size=48, head_dim=8, qk_layernorm=True),
    ]
    for module in modules:
        for param in module.parameters():
            param.data += 0.1 * torch.randn_like(param)
        model, data = parallelize(module, mesh, "none", remat="model.layers.*"), batch()
        assert repr(model).endswith("tp shards the tokens")
        assert_same(loss_and_grads(model, *data), own_loss_and_grads(module, *data), 2e-5)


@every_rank({"tp": 2})
def test_blocks_that_repeat_get_one_plan_and_one_that_differs_its_own(mesh):
    module, data = phi3(layers=7), batch()
    module.model.layers[4].mlp.activation_fn = torch.nn.Softmax(-1)
    assert find_repeats(module) == {f"model.layers.{n}": "model.layers.1" for n in (2, 3, 5)}
    model = parallelize(module, mesh, "none")
    sharded = ["tp" in model.specs[f"model.layers.{n}.mlp.down_proj.weight"] for n in range(7)]
    assert sharded == [True] * 4 + [False] + [True] * 2
    assert_same(loss_and_grads(model, *data), own_loss_and_grads(module, *data), 2e-5)


@every_rank({"tp": 2})
def test_a_plan_of_the_users_gets_the_parts_and_the_norms(mesh):
    olmo = language_model("olmo2", layers=1, hidden_size=24, **NO_TOKENS)
    grouped = language_model(heads=(4, 2), layers=1)  # whose keys and values the plan leaves out
    for module, columns in (phi3(), "*.qkv_proj"), (olmo, "*.[qkv]_proj"), (grouped, "*.q_proj"):
        plan, data = {columns: "column", "*.o_proj": "row"}, batch()
        model = parallelize(module, mesh, "none", plan=plan)
        assert_same(loss_and_grads(model, *data), own_loss_and_grads(module, *data), 2e-5)


@every_rank({"tp": 2})
def test_code_that_needs_all_features_or_all_tokens_gets_them(mesh):
    class Mixing(torch.nn.Module):
        def __init__(self, dim):
            super().__init__()
            self.dim = dim

        def forward(self, x):
            return x + x.detach().cumsum(self.dim)  # which no gradient shows

    module, data = language_model(layers=2), batch()
    module.model.layers[1].mlp.act_fn = Mixing(-1)
    module.model.layers[1].input_layernorm = Mixing(-2)
    model = parallelize(module, mesh, "none")
    assert "does not shard the tokens\n  tp leaves whole: model.layers.*.mlp.gate" in repr(model)
    assert model.specs["model.layers.1.self_attn.o_proj.weight"] == P(None, "tp")
    assert_same(loss_and_grads(model, *data), own_loss_and_grads(module, *data), 2e-5)


@every_rank({"tp": 2})
def test_a_plan_holds_with_padding_and_says_what_the_ranks_share(mesh):
    module, (tokens, labels) = build("diffllama", num_hidden_layers=1), batch()
    mask = (torch.arange(7) < 7 - torch.arange(4)[:, None]).long()
    model = parallelize(module, mesh, "none")
    found, (grads, _) = model.value_and_grad(
        *model.init(), tokens, labels=labels, attention_mask=mask
    )
    expected = own_loss_and_grads(module, tokens, labels, attention_mask=mask)
    assert_same((found, unshard(grads, model.specs, mesh)), expected, 2e-5)
    assert (model.shards_logits, model.dropout_rank) == (True, 0)
    assert parallelize(phi3(), mesh).dropout_rank == mesh.get_rank()


def test_a_bias_on_keys_that_all_heads_share_is_not_sliced():
    plan = assign(on_meta(tiny_config("persimmon")), None, 2, 0)
    assert (plan.whole, plan.slices) == ([], {})


def test_noise_on_the_embeddings_leaves_the_blocks_sharded():
    module = phi3()
    module.model.embed_tokens.register_forward_hook(lambda _, __, y: y + torch.rand_like(y))
    assert not assign(module, None, 2, 0).whole


@pytest.mark.parametrize("training", [True, False])
def test_a_weight_that_either_mode_reads_for_itself_stays_whole(training):
    module = language_model(layers=1, attention_dropout=0.5)

    class Reads(type(module.model.layers[0].mlp)):
        def forward(self, x):
            hidden = self.up_proj(x) * self.gate_proj(x)
            direct = self.training == training
            return hidden @ self.down_proj.weight.T if direct else self.down_proj(hidden)

    module.model.layers[0].mlp = Reads(module.config)
    whole = assign(module, None, 2, 0).whole
    assert {name.rpartition(".")[2] for name in whole} == {"gate_proj", "up_proj", "down_proj"}


@every_rank({"tp": 2})
@pytest.mark.slow
def test_fp8_layers_under_lora_match_one_process(mesh):
    for heads in (6, 2), (6, 1):
        module, data = with_lora(phi3(heads), r=3), packed()
        for stored in False, True:
            models = (
                parallelize(module, mesh, skip="lm_head"),
                fp8fn.transform(module, skip="lm_head"),
            )
            assert_same(*(gradients(model, *data, stored=stored) for model in models), 1e-3)


@every_rank({"tp": 2})
@pytest.mark.slow
def test_other_methods_of_peft_match_one_process(mesh):
    for config in (
        peft.LoraConfig(target_modules=["embed_tokens", "q_proj"], init_lora_weights=False),
        peft.LoraConfig(modules_to_save=["lm_head"], init_lora_weights=False),
        peft.IA3Config(init_ia3_weights=False),
    ):
        module = peft.get_peft_model(language_model(layers=1, tie_word_embeddings=False), config)
        model, data = parallelize(module, mesh, "none"), packed()
        assert "whole" not in repr(model)
        assert_same(gradients(model, *data), own_gradients(module, *data), 5e-5)


@every_rank({"tp": 2})
def test_files_of_a_fused_model_are_read_in_their_own_order(mesh, tmp_path):
    module = phi3()
    if torch.distributed.get_rank() == 0:
        checkpoint.export(tmp_path / "model", module, dict(module.named_parameters()))
    torch.distributed.barrier()
    model = parallelize(module, mesh)
    params, _ = checkpoint.from_pretrained(module, tmp_path / "model", model.specs, mesh)
    assert_same(params, model.init()[0], 0)
    assert_same(unshard(params, model.specs, mesh), dict(module.named_parameters()), 0)


@every_rank({"tp": 2})
@pytest.mark.slow
def test_latent_attention_compiles_as_one_graph(mesh):
    module, data = build("minicpm3", num_hidden_layers=1), batch()
    compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    found = loss_and_grads(parallelize(module, mesh, "none"), *data, compiled)
    assert_same(found, own_loss_and_grads(module, *data), 2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_default_dtype_does_not_change_a_plan(dtype):
    module = phi3()
    expected = assign(module, None, 2, 0)
    try:
        torch.set_default_dtype(dtype)
        assert assign(module, None, 2, 0) == expected
        assert label_shift(module, None) == 1
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_refusal_names_its_cause():
    with pytest.raises(ValueError, match=r"tp=4 would cut through a head.*6 query heads and 2 key"):
        check_mesh(phi3(), tp=4)
    for module in phi3(), language_model(heads=(6, 2), layers=1):  # only the middle rank straddles
        with pytest.raises(ValueError, match="tp=3 would cut through a head"):
            check_mesh(module, tp=3)
    with pytest.raises(ValueError, match="nothing to shard in the blocks of MambaForCausalLM"):
        check_mesh(on_meta(tiny_config("mamba", num_hidden_layers=1)), tp=2)
    vision = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    with pytest.raises(ValueError, match=r"a run on a few tokens.*For ViTModel, pass plan="):
        check_mesh(transformers.ViTModel(vision), tp=2)
