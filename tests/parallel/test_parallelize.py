"""Whole models on a mesh, against their own autograd in one process."""

import math
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import fp8fn
from fp8fn import checkpoint, optim, value_and_grad
from fp8fn import parallel as par
from fp8fn.kernels import targets
from fp8fn.parallel import P, parallelize, shard, shard_map
from tests.interpreter import repair
from tests.kernels.gemm_rules import Gemm
from tests.parallel.models import (
    batch,
    language_model,
    loss_and_grads,
    mapped_loss,
    own_loss_and_grads,
)
from tests.ranks import every_rank
from tests.support import ALL_RECIPES, assert_same

BLOCKS = ["model.layers.*"]


def flat(grads):
    return torch.cat([grads[name].flatten() for name in sorted(grads)])


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("qwen2", {"remat": BLOCKS}), ("qwen3", {"skip": "*.k_proj"})],
)
@every_rank(
    {"dp": 1},
    {"dp": 2},
    {"dp": 3},
    {"tp": 2},
    {"tp": 3},
    {"replica": 2},
    {"dp": 2, "tp": 2},
    {"replica": 2, "dp": 2},
)
def test_raw_gradients_and_their_norm_match_one_process(mesh, family, options):
    module, data = language_model(family, pad_token_id=30), batch(size=5)
    model = parallelize(module, mesh, "none", **options)
    loss, grads = loss_and_grads(model, *data)
    assert_same((loss, grads), own_loss_and_grads(module, *data), 2e-5)
    norm = par.global_norm(shard(grads, model.specs, mesh), model.specs, mesh)
    assert float(norm) == pytest.approx(float(flat(grads).double().norm()), rel=1e-5)


# Inductor takes a minute for a language model on each rank, so it is left to smaller tests.
@pytest.mark.slow
@every_rank({"dp": 3})
def test_compiled_gradients_match_one_process(mesh):
    module, data = language_model("mistral", layers=1, sliding_window=3), batch(size=5)
    model = parallelize(module, mesh, "none")
    results = loss_and_grads(
        model, *data, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")
    )
    assert_same(results, own_loss_and_grads(module, *data), 2e-5)


@pytest.mark.slow
@every_rank({"dp": 2, "tp": 2})
def test_whole_step_is_one_graph_from_the_first_step(mesh):
    module = nn.Sequential(nn.Embedding(50, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8))
    plan = {"0": "vocabulary", "1": "split", "2": "column", "3": "row"}
    model, optimizer = parallelize(module, mesh, "delayed", plan=plan, remat="3"), optim.adamw(1e-2)
    loss_fn = shard_map(
        lambda p, s, tokens, _: par.psum(model.apply(p, s, tokens).square().sum(), mesh),
        mesh,
        (model.specs, P(), P("dp"), P("dp")),
        P(),
    )

    def step(params, state, opt_state, *data):
        loss, (grads, observed) = value_and_grad(loss_fn, (0, 1))(params, state, *data)
        norm = par.global_norm(grads, model.specs, mesh)
        grads, _ = optim.clip_by_global_norm(grads, 0.1, norm=norm)
        params, opt_state = optimizer.update(params, grads, opt_state)
        return (params, fp8fn.update_state(state, observed), opt_state), (loss, norm, flat(grads))

    counter = CompileCounterWithBackend("aot_eager")
    compiled, (params, state) = torch.compile(step, backend=counter, fullgraph=True), model.init()
    carry = params, state, optimizer.init(params)
    for _ in range(3):
        data = shard(batch(), model.batch_spec, mesh)
        (new, results), (_, expected) = compiled(*carry, *data), step(*carry, *data)
        assert_same(results, expected, 1e-4)
        carry = new
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ALL_RECIPES)
@every_rank({"tp": 2})
def test_sequence_parallel_block_is_recomputed_under_every_recipe_and_compiles(mesh, recipe):
    module, data = language_model(layers=1), batch(size=2)
    single = fp8fn.transform(module, recipe)
    loss, grads = value_and_grad(lambda p, s: single.apply(p, s, data[0], labels=data[1]).loss)(
        *single.init()
    )
    model = parallelize(module, mesh, recipe, remat=BLOCKS)
    # Gathers by tiles and in high precision. Other tests compile those with state and by rows.
    compiles = recipe in ("blockwise", "rowwise_with_gw_hp")
    options = {"fullgraph": True, "backend": "aot_eager", "disable": not compiles}
    results = loss_and_grads(model, *data, lambda f: torch.compile(f, **options))
    # With one block and this seed no value sits on a rounding boundary, so FP8 matches closely too.
    assert_same((results[0], flat(results[1])), (loss, flat(grads)), 1e-3)


