"""fp8fn export of trained runs, as transformers and PEFT load it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.models import (
    logits,
    params_of,
    reload,
    reload_dequantized,
    tiny_gemma3_with_vision,
)
from tests.cli.commands import assert_refused, fp8fn, save_model, tiny_run, train_on
from tests.support import assert_same, error, tiny_llama

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:You passed `quantization_config`"),
]


def export(out, *flags):
    result = fp8fn("export", "run", out, *flags)
    assert result.exit_code == 0, result.output
    return Path(out)


def test_multimodal_model_keeps_its_tower_and_its_files(tmp_path):
    module = tiny_gemma3_with_vision().bfloat16()
    flags = tiny_run(tmp_path, module)
    files = {
        "preprocessor_config.json": {"image_processor_type": "Gemma3ImageProcessor"},
        "processor_config.json": {"image_seq_length": 1},
        "video_preprocessor_config.json": {"fps": 2},
        "generation_config.json": {"temperature": 0.5},  # which save_pretrained refuses
    }
    for name, content in files.items():
        Path("model", name).write_text(json.dumps(content))
    train_on(1, *flags, "--steps", 2, "--lr", 0.5, "--weight-decay", 0, "--out", "run")
    Path("model").rename("gone")

    plain, fp8 = export("plain"), export("fp8", "--format", "compressed-tensors")
    for folder in (plain, fp8):
        for name, content in files.items():
            assert content.items() <= json.loads((folder / name).read_text()).items()
    before, after = params_of(module.float()), params_of(reload(plain))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == [name for name in before if "language_model" in name]
    assert 0 < error(logits(reload_dequantized(fp8)), logits(reload(plain))) < 0.1

    auto = export("auto", "--dtype", "auto")
    assert {x.dtype for x in load_file(auto / "model.safetensors").values()} == {torch.bfloat16}
    assert_same(logits(reload(auto)), logits(reload(plain, dtype=torch.bfloat16)))
    assert_refused(fp8fn("export", "run", "out", "--format", "adapter"), "for a run with --lora")


def test_lora_run_gives_an_adapter_or_a_merged_model_even_after_its_base_has_moved(tmp_path):
    import peft

    module = tiny_llama(num_hidden_layers=1, tie_word_embeddings=True)
    train_on(1, *tiny_run(tmp_path, module), "--lora", 2, "--lr", 0.1, "--out", "run")
    expected = logits(
        peft.AutoPeftModelForCausalLM.from_pretrained(export("adapter", "--format", "adapter"))
    )
    assert error(logits(module), expected) > 0.02
    assert_same(logits(reload(export("merged"))), expected, 1e-5)

    Path("model").rename("moved")
    assert_refused(fp8fn("export", "run", "out"), "no longer in .*--model")
    other = save_model(
        tmp_path / "other", tiny_llama(**{"num_hidden_layers": 1, "tie_word_embeddings": True})
    )
    assert_refused(fp8fn("export", "run", "out", "--model", other), "not those that the adapters")
    assert_same(logits(reload(export("out", "--model", "moved"))), expected, 1e-5)
    again = export("again", "--model", "moved", "--format", "adapter")
    assert_same(logits(peft.AutoPeftModelForCausalLM.from_pretrained(again)), expected)
