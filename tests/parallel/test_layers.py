"""Single FP8 layers on a mesh, against the definition of their recipe."""

import pytest
import torch
from torch import nn

import fp8fn
from fp8fn.parallel import P, column_linear, parallelize, row_linear, shard, shard_map, unshard
from tests import oracle
from tests.ranks import every_rank
from tests.support import ALL_RECIPES, assert_same, error, linear_and_grads, state_for

# A rank's own power of two differs from the whole tensor's only in what underflows.
TOLERANCE = 1e-4


def operands(batch=2, tokens=37, k=150, n=140):
    """Each rank's part has a range of its own."""
    shapes = [(batch, tokens, k), (n, k), (batch, tokens, n)]
    ramp = [torch.linspace(1, 5, s[-2])[:, None] * torch.linspace(1, 3, s[-1]) for s in shapes]
    return [torch.randn(shape) * r for shape, r in zip(shapes, ramp, strict=True)]


def run(body, mesh, in_specs, out_spec, inputs, g):
    def whole(*inputs):
        y = shard_map(body, mesh, in_specs, out_spec, check=True)(*shard(inputs, in_specs, mesh))
        return unshard(y, out_spec, mesh)

    y, pullback = torch.func.vjp(whole, *inputs)
    return y, *pullback(g)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("style", ["column", "row"])
@every_rank({"tp": 2}, {"tp": 3})
def test_column_and_row_layers_under_every_recipe(mesh, style, sequence_parallel):
    (x, weight, g), bias = operands(), torch.randn(140)
    tokens, features = P(None, "tp") if sequence_parallel else P(), P(None, None, "tp")
    layer, specs, out_spec = {
        "column": (column_linear, (tokens, P("tp"), P("tp"), P()), features),
        "row": (row_linear, (features, P(None, "tp"), P(), P()), tokens),
    }[style]
    for recipe in ALL_RECIPES:

        def body(x, weight, bias, state, recipe=recipe):
            options = {"recipe": recipe, "state": state, "sequence_parallel": sequence_parallel}
            return layer(x, weight, mesh["tp"], bias=bias, **options)

        state = state_for(recipe)
        y, *grads, observed = run(body, mesh, specs, out_spec, (x, weight, bias, state), g)
        expected = (*oracle.linear(x, weight, g, recipe), g.sum((0, 1)))
        assert max(map(error, (y - bias, *grads), expected)) < TOLERANCE, recipe
        seen = torch.func.grad(
            lambda s, r=recipe: (fp8fn.linear(x, weight, recipe=r, state=s) * g).sum()
        )
        if state:
            assert_same(fp8fn.update_state(state, observed), fp8fn.update_state(state, seen(state)))


@pytest.mark.parametrize("style", ["column", "row"])
@every_rank({"tp": 2}, {"dp": 2})
def test_exact_scales_of_a_ranks_own_are_as_accurate_as_one_process(mesh, style):
    x, weight, g = operands()
    exact, features = oracle.linear(x, weight, g, "none"), P(None, None, "tp")
    on_tp = {"column": (P(), features), "row": (features, P())}[style]
    plan = {"0": style} if "tp" in mesh.mesh_dim_names else None
    in_spec, out_spec = on_tp if plan else (P("dp"), P("dp"))
    for recipe in ("rowwise_exact", "blockwise_exact"):
        model = parallelize(nn.Sequential(nn.Linear(150, 140, bias=False)), mesh, recipe, plan=plan)

        def body(x, params, model=model):
            return model.apply(params, {}, x)

        y, grad_x, grads = run(
            body, mesh, (in_spec, model.specs), out_spec, (x, {"0.weight": weight}), g
        )
        alone = map(error, oracle.linear(x, weight, g, recipe), exact)
        ours = map(error, (y, grad_x, grads["0.weight"]), exact)
        assert list(ours) == pytest.approx(list(alone), rel=0.1), recipe


@every_rank({"tp": 2})
def test_recipes_whose_casts_cannot_be_reused_send_high_precision(mesh):
    x, weight, g = operands(batch=1, tokens=8, k=16, n=16)
    for pair in [((1, 4), (1, 4)), ((2, 2), (2, 2))]:
        recipe = fp8fn.Recipe(forward=pair, grad_input=pair, grad_weight=pair)
        for layer, specs, out_spec in [
            (column_linear, (P(None, "tp"), P("tp")), P(None, None, "tp")),
            (row_linear, (P(None, None, "tp"), P(None, "tp")), P(None, "tp")),
        ]:

            def body(x, weight, layer=layer, recipe=recipe):
                return layer(x, weight, mesh, recipe=recipe, sequence_parallel=True)

            results = run(body, mesh, specs, out_spec, (x, weight), g)
            assert_same(results, linear_and_grads(x, weight, g, recipe), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("n", [140, 192, 2])
@every_rank({"dp": 2}, {"dp": 3})
def test_fully_sharded_layer_is_one_process_with_a_microbatch_for_each_rank(mesh, n):
    x, weight, g = operands(batch=mesh.size(), n=n)
    for recipe in ALL_RECIPES:
        model = parallelize(nn.Linear(150, n, bias=False), mesh, recipe)

        def body(x, params, model=model):
            return model.apply(params, model.init_state(), x)

        y, grad_x, grads = run(
            body, mesh, (P("dp"), model.specs), P("dp"), (x, {"weight": weight}), g
        )
        ys, grad_xs, terms = zip(
            *map(oracle.linear, x, [weight] * 3, g, [recipe] * 3), strict=False
        )
        expected = torch.stack(ys), torch.stack(grad_xs), sum(terms)
        assert max(map(error, (y, grad_x, grads["weight"]), expected)) < 2e-6, recipe


@pytest.mark.parametrize("style", ["column", "row"])
@every_rank({"dp": 2, "tp": 2})
def test_layer_that_is_cut_both_ways(mesh, style):
    x, weight, g = operands()
    whole, features = P("dp"), P("dp", None, "tp")
    x_spec, y_spec = (whole, features) if style == "column" else (features, whole)
    for recipe in ALL_RECIPES:
        model = parallelize(nn.Linear(150, 140, bias=False), mesh, recipe, plan={"": style})

        def body(x, params, model=model):
            return model.apply(params, model.init_state(), x)

        y, grad_x, grads = run(
            body, mesh, (x_spec, model.specs), y_spec, (x, {"weight": weight}), g
        )
        ys, grad_xs, terms = zip(*map(oracle.linear, x, [weight] * 2, g, [recipe] * 2), strict=True)
        expected = torch.stack(ys), torch.stack(grad_xs), sum(terms)
        assert max(map(error, (y, grad_x, grads["weight"]), expected)) < TOLERANCE, recipe
