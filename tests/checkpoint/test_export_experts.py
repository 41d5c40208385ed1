"""Experts in exported folders, as transformers loads them."""

import json

import pytest
import torch
from safetensors.torch import load_file

import fp8fn
from fp8fn.checkpoint import export, from_pretrained
from fp8fn.parallel import parallelize, unshard
from tests.checkpoint.models import logits, params_of, reload, reload_dequantized, rounded, tiny
from tests.checkpoint.trees import assert_identical, listing
from tests.experts import FAMILIES, tiny_moe
from tests.ranks import every_rank
from tests.support import assert_same, error

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

E4M3 = torch.float8_e4m3fn
FP8 = ["compressed-tensors", "fine-grained"]
EXPERTS = "model.layers.0.mlp.experts"


def wide(family, **options):
    """With experts of whole tiles, whose rows and tiles need different scales."""
    width = "moe_intermediate_size" if family.startswith(("qwen", "deep")) else "intermediate_size"
    sizes = {"hidden_size": 128, width: 256, "num_hidden_layers": 1, "initializer_range": 0.05}
    sizes |= {"first_k_dense_replace": 0} if family == "deepseek_v3" else {}
    module = tiny_moe(family, **sizes | options).eval().requires_grad_(False)
    for x in module.parameters():
        x *= torch.linspace(0.5, 2, x.numel()).view(x.shape)
    return module


def expected_params(module, format, kept, *, transposed=False):
    def on_grid(x):
        scale = x.abs().amax(1, keepdim=True) / 448
        by_rows = (x / scale).to(E4M3).float() * scale
        return rounded(x, 128, 128) if format == "fine-grained" else by_rows

    params = params_of(module)
    for name, x in params.items():
        owner = name.rpartition(".")[0]
        if x.ndim == 3 and owner not in kept:
            params[name] = torch.stack([on_grid(m.T).T if transposed else on_grid(m) for m in x])
        elif type(module.get_submodule(owner)) is torch.nn.Linear and owner not in kept:
            params[name] = on_grid(x) if x.ndim == 2 else x
    return params


def assert_loads_as(path, module, format, kept):
    expected = expected_params(module, format, kept)
    assert_same(from_pretrained(module, path)[0], expected, 1e-6)
    loaded = params_of(reload_dequantized(path))
    for name, x in expected.items():
        # transformers 5.17 rounds the experts of this layout to bf16.
        is_narrow = format == "compressed-tensors" and x.ndim == 3
        if is_narrow and torch.equal(loaded[name], loaded[name].bfloat16().float()):
            x = x.bfloat16().float()
        assert error(loaded[name], x) < 1e-6, name


def ignored(path):
    config = json.loads((path / "config.json").read_text())["quantization_config"]
    return config.get("ignore") or config["modules_to_not_convert"]


@pytest.mark.parametrize("family", [*FAMILIES, "llama4_text"])
def test_high_precision_loads_as_the_model(family, tmp_path):
    module = tiny_moe(family)
    export(tmp_path, module, params_of(module))
    assert_identical(dict(reload(tmp_path).state_dict()), dict(module.state_dict()))


@pytest.mark.parametrize("format", FP8)
@pytest.mark.parametrize(
    ("family", "block", "projections"),
    [
        ("mixtral", "block_sparse_moe", ["w1", "w2", "w3"]),
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("deepseek_v3", "mlp", ["gate_proj", "up_proj", "down_proj"]),
    ],
)
@pytest.mark.slow
def test_each_projection_is_a_dense_fp8_layer(family, block, projections, format, tmp_path):
    module, block = wide(family), f"model.layers.0.{block}"
    kept = export(tmp_path, module, params_of(module), format=format)
    stored = load_file(tmp_path / "model.safetensors")
    weights = {f"{block}.experts.{e}.{name}.weight" for e in range(4) for name in projections}
    scales = {key + ("_scale_inv" if format == "fine-grained" else "_scale") for key in weights}
    assert {key for key in stored if ".experts." in key} == weights | scales
    assert {stored[key].dtype for key in weights} == {E4M3}
    assert kept["model.layers.0.mlp.gate"] == "it is a router"
    assert [name for name in ignored(tmp_path) if name.startswith(f"{block}.")] == [f"{block}.gate"]
    assert_loads_as(tmp_path, module, format, kept)
    assert 0 < error(logits(reload(tmp_path)), logits(module)) < 0.2


