"""from_pretrained with dither, with quantize, and on files that are in FP8."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import fp8fn
from fp8fn.checkpoint import export, from_pretrained
from fp8fn.parallel import parallelize, unshard
from tests.checkpoint.models import hollow, tiny_gpt2
from tests.ranks import every_rank
from tests.support import assert_same, tiny_llama

pytestmark = pytest.mark.filterwarnings("error:from_pretrained")

LAYOUTS = {"fine-grained": "_scale_inv", "compressed-tensors": "_scale"}
UP = "model.layers.0.mlp.up_proj.weight"


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1}
    return tiny_llama(num_key_value_heads=2, **sizes)


def values(tree):
    return {
        n: fp8fn.dequantize(x) if isinstance(x, fp8fn.Quantized) else x for n, x in tree.items()
    }


def exported(folder, module, format):
    """The tensors in the files, and the weights that they stand for."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        export(folder, module, dict(module.named_parameters()), format=format)
    if dist.is_initialized():
        dist.barrier()
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name, _ in module.named_parameters():
        data, scale = stored[name].float(), stored.get(name + LAYOUTS[format])
        if scale is not None:
            repeats = [size // count for size, count in zip(data.shape, scale.shape, strict=True)]
            data = data * torch.kron(scale.float(), torch.ones(repeats))
        weights[name] = data
    return stored, weights


def test_dither_is_that_of_init(tmp_path):
    module = tiny_llama(tie_word_embeddings=True).bfloat16()
    module.save_pretrained(tmp_path)
    expected = fp8fn.transform(module.float(), skip="lm_head").init(dither=True)[0]
    assert_same(from_pretrained(module, tmp_path, dither=True)[0], expected)


@pytest.mark.parametrize("format", LAYOUTS)
def test_reads_both_layouts_and_dithers_within_their_intervals(format, tmp_path):
    module = llama()
    stored, expected = exported(tmp_path, module, format)
    assert_same(from_pretrained(module, tmp_path)[0], expected)
    moved = from_pretrained(module, tmp_path, dither=True)[0][UP]
    assert (moved != expected[UP]).float().mean() > 0.9
    block = (128, 128) if format == "fine-grained" else (1, -1)
    again = fp8fn.quantize(moved, block=block, scale=stored[UP + LAYOUTS[format]])
    assert_same(again.data, stored[UP])


@pytest.mark.parametrize("build", [tiny_llama, tiny_gpt2])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise_exact"])
def test_quantizes_frozen_weights_as_it_loads(build, recipe, tmp_path):
    module = build().requires_grad_(False)
    module.save_pretrained(tmp_path)
    model = fp8fn.transform(module, recipe, skip="lm_head")
    empty = hollow(build).requires_grad_(False)
    loaded, _ = from_pretrained(
        empty, tmp_path, quantize=fp8fn.transform(empty, recipe, skip="lm_head")
    )
    assert_same(loaded, model.quantize_frozen(model.init()[0]))
    assert sum(isinstance(x, fp8fn.Quantized) for x in loaded.values()) == len(model.layers)


@pytest.mark.parametrize("format", LAYOUTS)
@every_rank({"dp": 2}, {"tp": 2})
def test_ranks_keep_their_shards_of_fp8_files_as_they_are(mesh, format, tmp_path):
    module, folder = llama().requires_grad_(False), tmp_path / "model"
    stored, expected = exported(folder, module, format)
    model = parallelize(module, mesh, skip="lm_head")
    params, _ = from_pretrained(module, folder, model.specs, mesh, quantize=model)
    assert_same(unshard(params[UP].data, model.specs[UP], mesh), stored[UP])
    assert_same(unshard(values(params), model.specs, mesh), expected)
    tokens, single = torch.arange(8)[None], fp8fn.transform(module, skip="lm_head")
    whole, _ = from_pretrained(module, folder, quantize=single)
    loss = model.apply(params, {}, tokens, labels=tokens).loss
    assert_same(loss, single.apply(whole, {}, tokens, labels=tokens).loss, 1e-3)


def test_scales_in_bytes_are_exponents(tmp_path):
    data, exponents = torch.randn(4, 8).to(torch.float8_e4m3fn), torch.arange(120, 124)[:, None]
    save_file({"weight": data, "weight_scale_inv": exponents.byte()}, tmp_path / "w.safetensors")
    params, _ = from_pretrained(torch.nn.Linear(8, 4, bias=False), tmp_path)
    assert_same(params["weight"], data.float() * 2.0 ** (exponents - 127))


def test_coarse_values_in_a_bf16_file_round_back_to_bf16(tmp_path):
    weight = torch.randint(-8, 8, (16, 16)).bfloat16() / 64
    save_file({"weight": weight}, tmp_path / "w.safetensors")
    params, _ = from_pretrained(torch.nn.Linear(16, 16, bias=False), tmp_path, dither=True)
    assert_same(params["weight"].bfloat16(), weight)
    assert not torch.equal(params["weight"], weight.float())


def test_misuse_is_named(tmp_path):
    module = llama()
    stored, _ = exported(tmp_path, module, "fine-grained")
    with pytest.raises(TypeError, match="quantize must be the result of transform"):
        from_pretrained(module, tmp_path, quantize=True)
    with pytest.raises(ValueError, match="quantize has no frozen FP8 layer"):
        from_pretrained(module, tmp_path, quantize=fp8fn.transform(module))
    save_file(stored | {f"{UP}_scale_inv": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"its scales are \[2, 2\]"):
        from_pretrained(module, tmp_path)
    del stored[f"{UP}_scale_inv"]
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="F8_E4M3 there"):
        from_pretrained(module, tmp_path)
