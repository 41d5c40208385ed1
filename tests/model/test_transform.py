import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.func import grad, vmap
from torch.utils.checkpoint import checkpoint

import fp8fn
from fp8fn import transform, value_and_grad
from tests.support import ALL_RECIPES, Watch, assert_same, error, inputs_for, state_for, tiny_llama

TOKENS = torch.arange(18).view(2, 9) * 3 + 1  # not 0, which some families pad with


def mlp():
    return nn.Sequential(nn.Linear(10, 20), nn.ReLU(inplace=True), nn.Linear(20, 3))


def loss_and_grads(model, params, state, tokens=TOKENS):
    def loss(params, state):
        return model.apply(params, state, **inputs_for(tokens)).loss

    return value_and_grad(loss, (0, 1))(params, state)


def language_model(family):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    options = {"n_embd": 32, "n_layer": 2, "n_head": 2} if family == "gpt2" else sizes | heads
    config = transformers.AutoConfig.for_model(
        family, vocab_size=64, tie_word_embeddings=True, **options
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.filterwarnings("error:(apply|transform|remat)")
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gpt2"])
def test_transformers_model_matches_its_own_autograd(family):
    module = language_model(family)
    expected = module(**inputs_for(TOKENS)).loss
    expected.backward()
    expected_grads = {name: param.grad for name, param in module.named_parameters()}
    blocks = ["*.h" if family == "gpt2" else "*.layers"]

    model = transform(module, "none", remat=blocks)
    loss, (grads, _) = loss_and_grads(model, *model.init())
    assert_same((loss, grads), (expected, expected_grads), 1e-4)  # one leaf has both tied gradients

    model = transform(module, "rowwise", remat=blocks)
    assert len(model.layers) == (9 if family == "gpt2" else 15)
    _, (grads, _) = loss_and_grads(model, *model.init())
    flat = [torch.cat([g[name].flatten() for name in grads]) for g in (grads, expected_grads)]
    assert 0.005 < error(*flat) < 0.15


@pytest.mark.filterwarnings("error:(apply|transform|remat)")
def test_model_from_pretrained_changes_mode_and_is_recomputed(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    matmuls = []
    for remat in ([], ["*.self_attn"]):
        model = transform(module, remat=remat, training=True)
        with Watch() as watch:
            loss_and_grads(model, *model.init())
        matmuls.append(len(watch.arguments("fp8fn::matmul")))
    assert matmuls[1] - matmuls[0] == 2 * 4


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_is_the_same_as_calling_linear_by_hand(recipe):
    model, x = transform(mlp(), recipe), torch.randn(7, 10)
    params, state = model.init()
    assert state.keys() == ({"0", "2"} if recipe == "delayed" else set())

    def by_hand(p, state):
        h = fp8fn.linear(x, p["0.weight"], p["0.bias"], recipe=recipe, state=state.get("0")).relu()
        return fp8fn.linear(
            h, p["2.weight"], p["2.bias"], recipe=recipe, state=state.get("2")
        ).sum()

    ours = value_and_grad(lambda p, s: model.apply(p, s, x).sum(), (0, 1))
    assert_same(ours(params, state), value_and_grad(by_hand, (0, 1))(params, state))


def test_callers_module_is_not_changed():
    module = tiny_llama()
    twin, held = copy.deepcopy(module), list(module.parameters())
    model = transform(module, "delayed", remat=["model.layers.*"], training=False)
    params, state = model.init()
    assert list(params) == [name for name, _ in module.named_parameters()]
    loss_and_grads(model, params, state)
    for param in params.values():
        param.zero_()
    assert_same(dict(module.state_dict()), dict(twin.state_dict()))
    assert [type(m) for m in module.modules()] == [type(m) for m in twin.modules()]
    assert all(a is b and a.grad is None for a, b in zip(held, module.parameters(), strict=True))
    assert module.training
    assert module.config.use_cache


def test_tied_weights_train_and_load_back_as_one_leaf(tmp_path):
    module = tiny_llama(tie_word_embeddings=True)
    model, optimizer = transform(module, "delayed"), fp8fn.optim.adamw(0.1)
    params, state = model.init()
    assert "lm_head.weight" not in params
    _, (grads, observed) = loss_and_grads(model, params, state)
    trained = (
        optimizer.update(params, grads, optimizer.init(params))[0],
        fp8fn.update_state(state, observed),
    )
    torch.save(trained, tmp_path / "run.pt")
    loaded = torch.load(tmp_path / "run.pt", weights_only=True)
    assert_same(loss_and_grads(model, *loaded), loss_and_grads(model, *trained))
    module.load_state_dict(loaded[0], strict=False)
    assert_same(module.lm_head.weight, trained[0]["model.embed_tokens.weight"])


def test_layer_under_two_names_has_one_state_and_both_gradients():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    model = transform(nn.Sequential(layer, nn.Tanh(), layer), "delayed")
    params, state = model.init()
    grads, observed = grad(lambda p, s: model.apply(p, s, x).sum(), (0, 1))(params, state)
    layer(layer(x).tanh()).sum().backward()
    assert error(grads["0.weight"], layer.weight.grad) < 0.1
    assert list(state) == ["0"]
    assert observed["0"]["input"].bins.sum() == 2


@pytest.mark.slow
@pytest.mark.parametrize("remat", [[], ["0"]])
@pytest.mark.parametrize("compiled", [False, True])
def test_buffers_are_updated_only_through_apply_with_buffers(remat, compiled):
    module, x = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), torch.randn(8, 4)
    model = transform(module, "none", remat=remat)
    (params, state), before = model.init(), copy.deepcopy(model.buffers)

    def loss(params, buffers):
        y, buffers = model.apply_with_buffers(params, state, buffers, x)
        return y[0].sum(), buffers

    step = value_and_grad(loss, has_aux=True)
    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    (_, buffers), grads = step(params, model.buffers)
    with pytest.warns(UserWarning, match="apply_with_buffers"):
        model.apply(params, state, x)
    assert_same((model.buffers, dict(module.named_buffers())), (before, before))
    module(x)[0].sum().backward()
    assert_same(buffers, dict(module.named_buffers()), 1e-6)
    assert_same(grads["0.0.weight"], module[0][0].weight.grad, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_dropout_under_remat_gives_bitwise_the_same_step(recipe):
    module = tiny_llama(attention_dropout=0.5, use_cache=False)

    def step(**options):
        model = transform(module, recipe, **options)
        torch.manual_seed(1)
        return loss_and_grads(model, *model.init())

    assert_same(step(remat=["model.layers.*"]), step())
    assert step()[0] != step(training=False)[0]


@pytest.mark.slow
def test_module_on_the_meta_device_traces_and_takes_real_parameters():
    real = transform(tiny_llama(), "delayed")
    with torch.device("meta"):
        model = transform(tiny_llama(), "delayed")
    params, state = model.init()
    _, (grads, observed) = loss_and_grads(model, params, state, TOKENS.to("meta"))
    assert all(grads[name].is_meta and grads[name].shape == p.shape for name, p in params.items())
    assert fp8fn.update_state(state, observed)["lm_head"]["input"].bins.is_meta

    filled, _ = real.init()
    state = model.init_state(device="cpu")
    assert_same(loss_and_grads(model, filled, state), loss_and_grads(real, filled, state))
    with pytest.raises(ValueError, match=r"meta device: 'model\.norm\.weight'"):
        model.apply(filled | {"model.norm.weight": params["model.norm.weight"]}, state, TOKENS)


def test_buffer_left_on_meta_is_named():
    def build():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    with torch.device("meta"):
        model = transform(build())
    with pytest.raises(ValueError, match=r"1\.running_mean"):
        model.apply(dict(build().named_parameters()), {}, torch.ones(3, 2))


class Projections(nn.Module):
    def __init__(self, between=None):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 4, bias=False) for _ in range(3))
        self.between = between or (lambda x: x)

    def forward(self, x):
        x = x + 0
        q = self.q(x)
        x = self.between(x)
        return torch.cat([q, self.k(x) * 2, self.v(x) * 3], -1)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "mxfp8"])
