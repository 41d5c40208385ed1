"""A call of a model depends on its arguments alone, and leaves nothing behind."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fp8fn
from fp8fn import transform, value_and_grad
from tests.support import assert_same, error, tiny_llama

TOKENS = torch.arange(12).view(2, 6)


class Meeting:
    """A hook at which two threads wait for each other, once `barrier` is set."""

    def __init__(self):
        self.barrier = None

    def __deepcopy__(self, memo):
        return self

    @torch.compiler.disable
    def __call__(self, *_):
        if self.barrier is not None:
            self.barrier.wait(timeout=60)

    def assert_same_as_in_turn(self, *calls):
        expected = [call() for call in calls]
        self.barrier = threading.Barrier(len(calls))
        with ThreadPoolExecutor(len(calls)) as pool:
            assert_same(list(pool.map(lambda call: call(), calls)), expected)


def scaled(params, factor):
    return {name: factor * param for name, param in params.items()}


@pytest.mark.parametrize(("recipe", "remat"), [("rowwise", ()), ("delayed", "model.layers")])
def test_threads_in_one_loss_get_their_own_results(recipe, remat):
    module, meeting = tiny_llama(num_hidden_layers=1), Meeting()
    for name in ("self_attn.o_proj", "mlp"):  # under remat, they meet there in backward too
        module.model.layers[0].get_submodule(name).register_forward_pre_hook(meeting)
    model = transform(module, recipe, remat=remat)
    params, state = model.init()
    step = value_and_grad(lambda p, s, tokens: model.loss(p, s, tokens, labels=tokens), (0, 1))
    meeting.assert_same_as_in_turn(
        lambda: step(params, state, TOKENS),
        lambda: step(scaled(params, 3), model.init_state(), TOKENS[:1, :4] + 9),
    )


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_threads_get_their_own_parameters_and_buffers_in_a_closure_too(compiled):
    module, meeting = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), Meeting()
    module[0].register_forward_hook(meeting)  # which is a graph break
    module[1].register_forward_hook(lambda _, args, y: y + module[0].bias)
    model, x = transform(module), torch.randn(2, 5, 4)
    params, _ = model.init()

    def run(params, x):
        return model.apply_with_buffers(params, {}, model.buffers, x)

    run = torch.compile(run, backend="aot_eager") if compiled else run
    meeting.assert_same_as_in_turn(lambda: run(params, x[0]), lambda: run(scaled(params, 3), x[1]))


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls, self.seen = nn.Linear(4, 4), 0, []

    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        return self.inner(x) * self.calls * len(self.seen)


def test_what_forward_notes_on_a_module_is_gone_after_the_call():
    model, x = transform(Remembers()), torch.ones(2, 4)
    first = model.apply(*model.init(), x)
    assert_same(model.apply(*model.init(), x), first)
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_a_loss_is_freed_without_the_garbage_collector():
    model = transform(tiny_llama(), "delayed", remat="model.layers")
    params, state = model.init()
    model.loss(params, state, TOKENS, labels=TOKENS)
    params = {name: param.clone().requires_grad_() for name, param in params.items()}
    alive = [weakref.ref(param) for param in params.values()]
    gc.disable()
    try:
        model.loss(params, state, TOKENS, labels=TOKENS)
        del params
        assert not any(ref() is not None for ref in alive)
    finally:
        gc.enable()


def test_hidden_states_are_returned_once_by_every_call():
    module = tiny_llama()
    model = transform(module, "none")
    for _ in range(2):
        found = model.apply(*model.init(), TOKENS, output_hidden_states=True).hidden_states
    assert_same(found, module(TOKENS, output_hidden_states=True).hidden_states, 1e-5)


@pytest.mark.parametrize(("before", "after"), [(1, torch.nan), (torch.nan, 1), (1, torch.inf)])
def test_casts_are_stale_once_the_weights_become_or_cease_to_be_finite(before, after):
    model, x = transform(nn.Linear(8, 8)), torch.ones(8)
    params, state = model.init()
    casts = model.cast_weights(scaled(params, before), state)
    model.apply(scaled(params, before), state, x, fp8_weights=casts)
    with pytest.raises(RuntimeError, match="changed since cast_weights"):
        model.apply(scaled(params, after), state, x, fp8_weights=casts)


def test_a_hook_may_change_a_norms_result_through_data():
    def triple(module, args, y):
        y.data.mul_(3)

    module, x = nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 16)), torch.randn(32, 16)
    module[0].register_forward_hook(triple)
    model, params = transform(module), dict(copy.deepcopy(module).named_parameters())
    model.apply(params, {}, x).square().sum().backward()
    module(x).square().sum().backward()
    assert error(params["1.weight"].grad, module[1].weight.grad) < 0.1


def test_printing_shows_the_mode():
    module = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    model = transform(module)
    module[1].eval()
    assert ", train mode)" in repr(model)
    assert ", eval and train mode)" in repr(transform(module))
    assert ", eval mode)" in repr(transform(module, training=False))


def test_escape_codes_in_a_layers_name_stay_text():
    name = "\x1b[2J\u202e"
    model = transform(nn.Sequential(nn.ModuleDict({name: nn.Linear(2, 2)})), "delayed", remat="*")
    params, state = model.init()
    texts = [repr(model)]
    for misfit in [({}, state), (params, {}), (params, {f"0.{name}": None})]:
        with pytest.raises(ValueError, match=r"\\x1b\[2J\\u202e") as raised:
            model.apply(*misfit, torch.ones(2))
        texts.append(str(raised.value))
    assert r"\x1b[2J\u202e" in texts[0]
    assert all(line.isprintable() for text in texts for line in text.split("\n"))


@pytest.mark.slow
def test_dora_trains_over_frozen_fp8_weights():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], use_dora=True, init_lora_weights=False)
    model = transform(peft.get_peft_model(tiny_llama(), config), skip=["*lora_[AB]", "*lm_head"])
    params, state = model.init()
    trained = {name: param for name, param in params.items() if name not in model.frozen}
    step = value_and_grad(lambda t, base: model.loss(base | t, state, TOKENS, labels=TOKENS))
    stored = model.quantize_frozen(params)
    assert sum(isinstance(x, fp8fn.Quantized) for x in stored.values()) == 2 * 6
    assert_same(step(trained, stored), step(trained, params), 1e-4)


class Reads(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(4, 4), read

    def forward(self, x):
        return self.layer(x) * self.read(self.layer.weight)


@pytest.mark.parametrize(
    "read", [torch.norm, lambda w: w.data.T.float().sum(), lambda w: torch.cat([w, w]).max(0)[0]]
)
def test_reading_the_values_of_a_stored_weight_names_its_layer(read):
    model = transform(Reads(read))
    params = model.init()[0] | {"layer.weight": fp8fn.quantize(torch.ones(4, 4))}
    with pytest.raises(ValueError, match="reads the weight of 'layer' without calling"):
        model.apply(params, {}, torch.ones(4))


def test_reading_the_dtype_or_shape_of_a_stored_weight_is_fine():
    model = transform(Reads(lambda w: w.new_ones(w.shape[0]).to(w).type_as(w)))
    params = {"layer.weight": fp8fn.quantize(torch.ones(4, 4)), "layer.bias": torch.zeros(4)}
    assert_same(model.apply(params, {}, torch.ones(4)), torch.full((4,), 4.0), 1e-6)


@pytest.mark.filterwarnings("ignore:apply. torch.func cannot")
@pytest.mark.parametrize("clone", [lambda model: pickle.loads(pickle.dumps(model)), copy.deepcopy])
def test_a_model_survives_pickling(clone):
    options = {"skip": "lm_head", "remat": "model.layers", "compile": "model.layers"}
    model = transform(tiny_llama(num_hidden_layers=1), "delayed", **options)

    def step(model):
        loss = torch.func.grad_and_value(lambda p, s: model.loss(p, s, TOKENS, labels=TOKENS))
        return loss(*model.init())

    expected, cloned = step(model), clone(model)
    assert repr(cloned) == repr(model)
    assert_same(step(cloned), expected)
