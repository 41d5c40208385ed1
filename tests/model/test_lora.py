"""PEFT models on one device: adapters in high precision, beside fused FP8 layers."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
from optree import tree_map
from torch import nn

import fp8fn
from fp8fn import checkpoint, numerics, transform, value_and_grad
from tests import oracle
from tests.support import assert_same, error, tiny_llama, with_lora

TOKENS = torch.arange(18).view(2, 9)
MLP = ("gate", "up", "down")
FUSED = "layers.0.mlp"


def llama(**options):
    return with_lora(tiny_llama(num_hidden_layers=1, use_cache=False), **options)


def gradients(model, params=None, wrap=lambda f: f, **options):
    own, state = model.init()
    params = dict(params or own)
    frozen = {name: params.pop(name) for name in model.frozen}

    def loss(trained, frozen):
        return model.loss(trained | frozen, state, TOKENS, labels=TOKENS, **options)

    return wrap(value_and_grad(loss))(params, frozen)


def own_gradients(module, **options):
    loss = module(TOKENS, labels=TOKENS, **options).loss
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
    grads = torch.autograd.grad(loss, list(trained.values()))
    return loss.detach(), dict(zip(trained, grads, strict=True))


def is_fused(model):
    return any("fused:" in line and FUSED in line for line in repr(model).splitlines())


def injected():
    module = tiny_llama(num_hidden_layers=1, use_cache=False)
    module.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    return module


@pytest.mark.parametrize(
    "make",
    [llama, lambda: llama(task_type="CAUSAL_LM", modules_to_save=["lm_head"]), injected],
)
def test_globs_of_the_base_model_apply_and_the_loss_is_that_of_peft(make):
    module, packed = make(), {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])}
    model = transform(module, "none", skip="lm_head", remat="model.layers")
    assert [name.split(".")[-1] for name in model.layers] == ["base_layer"] * 7
    assert repr(model).count("high precision: an adapter") == 14
    assert repr(model).endswith("model.layers.0")
    assert_same(gradients(model, **packed), own_gradients(module, **packed), 1e-5)


def test_only_a_glob_for_adapters_puts_them_in_fp8():
    def converted(recipe):
        return [name for name in transform(llama(), recipe).layers if "lora_" in name]

    assert "8 of 8 linear layers in FP8" in repr(transform(llama()))
    assert converted({"*": "tensorwise", "*.q_proj": "mxfp8"}) == []
    assert len(converted({"*": "tensorwise", "*.q_proj.lora_*": "mxfp8"})) == 2
    assert not is_fused(transform(llama(), {"*lora_*": "rowwise"}))


def test_a_delayed_state_from_adapters_in_fp8_still_fits(tmp_path):
    def observed(model, params, state):
        return value_and_grad(lambda s: model.loss(params, s, TOKENS, labels=TOKENS))(state)[1]

    module = llama(target_modules=["v_proj"])
    old = transform(module, {"*": "delayed", "*lora_*": "delayed"})
    params, state = old.init()
    checkpoint.save(
        tmp_path / "state", state := fp8fn.update_state(state, observed(old, params, state))
    )
    model = transform(module, "delayed")
    assert_same(loaded := checkpoint.load(tmp_path / "state", model.init_state()), state)
    updated = fp8fn.update_state(loaded, observed(model, params, loaded))
    adapters = [name for name in state if "lora_" in name]
    assert len(adapters) == 2
    assert_same(*([each[name] for name in adapters] for each in (updated, state)))
    converted = model.to_module()
    converted.fp8_state.load_state_dict(state)
    converted = pickle.loads(pickle.dumps(converted))
    assert_same(converted.fp8_state.state_dict(), state)
    assert set(transform(module, "delayed", skip="*lora_*").init_state()) == set(model.layers)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(40, 150, bias=False), nn.Linear(40, 150, bias=False)
        self.down = nn.Linear(150, 24, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def exact_mlp(params, x, grad, recipe, scaling):
    """The result and the gradients, from the oracle's layers and adapters in fp64."""
    grads = {}

    def layer(name, x, grad=None, in_forward=None):
        """B's gradient reads what A made of the input `in_forward`."""
        weight = params.get(f"{name}.base_layer.weight", params.get(f"{name}.weight"))
        given = x.new_zeros(len(x), len(weight)) if grad is None else grad
        y, grad_x, _ = oracle.linear(x, weight, given, recipe)
        keys = [f"{name}.lora_{half}.default.weight" for half in "AB"]
        if keys[0] in params:
            a, b = (params[key].double() for key in keys)
            y, grad_x = y + scaling * x @ a.T @ b.T, grad_x + scaling * given @ b @ a
            grads[keys[0]] = scaling * b.T @ given.T @ x
            grads[keys[1]] = scaling * given.T @ (x if in_forward is None else in_forward) @ a.T
        return y if grad is None else grad_x

    x, grad = x.double(), grad.double()
    pair = [layer(name, x) for name in MLP[:2]]
    y = layer("down", product := F.silu(pair[0]) * pair[1])
    if recipe != "rowwise_with_gw_hp":
        pair = [oracle.round_trip(part, oracle.E4M3, oracle.ROW, True) for part in pair]
    hidden, pullback = torch.func.vjp(lambda gate, up: F.silu(gate) * up, *pair)
    of_gate, of_up = pullback(layer("down", hidden, grad, product))
    grad_x = layer("gate", x, of_gate) + layer("up", x, of_up)
    return tree_map(torch.Tensor.float, (y, grads, grad_x))


