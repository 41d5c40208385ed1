"""Fused modules, the chunked loss and a recipe per layer on a mesh, against one process."""

import fp8fn
from fp8fn.parallel import P, parallelize, shard, shard_map, unshard
from tests.parallel.models import batch, language_model, own_loss_and_grads
from tests.ranks import every_rank
from tests.support import assert_same


def loss_and_grads(model, tokens, labels):
    def loss(params, state, tokens, labels):
        return model.loss(params, state, tokens, labels=labels)

    specs = (model.specs, P(), model.batch_spec, model.batch_spec)
    pieces = shard((tokens, labels), model.batch_spec, model.mesh)
    value, grads = fp8fn.value_and_grad(shard_map(loss, model.mesh, specs, P()))(
        *model.init(), *pieces
    )
    return value, unshard(grads, model.specs, model.mesh)


@every_rank({"dp": 2}, {"dp": 3}, {"tp": 2}, {"cp": 2}, {"replica": 2, "dp": 2})
def test_the_chunked_loss_is_that_of_the_whole_batch(mesh):
    module, data = language_model(), batch(size=5)
    model = parallelize(module, mesh, "none", skip="lm_head")
    assert_same(loss_and_grads(model, *data), own_loss_and_grads(module, *data), 2e-5)


@every_rank({"dp": 2}, {"tp": 2})
def test_fused_layers_under_their_own_recipes_match_one_process(mesh):
    module, data = language_model(layers=1), batch(size=2)
    recipes = {"*.q_proj": "delayed", "*.k_proj": "none", "*.down_proj": "mxfp8"}
    single = fp8fn.transform(module, recipes, skip="lm_head")
    expected = fp8fn.value_and_grad(lambda p, s: single.loss(p, s, data[0], labels=data[1]))
    model = parallelize(module, mesh, recipes, skip="lm_head")
    assert "fused: model.layers.0.mlp" in repr(model)
    assert_same(loss_and_grads(model, *data), expected(*single.init()), 1e-3)
