"""The chunked loss with its classes and tokens sharded, against one process."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import fp8fn
from fp8fn import parallel
from fp8fn.parallel import P, parallelize, shard, shard_map, unshard
from tests.losses import plain_loss, pulled_back
from tests.parallel.models import batch, language_model, loss_and_grads, own_loss_and_grads
from tests.ranks import every_rank
from tests.support import ALL_RECIPES, assert_same, peak_bytes, state_for

CAPPING = {"softcap": 3.0, "logit_scale": 0.5}


def arguments(classes=49, tokens=(3, 11)):
    labels = torch.randint(classes, tokens)
    labels[0, ::2] = -100
    weight = torch.randn(classes, 24) * torch.linspace(0.2, 1, classes)[:, None]
    return torch.randn(*tokens, 24), weight, torch.randn(classes), labels


def on_mesh(mesh, labels, classes, **options):
    """The loss as a function of whole tensors."""
    dp = "dp" if "dp" in mesh.mesh_dim_names else None
    specs = (P(dp), P("tp"), P("tp"), P(), P(dp))
    result = P(dp) if options.get("reduction") == "none" else P()
    options |= {"tokens": dp and mesh[dp], "vocabulary": mesh["tp"], "size": classes}

    def body(x, weight, bias, state, labels):
        return parallel.linear_cross_entropy(x, weight, labels, bias, state=state, **options)

    def loss(x, weight, bias, state=()):
        shards = shard((x, weight, bias, state, labels), specs, mesh)
        return unshard(shard_map(body, mesh, specs, result, check=True)(*shards), result, mesh)

    return loss


@every_rank({"tp": 2}, {"tp": 3}, {"dp": 2, "tp": 2})
def test_sharded_head_matches_torch(mesh):
    for classes, reduction, capping in [
        (49, "mean", {}),
        (49, "sum", CAPPING),
        (49, "none", CAPPING),
        (4, "none", {}),  # which leaves the third rank no class
    ]:
        *args, labels = arguments(classes)
        options = capping | {"reduction": reduction}
        expected = pulled_back(
            lambda *a, y=labels, o=options: plain_loss(F.linear(*a), y, **o), *args
        )
        assert_same(pulled_back(on_mesh(mesh, labels, classes, **options), *args), expected, 1e-5)


@every_rank({"tp": 2})
def test_sharded_head_under_every_recipe_matches_one_process(mesh):
    *args, labels = arguments()
    for recipe in ALL_RECIPES:
        state, options = state_for(recipe), {"recipe": recipe, "reduction": "none", "chunk": 16}

        def alone(x, weight, bias, state, options=options):
            return fp8fn.linear_cross_entropy(x, weight, labels, bias, state=state, **options)

        results = [
            pulled_back(f, *args, state) for f in (on_mesh(mesh, labels, 49, **options), alone)
        ]
        assert_same(*[result[:4] for result in results], 1e-4)
        assert_same(*[fp8fn.update_state(state, result[4]) for result in results])


@every_rank({"tp": 2})
def test_misuse_is_named_on_every_rank(mesh):
    x, weight, bias, labels = arguments()
    with pytest.raises(RuntimeError, match="49 is out of bounds"):
        on_mesh(mesh, torch.full_like(labels, 49), 49)(x, weight, bias)
    with pytest.raises(ValueError, match="cannot shard both"):
        parallel.linear_cross_entropy(x, weight, labels, tokens=mesh, vocabulary=mesh["tp"])


def model_loss(model, tokens, labels, reduction):
    """As a function of this rank's parameters."""
    spec = model.batch_spec
    result = spec if reduction == "none" else P()
    mapped = shard_map(
        lambda p, x, y: model.loss(p, {}, x, labels=y, reduction=reduction),
        model.mesh,
        (model.specs, spec, spec),
        result,
    )
    shards = shard((tokens, labels), spec, model.mesh)
    return lambda params: mapped(params, *shards), result


WITHOUT_SPLIT = {"model.embed_tokens": "vocabulary", "lm_head": "column"}
WITH_SPLIT = WITHOUT_SPLIT | {
    "model.layers.0": "split",
    "*.self_attn": "gather",
    "*.[qkv]_proj": "column",
    "*.o_proj": "row",
}


