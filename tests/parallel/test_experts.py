"""Experts on a mesh, against one process."""

import functools

import pytest
import torch

import fp8fn
from fp8fn.parallel import P, check_mesh, combine, dispatch, parallelize, shard, shard_map, unshard
from tests.experts import FAMILIES, tiny_moe
from tests.grouped.support import mlp_and_grads, mlp_problem
from tests.parallel.models import batch, language_model, loss_and_grads, own_loss_and_grads
from tests.ranks import Traffic, every_rank
from tests.support import assert_same, error, with_lora

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
EXPERTS = "model.layers.1.mlp.experts"

compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def by_hand(mesh, recipe):
    """`expert_mlp` on shards of all its arguments."""

    def body(x, gate_up, down, experts, weights):
        rows, routing = dispatch(
            x, experts, mesh["ep"], num_experts=4, weights=weights, recipe=recipe
        )
        y = fp8fn.expert_mlp(rows, gate_up, down, routing.experts, routing.weights, recipe=recipe)
        return combine(y, routing)

    return shard_map(body, mesh, P("ep"), P("ep"))


def on_shards(f, mesh, problem):
    """The whole result and gradients, for the cotangent of `mlp_and_grads`."""
    x, gate_up, down, experts, weights = shard(problem, P("ep"), mesh)
    grad = shard(torch.arange(problem[0].numel()).view_as(problem[0]).cos(), P("ep"), mesh)
    y, pullback = torch.func.vjp(
        lambda x, a, b, w: f(x, a, b, experts, w), x, gate_up, down, weights
    )
    return unshard((y, *pullback(grad)), P("ep"), mesh)


@every_rank({"ep": 2}, {"ep": 3})
def test_tokens_that_travel_in_fp8_are_rounded_no_more_than_at_home(mesh):
    problem = mlp_problem()
    lopsided = (*problem[:3], torch.tensor([1, 0]).expand(37, 2), problem[4])  # all to rank 0
    for recipe in ("none", "rowwise", "mxfp8", "rowwise_with_gw_hp"):
        for arguments in (problem, lopsided):
            expected = mlp_and_grads(functools.partial(fp8fn.expert_mlp, recipe=recipe), *arguments)
            actual = on_shards(by_hand(mesh, recipe), mesh, arguments)
            assert_same(actual[:2], expected[:2], 1e-6)
            assert_same(actual, expected, 1e-3)  # what underflowed in a row is lost to its column


@every_rank({"ep": 2})
def test_scales_that_are_not_powers_of_two_lose_no_accuracy_on_the_way(mesh):
    problem = mlp_problem(tokens=200)
    exact = mlp_and_grads(functools.partial(fp8fn.expert_mlp, recipe="none"), *problem)
    for recipe in ("tensorwise", "blockwise_exact"):
        home = mlp_and_grads(functools.partial(fp8fn.expert_mlp, recipe=recipe), *problem)
        away = on_shards(by_hand(mesh, recipe), mesh, problem)
        assert all(
            error(a, e) < 1.15 * error(h, e) for a, h, e in zip(away, home, exact, strict=True)
        )


@every_rank({"ep": 2})
def test_dispatch_sorts_the_rows_for_grouped_linear(mesh):
    x, weight, _, experts, _ = mlp_problem()
    mine, stack, chosen = shard((x, weight, experts), P("ep"), mesh)
    rows, routing = dispatch(mine, chosen, mesh["ep"], num_experts=4, recipe="none")
    y = combine(fp8fn.grouped_linear(rows, stack, routing.sizes, recipe="none"), routing)
    assert error(unshard(y, P("ep"), mesh), torch.einsum("th,tjnh->tn", x, weight[experts])) < 1e-6


@every_rank({"ep": 2})
def test_a_round_trip_sends_three_quarters_of_the_bytes_in_each_direction(mesh):
    problem = shard(mlp_problem(256, 256, dtype=torch.bfloat16), P("ep"), mesh)
    problem = (*problem[:3], torch.tensor([1, 2]).expand(128, 2), problem[4])
    sent = {}
    for recipe in ("none", "blockwise"):
        with Traffic() as traffic:
            mlp_and_grads(by_hand(mesh, recipe), *problem)
        sent[recipe] = sum(size for _, size in traffic.of("all_to_all"))
    assert sent["blockwise"] < 0.76 * sent["none"]


@pytest.mark.slow
@every_rank({"ep": 2})
def test_one_graph_serves_any_routing(mesh):
    x, gate_up, down, experts, weights = shard(mlp_problem(38), P("ep"), mesh)
    layer = by_hand(mesh, "rowwise")
    gradients = torch.func.grad(lambda *args: layer(*args).square().sum(), (0, 1, 2, 4))
    graph = compiled(gradients)
    graph(x, gate_up, down, experts, weights)
    with torch.compiler.set_stance("fail_on_recompile"):
        for chosen in (3 - experts, experts % 2):
            arguments = x, gate_up, down, chosen, weights
            assert_same(graph(*arguments), gradients(*arguments), 1e-5)