def test_shared_input_is_cast_once_with_the_same_results(recipe):
    model, x = transform(Projections(), recipe), torch.randn(5, 8)

    def apart(p, s, x):
        ys = [fp8fn.linear(x, p[f"{n}.weight"], recipe=recipe, state=s.get(n)) for n in "qkv"]
        return torch.cat([ys[0], ys[1] * 2, ys[2] * 3], -1).sum()

    with Watch() as watch:
        shared = grad(lambda *args: model.apply(*args).sum(), (0, 1, 2))(*model.init(), x)
    assert sum(args[0].shape == x.shape for args in watch.arguments("fp8fn::cast")) == 1
    assert_same(shared, grad(apart, (0, 1, 2))(*model.init(), x), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("remat", [[], ["0"]])
def test_shared_input_is_cast_once_when_compiled(remat):
    model, x = transform(nn.Sequential(Projections()), "mxfp8", remat=remat), torch.randn(5, 8)
    step = torch.compile(grad(lambda p: model.apply(p, {}, x).square().sum()), fullgraph=True)
    step(params := model.init()[0])
    with torch.profiler.profile(record_shapes=True) as profile:
        step(params)
    casts = [event.input_shapes[0] for event in profile.events() if event.name == "fp8fn::cast"]
    assert casts.count([5, 8]) == 1 + len(remat)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "vmap", "inference", "compiled"])
