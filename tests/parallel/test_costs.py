"""What a step sends and holds."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.recording import join_fake_job
from fp8fn import value_and_grad
from fp8fn.parallel import P, make_mesh, parallelize, pmean, shard, shard_map
from tests.parallel.models import batch, language_model, mapped_loss
from tests.ranks import Traffic, every_rank
from tests.support import FP8_RECIPES, peak_bytes

ALL_FP8 = [recipe for recipe in FP8_RECIPES if recipe != "rowwise_with_gw_hp"]


def traffic_of(module, mesh, recipe, **options):
    model = parallelize(module, mesh, recipe, **options)
    with Traffic() as traffic:
        value_and_grad(mapped_loss(model, check=False), (0, 1))(*model.init(), *batch(2, 64))
    return traffic


def wide_model(layers=1):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    return language_model(heads=(4, 4), layers=layers, **sizes).bfloat16()


@pytest.mark.slow
@every_rank({"dp": 2}, {"tp": 2})
def test_gathers_take_about_half_the_bytes_of_bf16(mesh):
    def gathered(recipe):
        return sum(size for _, size in traffic_of(wide_model(), mesh, recipe).of("all_gather"))

    in_bf16 = gathered("none")
    for recipe in ALL_FP8:
        assert 0.5 <= gathered(recipe) / in_bf16 <= 0.53, recipe


@pytest.mark.slow
@every_rank({"tp": 2})
def test_q_k_and_v_share_one_fp8_gather_under_every_recipe(mesh):
    for recipe in FP8_RECIPES:
        traffic = traffic_of(language_model(layers=1), mesh, recipe)
        names = [name for name, _, _ in traffic.events if name != "all_reduce"]
        assert names[:5] == ["all_gather_into_tensor", *["matmul"] * 4], recipe
        # Attention, the MLP and the head in forward; two row layers and the same three in backward.
        assert len(traffic.of("all_gather")) == (8 if recipe.endswith("hp") else 5), recipe
        assert {dtype for dtype, _ in traffic.of("all_gather")[:3]} == {torch.uint8}


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
@every_rank({"dp": 3}, {"replica": 2, "dp": 2})
def test_small_collectives_do_not_grow_with_depth(mesh, recipe):
    counts = [
        len(traffic_of(language_model(layers=n), mesh, recipe).of("all_reduce")) for n in (1, 3)
    ]
    assert counts == [1 + 3 * mesh.ndim] * 2  # amaxes; for each axis the loss, twice, and a bucket


@pytest.mark.slow
@pytest.mark.parametrize("remat", [[], ["model.layers.*"]])
@every_rank({"dp": 2})
def test_next_block_is_on_its_way_before_this_one_multiplies(mesh, remat):
    traffic = traffic_of(language_model(layers=2), mesh, "rowwise", remat=remat)
    order = "".join(
        {"matmul": "m", "all_gather_into_tensor": "G"}.get(e[0], "") for e in traffic.events
    )
    assert order.startswith("G" + "GG" + "m" * 7 + "G" + "m" * 8)  # the embedding comes first


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "compiled", "compiled remat", "backward of compiled"])
def test_gathered_weights_are_not_kept(way):
    join_fake_job(2)
    mesh = make_mesh(dp=2)
    depth, width = 5, 256
    layers = [nn.Linear(width, width, bias=False) for _ in range(3 * depth)]
    module = nn.Sequential(*(nn.Sequential(*layers[i::depth]) for i in range(depth)))
    model = parallelize(module, mesh, "none", remat="*" if "remat" in way else ())
    loss = shard_map(
        lambda params, x: pmean(model.apply(params, {}, x).sum(), mesh),
        mesh,
        (model.specs, P("dp")),
        P(),
    )
    params, x = model.init()[0], shard(torch.randn(4, width), P("dp"), mesh)
    if way == "backward of compiled":
        leaves, forward = (
            [p.requires_grad_() for p in params.values()],
            torch.compile(loss, fullgraph=True),
        )

        def run(params, x):
            return torch.autograd.grad(forward(params, x), leaves)
    else:
        run = torch.compile(value_and_grad(loss), fullgraph=True, disable=way == "eager")
    run(params, x)
    block = 3 * width * width * 4
    assert peak_bytes(lambda: run(params, x)) < depth * block / 2 + 2 * block  # the gradients, too


@pytest.mark.slow
def test_llama_70b_step_traces_on_a_fake_mesh_of_512_ranks():
    script = Path(__file__).parents[2] / "benchmarks/large_mesh.py"
    done = subprocess.run(
        [sys.executable, script, "--layers", "2"], stdout=subprocess.PIPE, check=True
    )
    assert b"| all_gather_into_tensor | uint8 |" in done.stdout