@every_rank({"ep": 2}, {"dp": 2}, {"ep": 3}, {"dp": 3}, {"dp": 2, "ep": 2})
@pytest.mark.slow
def test_each_family_gives_one_processs_loss_and_gradients(mesh):
    for family in [*FAMILIES, "llama4_text"]:
        options = {} if family in ("deepseek_v3", "llama4_text") else BALANCED
        module, (tokens, labels) = (
            tiny_moe(family, experts_implementation="eager", **options),
            batch(12),
        )
        actual = loss_and_grads(parallelize(module, mesh, "none"), tokens, labels)
        assert_same(actual, own_loss_and_grads(module, tokens, labels), 3e-5)


@pytest.mark.slow
@every_rank({"ep": 3})
def test_a_model_compiles_as_one_graph_where_a_rank_has_no_expert(mesh):
    module, (tokens, labels) = tiny_moe("gpt_oss", num_hidden_layers=1, **BALANCED), batch(3)
    model = parallelize(module, mesh, "none", remat="model.layers")
    actual = loss_and_grads(model, tokens, labels, compiled)
    assert_same(actual, own_loss_and_grads(module, tokens, labels), 3e-5)


@every_rank({"cp": 2}, {"tp": 2}, {"ep": 2, "cp": 2}, {"ep": 2, "tp": 2})
@pytest.mark.slow
def test_the_load_and_the_balancing_loss_are_the_whole_batchs(mesh):
    module, (tokens, labels) = tiny_moe(**BALANCED), batch()
    mask = (labels != -100).long().flip(1)
    labels = tokens.masked_fill(mask == 0, -100)
    model, alone = (
        parallelize(module, mesh, "none", remat="model.layers"),
        fp8fn.transform(module, "none"),
    )

    def both(params, tokens, labels, mask):
        loss = model.loss(params, {}, tokens, labels=labels, attention_mask=mask)
        return loss, model.loss_with_load(params, {}, model.buffers, tokens, labels=labels)

    mapped = shard_map(both, mesh, (model.specs, *[model.batch_spec] * 3), P(), check=True)
    pieces = shard((tokens, labels, mask), model.batch_spec, mesh)
    (loss, rest), grads = fp8fn.value_and_grad(mapped, has_aux=True)(model.init()[0], *pieces)
    expected = own_loss_and_grads(module, tokens, labels, attention_mask=mask)
    assert_same((loss, unshard(grads, model.specs, mesh)), expected, 3e-5)
    assert_same(
        rest, alone.loss_with_load(*alone.init(), alone.buffers, tokens, labels=labels), 1e-5
    )


def in_fp8(module, mesh, recipe, tokens):
    """The loss, the gradients and the next state, with the experts alone in FP8."""
    recipes = {"*": "none", "*.experts": recipe}
    model = parallelize(module, mesh, recipes) if mesh else fp8fn.transform(module, recipes)
    params, state = model.init()
    params = model.quantize_frozen(params)
    casts = model.cast_weights(params, state) if mesh else None
    frozen = {name: params.pop(name) for name in model.frozen}

    def loss(params, state, frozen, tokens):
        return model.loss(params | frozen, state, tokens, labels=tokens, fp8_weights=casts)

    if mesh:
        specs = [{name: model.specs[name] for name in tree} for tree in (params, frozen)]
        loss = shard_map(loss, mesh, (specs[0], P(), specs[1], model.batch_spec), P())
        tokens = shard(tokens, model.batch_spec, mesh)
    value, (grads, seen) = fp8fn.value_and_grad(loss, (0, 1))(params, state, frozen, tokens)
    return value, unshard(grads, specs[0], mesh) if mesh else grads, fp8fn.update_state(state, seen)


@every_rank({"dp": 2}, {"dp": 3}, {"dp": 2, "ep": 2})
def test_experts_are_gathered_in_fp8_as_one_process_casts_them(mesh):
    tokens = batch(12)[0]
    for family, recipe in ("gpt_oss", "rowwise"), ("mixtral", "blockwise"), ("gpt_oss", "delayed"):
        module = tiny_moe(family, num_hidden_layers=1)
        with Traffic() as traffic:
            actual = in_fp8(module, mesh, recipe, tokens)
        assert_same(actual, in_fp8(module, None, recipe, tokens), 2e-3)
        stack = module.model.layers[0].mlp.experts.gate_up_proj.numel() // mesh.size()
        gathered = [size for _, size in traffic.of("all_gather")]
        assert sum(stack <= size < 1.2 * stack for size in gathered) >= 2  # for each direction


@every_rank({"dp": 2}, {"ep": 2}, {"dp": 3})
def test_frozen_experts_are_sharded_in_fp8(mesh):
    module = with_lora(tiny_moe("gpt_oss", num_hidden_layers=1), target_modules=["q_proj"])
    tokens = batch(6)[0]
    assert_same(*(in_fp8(module, where, "blockwise", tokens) for where in (mesh, None)), 2e-3)


@every_rank({"dp": 2, "ep": 2})
def test_ranks_without_experts_have_nothing_to_gather(mesh):
    module = tiny_moe(num_hidden_layers=1, num_local_experts=1, num_experts_per_tok=1)
    tokens = batch(8)[0]
    assert_same(*(in_fp8(module, where, "rowwise", tokens)[0] for where in (mesh, None)), 1e-5)


def test_the_axis_ep_needs_experts():
    with pytest.raises(ValueError, match="LlamaForCausalLM has none"):
        check_mesh(language_model(), ep=2)
