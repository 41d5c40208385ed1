import copy
import json
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from fp8fn.checkpoint import export, from_pretrained
from tests.checkpoint.models import (
    TOKENS,
    hollow,
    logits,
    params_of,
    reload,
    reload_dequantized,
    rounded,
    tiny,
    tiny_deepseek_v2,
    tiny_gemma3_with_vision,
    tiny_gpt2,
    tiny_qwen3_5_with_vision,
)
from tests.checkpoint.trees import assert_identical, listing
from tests.support import error, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

FORMATS = ["hf", "compressed-tensors", "fine-grained"]
E4M3 = torch.float8_e4m3fn


def llama(**options):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
    module = tiny_llama(**(sizes | options)).eval().requires_grad_(False)
    for x in module.parameters():  # so that rows and tiles need different scales
        x *= torch.linspace(0.5, 2, x.numel()).view(x.shape) * torch.linspace(2, 0.5, x.shape[-1])
    return module


def expected_model(module, format, kept):
    expected = copy.deepcopy(module)
    for name, layer in expected.named_modules():
        if isinstance(layer, torch.nn.Linear) and format != "hf" and name not in kept:
            block = (128, 128) if format == "fine-grained" else (1, layer.in_features)
            layer.weight.data = rounded(layer.weight, *block)
    return expected


def assert_serves(path, module, format, kept):
    if format == "compressed-tensors":
        # Its loader rounds activations too, which amplifies the last bit of a weight.
        assert 0 < error(logits(reload(path)), logits(module)) < 0.1
    expected = expected_model(module, format, kept)
    assert error(logits(reload_dequantized(path)), logits(expected)) < 1e-5


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_transformers_computes_the_expected_logits(tmp_path, format, tied):
    module = llama(tie_word_embeddings=tied, attention_bias=True)
    config, params = module.config.to_dict(), copy.deepcopy(params_of(module))
    kept = export(tmp_path / "out", module.config if tied else module, params, format=format)
    assert list(kept) == ([] if format == "hf" else ["lm_head"])
    assert module.config.to_dict() == config
    assert_identical(params, params_of(module))
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert ("lm_head.weight" in stored) != tied
    assert sum(x.dtype == E4M3 for x in stored.values()) == (0 if format == "hf" else 7)
    assert_serves(tmp_path / "out", module, format, kept)


@pytest.mark.parametrize("width", [192, 320])
def test_shapes_that_loaders_misread_stay_in_high_precision(tmp_path, width):
    module = llama(intermediate_size=width)
    kept = export(tmp_path, module, params_of(module), format="fine-grained")
    mlp = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")]
    assert list(kept) == [*mlp, "lm_head"]
    assert f"[{width}, 256]" in kept[mlp[0]]
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["modules_to_not_convert"] == config["ignored_layers"] == list(kept)
    assert_serves(tmp_path, module, "fine-grained", kept)


def test_skipped_layer_takes_those_along_that_loaders_fuse_with_it(tmp_path):
    module = llama(intermediate_size=40)
    kept = export(tmp_path, module, params_of(module), format="compressed-tensors", skip="*.k_proj")
    assert [name.split(".")[-1] for name in kept] == ["q_proj", "k_proj", "v_proj", "lm_head"]
    assert_serves(tmp_path, module, "compressed-tensors", kept)


def test_head_that_transformers_renames_stays_in_high_precision(tmp_path):
    module = tiny("gpt_neox").eval().requires_grad_(False)
    kept = export(tmp_path, module, params_of(module), format="compressed-tensors")
    assert_serves(tmp_path, module, "compressed-tensors", kept)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_model_holds_its_scales_exactly(tmp_path, dtype):
    module, name = llama(), "model.layers.0.mlp.up_proj"
    weight = module.get_submodule(name).weight
    weight[0] = 0
    export(tmp_path, module, params_of(module), format="compressed-tensors", dtype=dtype)
    stored, loaded = load_file(tmp_path / "model.safetensors"), reload(tmp_path)
    assert {x.dtype for x in stored.values()} == {dtype, E4M3}
    scale = loaded.get_submodule(name).weight_scale
    assert_identical(scale, stored[f"{name}.weight_scale"])
    values = stored[f"{name}.weight"].float() * scale.float()
    assert ((values - weight).abs() <= weight.abs() / 16 + scale.float() / 1024).all()
    assert loaded(TOKENS[:1, :2]).logits.isfinite().all()