def test_input_changed_in_place_is_cast_again(way):
    def scale_a_view(x):
        x[..., :4].mul_(3)
        return x

    in_place, x = Projections(scale_a_view), torch.randn(1, 5, 8)
    model = transform(in_place)
    params, _ = model.init()

    def run(x):
        return model.apply(params, {}, x)

    wrap = {
        "vmap": vmap,
        "inference": torch.inference_mode(),
        "compiled": torch.compile(fullgraph=True),
    }
    assert error(wrap.get(way, lambda f: f)(run)(x), in_place(x)) < 0.06


def test_printing_shows_which_layers_run_in_fp8():
    module = tiny_llama(num_hidden_layers=4)
    lines = repr(
        transform(module, skip=["lm_head", "*.3.mlp"], remat="model.layers.*")
    ).splitlines()
    words = [" ".join(line.split()) for line in lines]
    assert words[0].endswith("25 of 29 linear layers in FP8")
    assert "model.layers.{0-3}.self_attn.q_proj FP8" in words
    assert "model.layers.{0-2}.mlp.up_proj FP8" in words
    assert "model.layers.3.mlp.up_proj high precision: skipped" in words
    assert words[-1] == "recomputed in backward: model.layers.{0-3}"


def test_torchs_encoder_stays_in_fp8_in_inference():
    module = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    with pytest.warns(UserWarning, match=r"'self_attn\.out_proj' \(MultiheadAttention never"):
        model = transform(module)
    with torch.no_grad(), Watch() as watch:
        for _ in range(2):
            model.apply(*model.init(), torch.randn(2, 3, 16))
    assert model.layers == ("linear1", "linear2")
    assert len(watch.arguments("fp8fn::matmul")) == 4


def test_layers_that_do_not_run_in_fp8_are_reported():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Bypass(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.read = Doubled(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.own(x) @ self.read.weight.T

    module, x = Bypass(), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="'own' .it has a forward of its own"):
        model = transform(module)
    with pytest.warns(UserWarning, match="multiplies by the weights of 'read'"):
        assert_same(model.apply(*model.init(), x), module(x))


def test_hooks_and_parametrizations_still_apply():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4, bias=False)), torch.randn(2, 4)
    layer.register_forward_hook(lambda module, args, y: F.relu(y))
    model = transform(layer, "delayed")
    expected = fp8fn.linear(x, layer.weight, recipe="delayed", state=state_for("delayed")).relu()
    assert_same(model.apply(*model.init(), x), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["lm_haed"]}, "skip glob 'lm_haed' matches no linear layer.*'lm_head'"),
        ({"skip": ["lm_head", "*norm"]}, r"skip glob '\*norm'"),
        ({"remat": ["model.layer.*"]}, "remat glob .* matches no module.*'model.layers"),
        ({"skip": ["*"]}, "no layer of LlamaForCausalLM would be converted"),
    ],
)
def test_glob_that_matches_nothing_or_everything_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        transform(tiny_llama(), **options)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="It has 0 linear layers"):
        transform(nn.Conv1d(2, 2, 1))
    model, x = transform(mlp(), "delayed"), torch.ones(1, 10)
    params, state = model.init()
    with pytest.raises(ValueError, match=r"lacks '2\.bias'"):
        model.apply(dict(list(params.items())[:-1]), state, x)
    with pytest.raises(ValueError, match=r"params\['2\.bias'\] has shape \[1\]"):
        model.apply(params | {"2.bias": torch.ones(1)}, state, x)
    with pytest.raises(TypeError, match=r"apply\(params, state, \*inputs\)"):
        model.apply(params, x)
    with pytest.raises(ValueError, match="state does not fit"):
        model.apply(params, {}, x)

    module = tiny_llama()
    model = transform(module, remat=["model.layers.*"])
    with pytest.raises(ValueError, match="use_cache=False"):
        model.apply(*model.init(), TOKENS, use_cache=True)
    module.gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="pass remat="):
        transform(module)


def test_frozen_parameters_are_named():
    module = mlp()
    module[0].requires_grad_(False)
    assert transform(module).frozen == ("0.weight", "0.bias")


def test_state_left_on_meta_points_to_init_state():
    model = transform(mlp().to("meta"), "delayed")
    with pytest.raises(ValueError, match=r"init_state\(device='cpu'\)"):
        model.apply(dict(mlp().named_parameters()), model.init_state(), torch.ones(1, 10))


@pytest.mark.parametrize("reentrant", [False, True])
def test_module_that_checkpoints_itself_is_pointed_to_remat(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    model, x = transform(Checkpointed(*mlp())), torch.ones(1, 10, requires_grad=True)
    params, state = model.init()
    with pytest.raises(ValueError, match="pass remat="):
        model.apply(params, state, x)
    with pytest.raises(ValueError, match="pass remat="):
        grad(lambda params: model.apply(params, state, x).sum())(params)
