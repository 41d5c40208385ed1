"""Experts from a model's files and from a seed, and in checkpoints."""

import functools
import re
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fp8fn
from fp8fn import checkpoint, optim
from fp8fn.checkpoint import _stored, from_pretrained, from_seed
from fp8fn.checkpoint._matching import dropped
from fp8fn.parallel import P, parallelize, shard, shard_map
from tests.checkpoint.models import hollow, params_of, tiny
from tests.checkpoint.trees import assert_identical, on_meta
from tests.experts import FAMILIES, tiny_moe
from tests.ranks import every_rank
from tests.support import error

E4M3 = torch.float8_e4m3fn
EXPERTS = "model.layers.0.mlp.experts"
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"
MESHES = {"ep": 2}, {"ep": 3}, {"dp": 2, "ep": 2}

qwen = functools.partial(tiny_moe, "qwen3_moe", num_hidden_layers=1)


def specs_on(mesh, params):
    """Each of the ways in which a mesh shards experts. A rank of three holds none of four."""
    stacks = {GATE_UP: P("ep", "dp"), DOWN: P(("ep", "dp"))} if mesh.ndim == 2 else {}
    return {n: stacks.get(n, P("ep") if ".experts." in n else P()) for n in params}


def stored_tensors(folder, module):
    module.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def store_in_fp8(folder, module, layout, *, stacked=False):
    """Random FP8 experts in a folder of `module`. Returns the values of both stacks."""
    tensors = {key: x for key, x in module.state_dict().items() if key not in (GATE_UP, DOWN)}
    suffix, (rows, columns) = {
        "tiles": ("_scale_inv", (16, 16)),
        "rows": ("_scale", (1, 64)),
        "tensors": ("_scale", (64, 64)),
    }[layout]

    def store(key, *shape):
        data = (100 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
        scale = torch.rand(*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns)) + 0.1
        tensors[key], tensors[key + suffix] = data, scale
        full = scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        return data.float() * full[..., : shape[-2], : shape[-1]]

    def each(name, *shape):
        return torch.stack([store(f"{EXPERTS}.{e}.{name}_proj.weight", *shape) for e in range(4)])

    if stacked:
        values = {GATE_UP: store(GATE_UP, 4, 48, 32), DOWN: store(DOWN, 4, 32, 24)}
    else:  # 24 rows end inside a tile, so the scales of gate and up do not just join
        gate_up = torch.cat([each("gate", 24, 32), each("up", 24, 32)], 1)
        values = {GATE_UP: gate_up, DOWN: each("down", 32, 24)}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text('{"quantization_config": {"weight_block_size": [16, 16]}}')
    return values


def frozen_experts():
    """A transform whose frozen FP8 weights are the two stacks."""
    return fp8fn.transform(hollow(qwen).requires_grad_(False), skip=["*self_attn", "lm_head"])


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("family", [*FAMILIES, "llama4_text"])
def test_files_load_as_the_model_that_wrote_them(family, stacked, tmp_path):
    module = tiny_moe(family)
    module.save_pretrained(tmp_path, save_original_format=not stacked)
    found = from_pretrained(hollow(lambda: tiny_moe(family)), tmp_path)
    assert_identical(found, (params_of(module), dict(module.named_buffers())))


def test_experts_go_by_their_numbers_and_not_by_the_order_of_their_names(tmp_path):
    (module := qwen(num_experts=12)).save_pretrained(tmp_path, max_shard_size="20KB")
    assert_identical(from_pretrained(module, tmp_path)[0], params_of(module))


def test_stacks_that_transformers_transposes_are_transposed(tmp_path):
    import transformers

    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
    text = {"vocab_size": 8, "hidden_size": 32, "moe_intermediate_size": 24, "num_experts": 2}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    module = transformers.Qwen3VLMoeForConditionalGeneration(config)
    tensors = {
        n: x.mT.contiguous() if "experts" in n else x for n, x in module.state_dict().items()
    }
    for stored in (tensors, module.state_dict()):
        save_file(stored, tmp_path / "model.safetensors")
        assert_identical(from_pretrained(module, tmp_path)[0], params_of(module))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("layout", ["tiles", "rows", "tensors"])
def test_fp8_experts_load_with_their_scales_and_stay_in_fp8_if_frozen(layout, stacked, tmp_path):
    expected = store_in_fp8(tmp_path, module := qwen(), layout, stacked=stacked)
    params, _ = from_pretrained(module, tmp_path)
    frozen, _ = from_pretrained(module, tmp_path, quantize=frozen_experts())
    dithered, _ = from_pretrained(module, tmp_path, dither=True)
    for name, values in expected.items():
        assert torch.equal(params[name], values)
        assert torch.equal(fp8fn.dequantize(frozen[name]), values)
        assert 0.01 < ((dithered[name] - values) / values).nan_to_num().abs().max() <= 2**-4