def test_tokenizer_and_generation_config_go_along(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "fp8": 1}, "?"))
    module, meta = tiny_gpt2(), hollow(tiny_gpt2)
    meta.generation_config.max_new_tokens = 17
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    export(tmp_path, meta, params_of(module), tokenizer=tokenizer)
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("fp8").ids == [1]
    assert reload(tmp_path).generation_config.max_new_tokens == 17
    assert_identical(from_pretrained(meta, tmp_path)[0], params_of(module))


def test_persistent_buffers_are_written_or_asked_for(tmp_path):
    module = tiny_llama()
    module.register_buffer("counts", torch.ones(2, device="meta"))
    with pytest.raises(ValueError, match="'counts' is on the meta device"):
        export(tmp_path, module, params_of(module))
    export(tmp_path, module, params_of(module), buffers={"counts": torch.ones(2)})
    assert_identical(load_file(tmp_path / "model.safetensors")["counts"], torch.ones(2))


def test_bad_input_is_named_and_writes_nothing(tmp_path):
    module, gpt2, name = tiny_llama(), tiny_gpt2(), "model.norm.weight"
    moe = tiny("jetmoe", num_key_value_heads=1, kv_channels=8, num_local_experts=2)
    for model, change, options, message in (
        (module, {}, {"format": "fp8"}, "format must be one of"),
        (module, {}, {"format": "fine-grained"}, "no layer of LlamaForCausalLM would be in FP8"),
        (gpt2, {}, {"format": "compressed-tensors"}, "not Conv1D"),
        (moe, {}, {"format": "compressed-tensors"}, "stacked experts"),
        (module, {}, {"format": "compressed-tensors", "skip": "mlp"}, "export: the skip glob"),
        (module, {"other": torch.ones(1)}, {}, "add 'other'"),
        (module, {name: torch.ones(16)}, {}, f"'{name}' has shape [16]"),
        (module, {name: torch.ones(32).to(E4M3)}, {}, "must be a tensor in high precision"),
        (module, {name: torch.full((32,), torch.nan)}, {}, "not finite"),
        (module, {name: torch.full((32,), 1e6)}, {"dtype": torch.float16}, "not finite"),
        (torch.nn.Linear(1, 1), {}, {}, "must be a transformers model or config"),
    ):
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            export(tmp_path / "out", model, params_of(model) | change, **options)
    assert not listing(tmp_path)


def test_folder_appears_whole_or_not_at_all_and_overwrites_nothing(tmp_path):
    module, out = tiny_llama(), tmp_path / "out"

    class FullDisk:
        def save_pretrained(self, folder):
            assert not out.exists()
            raise OSError("disk full")

    class Latecomer:
        def save_pretrained(self, folder):
            out.mkdir()
            (out / "config.json").write_text("mine")

    with pytest.raises(OSError, match="disk full"):
        export(out, module, params_of(module), tokenizer=FullDisk())
    assert not listing(tmp_path)
    for path, tokenizer in ((out, Latecomer()), (out, None), (out / "config.json", None)):
        with pytest.raises(FileExistsError, match="new or an empty folder"):
            export(path, module, params_of(module), tokenizer=tokenizer)
        assert listing(tmp_path) == {"out": False, "out/config.json": b"mine"}