@pytest.mark.slow
@every_rank({"dp": 2}, {"tp": 2}, {"cp": 2})
def test_blocks_that_are_compiled_share_one_graph(mesh):
    recipe, remat = ("rowwise", ()) if "tp" in mesh.mesh_dim_names else ("delayed", BLOCKS)
    module, data = language_model(layers=3), batch(size=4)
    counter, compile = CompileCounterWithBackend("aot_eager"), torch.compile
    with mock.patch.object(torch, "compile", lambda f: compile(f, backend=counter)):
        model = parallelize(module, mesh, recipe, remat=remat, compile=BLOCKS)
    results = loss_and_grads(model, *data)
    assert counter.frame_count == 1
    assert_same(results, loss_and_grads(parallelize(module, mesh, recipe), *data), 1e-4)


class Shares(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(128, 512, bias=False), nn.Linear(128, 256)

    def forward(self, x):
        return self.q(x).square().sum() + self.k(x).sum()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")
@pytest.mark.parametrize(("recipe", "gemms"), [("rowwise", 4), ("blockwise", 3), ("tensorwise", 6)])
@every_rank({"dp": 2}, {"tp": 2})
def test_layers_with_one_input_share_their_gemms(mesh, recipe, gemms):
    styles = {"0": "split", "1": "gather", "1.?": "column"}
    module, plan = (
        nn.Sequential(nn.Identity(), Shares()),
        styles if "tp" in mesh.mesh_dim_names else None,
    )
    model = parallelize(module, mesh, recipe, plan=plan)
    params, x = model.init()[0], shard(torch.randn(2, 6, 128), model.batch_spec, mesh)
    specs = (model.specs, model.batch_spec)
    step = value_and_grad(
        shard_map(lambda p, x: par.psum(model.apply(p, {}, x), mesh), mesh, specs, P()), (0, 1)
    )
    expected = step(params, x)
    with pytest.MonkeyPatch.context() as patch, targets.assume(targets.nvidia(90)):
        repair(patch)
        patch.setattr(F, "scaled_mm", gemm := Gemm(90))
        assert_same(step(params, x), expected, 2e-3)  # the odd gradient tips in FP8
    assert len(gemm.calls) == gemms


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.up(x).relu()
        torch._dynamo.graph_break()
        return x + self.down(hidden)


@pytest.mark.slow
@every_rank({"dp": 2}, {"tp": 2})
def test_graph_break_in_the_model_gives_the_same_numbers(mesh):
    plan = (
        {"0": "split", "*.up": "column", "*.down": "row"} if "tp" in mesh.mesh_dim_names else None
    )
    model = parallelize(nn.Sequential(Breaks()), mesh, "delayed", plan=plan)
    (params, state), x = model.init(), shard(torch.randn(2, 5, 8), model.batch_spec, mesh)
    loss = shard_map(
        lambda params, x: par.psum(model.apply(params, state, x).square().sum(), mesh),
        mesh,
        (model.specs, model.batch_spec),
        P(),
    )
    _, expected = value_and_grad(loss)(params, x)
    if plan is None:
        _, grads = torch.compile(value_and_grad(loss), backend="aot_eager")(params, x)
    else:
        params = {name: param.requires_grad_() for name, param in params.items()}
        torch.compile(loss, backend="aot_eager")(params, x).backward()
        grads = {name: param.grad for name, param in params.items()}
    assert_same(grads, expected, 1e-6)


@every_rank({"dp": 4})
def test_fp16_mlp_with_ten_classes_trains_fully_sharded(mesh):
    widths = [1024, *[512] * 10, 10]
    layers = [nn.Linear(a, b) for a, b in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    module = nn.Sequential(*[m for layer in layers for m in (layer, nn.ReLU())][:-1]).half()
    model, optimizer = parallelize(module, mesh, "tensorwise"), optim.adamw(2e-4)
    assert "11 of 11 linear layers in FP8" in repr(model)

    def body(params, x, labels):
        return model.cross_entropy(model.apply(params, {}, x), labels)

    grad_fn = value_and_grad(shard_map(body, mesh, (model.specs, P("dp"), P("dp")), P()))
    data = shard((torch.randn(32, 1024).half(), torch.randint(10, (32,))), P("dp"), mesh)
    params, losses = model.init()[0], []
    opt_state = optimizer.init(params)
    assert opt_state["mean"]["20.weight"].shape == ([3, 3, 3, 1][mesh.get_rank()], 512)
    for _ in range(4):
        loss, grads = grad_fn(params, *data)
        params, opt_state = optimizer.update(params, grads, opt_state)
        losses.append(float(loss))
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("heads", [(4, 1), (4, 2)])
@every_rank({"tp": 4}, {"dp": 2, "tp": 2})
def test_fewer_key_value_heads_than_ranks_are_replicated(mesh, heads):
    module, data = language_model("qwen2", heads), batch(length=3)  # and one rank has no token
    results = loss_and_grads(parallelize(module, mesh, "none"), *data)
    assert_same(results, own_loss_and_grads(module, *data), 2e-5)
    loss, _ = loss_and_grads(parallelize(module, mesh, "rowwise"), *data)
    single = fp8fn.transform(module, "rowwise")
    assert_same(loss, single.apply(*single.init(), data[0], labels=data[1]).loss, 1e-4)


@every_rank({"dp": 3})
def test_ranks_without_labels_or_sequences_count_for_nothing(mesh):
    module, (tokens, labels) = language_model(), batch(size=2)
    model = parallelize(module, mesh, "none")
    labels[1] = -100

    def body(logits, labels):
        return par.cross_entropy(logits, labels, tokens=mesh)

    logits, loss = torch.randn(*labels.shape, 50), shard_map(body, mesh, P("dp"), P(), check=True)
    assert_same(
        loss(*shard((logits, labels), P("dp"), mesh)), F.cross_entropy(logits[0], labels[0]), 1e-6
    )
    nothing, grads = loss_and_grads(model, tokens.repeat(3, 1), torch.full((6, 7), -100))
    assert nothing == 0
    assert not flat(grads).any()


@every_rank({"dp": 2})
def test_gpt2_and_a_model_that_reads_a_weight_itself(mesh):
    config = transformers.GPT2Config(vocab_size=50, n_embd=10, n_layer=1, n_head=2, use_cache=False)
    module, data = transformers.GPT2LMHeadModel(config).eval(), batch()
    module.transformer.h[0].mlp.register_forward_hook(lambda m, _, y: y * m.c_fc.weight.norm())
    assert_same(
        loss_and_grads(parallelize(module, mesh, "none"), *data),
        own_loss_and_grads(module, *data),
        2e-5,
    )


@pytest.mark.parametrize("bad_rank", [1, 0])
@every_rank({"dp": 2})
def test_overflow_on_one_rank_is_seen_by_all_and_leaves_a_usable_state(mesh, bad_rank):
    model = parallelize(nn.Sequential(nn.Linear(8, 4)), mesh, "delayed")
    body = shard_map(
        lambda p, s, x: par.pmean(model.apply(p, s, x).square().mean(), mesh),
        mesh,
        (model.specs, P(), P("dp")),
        P(),
        check=True,
    )
    (params, state), x = model.init(), torch.randn(3, 8)
    for factor in (math.nan if mesh.get_rank() == bad_rank else 1, 1):
        _, (grads, observed) = value_and_grad(body, (0, 1))(params, state, x * factor)
        state, finite = (
            fp8fn.update_state(state, observed),
            par.global_norm(grads, model.specs, mesh).isfinite(),
        )
        assert finite == (state["0"]["input"].bins.any())
    assert finite


@every_rank({"replica": 2})
def test_layer_that_runs_on_one_rank_only_leaves_one_state_on_all(mesh):
    class Sometimes(nn.Module):
        def __init__(self):
            super().__init__()
            self.always, self.sometimes, self.never = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            return self.sometimes(self.always(x)) if mesh_rank else self.always(x)

    mesh_rank, model = mesh.get_rank(), parallelize(Sometimes(), mesh, "delayed")
    body = shard_map(
        lambda p, s: par.psum(model.apply(p, s, torch.ones(4)).sum(), mesh), mesh, P(), P()
    )
    params, state = model.init()
    state = fp8fn.update_state(state, torch.func.grad(body, 1)(params, state))
    shard_map(lambda state: state, mesh, P(), P(), check=True)(state)
    assert [bool(state[name]["input"].bins.any()) for name in model.layers] == [True, True, False]


@every_rank({"tp": 2})
def test_what_does_not_fit_is_refused_with_the_numbers(mesh):
    llama, mlp = language_model(), nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
    for module, options, message in [
        (language_model(heads=(9, 3)), {}, "tp=2 would cut .* 9 query heads and 3 key-value heads"),
        (language_model(heads=(6, 3)), {}, "6 query heads and 3 key-value heads"),
        (mlp, {}, "For Sequential, pass plan="),
        (mlp, {"plan": {"00": "column"}}, "matches no module. The nearest are '0'"),
        (mlp, {"plan": {"1": "row"}}, "needs a plain linear layer"),
        (mlp, {"plan": {"2": "column"}}, "the 1 features of '2' leave some"),
        (llama, {"plan": {"lm_head": "column"}}, "is tied to"),
        (llama, {"remat": "*.q_proj"}, "cannot be recomputed apart from"),
    ]:
        with pytest.raises(ValueError, match=message):
            parallelize(module, mesh, **options)
    model, (tokens, _) = parallelize(llama, mesh), batch()
    params, state = model.init()
    with pytest.raises(ValueError, match="only through shard_map"):
        torch.func.grad(lambda p: model.apply(p, state, tokens, labels=tokens).loss)(params)
    with pytest.raises(ValueError, match="logits_to_keep"):
        model.apply(params, state, tokens, logits_to_keep=1)
    with pytest.raises(IndexError):
        model.apply(params, state, tokens + 50)


@pytest.mark.slow
@every_rank({"dp": 1}, {"dp": 2})
def test_tied_model_from_the_meta_device_resumes_bit_for_bit(mesh, tmp_path):
    with torch.device("meta"):
        module = language_model()
    model, optimizer = parallelize(module, mesh, "delayed"), optim.adamw(1e-2)
    params, _ = checkpoint.from_seed(module, 0, model.specs, mesh)
    assert "lm_head.weight" not in params
    specs = (model.specs, P(), {"step": P(), "mean": model.specs, "square": model.specs})
    data = shard(batch(), model.batch_spec, mesh)

    def step(params, state, opt_state):
        _, (grads, observed) = value_and_grad(mapped_loss(model), (0, 1))(params, state, *data)
        params, opt_state = optimizer.update(params, grads, opt_state)
        return params, fp8fn.update_state(state, observed), opt_state

    second = step(*step(params, model.init_state(device="cpu"), optimizer.init(params)))
    checkpoint.save(tmp_path, second, specs, mesh)
    on_meta, state = model.init()
    loaded = checkpoint.load(tmp_path, (on_meta, state, optimizer.init(on_meta)), specs, mesh)
    assert all(state.bins.any() for layer in loaded[1].values() for state in layer.values())
    assert_same(step(*loaded), step(*second))


@every_rank({"dp": 2})
def test_own_loss_is_that_of_the_whole_batch_or_is_refused(mesh):
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, tokens, labels):
            return self.inner(tokens, labels=labels)

    module, data = Wrapper(language_model("gemma2", layers=1)), batch()  # it passes by position
    results = loss_and_grads(parallelize(module, mesh, "none"), *data)
    assert_same(results, own_loss_and_grads(module, *data), 2e-5)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 50}
    model = parallelize(transformers.BertForMaskedLM(transformers.BertConfig(**sizes)), mesh)
    with pytest.raises(ValueError, match="that of one rank's labels"):
        model.apply(*model.init(), data[0], labels=data[1])


