"""PEFT models on a mesh, against their own autograd in one process."""

import peft
import pytest
import torch

import fp8fn
from fp8fn.parallel import check_mesh, parallelize
from tests.parallel.adapters import gradients, own_gradients, packed
from tests.parallel.models import batch, language_model
from tests.ranks import Traffic, every_rank
from tests.support import assert_same, with_lora

FP8 = {"skip": "lm_head"}


@pytest.mark.slow
@every_rank(
    {"dp": 2},
    {"tp": 2},
    {"cp": 2},
    {"dp": 3},
    {"tp": 3},
    {"replica": 2, "dp": 2},
    {"dp": 2, "tp": 2},
    {"cp": 2, "tp": 2},
)
def test_raw_gradients_match_one_process(mesh):
    some = ["k_proj", "up_proj", "down_proj", "lm_head"][: 4 if "tp" in mesh.mesh_dim_names else 3]
    cases = [
        ("llama", (6, 1), {"r": 5, "task_type": "CAUSAL_LM"}, {}),
        ("qwen2", (6, 6), {"r": 1, "target_modules": some}, {"remat": "model.layers"}),
    ]
    for family, heads, config, options in cases:
        base = language_model(family, heads, layers=1, head_dim=6, tie_word_embeddings=False)
        module, data = with_lora(base, **config), packed()
        model = parallelize(module, mesh, "none", **options)
        assert_same(gradients(model, *data), own_gradients(module, *data), 5e-5)


@pytest.mark.slow
@every_rank({"dp": 2}, {"tp": 2}, {"dp": 2, "tp": 2})
def test_fp8_gradients_are_close_to_those_of_one_rank(mesh):
    module, data = with_lora(language_model(heads=(6, 1), layers=1), r=3), packed()
    for recipe, stored, options in [
        ("rowwise", True, {"remat": "model.layers"}),
        ("rowwise", False, {"fuse": False}),
        ("delayed", False, {}),
    ]:
        model = parallelize(module, mesh, recipe, **FP8, **options)
        single = fp8fn.transform(module, recipe, **FP8, **options)
        assert ("fused: base_model.model.model.layers.0.mlp" in repr(model)) == (
            "fuse" not in options
        )
        assert_same(*(gradients(m, *data, stored=stored) for m in (model, single)), 1e-3)


@pytest.mark.slow
@every_rank({"tp": 2})
def test_fused_adapters_compile_as_one_graph(mesh):
    module = with_lora(language_model(layers=1), target_modules=["v_proj", "up_proj", "down_proj"])
    model, data = parallelize(module, mesh, **FP8), packed(2)

    def compile(f):
        return torch.compile(f, backend="aot_eager", fullgraph=True)

    compiled = gradients(model, *data, stored=True, wrap=compile)
    assert_same(compiled, gradients(model, *data, stored=True), 1e-3)


@pytest.mark.slow
@every_rank({"tp": 2})
def test_tokens_are_gathered_in_fp8_and_adapters_send_only_their_rank(mesh):
    module = with_lora(language_model(layers=1), r=2)
    model, (tokens, _) = parallelize(module, mesh, **FP8), batch(size=1, length=8)
    with torch.no_grad(), Traffic() as traffic:
        model.apply(*model.init(), tokens)
    floats = [size for dtype, size in traffic.of("all_gather") if dtype == torch.float32]
    assert floats == [4 * 2 * 4] * 5 + [4 * 36 * 4]  # four tokens: five adapters, and the head


@pytest.mark.slow
@every_rank({"dp": 2}, {"cp": 2}, {"tp": 2})
def test_what_takes_the_forward_of_peft_matches_one_process(mesh):
    def base():
        return language_model(layers=1, tie_word_embeddings=False)

    several = with_lora(base(), lora_dropout=0.5).eval()
    several.add_adapter("other", peft.LoraConfig(r=3, init_lora_weights=False))
    several.base_model.set_adapter(["default", "other"])
    modules = [several]
    if "tp" not in mesh.mesh_dim_names:
        ia3 = peft.IA3Config(init_ia3_weights=False, task_type="CAUSAL_LM")
        modules += [
            with_lora(base(), use_dora=True),
            with_lora(base(), target_modules=["embed_tokens"], modules_to_save=["lm_head"]),
            peft.get_peft_model(base(), ia3),
        ]
    for module in modules:
        model, data = parallelize(module, mesh, "none"), packed()
        assert_same(gradients(model, *data), own_gradients(module, *data), 5e-5)


@pytest.mark.parametrize(
    ("config", "axis", "message"),
    [
        (peft.LoraConfig(use_dora=True), "tp", "q_proj', which PEFT's DoraLinearVariant"),
        (peft.AdaLoraConfig(total_step=9), "dp", "PEFT's adalora cannot run on the axis 'dp'"),
        (peft.LoraConfig(target_parameters=["up_proj.weight"]), "dp", "target_parameters"),
        (peft.LoraConfig(alora_invocation_tokens=[1], task_type="CAUSAL_LM"), "cp", "ALora"),
        *[
            (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), axis, "prompt_")
            for axis in ("cp", "tp")
        ],
    ],
)
def test_what_a_mesh_cannot_run_is_refused_by_name(config, axis, message):
    module = peft.get_peft_model(language_model(layers=1, tie_word_embeddings=False), config)
    check_mesh(module, **{axis: 1})
    with pytest.raises(ValueError, match=message):
        check_mesh(module, **{axis: 2})