@pytest.mark.parametrize(
    ("recipe", "targets"),
    [("rowwise", MLP), ("delayed", ["up"]), ("mxfp8", ["down"]), ("rowwise_with_gw_hp", MLP)],
)
def test_the_fused_mlp_adds_exact_terms_and_reads_gate_and_up_from_fp8(recipe, targets):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    model = transform(peft.inject_adapter_in_model(config, Mlp()), recipe)
    (params, state), x, grad = model.init(), torch.randn(19, 40), torch.randn(19, 24)
    trained = {name: param for name, param in params.items() if name not in model.frozen}
    y, pullback = torch.func.vjp(lambda t, x: model.apply(params | t, state, x), trained, x)
    assert_same((y, *pullback(grad)), exact_mlp(params, x, grad, recipe, 5 / 3), 1e-5)
    # As in a first block, whose input has no gradient.
    for name in trained:
        alone = value_and_grad(lambda t: (model.apply(params | t, state, x) * grad).sum())
        assert_same(alone({name: trained[name]})[1][name], pullback(grad)[0][name], 1e-6)


@pytest.mark.parametrize("autocast", [False, True])
def test_fusion_changes_nothing_where_residuals_are_exact(autocast):
    module = with_lora(tiny_llama(num_hidden_layers=1).bfloat16()) if autocast else llama()
    fused, plain = (transform(module, "rowwise_with_gw_hp", fuse=fuse) for fuse in (True, False))
    assert (is_fused(fused), is_fused(plain)) == (True, False)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert_same(gradients(fused), gradients(plain), 0.06 if autocast else 1e-5)


def test_fused_adapters_drop_what_peft_drops():
    module, results = llama(lora_dropout=0.5).train(), []
    for fuse in (True, False):
        model = transform(module, "rowwise_with_gw_hp", fuse=fuse)
        assert is_fused(model) == fuse
        torch.manual_seed(0)
        results.append(gradients(model))
    assert_same(*results, 1e-5)
    assert error(results[0][0], gradients(transform(module.eval(), "rowwise_with_gw_hp"))[0]) > 1e-4


@pytest.mark.slow
def test_stored_precast_recomputed_and_module_forms_agree():
    module = llama()
    model = transform(module, "blockwise", skip="lm_head")
    expected, (params, state) = gradients(model), model.init()
    assert_same(gradients(model, model.quantize_frozen(params)), expected)
    assert_same(gradients(model, fp8_weights=model.cast_weights(params, state)), expected)
    assert_same(gradients(transform(module, "blockwise", skip="lm_head", remat="*.0")), expected)
    assert_same(own_gradients(model.to_module()), expected, 1e-5)
    report = numerics.report(model, params, state, TOKENS, labels=TOKENS)
    assert {record["layer"] for record in report.records()} == set(model.layers)


def test_a_model_on_the_meta_device_takes_its_parameters_later():
    module = llama(task_type="CAUSAL_LM")
    with torch.device("meta"):
        model = transform(llama(task_type="CAUSAL_LM"))
    params, state = (real := transform(module)).init()
    assert_same(*(m.loss(params, state, TOKENS, labels=TOKENS) for m in (model, real)))


def two_adapters():
    module = llama()
    module.add_adapter("other", copy.copy(module.peft_config["default"]))
    module.base_model.set_adapter(["default", "other"])
    return module


def after(change):
    change(module := llama())
    return module


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
@pytest.mark.parametrize(
    "make",
    [
        lambda: llama(lora_bias=True),
        lambda: llama(use_dora=True),
        two_adapters,
        lambda: after(lambda module: module.merge_adapter()),
        lambda: after(lambda module: module.disable_adapter_layers()),
    ],
)
def test_other_adapters_take_the_forward_of_peft(make):
    module, results = make(), []
    for fuse in (True, False):
        model = transform(module, fuse=fuse)
        assert not is_fused(model)
        torch.manual_seed(0)
        results.append(model.apply(*model.init(), TOKENS).logits)
    assert_same(*results)


def test_adapter_that_is_merged_and_disabled_is_refused():
    module = after(lambda module: (module.merge_adapter(), module.disable_adapter_layers()))
    with pytest.raises(ValueError, match="both merged and disabled"):
        transform(module)


def test_adapters_may_be_chosen_for_each_sequence():
    model = transform(llama().eval())
    mixed = model.apply(*model.init(), TOKENS, adapter_names=["default", "__base__"]).logits
    adapted = model.apply(*model.init(), TOKENS).logits
    assert error(mixed[0], adapted[0]) < 1e-5 < 0.1 < error(mixed[1], adapted[1])


def saved_bytes(module):
    """Those that a call keeps for backward, but for parameters."""
    own, sizes = {x.data_ptr() for x in module.parameters()}, {}

    def pack(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        result = module(torch.arange(64)[None]).logits
    assert result.requires_grad
    return sum(size for address, size in sizes.items() if address not in own)


def test_adapters_keep_no_more_than_their_rank_beside_what_the_frozen_block_keeps():
    base = tiny_llama(num_hidden_layers=1).requires_grad_(False)
    modules = [copy.deepcopy(base), with_lora(base, r=2)]
    for module in modules:
        module.get_input_embeddings().requires_grad_()
    frozen, adapted = (saved_bytes(transform(module).to_module()) for module in modules)
    assert adapted - frozen <= 64 * 4 * (7 * 2 + 32)  # and the input of o_proj, if it is a copy


@pytest.mark.slow
def test_blocks_compile_as_one_graph_and_so_does_the_module_form():
    def compile(f):
        return torch.compile(f, backend="aot_eager", fullgraph=True)

    model = transform(llama(target_modules=["q_proj", "gate_proj", "down_proj"]), skip="lm_head")
    assert_same(gradients(model, wrap=compile), gradients(model), 1e-4)
    mlp, x = model.to_module().model.model.layers[0].mlp, torch.randn(3, 32)
    assert_same(compile(mlp)(x), mlp(x), 1e-5)