def test_expert_in_high_precision_among_fp8_ones_keeps_its_values(tmp_path):
    expected = store_in_fp8(tmp_path, module := qwen(), "rows")[DOWN]
    tensors, key = load_file(tmp_path / "model.safetensors"), f"{EXPERTS}.2.down_proj.weight"
    expected[2] = tensors[key] = torch.randn(32, 24).bfloat16()
    del tensors[f"{key}_scale"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert torch.equal(from_pretrained(module, tmp_path)[0][DOWN], expected)


def test_dither_moves_each_expert_in_its_own_way_within_bf16s_rounding(tmp_path):
    module = tiny_moe("gpt_oss", num_hidden_layers=1).bfloat16()
    stack = module.get_parameter(DOWN).data
    stack[1] = stack[0]
    module.save_pretrained(tmp_path)
    params, _ = from_pretrained(module.float(), tmp_path, dither=True)
    assert torch.equal(params[DOWN].bfloat16(), stack)
    assert (params[DOWN] != stack).float().mean() > 0.99
    assert not torch.equal(params[DOWN][0], params[DOWN][1])
    assert torch.equal(params[f"{DOWN}_bias"], module.get_parameter(f"{DOWN}_bias"))


def test_expert_that_is_missing_misshapen_or_extra_is_named(tmp_path):
    module = tiny_moe(num_hidden_layers=1)
    tensors = stored_tensors(tmp_path, module)
    key = "model.layers.0.block_sparse_moe.experts.{}.weight".format
    for change, message in (
        ({key("2.w3"): None}, f"4 experts of '{GATE_UP}': the w3 of expert 2 is missing"),
        ({key("1.w2"): torch.ones(24, 32)}, "1.w2.weight' has shape [24, 32], and not [32, 24]"),
        ({key("4.w1"): torch.ones(24, 32)}, "4.w1.weight' is one too many"),
        ({key("3.w1"): torch.ones(24, 32).to(E4M3)}, "3.w1.weight' is F8_E4M3, without a scale"),
        ({key(f"{e}.w2"): None for e in range(4)}, f"The files lack '{DOWN}'"),
    ):
        changed = {name: x for name, x in (tensors | change).items() if x is not None}
        save_file(changed, tmp_path / "changed.safetensors")
        with pytest.raises(ValueError, match=re.escape(message)):
            from_pretrained(module, tmp_path / "changed.safetensors")


def test_only_experts_without_a_place_count_as_dropped(tmp_path):
    qwen(num_hidden_layers=2).save_pretrained(tmp_path)
    module = qwen()
    module._keys_to_ignore_on_load_unexpected = [r"layers\.\d"]  # as for a head that drafts
    from_pretrained(module, tmp_path)
    assert {key.split(".")[2] for key in dropped(module, _stored.contents(tmp_path))} == {"1"}


def test_mxfp4_is_refused_by_name(tmp_path):
    tensors = stored_tensors(tmp_path, module := tiny_moe("gpt_oss"))
    del tensors[GATE_UP]
    tensors[f"{GATE_UP}_blocks"] = torch.zeros(4, 48, 1, 16, dtype=torch.uint8)
    tensors[f"{GATE_UP}_scales"] = torch.zeros(4, 48, 1, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"quantized with mxfp4.*dequantize=True"):
        from_pretrained(module, tmp_path)


@every_rank(*MESHES[1:])
def test_every_mesh_gets_the_same_experts_and_a_rank_reads_only_its_own(mesh, tmp_path):
    module, folder = qwen(), tmp_path / str(mesh.get_rank())
    specs, by_rows = specs_on(mesh, params_of(module)), frozen_experts()
    assert_identical(
        from_seed(module, 3, specs, mesh)[0], shard(from_seed(hollow(qwen), 3)[0], specs, mesh)
    )

    def check(**options):
        whole, found = (
            {
                n: fp8fn.dequantize(x) if isinstance(x, fp8fn.Quantized) else x
                for n, x in tree.items()
            }
            for tree, _ in (
                from_pretrained(module, folder, **options),
                from_pretrained(module, folder, specs, mesh, **options),
            )
        )
        assert_identical(found, shard(whole, specs, mesh))

    for stacked in (True, False):
        store_in_fp8(folder, module, "tiles", stacked=stacked)
        check(dither=True)
        check(quantize=by_rows)
        tensors = {n: x.bfloat16() for n, x in module.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")
        check(dither=True)
        check(quantize=by_rows)

    store_in_fp8(folder, module, "tiles")
    read, entries = [], _stored._entries

    def watched(file):
        return [x._replace(read=lambda x=x: read.append(x.key) or x.read()) for x in entries(file)]

    with mock.patch.object(_stored, "_entries", watched):
        from_pretrained(module, folder, specs, mesh)
    for projection, stack in (("up_proj", GATE_UP), ("down_proj", DOWN)):
        mine = shard(torch.arange(4), P(specs[stack][0]), mesh).tolist()
        assert sorted({int(key.split(".")[5]) for key in read if projection in key}) == mine


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@every_rank({"dp": 2, "ep": 2})
def test_parallelized_model_computes_with_fp8_experts_as_one_process_does(mesh, recipe, tmp_path):
    module, folder = qwen().requires_grad_(False), tmp_path / str(mesh.get_rank())
    store_in_fp8(folder, module, "tiles")
    options = {"recipe": recipe, "skip": ["*self_attn", "lm_head"]}
    single, model = fp8fn.transform(module, **options), parallelize(module, mesh, **options)
    tokens = torch.randint(50, (4, 6))
    whole, _ = from_pretrained(module, folder, quantize=single)
    params, _ = from_pretrained(module, folder, model.specs, mesh, quantize=model)
    apply = shard_map(
        lambda params, tokens: model.apply(params, (), tokens).logits,
        *(mesh, (model.specs, model.batch_spec), model.batch_spec),
    )
    expected = shard(single.apply(whole, (), tokens).logits, model.batch_spec, mesh)
    assert error(apply(params, shard(tokens, model.batch_spec, mesh)), expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("compact", [False, True])
@every_rank(*MESHES)
def test_checkpoint_of_experts_and_adamw_moves_between_meshes(mesh, compact, tmp_path):
    shapes = {GATE_UP: (4, 6, 5), DOWN: (4, 5, 3), f"{DOWN}_bias": (4, 5), "router": (4, 5)}
    dtype, optimizer = torch.bfloat16 if compact else torch.float32, optim.adamw(compact=compact)
    params = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    whole = optimizer.update(params, params, optimizer.init(params))
    specs = (own := specs_on(mesh, params)), optimizer.specs(own)
    checkpoint.save(tmp_path / "saved", shard(whole, specs, mesh), specs, mesh)
    assert_identical(checkpoint.load(tmp_path / "saved", on_meta(whole)), whole)

    others = (own := dict.fromkeys(params, P(None, "ep"))), optimizer.specs(own)
    moved = checkpoint.load(tmp_path / "saved", on_meta(whole), others, mesh)
    assert_identical(moved, shard(whole, others, mesh))
    checkpoint.save(tmp_path / "moved", moved, others, mesh)
    mine = shard(params, specs[0], mesh)
    back = checkpoint.load(tmp_path / "moved", (mine, optimizer.init(mine)), specs, mesh)
    assert_identical(back, shard(whole, specs, mesh))
    assert int(optimizer.update(back[0], mine, back[1])[1]["step"]) == 2


def layer_state(*experts, fill=1.0):
    bins = torch.full((*experts, 256), fill)
    return {key: fp8fn.ScaleState(bins, 16, 0) for key in ("input", "weight", "grad_output")}


def experts_state(*experts, fill=1.0):
    return {key: layer_state(*experts, fill=fill) for key in ("gate_up", "down")}


def test_experts_scale_state_starts_empty_if_the_checkpoint_has_none(tmp_path):
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    module = tiny("qwen2_moe", num_key_value_heads=1, **sizes)
    old = {name: layer_state() for name, m in module.named_modules() if isinstance(m, nn.Linear)}
    checkpoint.save(tmp_path, {"state": old})
    like = fp8fn.transform(module, "delayed").init_state(history=16)
    state = checkpoint.load(tmp_path, on_meta({"state": like}))["state"]
    assert state.keys() == {*old, EXPERTS}
    for name, scales in state.items():
        assert_identical(scales, old.get(name) or experts_state(4, fill=0.0))


@pytest.mark.parametrize("block", [None, (1, -1)])
def test_frozen_experts_and_routers_load_as_an_earlier_release_saved_them(tmp_path, block):
    stack, router = torch.randn(4, 8, 8), torch.randn(1, 8)
    names = f"{EXPERTS}.down_proj", "mlp.shared_expert_gate.weight"
    old = dict(zip(names, (stack, fp8fn.quantize(router, block=block)), strict=True))
    like = dict(zip(names, (fp8fn.quantize(stack, block=(1, 1, -1)), router), strict=True))
    checkpoint.save(tmp_path, {"params": old})
    assert_identical(checkpoint.load(tmp_path, {"params": like}), {"params": old})


def test_no_other_scale_state_may_be_missing(tmp_path):
    dense, new = {"q_proj": layer_state()}, {EXPERTS: experts_state(4)}
    for saved, like in (
        (dense, dense | {"k_proj": layer_state()}),
        (dense, dense | {"mlp": experts_state(4)}),
        (dense, dense | {"shared_experts": experts_state()}),
        (dense | new, dense | new | {"other.experts": experts_state(4)}),
    ):
        checkpoint.save(tmp_path, {"state": saved, "other": dense})
        with pytest.raises(ValueError, match="Missing from the checkpoint"):
            checkpoint.load(tmp_path, {"state": like, "other": dense})
