"""PEFT models in from_pretrained and export. PEFT and transformers are the references."""

import copy

import pytest
import torch

import fp8fn
from fp8fn.checkpoint import export, from_pretrained
from fp8fn.parallel import parallelize, unshard
from tests.checkpoint.models import (
    hollow,
    logits,
    params_of,
    reload,
    reload_dequantized,
    tiny_gpt2,
    tiny_mixtral,
)
from tests.ranks import every_rank
from tests.support import assert_same, error, tiny_llama

pytestmark = pytest.mark.filterwarnings(
    "error:from_pretrained", "ignore:You passed `quantization_config`", "ignore:::peft"
)


def llama():
    return tiny_llama(num_hidden_layers=1, num_key_value_heads=2)


def tied():
    return tiny_llama(num_hidden_layers=1, tie_word_embeddings=True)


def wide():
    return tiny_llama(
        hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_key_value_heads=2
    )


CASES = {
    "all linear": (llama, {}),
    "dora": (llama, {"use_dora": True, "use_rslora": True}),
    "conv1d": (tiny_gpt2, {"bias": "all"}),
    "tied head": (tied, {"target_modules": ["lm_head", "embed_tokens"]}),
    "saved modules": (tied, {"modules_to_save": ["lm_head", "norm"]}),
    "experts": (tiny_mixtral, {"target_modules": ["q_proj"], "target_parameters": ["down_proj"]}),
}


def adapted(base, **options):
    import peft

    defaults = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(base, peft.LoraConfig(**defaults | options))


def as_if_trained(module):
    for param in module.parameters():
        if param.requires_grad:
            param.data += 0.05 * torch.randn_like(param)
    return module


def trained_part(module):
    return {name: x for name, x in module.named_parameters() if x.requires_grad}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_merged_model_and_adapter_both_load_as_the_adapted_model(case, tmp_path):
    import peft

    build, options = CASES[case]
    build().save_pretrained(tmp_path / "base")
    module = as_if_trained(adapted(reload(tmp_path / "base"), **options))
    expected, params = logits(module), copy.deepcopy(params_of(module))
    assert error(logits(reload(tmp_path / "base")), expected) > 0.02

    export(tmp_path / "merged", module, params_of(module))
    assert_same(logits(reload(tmp_path / "merged")), expected, 1e-5)
    export(tmp_path / "adapter", module, trained_part(module), format="adapter")
    loaded = peft.PeftModel.from_pretrained(reload(tmp_path / "base"), tmp_path / "adapter")
    assert_same(logits(loaded), expected)
    assert_same(params_of(module), params)


def test_injected_adapters_export_too(tmp_path):
    import peft

    llama().save_pretrained(tmp_path / "base")
    module = reload(tmp_path / "base")
    module.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), "mine")
    export(tmp_path / "merged", module, params_of(module))
    assert_same(logits(reload(tmp_path / "merged")), logits(module), 1e-5)
    export(tmp_path / "adapter", module, params_of(module), format="adapter")
    loaded = peft.PeftModel.from_pretrained(reload(tmp_path / "base"), tmp_path / "adapter")
    assert_same(logits(loaded), logits(module))


@pytest.mark.parametrize("format", ["compressed-tensors", "fine-grained"])
@pytest.mark.slow
def test_fp8_formats_hold_the_weights_that_peft_merges(format, tmp_path):
    module = as_if_trained(adapted(wide()))
    export(tmp_path / "ours", module, params_of(module), format=format)
    merged = module.merge_and_unload()
    export(tmp_path / "theirs", merged, params_of(merged), format=format)
    ours, theirs = (logits(reload_dequantized(tmp_path / name)) for name in ("ours", "theirs"))
    assert_same(ours, theirs)