@pytest.mark.parametrize("format", FP8)
def test_skip_keeps_a_layers_experts_in_high_precision(format, tmp_path):
    module = wide("mixtral", num_hidden_layers=2)
    kept = export(tmp_path, module, params_of(module), format=format, skip="*.0.mlp.experts")
    assert kept[EXPERTS] == "skipped"
    assert {EXPERTS, "model.layers.0.block_sparse_moe.experts.3.w2"} <= set(ignored(tmp_path))
    assert_loads_as(tmp_path, module, format, kept)


def test_experts_that_loaders_would_misread_stay_in_high_precision(tmp_path):
    module = wide("qwen3_moe", moe_intermediate_size=192, head_dim=64)
    kept = export(tmp_path, module, params_of(module), format="fine-grained")
    assert "[128, 192]" in kept[EXPERTS]
    assert_loads_as(tmp_path, module, "fine-grained", kept)


def test_gate_of_a_shared_expert_stays_in_high_precision(tmp_path):
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    module = tiny("qwen2_moe", num_key_value_heads=1, **sizes)
    kept = export(tmp_path, module, params_of(module), format="compressed-tensors")
    routers = [f"model.layers.0.mlp.{name}" for name in ("gate", "shared_expert_gate")]
    assert list(kept) == ignored(tmp_path) == [*routers, "lm_head"]


@pytest.mark.parametrize("format", ["hf", "compressed-tensors"])
def test_routers_bias_stays_in_fp32(format, tmp_path):
    module, name = tiny_moe("deepseek_v3"), "model.layers.1.mlp.gate.e_score_correction_bias"
    buffers = {name: torch.randn(4)}
    export(
        tmp_path, module, params_of(module), format=format, buffers=buffers, dtype=torch.bfloat16
    )
    assert_identical(reload(tmp_path).get_buffer(name), buffers[name])


def test_module_form_is_exported_as_its_original(tmp_path):
    module = tiny_moe()
    converted = fp8fn.transform(module, "delayed").to_module()
    kept = export(tmp_path, converted, params_of(converted), format="compressed-tensors")
    assert_loads_as(tmp_path, module, "compressed-tensors", kept)


def test_quantized_stack_is_exported_as_its_values(tmp_path):
    module, name = tiny_moe(), f"{EXPERTS}.down_proj"
    stack = fp8fn.quantize(module.get_parameter(name).detach(), block=(1, 1, -1))
    export(tmp_path, module, params_of(module) | {name: stack}, format="compressed-tensors")
    assert_same(from_pretrained(module, tmp_path)[0][name], fp8fn.dequantize(stack), 1e-6)


@pytest.mark.parametrize("skip", [(), "*.experts"])
def test_llama4_loads_from_compressed_tensors_as_dense_experts(skip, tmp_path):
    module, format = wide("llama4_text"), "compressed-tensors"
    kept = export(tmp_path, module, params_of(module), format=format, skip=skip)
    expected = expected_params(module, format, kept, transposed=True)
    assert_same(from_pretrained(module, tmp_path)[0], expected, 1e-6)
    module.load_state_dict(expected)
    assert error(logits(reload_dequantized(tmp_path)), logits(module)) < 1e-5


@pytest.mark.parametrize(
    ("family", "format"), [("gpt_oss", FP8[0]), ("gpt_oss", FP8[1]), ("llama4_text", FP8[1])]
)
def test_stacks_whose_scales_transformers_drops_are_refused_unless_skipped(
    family, format, tmp_path
):
    module = wide(family, head_dim=64)
    with pytest.raises(ValueError, match=r"would drop their scales.*skip='\*\.experts'"):
        export(tmp_path / "out", module, params_of(module), format=format)
    assert not listing(tmp_path)
    kept = export(tmp_path, module, params_of(module), format=format, skip="*.experts")
    assert_loads_as(tmp_path, module, format, kept)


@pytest.mark.slow
@every_rank({"ep": 3})
def test_sharded_experts_are_exported_as_the_whole_ones(mesh, tmp_path):
    module = wide("deepseek_v3")
    specs = parallelize(module, mesh).specs
    module.save_pretrained(tmp_path / "base")  # on the first rank
    torch.distributed.barrier()
    params = unshard(from_pretrained(module, tmp_path / "base", specs, mesh)[0], specs, mesh)
    if mesh.get_rank() == 0:
        kept = export(tmp_path / "out", module, params, format="fine-grained")
        assert_loads_as(tmp_path / "out", module, "fine-grained", kept)
