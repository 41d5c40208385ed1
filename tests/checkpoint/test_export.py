import copy
import json
import re

import pytest
import tokenizers
import torch
import transformers
from compressed_tensors.quantization import disable_quantization
from safetensors.torch import load_file

from fp8fn.checkpoint import export, from_pretrained
from tests.checkpoint.models import hollow, tiny, tiny_gpt2
from tests.checkpoint.trees import assert_identical, listing
from tests.support import error, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

FORMATS = ["hf", "compressed-tensors", "fine-grained"]
TOKENS = torch.arange(24).view(2, 12)
E4M3 = torch.float8_e4m3fn


def llama(**options):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
    module = tiny_llama(**(sizes | options)).eval().requires_grad_(False)
    for x in module.parameters():  # so that rows and tiles need different scales
        x *= torch.linspace(0.5, 2, x.numel()).view(x.shape) * torch.linspace(2, 0.5, x.shape[-1])
    return module


def params_of(module):
    return dict(module.named_parameters())


def reload(path, **options):
    module, report = transformers.AutoModelForCausalLM.from_pretrained(
        path, use_kernels=False, trust_remote_code=False, output_loading_info=True, **options
    )
    assert not any(report.values())
    return module.requires_grad_(False)


def rounded(x, rows, cols):
    """`x` on the e4m3 grid, with a scale for each block."""
    blocks = x.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    amax = blocks.abs().amax((1, 3), keepdim=True)
    top = torch.tensor(448.0)
    return ((blocks * (top / amax)).clamp(-448, 448).to(E4M3).float() * (amax / top)).view(x.shape)


def expected_model(module, format, kept):
    expected = copy.deepcopy(module)
    for name, layer in expected.named_modules():
        if isinstance(layer, torch.nn.Linear) and format != "hf" and name not in kept:
            block = (128, 128) if format == "fine-grained" else (1, layer.in_features)
            layer.weight.data = rounded(layer.weight, *block)
    return expected


def assert_serves(path, module, format, kept):
    loaded, expected = reload(path), expected_model(module, format, kept)
    logits = loaded(TOKENS).logits
    if format == "compressed-tensors":
        # Its loader rounds activations too, which amplifies the last bit of a weight.
        assert 0 < error(logits, module(TOKENS).logits) < 0.1
        options = transformers.CompressedTensorsConfig(dequantize=True)
        loaded = reload(path, quantization_config=options)
        loaded.apply(disable_quantization)  # transformers 5.17 would still round activations
        logits = loaded(TOKENS).logits
    assert error(logits, expected(TOKENS).logits) < 1e-5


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
    moe = tiny("mixtral", num_key_value_heads=1, num_local_experts=2)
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