def test_small_update_survives_a_merge_into_the_fp8_grid_that_its_base_came_from(tmp_path):
    base, name = wide(), "model.layers.0.mlp.up_proj"
    export(tmp_path / "base", base, params_of(base), format="fine-grained")
    module = hollow(lambda: adapted(wide(), target_modules=["up_proj"], lora_alpha=4))
    model = fp8fn.transform(module, skip="*lm_head")
    params, _ = from_pretrained(module, tmp_path / "base", quantize=model)
    a, b = (params[f"base_model.model.{name}.lora_{x}.default.weight"] for x in "AB")
    update = b.normal_(std=1e-3) @ a
    export(tmp_path / "out", module, params, format="fine-grained")
    before, after = (reload(tmp_path / x).get_submodule(name).weight for x in ("base", "out"))
    assert ((after - before) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("build", [llama, tiny_gpt2])
@pytest.mark.slow
def test_module_form_exports_with_the_base_that_it_holds_in_fp8(build, tmp_path):
    import peft

    base = build().requires_grad_(False)
    model = fp8fn.transform(base, skip="lm_head")
    params = model.quantize_frozen(model.init()[0])
    module = as_if_trained(adapted(model.to_module(params)))
    export(tmp_path / "merged", module, params_of(module))
    export(tmp_path / "adapter", module, params_of(module), format="adapter")
    for name, x in params.items():
        if isinstance(x, fp8fn.Quantized):
            base.get_parameter(name).copy_(fp8fn.dequantize(x))
    expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_same(trained_part(module), {n: params_of(expected)[n] for n in trained_part(module)})
    assert_same(logits(reload(tmp_path / "merged")), logits(expected), 1e-5)


def test_disabled_adapters_are_not_merged(tmp_path):
    module = as_if_trained(adapted(llama()))
    with module.disable_adapter():
        export(tmp_path, module, params_of(module))
        assert_same(logits(reload(tmp_path)), logits(module))


def test_adapter_that_would_lose_something_is_refused(tmp_path):
    plain, module = llama(), adapted(llama())
    with pytest.raises(ValueError, match="has no adapter"):
        export(tmp_path, plain, params_of(plain), format="adapter")
    module.get_base_model().model.norm.requires_grad_()
    with pytest.raises(ValueError, match=r"no place for the trained .*norm\.weight"):
        export(tmp_path, module, params_of(module), format="adapter")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_new_adapters_start_as_peft_starts_them(case, tmp_path):
    build, options = CASES[case]
    (base := build()).save_pretrained(tmp_path)
    module = hollow(lambda: adapted(build(), r=16, **options))
    params, other = (from_pretrained(module, tmp_path, seed=seed)[0] for seed in (0, 1))
    expected = params_of(adapted(base, r=16, **options))
    assert list(params) == list(expected)
    for name, x in params.items():
        if "lora_A" in name or "lora_embedding_B" in name:
            assert not torch.equal(x, other[name])
            assert x.std() / expected[name].detach().std() == pytest.approx(1, abs=0.15)
        else:
            assert_same(x, expected[name], 1e-6)


@pytest.mark.slow
@every_rank({"dp": 2}, {"tp": 2})
def test_every_mesh_gets_the_same_adapters_over_an_fp8_base(mesh, tmp_path):
    llama().save_pretrained(tmp_path / "base")  # on the first rank
    torch.distributed.barrier()
    module = hollow(lambda: adapted(llama()))
    single, model = (
        fp8fn.transform(module, skip="*lm_head"),
        parallelize(module, mesh, skip="*lm_head"),
    )
    whole, _ = from_pretrained(module, tmp_path / "base", quantize=single, seed=3)
    shards, _ = from_pretrained(
        module, tmp_path / "base", model.specs, mesh, quantize=model, seed=3
    )
    in_fp8 = [name for name, x in shards.items() if isinstance(x, fp8fn.Quantized)]
    assert in_fp8 == [name for name in whole if "base_layer" in name]
    for tree in (whole, shards):
        tree.update({name: fp8fn.dequantize(tree[name]) for name in in_fp8})
    assert_same(unshard(shards, model.specs, mesh), whole)
