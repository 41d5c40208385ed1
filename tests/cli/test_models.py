"""What --model loads, against the model that transformers loads from the same folder."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fp8fn
from fp8fn import checkpoint
from fp8fn.checkpoint import _serving
from fp8fn.cli import UserError, models
from tests.checkpoint.models import (
    TOKENS,
    logits,
    params_of,
    reload,
    reload_dequantized,
    tiny,
    tiny_gemma3_with_vision,
    tiny_gpt2,
    tiny_kimi_linear,
    tiny_mixtral,
    tiny_qwen3_5_with_vision,
)
from tests.cli.commands import save_model
from tests.support import assert_same, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")


def first_logits(source):
    model, (params, buffers) = (
        fp8fn.transform(source.module, "none", training=False),
        source.init(0),
    )
    model.buffers.update(buffers)
    return model.apply(params, {}, TOKENS).logits


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("build", "changes"),
    [
        (tiny_llama, {"attn_implementation": "kernels-community/flash-attn2"}),
        (tiny_llama, {"_attn_implementation": "flash_attention_2"}),
        (tiny_llama, {"_attn_implementation_internal": "kernels-community/flash-attn2"}),
        (tiny_gemma3_with_vision, {"attn_implementation": {"text_config": "some/kernel"}}),
        (
            tiny_mixtral,
            {"attn_implementation": "some/kernel", "experts_implementation": "sonicmoe"},
        ),
    ],
)
def test_no_kernel_is_fetched_whatever_the_config_names(build, changes, tmp_path, monkeypatch):
    asked = []

    def fetch(*args, **options):
        asked.append(args)
        raise FileNotFoundError

    monkeypatch.setattr(transformers.integrations.hub_kernels, "get_kernel", fetch)
    edit_config(save_model(tmp_path, module := build()), **changes)
    source = models.load(str(tmp_path))
    assert_same(first_logits(source), logits(module), 1e-5)
    checkpoint.export(tmp_path / "out", source.module, source.init(0)[0])
    assert_same(logits(reload(tmp_path / "out")), logits(module))
    assert not asked


@pytest.mark.slow
def test_no_kernel_is_fetched_by_a_model_that_does_so_on_import(tmp_path):
    (tmp_path / "kernels.py").write_text("__version__ = '9.9'\nraise SystemExit('imported')")
    Path("text.txt").write_text("the a of")
    neo = {"num_layers": 1, "attention_types": [[["global"], 1]]}
    transformers.AutoConfig.for_model("gpt_neo", **neo).save_pretrained(
        save_model(tmp_path / "neo")
    )
    command = [sys.executable, "-m", "fp8fn", "data", "--model", "neo", "--data", "text.txt"]
    assert "4 tokens" in subprocess.check_output(command, text=True)


def test_length_is_checked_against_the_text_config(tmp_path):
    source = models.load(str(save_model(tmp_path, tiny_gemma3_with_vision())))
    source.check_length(32)
    with pytest.raises(UserError, match="takes at most 32"):
        source.check_length(33)


def test_tower_that_is_left_out_is_announced(tmp_path):
    source = models.load(str(save_model(tmp_path, module := tiny_qwen3_5_with_vision())))
    assert "(vision) are left out" in source.notes[0]
    with pytest.warns(UserWarning, match="left out: 'model.visual"):
        assert_same(first_logits(source), logits(module), 1e-5)


def test_tensor_that_is_left_out_of_rearranged_files_is_announced(tmp_path):
    file = save_model(tmp_path, tiny_kimi_linear()) / "model.safetensors"
    save_file(load_file(file) | {"value_head.weight": torch.ones(2)}, file, {"format": "pt"})
    with pytest.warns(UserWarning, match="left out: 'value_head.weight'"):
        models.load(str(tmp_path)).init(0)


def test_older_config_keeps_its_generation_settings_and_names_no_absent_code(tmp_path):
    (save_model(tmp_path) / "generation_config.json").unlink()
    edit_config(tmp_path, do_sample=True, top_k=7, auto_map={"AutoModelForCausalLM": "own.Llama"})
    source = models.load(str(tmp_path))
    checkpoint.export(tmp_path / "out", source.module, source.init(0)[0])
    assert (loaded := reload(tmp_path / "out")).generation_config.top_k == 7
    assert not hasattr(loaded.config, "auto_map")


def test_tied_config_with_a_stored_head_of_its_own_uses_that_head(tmp_path):
    edit_config(save_model(tmp_path), tie_word_embeddings=True)
    source, expected = models.load(str(tmp_path)), logits(reload(tmp_path))
    assert_same(first_logits(source), expected, 1e-5)
    checkpoint.export(tmp_path / "out", source.module, source.init(0)[0])
    assert_same(logits(reload(tmp_path / "out")), expected)


def test_tied_head_that_is_stored_twice_stays_tied(tmp_path):
    file = save_model(tmp_path, tiny_llama(tie_word_embeddings=True)) / "model.safetensors"
    stored = load_file(file)
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, file)
    assert "lm_head.weight" not in models.load(str(tmp_path)).init(0)[0]


@pytest.mark.parametrize("format", ["compressed-tensors", "fine-grained"])
def test_model_in_fp8_loads_and_stays_as_it_is_under_adapters(format, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    module, folder = tiny_llama(**sizes, num_key_value_heads=2), tmp_path / "fp8"
    tokenizer = models.load(str(save_model(tmp_path / "source"))).tokenizer
    checkpoint.export(folder, module, params_of(module), format=format, tokenizer=tokenizer)
    source = models.load(str(folder))
    assert_same(first_logits(source), logits(reload_dequantized(folder)), 1e-5)

    exact = {"fine-grained": "blockwise_exact", "compressed-tensors": "rowwise_exact"}
    assert list(filter(source.takes_dither, ["rowwise", *exact.values()])) == [exact[format]]

    source, name = source.with_adapters(2, 4, None), "model.layers.0.mlp.up_proj"
    params, _ = source.init(0, quantize=fp8fn.transform(source.module, skip=source.head))
    stored = load_file(folder / "model.safetensors")[f"{name}.weight"]
    assert_same(params[f"base_model.model.{name}.base_layer.weight"].data, stored)


@pytest.mark.parametrize("format", ["compressed-tensors", "fine-grained"])
def test_experts_in_fp8_load_with_their_scales(format, tmp_path):
    experts = {"moe_intermediate_size": 128, "num_experts": 2, "num_experts_per_tok": 1}
    module = tiny("qwen3_moe", hidden_size=128, num_key_value_heads=2, **experts)
    stored = load_file(file := save_model(tmp_path / "fp8", module) / "model.safetensors")
    values, suffix = dict(stored), _serving.SCALE_SUFFIXES[format]
    block = (128, 128) if format == "fine-grained" else (1, -1)
    for name in [name for name in values if name.endswith("_proj.weight")]:
        q = fp8fn.quantize(stored[name], block=block)
        stored[name], stored[name + suffix], values[name] = q.data, q.scale, fp8fn.dequantize(q)
    save_file(values, file, {"format": "pt"})
    expected = logits(reload(file.parent))
    save_file(stored, file, {"format": "pt"})
    quantization = _serving.quantization_config(format, ["lm_head", "model.layers.0.mlp.gate"])
    edit_config(file.parent, quantization_config=quantization)
    assert_same(first_logits(models.load(str(file.parent))), expected, 1e-5)


def test_other_quantization_is_refused_by_name(tmp_path):
    edit_config(save_model(tmp_path), quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(UserError, match="quantized with awq"):
        models.load(str(tmp_path))


@pytest.mark.parametrize("build", [tiny_gpt2, tiny_mixtral, tiny_gemma3_with_vision])
def test_new_adapters_change_nothing_and_are_all_that_a_run_saves(build, tmp_path):
    source = models.load(str(save_model(tmp_path / "base", module := build())))
    source = source.with_adapters(2, 4, None)
    assert_same(first_logits(source), logits(module), 1e-5)
    source.save(tmp_path / "saved")
    saved = models.read_saved(tmp_path / "saved")
    assert saved.identity() == source.identity()
    names = list(saved.weights(torch.float32)["params"])
    assert names == [name for name in params_of(source.module) if ".lora_" in name]
    assert not any("vision" in name or "lm_head" in name for name in names)


def test_targets_are_names_or_globs(tmp_path):
    source = models.load(str(save_model(tmp_path)))

    def layers(*targets):
        names = source.with_adapters(2, 4, targets).weights(torch.float32)["params"]
        return [name.split(".layers.")[1].split(".lora_A")[0] for name in names if "lora_A" in name]

    assert layers("q_proj") == ["0.self_attn.q_proj", "1.self_attn.q_proj"]
    assert layers("layers.1.mlp") == [f"1.mlp.{name}_proj" for name in ("gate", "up", "down")]
    assert layers("*.0.*.[kv]_proj") == ["0.self_attn.k_proj", "0.self_attn.v_proj"]
    with pytest.raises(UserError, match=r"'qproj' matches no .*q_proj"):
        layers("qproj")