@every_rank({"tp": 2})
def test_gradients_and_losses_that_would_be_wrong_are_refused(mesh):
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model, x = parallelize(module, mesh, plan={"0": "column", "1": "row"}), torch.ones(2, 4)
    params, state = model.init()
    inside = torch.func.grad(lambda params: model.apply(params, state, x).sum())
    with pytest.raises(ValueError, match="not within its body"):
        shard_map(inside, mesh, (model.specs,), model.specs)(params)
    with pytest.raises(ValueError, match="only through shard_map"):
        torch.func.grad(lambda x: model.apply(params, state, x).sum())(x)
    with pytest.raises(ValueError, match="not known whether this model's logits are cut"):
        model.cross_entropy(x, torch.zeros(2, dtype=torch.long))
    with pytest.raises(ValueError, match="several projections"):
        par.check_mesh(nn.ModuleDict({"qkv": nn.Linear(4, 12)}), plan={"qkv": "column"}, tp=2)


@every_rank({"dp": 2})
def test_pickling_is_refused_with_the_way_out(mesh):
    with pytest.raises(TypeError, match="call parallelize on each rank"):
        pickle.dumps(parallelize(nn.Linear(4, 4), mesh))


@every_rank({"replica": 2})
def test_a_loss_function_of_the_users_is_not_replaced(mesh):
    module, (tokens, labels) = language_model(layers=1), batch()
    module.loss_function = lambda logits, **_: logits.mean()
    model = parallelize(module, mesh, "none")
    with pytest.raises(ValueError, match="that of one rank's labels"):
        model.apply(*model.init(), tokens, labels=labels)
