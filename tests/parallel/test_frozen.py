"""Frozen weights that are stored in FP8, on a mesh against one process."""

import pytest
import torch

import fp8fn
from fp8fn import checkpoint
from fp8fn.parallel import P, parallelize, shard, shard_map, unshard
from tests.parallel.models import batch, language_model
from tests.ranks import Traffic, every_rank
from tests.support import assert_same

MESHES = {"dp": 2}, {"tp": 2}, {"dp": 3}, {"dp": 2, "tp": 2}


def with_frozen_matrices(**options):
    module = language_model(layers=1, **options)
    for name, param in module.named_parameters():
        param.requires_grad_("_proj.weight" not in name)
    return module


def split(model):
    params, state = model.init()
    base = {name: x for name, x in model.quantize_frozen(params).items() if name in model.frozen}
    return {name: x for name, x in params.items() if name not in base}, base, state


def gradients(model, tokens, labels, wrap=lambda f: f):
    def loss(trained, base, state, tokens, labels):
        return model.loss(trained | base, state, tokens, labels=labels)

    trained, base, state = split(model)
    assert all(isinstance(weight, fp8fn.Quantized) for weight in base.values())
    own, frozen = ({name: model.specs[name] for name in part} for part in (trained, base))
    mapped = shard_map(loss, model.mesh, (own, frozen, P(), *[model.batch_spec] * 2), P())
    data = shard((tokens, labels), model.batch_spec, model.mesh)
    value, grads = wrap(fp8fn.value_and_grad(mapped))(trained, base, state, *data)
    return value, unshard(grads, own, model.mesh)


def values(tree):
    return {
        n: fp8fn.dequantize(x) if isinstance(x, fp8fn.Quantized) else x for n, x in tree.items()
    }


@every_rank(*MESHES)
@pytest.mark.slow
def test_shards_hold_the_values_of_one_process_and_survive_a_checkpoint(mesh, tmp_path):
    module = with_frozen_matrices(intermediate_size=150)
    for recipe in ("tensorwise", "rowwise", "blockwise_exact", "mxfp8"):
        model = parallelize(module, mesh, recipe, skip="lm_head")
        base = split(model)[1]
        specs = {name: model.specs[name] for name in base}
        whole = split(fp8fn.transform(module, recipe, skip="lm_head"))[1]
        assert_same(unshard(values(base), specs, mesh), values(whole))
        checkpoint.save(tmp_path / recipe, base, specs, mesh)
        assert_same(checkpoint.load(tmp_path / recipe, base, specs, mesh), base)
        assert_same(checkpoint.load(tmp_path / recipe, whole), whole)
        checkpoint.save(tmp_path / "whole" / recipe, whole, P(), mesh)
        assert_same(checkpoint.load(tmp_path / "whole" / recipe, base, specs, mesh), base)


@pytest.mark.parametrize("recipe", ["rowwise", "delayed", "blockwise"])
@every_rank(*MESHES)
@pytest.mark.slow
def test_gradients_are_those_of_weights_that_hold_the_same_values(mesh, recipe):
    module, data = with_frozen_matrices(heads=(6, 1)), batch(6)
    model = parallelize(module, mesh, recipe, skip="lm_head", remat="model.layers")
    ours = gradients(model, *data)
    for name, x in values(split(fp8fn.transform(module, recipe, skip="lm_head"))[1]).items():
        module.get_parameter(name).data = x
    plain = parallelize(module, mesh, recipe, skip="lm_head")
    params = plain.init()
    specs = (plain.specs, P(), *[plain.batch_spec] * 2)
    loss = shard_map(lambda p, s, x, y: plain.loss(p, s, x, labels=y), mesh, specs, P())
    value, grads = fp8fn.value_and_grad(loss)(*params, *shard(data, plain.batch_spec, mesh))
    grads = unshard(grads, plain.specs, mesh)
    assert_same(ours, (value, {name: grads[name] for name in ours[1]}), 1e-3)


def test_scales_that_differ_within_a_block_do_not_load_into_it(tmp_path):
    x = torch.randn(8, 8)
    checkpoint.save(tmp_path / "saved", fp8fn.quantize(x, block=(2, 4)))
    with pytest.raises(ValueError, match=r"block \[4, 4\] but was saved with \[2, 4\]"):
        checkpoint.load(tmp_path / "saved", fp8fn.quantize(x, block=(4, 4)))


@every_rank({"dp": 2})
def test_weights_travel_as_they_are_stored(mesh):
    layer = torch.nn.Linear(256, 512, bias=False).requires_grad_(False)
    model, x = parallelize(layer, mesh, "blockwise"), torch.randn(4, 256)
    _, base, state = split(model)
    f = shard_map(lambda x, w: model.apply(w, state, x), mesh, (P("dp"), model.specs), P("dp"))
    with Traffic() as traffic:
        fp8fn.value_and_grad(lambda x: f(x, base).sum())(x)
    assert traffic.of("all_") == [(torch.uint8, 256 * 256 + 4)] * 2


@pytest.mark.slow
@every_rank({"dp": 2})  # test_lora.py compiles stored weights on "tp"
def test_compiles_as_one_graph(mesh):
    model, data = parallelize(with_frozen_matrices(), mesh, skip="lm_head"), batch()
    compiled = gradients(
        model, *data, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)
    )
    assert_same(compiled, gradients(model, *data), 1e-3)