def test_empty_folder_is_written_into_and_not_replaced(tmp_path, monkeypatch):
    module, inode = tiny_llama(), tmp_path.stat().st_ino
    (tmp_path / "lost+found").mkdir()  # as on a new disk
    monkeypatch.chdir(tmp_path)
    export(".", module, params_of(module))
    assert tmp_path.stat().st_ino == inode
    assert not list(Path().glob(".*"))
    assert_identical(logits(reload(".")), logits(module))


def test_model_that_its_config_would_not_build_is_refused(tmp_path):
    wrapped, pruned, shorter = tiny_llama(), tiny_llama(), tiny_llama()
    wrapped.model.norm = torch.nn.Sequential(wrapped.model.norm)
    pruned.lm_head = torch.nn.Linear(32, 8, bias=False)
    del shorter.model.layers[1]
    for module, message in (
        (wrapped, "no place for 'model.norm.0.weight'"),
        (pruned, "its config builds [64, 32]"),
        (shorter, "needs 'model.layers.1."),
    ):
        with pytest.raises(ValueError, match=re.escape(message)):
            export(tmp_path / "out", module, params_of(module))


def test_subclass_with_a_constructor_of_its_own_exports(tmp_path):
    class Tempered(transformers.LlamaForCausalLM):
        def __init__(self, config, temperature):
            super().__init__(config)

    module = Tempered(tiny_llama().config, 2.0)
    export(tmp_path, module, params_of(module))
    assert_identical(logits(reload(tmp_path)), logits(module))


def test_head_that_was_untied_after_the_config_tied_it_is_kept(tmp_path):
    module = tiny_llama(tie_word_embeddings=True)
    module.lm_head = torch.nn.Linear(32, 64, bias=False)
    export(tmp_path, module, params_of(module))
    assert_identical(logits(reload(tmp_path)), logits(module))


def test_vision_tower_stays_in_high_precision_beside_an_fp8_language_model(tmp_path):
    module = tiny_gemma3_with_vision().requires_grad_(False)
    kept = export(tmp_path, module, params_of(module), format="compressed-tensors")
    assert all(name == "lm_head" or "vision_tower" in name for name in kept)
    assert sum(x.dtype == E4M3 for x in load_file(tmp_path / "model.safetensors").values()) == 7
    image = {"input_ids": torch.tensor([[2, 63, 5]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    expected = expected_model(module, "compressed-tensors", kept)
    assert error(logits(reload_dequantized(tmp_path), **image), logits(expected, **image)) < 1e-5


def test_linear_attention_has_one_precision_for_what_servers_fuse(tmp_path):
    config = tiny_qwen3_5_with_vision().config.text_config
    module = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    options = {"format": "compressed-tensors", "skip": "*.in_proj_z"}
    kept = export(tmp_path, module, params_of(module), **options)
    assert [name.split(".")[-1] for name in kept] == ["in_proj_qkv", "in_proj_z", "lm_head"]
    assert_serves(tmp_path, module, "compressed-tensors", kept)


def test_routers_that_transformers_keeps_in_fp32_are_not_rounded(tmp_path):
    module = tiny_deepseek_v2()
    module.save_pretrained(tmp_path / "source")
    export(tmp_path / "out", module, params_of(module), dtype=torch.bfloat16)
    loaded, expected = reload(tmp_path / "out"), reload(tmp_path / "source", dtype=torch.bfloat16)
    assert_identical(params_of(loaded), params_of(expected))
    assert_identical(logits(loaded), logits(expected))


def test_generation_config_with_a_temperature_alone_is_kept(tmp_path):
    module = tiny_llama()
    module.generation_config.temperature = 0.5
    export(tmp_path, module, params_of(module))
    assert reload(tmp_path).generation_config.temperature == 0.5


@pytest.mark.parametrize("format", FORMATS[1:])
def test_model_that_transformers_dequantized_exports_as_it_computes(tmp_path, format):
    module = llama()
    export(tmp_path / "fp8", module, params_of(module), format=format)
    module = reload_dequantized(tmp_path / "fp8")
    export(tmp_path / "out", module, params_of(module))
    assert_identical(logits(reload(tmp_path / "out")), logits(module))
