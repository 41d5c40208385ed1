"""Mixtures of experts in one process, against transformers' own loop over experts."""

import pickle
import re

import optree
import pytest
import torch
import transformers

import fp8fn
from tests.experts import tiny_moe
from tests.parallel.models import batch, own_loss_and_grads
from tests.support import Watch, assert_same, error, with_lora

EXPERTS = "model.layers.1.mlp.experts"
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def loss_and_grads(model, tokens, labels, wrap=lambda f: f, **options):
    def loss(params, state):
        return model.loss(params, state, tokens, labels=labels, **options)

    return wrap(fp8fn.value_and_grad(loss))(*model.init())


def test_llama4_gives_its_own_loss_and_gradients_from_its_tokens_own_experts():
    module, (tokens, labels) = tiny_moe("llama4_text"), batch()
    expected = own_loss_and_grads(module, tokens, labels)
    assert_same(loss_and_grads(fp8fn.transform(module, "none"), tokens, labels), expected, 2e-5)


def test_experts_in_high_precision_keep_their_second_derivatives():
    module, x = build(own_kind(True, False, False)), torch.randn(3, 16)
    model = fp8fn.transform(module, "none")
    ours = torch.autograd.functional.hvp(lambda x: model.apply(*model.init(), x).sum(), x, x)
    assert_same(ours, torch.autograd.functional.hvp(lambda x: module(x).sum(), x, x), 1e-6)


def build(cls, **options):
    """A module of experts with random weights, beside a router."""
    config = transformers.PreTrainedConfig(hidden_size=16, **options)
    config._experts_implementation = "eager"
    experts = cls(config)
    for param in experts.parameters():
        torch.nn.init.normal_(param, std=0.5)
    return Block(experts)


class Block(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts, self.router = experts, torch.nn.Linear(16, 3)

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        return self.experts(x, chosen, weights)


def own_kind(has_gate, transposed, learned):
    @transformers.integrations.use_experts_implementation(
        has_gate=has_gate, is_transposed=transposed, has_bias=True
    )
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.up = "gate_up_proj" if has_gate else "up_proj"
            self.act_fn = torch.nn.PReLU() if learned else torch.nn.Softplus(beta=3)
            for name, (n, k) in {
                self.up: (24 if has_gate else 12, 16),
                "down_proj": (16, 12),
            }.items():
                shape = (3, k, n) if transposed else (3, n, k)
                self.register_parameter(name, torch.nn.Parameter(torch.empty(shape)))
                self.register_parameter(f"{name}_bias", torch.nn.Parameter(torch.empty(3, n)))

        def _apply_gate(self, x):
            return self.act_fn(x[:, 1::2]) * x[:, ::2].tanh()

        def forward(self, x, chosen, weights):
            def layer(name, x):
                weight = getattr(self, name)[chosen]
                y = x.unsqueeze(-2) @ (weight if transposed else weight.mT)
                return y.squeeze(-2) + getattr(self, f"{name}_bias")[chosen]

            early = layer(self.up, x[:, None]).flatten(0, 1)
            hidden = self._apply_gate(early) if has_gate else self.act_fn(early)
            return (layer("down_proj", hidden.view(len(x), 2, -1)) * weights[..., None]).sum(1)

    return Experts


@pytest.mark.parametrize(
    ("has_gate", "transposed", "learned"),
    [(True, True, False), (False, False, False), (True, False, True)],
)
def test_experts_keep_their_own_gate_biases_and_layout(has_gate, transposed, learned):
    module, x = build(own_kind(has_gate, transposed, learned)), torch.randn(64, 16)
    module(x).square().sum().backward()
    model = fp8fn.transform(module)
    assert ("fused: experts" in repr(model)) != learned
    assert model.layers == ("experts",)
    params, state = model.init()
    grads = torch.func.grad(lambda params: model.apply(params, state, x).square().sum())(params)
    for name, param in module.named_parameters():
        assert 1e-3 < error(grads[name], param.grad) < 0.2, name
    assert error(model.apply(params, state, x), module(x)) < 0.07


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_fused_experts_give_the_values_of_unfused_ones(family):
    module, (tokens, labels) = tiny_moe(family), batch()
    recipes = {"*": "none", "*.experts": "rowwise"}
    fused, plain = (
        loss_and_grads(fp8fn.transform(module, recipes, fuse=fuse), tokens, labels)
        for fuse in (True, False)
    )
    assert error(fused[0], plain[0]) < 1e-5
    assert_same(fused[1], plain[1], 0.25)


def test_modules_that_differ_in_any_way_keep_their_own_activations():
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x.tanh() * self._factor

    module, tokens = tiny_moe(num_hidden_layers=4), batch()[0]
    for index, layer in enumerate(module.model.layers):
        if index < 2:
            layer.mlp.experts._apply_gate = lambda x, index=index: x.chunk(2, -1)[index].sin()
        else:
            layer.mlp.experts.act_fn = Scaled()
            layer.mlp.experts.act_fn._factor = index
    recipes = {"*": "none", "*.experts": "rowwise"}
    models = [fp8fn.transform(module, recipes, fuse=fuse) for fuse in (True, False)]
    assert "layers.{0-3}.mlp.experts" in repr(models[0]).partition("fused:")[2]
    assert_same(*(model.apply(*model.init(), tokens).logits for model in models), 1e-5)


def test_experts_that_are_alike_share_one_activation_and_so_one_graph():
    model = fp8fn.transform(tiny_moe(hidden_act="gelu_pytorch_tanh"))
    modules = [model._skeleton.modules[f"model.layers.{i}.mlp.experts"] for i in range(2)]
    assert modules[0].fp8_fused() == modules[1].fp8_fused() is not None


def test_the_module_form_follows_changes_to_the_activation():
    original, x, seen = build(own_kind(True, False, False)), torch.randn(9, 16), []
    modules = [fp8fn.transform(original, fuse=fuse).to_module() for fuse in (True, False)]
    for module in modules:
        module.experts.act_fn.beta = 0.5
    assert_same(*(module(x) for module in modules), 1e-6)
    modules[0].experts.act_fn.register_forward_hook(lambda *_: seen.append(True))
    modules[0](x).sum().backward()
    assert seen == [True]


def test_globs_match_experts_and_skipped_ones_stay_in_high_precision():
    model = fp8fn.transform(tiny_moe(), {"*.experts": "mxfp8"}, skip="*.0.mlp.experts")
    assert [name for name in model.layers if "mlp" in name] == [EXPERTS]
    assert model.recipes[EXPERTS] == fp8fn.Recipe.named("mxfp8")
    with Watch() as watch:
        model.apply(*model.init(), batch()[0])
    blocks = [args[6] for args in watch.arguments("fp8fn::grouped_matmul")]
    assert blocks == [[1, 32, 1, 32]] * 2


def test_a_router_that_is_a_linear_layer_keeps_its_place_in_the_state():
    module = build(own_kind(True, False, False))
    model = fp8fn.transform(module, "delayed")
    assert "router   high precision: a router" in repr(model)
    assert list(model.init_state()) == ["experts", "router"]
    assert fp8fn.transform(module, {"router": "rowwise"}).layers == ("experts", "router")


def test_the_summary_gives_the_share_of_the_flops_of_full_size_mixtral():
    with torch.device("meta"):
        module = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=2))
    attention, experts = 2 * 4096 * (2 * 4096 + 2 * 1024), 2 * 2 * 3 * 4096 * 14336
    total = attention + experts + 2 * 8 * 4096 + 32000 * 4096
    for skip, share in [("lm_head", attention + experts), (["lm_head", "*.experts"], attention)]:
        found = re.search(
            r"([\d.]+)% of the matmul FLOPs", repr(fp8fn.transform(module, skip=skip))
        )
        assert 0 <= 100 * share / total - float(found[1]) < 0.1


