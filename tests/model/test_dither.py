"""Weights that start on a tie between two FP8 values, and the dither that moves them off it."""

import pytest
import torch
from torch import nn

import fp8fn
from fp8fn import numerics
from fp8fn.parallel import parallelize, unshard
from tests.parallel.models import language_model
from tests.ranks import every_rank
from tests.support import assert_same, tiny_llama

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def layer_from(dtype, size=512):
    layer = nn.Linear(size, size, bias=False)
    layer.weight.data = (0.15 * torch.randn(size, size)).to(dtype).float()
    return layer


def gain(recipe, weight):
    """How many times as large as it is the matmul sees a move of 1e-5."""
    signs, eye = torch.randn_like(weight).sign(), torch.eye(len(weight))
    before, after = (
        fp8fn.linear(eye, w, recipe=recipe).mT for w in (weight, weight + 1e-5 * signs)
    )
    return float(((after - before) * signs).mean()) / 1e-5


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
@pytest.mark.parametrize(("dtype", "wrong"), [(BF16, (25, 45)), (FP16, (3, 6)), (E4M3, (0, 0.05))])
def test_matmul_sees_a_small_move_at_its_true_size_only_with_dither(recipe, dtype, wrong):
    model = fp8fn.transform(layer_from(dtype), recipe)
    assert wrong[0] <= gain(recipe, model.init()[0]["weight"]) <= wrong[1]
    assert 0.7 < gain(recipe, model.init(dither=True)[0]["weight"]) < 1.4


@pytest.mark.parametrize("dtype", [BF16, FP16, E4M3])
def test_weights_round_back_and_zeros_stay(dtype):
    layer, limits = layer_from(dtype, 64), torch.finfo(dtype)
    edges = [0.0, -0.0, 1.0, -2.0, limits.max, limits.tiny, limits.tiny * limits.eps, torch.nan]
    layer.weight.data[:, : len(edges)] = torch.tensor(edges)
    before = layer.weight.detach().clone()
    moved = fp8fn.transform(layer).init(dither=True)[0]["weight"]
    assert_same(moved.clamp(-limits.max, limits.max).to(dtype).float(), before)
    assert_same(layer.weight.detach(), before)
    assert not moved[:, :2].any()
    assert (moved != before)[before != 0].float().mean() > 0.99


def test_only_trained_weights_of_fp8_layers_from_a_narrow_format_move():
    module = tiny_llama(num_hidden_layers=1, attention_bias=True).to(BF16).float()
    block = module.model.layers[0]
    block.mlp.up_proj.requires_grad_(False)
    block.mlp.gate_proj.reset_parameters()
    model = fp8fn.transform(module, {"*.k_proj": "none"}, skip="lm_head")
    plain, dithered = model.init()[0], model.init(dither=True)[0]
    moved = {
        name.split(".", 4)[-1] for name in plain if not torch.equal(plain[name], dithered[name])
    }
    assert moved == {f"{name}_proj.weight" for name in ("q", "v", "o", "down")}


def test_sixteen_bit_parameters_have_no_room_and_say_so():
    with pytest.warns(UserWarning, match="cannot move a 16-bit value"):
        fp8fn.transform(layer_from(BF16, 8).to(BF16)).init(dither=True)


@every_rank({"dp": 2}, {"dp": 3}, {"dp": 2, "tp": 2})
def test_dither_is_the_same_on_every_mesh(mesh):
    module = language_model(layers=1).to(BF16).float()
    expected = fp8fn.transform(module, skip="lm_head").init(dither=True)[0]
    torch.manual_seed(mesh.get_rank())
    model = parallelize(module, mesh, skip="lm_head")
    assert_same(unshard(model.init(dither=True)[0], model.specs, mesh), expected)


def test_report_shows_the_share_of_ties_and_warns(recwarn):
    layer, x = layer_from(BF16, 128), torch.randn(4, 128)

    def ties(recipe, **options):
        model = fp8fn.transform(layer, recipe)
        found = numerics.report(model, *model.init(**options), x, loss=torch.sum)
        return next(r["ties"] for r in found.records() if r["tensor"] == "weight"), repr(found)

    assert ties("rowwise", dither=True)[0] < 1e-3
    assert ties("rowwise_exact")[0] < 0.01
    assert not recwarn
    with pytest.warns(UserWarning, match=r"6.\d% of the trained weights lie on a tie.*dither=True"):
        share, table = ties("rowwise")
    assert share == pytest.approx(1 / 16, rel=0.1)
    assert f"{share:.2%}" in table
    recwarn.clear()
    layer.requires_grad_(False)
    assert ties("rowwise")[0] == share
    assert not recwarn