@every_rank({"tp": 2}, {"dp": 2}, {"cp": 2}, {"dp": 2, "tp": 2}, {"cp": 2, "tp": 2})
@pytest.mark.slow
def test_a_scaled_models_losses_are_those_of_one_process(mesh):
    module, (tokens, labels) = language_model("granite", layers=1, logits_scaling=0.4), batch(3)
    shifted = F.pad(labels[:, 1:], (0, 1), value=-100)
    whole = {name: x.detach() for name, x in module.named_parameters()}
    plans = [WITH_SPLIT, WITHOUT_SPLIT] if "tp" in mesh.mesh_dim_names else [None] * 2
    for plan, reduction in zip(plans, ["none", "sum"], strict=True):
        model = parallelize(module, mesh, "none", plan=plan)
        loss, spec = model_loss(model, tokens, labels, reduction)

        def ours(params, model=model, loss=loss, spec=spec):
            return unshard(loss(shard(params, model.specs, mesh)), spec, mesh)

        def own(params, reduction=reduction):
            logits = torch.func.functional_call(module, params, (tokens,)).logits
            return plain_loss(logits, shifted, reduction)

        assert_same(pulled_back(ours, whole), pulled_back(own, whole), 2e-5)


@pytest.mark.slow
@every_rank({"tp": 2})
def test_a_rank_never_holds_its_logits(mesh):
    module, (tokens, labels) = language_model(layers=1, heads=(2, 2)), batch(32, 32)
    module.resize_token_embeddings(8192, mean_resizing=False)
    model = parallelize(module, mesh, "none")
    params, step = (
        model.init()[0],
        fp8fn.value_and_grad(model_loss(model, tokens, labels, "mean")[0]),
    )
    assert peak_bytes(lambda: step(params)) < 0.6 * 1024 * 4096 * 4


@pytest.mark.slow
@every_rank({"tp": 2})
def test_compiled_step_on_uneven_shards(mesh):
    x, weight, bias, labels = arguments()
    weight, bias = shard((weight, bias), P("tp"), mesh)

    def body(x, weight, bias):
        options = CAPPING | {"vocabulary": mesh, "size": 49, "recipe": "tensorwise"}
        each = parallel.linear_cross_entropy(x, weight, labels, bias, reduction="none", **options)
        return each.square().mean() + parallel.linear_cross_entropy(x, weight, labels, **options)

    step = fp8fn.value_and_grad(shard_map(body, mesh, (P(), P("tp"), P("tp")), P()), (0, 1, 2))
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same(compiled(x, weight, bias), step(x, weight, bias), 1e-6)


def with_term(term):
    """A Llama whose loss becomes `term(loss, logits, hidden)`."""
    module = language_model()

    class WithTerm(type(module)):
        def forward(self, input_ids, labels=None, **options):
            hidden = self.model(input_ids, **options).last_hidden_state
            logits = self.lm_head(hidden)
            loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1])
            loss = None if labels is None else term(loss, logits, hidden)
            return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    module.__class__ = WithTerm
    return module


@every_rank({"dp": 2}, {"tp": 2}, {"pp": 2})
def test_a_term_of_one_ranks_tokens_or_logits_is_refused(mesh):
    terms = [lambda loss, logits, _: loss.add_(logits.logsumexp(-1).square().mean())]
    if "tp" not in mesh.mesh_dim_names:
        terms.append(lambda loss, _, hidden: loss + hidden.square().mean(1)[:, 0].mean())
    for term in terms:
        model = parallelize(with_term(term), mesh, "none")
        tokens = shard(batch()[0], model.batch_spec, mesh)
        with pytest.raises((ValueError, NotImplementedError), match="shift_labels="):
            model.value_and_grad(*model.init(), tokens, labels=tokens)


@every_rank({"dp": 2})
def test_a_change_of_the_loss_on_which_the_ranks_agree_is_kept(mesh):
    module, data = with_term(lambda loss, *_: loss.sqrt()), batch()
    found = loss_and_grads(parallelize(module, mesh, "none"), *data)
    assert_same(found, own_loss_and_grads(module, *data), 2e-5)