@pytest.mark.parametrize("options", [{}, {"remat": "model.layers"}])
@pytest.mark.filterwarnings("error:remat")
def test_the_balancing_loss_is_the_models_own_without_padding(options):
    module, (tokens, labels) = tiny_moe("qwen3_moe", **BALANCED), batch()
    mask = (labels != -100).long().flip(1)
    model, theirs = fp8fn.transform(module, "none", **options), module(tokens, mask, labels=labels)
    expected = own_loss_and_grads(module, tokens, labels, attention_mask=mask)
    assert_same(loss_and_grads(model, tokens, labels, attention_mask=mask), expected, 2e-5)
    ours = model.apply(*model.init(), tokens, mask, labels=labels)
    assert list(ours) == list(theirs)
    assert_same(dict(ours), dict(theirs), 2e-5)


def test_the_load_counts_each_experts_tokens_and_has_the_balancing_term():
    module, (tokens, labels) = tiny_moe(router_aux_loss_coef=0.5), batch()
    mask, model = (labels != -100).long().flip(1), fp8fn.transform(module, "none")
    theirs = module(tokens, mask, labels=labels, output_router_logits=True)
    arguments = *model.init(), model.buffers, tokens
    loss, load = model.loss_with_load(*arguments, attention_mask=mask, labels=labels)
    assert_same((loss + load.loss, load.loss), (theirs.loss, 0.5 * theirs.aux_loss), 1e-5)
    chosen = theirs.router_logits[1][mask.flatten().bool()].topk(2).indices
    assert_same(load.counts[EXPERTS], chosen.flatten().bincount(minlength=4))
    assert_same(model.apply_with_load(*arguments, mask)[1], load)
    assert_same(model.apply_with_load(*arguments, mask, load_mask=3 * mask)[1], load)


def test_moving_the_bias_against_the_load_evens_it_out():
    module, tokens = tiny_moe("deepseek_v3"), batch(8, 16)[0]
    model, name = fp8fn.transform(module, "none"), "model.layers.1.mlp.gate.e_score_correction_bias"
    start = model.buffers | {name: torch.tensor([0.3, 0.0, 0.0, -0.3])}
    moved = model.balance(start, {EXPERTS: torch.tensor([9, 2, 1, 4])}, 0.25)
    assert_same(moved, start | {name: torch.tensor([0.3 - 0.25, 0.25, 0.25, -0.3])}, 1e-6)
    buffers, largest, arguments = start, [], model.init()
    for _ in range(12):
        counts = model.apply_with_load(*arguments, buffers, tokens)[1].counts
        buffers = model.balance(buffers, counts, 0.03)
        largest.append(counts[EXPERTS].max() / counts[EXPERTS].float().mean())
    assert largest[0] > 1.5 > 1.25 > largest[-1]


def observations(model, params, state, tokens):
    return torch.func.grad(lambda state: model.loss(params, state, tokens, labels=tokens))(state)


def test_delayed_state_has_an_entry_for_each_expert_and_may_lack_them_all():
    model, tokens = (
        fp8fn.transform(tiny_moe("gpt_oss"), "delayed", remat="model.layers"),
        batch()[0],
    )
    params, state = model.init()
    warm = fp8fn.update_state(state, observations(model, params, state, tokens))[EXPERTS]
    assert [bins.any(1).tolist() for bins in optree.tree_leaves(warm)] == [[True] * 4] * 6
    old = {name: layer for name, layer in state.items() if not name.endswith("experts")}
    assert_same(model.apply(params, old, tokens).logits, model.apply(params, state, tokens).logits)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise_with_gw_hp"])
def test_microbatches_share_the_casts_of_the_experts(recipe):
    model, tokens = fp8fn.transform(tiny_moe("gpt_oss"), recipe), batch()[0]
    params, state = model.init()
    step = fp8fn.value_and_grad(
        lambda params, state, casts: model.loss(
            params, state, tokens, labels=tokens, fp8_weights=casts
        ),
        (0, 1),
    )
    casts, expected = model.cast_weights(params, state), step(params, state, None)
    with Watch() as watch:
        assert_same(step(params, state, casts), expected)
    assert {args[0].ndim for args in watch.arguments("fp8fn::grouped_cast")} == {2}


def test_the_module_form_advances_the_experts_state_and_survives_pickling():
    model, tokens = fp8fn.transform(tiny_moe(**BALANCED), "delayed"), batch()[0]
    module, (params, state) = pickle.loads(pickle.dumps(model.to_module())), model.init()
    loss = module(tokens, labels=tokens).loss
    assert (
        error(
            loss, pickle.loads(pickle.dumps(model)).apply(params, state, tokens, labels=tokens).loss
        )
        < 1e-6
    )
    loss.backward()
    torch.optim.SGD(module.parameters()).step()
    observed = torch.func.grad(lambda s: model.apply(params, s, tokens, labels=tokens).loss)(state)
    assert_same(module.fp8_state.state_dict(), fp8fn.update_state(state, observed))


@pytest.mark.parametrize(("family", "recipe"), [("mixtral", "blockwise"), ("gpt_oss", "rowwise")])
def test_frozen_experts_are_stored_in_fp8_and_give_the_same_loss(family, recipe):
    module, tokens = with_lora(tiny_moe(family), target_modules=["q_proj"]), batch()[0]
    model = fp8fn.transform(module, recipe)
    params, state = model.init()
    stored = model.quantize_frozen(params)
    assert isinstance(stored[f"base_model.model.{EXPERTS}.down_proj"], fp8fn.Quantized)
    assert_same(*(model.loss(given, state, tokens, labels=tokens) for given in (stored, params)))


def test_experts_under_an_adapter_are_left_alone_with_a_warning():
    module = with_lora(tiny_moe(), target_modules=["q_proj"], target_parameters=["down_proj"])
    with pytest.warns(UserWarning, match="an adapter is added to its weights"):
        model = fp8fn.transform(module, "none")
    tokens = batch()[0]
    assert error(model.apply(*model.init(), tokens).logits, module(tokens).logits) < 1e-5


def test_dither_moves_the_experts_and_not_the_routers():
    module = tiny_moe().bfloat16().float()
    params, _ = fp8fn.transform(module).init(dither=True)
    moved = {name for name, x in module.named_parameters() if not x.equal(params[name])}
    assert f"{EXPERTS}.gate_up_proj" in moved
    assert not any(name.endswith("gate.weight") for name in moved)


@pytest.mark.slow
def test_fp32_experts_compile_as_one_graph_with_the_balancing_loss_and_remat():
    module = tiny_moe("gpt_oss", num_hidden_layers=1, **BALANCED)
    model = fp8fn.transform(module, {"*": "none", "*.experts": "rowwise"}, remat="model.layers")
    tokens, labels = batch()
    compiled = loss_and_grads(
        model, tokens, labels, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")
    )
    assert_same(compiled, loss_and_grads(model, tokens, labels), 1e-5)
