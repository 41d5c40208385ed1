"""Layers that share an input, on the GPU route: fewer GEMMs, and each layer's own results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8fn
from fp8fn.kernels import targets
from tests import oracle
from tests.kernels.gemm_rules import Gemm
from tests.support import assert_same, error, tiny_llama

pytestmark = [
    pytest.mark.usefixtures("interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off"),
]


@pytest.fixture
def on(monkeypatch):
    def enter(sm):
        monkeypatch.setattr(targets, "_detect", lambda device: targets.nvidia(sm))
        monkeypatch.setattr(F, "scaled_mm", gemm := Gemm(sm))
        return gemm

    return enter


class Three(nn.Module):
    def __init__(self, sizes=(256, 128, 128), width=144):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, n, bias=False) for n in sizes)
        with torch.no_grad():  # so that a scale from the wrong layer shows
            self.k.weight.mul_(300)

    def forward(self, x):
        q = self.q(x)
        return q, self.k(x), self.v(x)


def run(model, x, cotangents, params=None, **options):
    own, state = model.init()

    def loss(params, state, x):
        ys = model.apply(params, state, x, **options)
        return sum((y * g).sum() for y, g in zip(ys, cotangents, strict=True) if g is not None), ys

    return fp8fn.value_and_grad(loss, (0, 1, 2), has_aux=True)(params or own, state, x)


def inputs(module, tokens=37):
    layers = list(module.children())
    cotangents = [torch.randn(tokens, m.out_features) * 100.0**-i for i, m in enumerate(layers)]
    return torch.randn(tokens, layers[0].in_features), cotangents


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "sm", "sizes", "gemms"),
    [
        ("rowwise", 90, (80, 16, 48), 1 + 1 + 3),
        ("rowwise", 90, (80, 7, 48), 9),
        ("rowwise", 100, (256, 128, 128), 1 + 1 + 3),
        ("rowwise_with_gw_hp", 90, (80, 16, 48), 1 + 3),
        ("blockwise", 90, (256, 128, 128), 3),
        ("blockwise", 90, (192, 64, 64), 9),
        ("blockwise", 89, (256, 128, 128), 0),
        ("mxfp8", 100, (256, 128, 128), 3),
        ("tensorwise", 90, (80, 16, 48), 9),
        ("delayed", 90, (80, 16, 48), 9),
    ],
)
def test_each_layer_gets_what_it_would_alone(recipe, sm, sizes, gemms, on):
    module = Three(sizes)
    (x, cotangents), model = inputs(module), fp8fn.transform(module, recipe)
    on_a_cpu, gemm = run(model, x, cotangents), on(sm)
    (_, ys), (grads, observed, grad_x) = run(model, x, cotangents)
    assert len(gemm.calls) == gemms

    tolerance = 2**-8 if (recipe, sm) == ("rowwise", 100) else 1e-6  # that GEMM returns bf16
    pairs = zip(module.children(), cotangents, strict=True)
    expected = [oracle.linear(x, layer.weight.detach(), g, recipe) for layer, g in pairs]
    assert error(grad_x, sum(of_x for _, of_x, _ in expected)) < tolerance
    for y, grad, (true_y, _, true_grad) in zip(ys, grads.values(), expected, strict=True):
        assert y.is_contiguous()
        assert max(error(y, true_y), error(grad, true_grad)) < tolerance
    assert_same(observed, on_a_cpu[1][1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "sm"), [("rowwise", 90), ("blockwise", 90), ("mxfp8", 100), ("mxfp8", 89)]
)
def test_weights_that_were_cast_before_give_the_same_bits(recipe, sm, on):
    module, gemm = Three(), on(sm)
    (x, cotangents), model = inputs(module), fp8fn.transform(module, recipe)
    expected, gemms = run(model, x, cotangents), len(gemm.calls)
    assert_same(run(model, x, cotangents, fp8_weights=model.cast_weights(*model.init())), expected)
    assert len(gemm.calls) == 2 * gemms


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
@pytest.mark.parametrize("case", ["unused", "frozen", "stored"])
def test_layers_that_differ_in_what_they_need(recipe, case, on):
    module = Three()
    module.k.requires_grad_(case == "unused")
    if case == "stored":
        module.requires_grad_(False)
    (x, cotangents), model = inputs(module), fp8fn.transform(module, recipe)
    params, state = model.init()
    params = model.quantize_frozen(params) if case == "stored" else params
    frozen = {name: params.pop(name) for name in model.frozen}

    def loss(params, state, x):
        terms = [
            (y * g).sum()
            for y, g in zip(model.apply(params | frozen, state, x), cotangents, strict=True)
        ]
        return terms[0] + terms[2] + (0 if case == "unused" else terms[1])

    step = fp8fn.value_and_grad(loss, (0, 1, 2))
    expected = step(params, state, x)
    on(90)
    assert_same(step(params, state, x), expected, 1e-5)


class Changing(Three):
    def forward(self, x):
        q = self.q(x).mul_(2).view(-1, 8)
        x.add_(1)
        return q.view(len(x), -1), self.k(x), self.v(x)


class Crossing(Three):
    def forward(self, x):
        q = self.q(x)
        x = x.flip(0)
        return q, self.k(x), self.v(x) if x.numel() else None


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Changing, Crossing])
def test_a_layer_that_gets_another_input_multiplies_that(kind, on):
    model, x = fp8fn.transform(kind()), torch.randn(5, 144)
    expected, gemm = model.apply(*model.init(), x.clone()), on(90)
    assert_same(model.apply(*model.init(), x.clone()), expected, 1e-6)
    assert len(gemm.calls) == 3


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.v = nn.Linear(144, 128), nn.Linear(144, 128)

    def forward(self, x):
        return self.k(x), self.v(x)


class Nested(Three):
    def __init__(self):
        super().__init__()
        self.adapter = Adapter()

    def forward(self, x):
        return self.q(x), *self.adapter(x), self.k(x), self.v(x)


@pytest.mark.slow
def test_a_layer_of_the_same_name_in_another_module_gets_its_own_result(on):
    model, x = fp8fn.transform(Nested()), torch.randn(5, 144)
    expected = model.apply(*model.init(), x)
    on(90)
    assert_same(model.apply(*model.init(), x), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "gemms"), [("rowwise", 15), ("blockwise", 12)])
def test_a_block_keeps_its_results_with_fewer_gemms(recipe, gemms, on):
    module = tiny_llama(hidden_size=128, intermediate_size=256, num_hidden_layers=1, head_dim=128)
    model, tokens = fp8fn.transform(module, recipe, skip="lm_head"), torch.arange(20).view(1, -1)
    step = fp8fn.value_and_grad(lambda p: model.loss(p, {}, tokens, labels=tokens))
    params = model.init()[0]
    expected = step(params)
    gemm = on(90)
    results = step(params)
    assert len(gemm.calls) == gemms
    assert_same(results, expected, 2e-2)  # the odd value tips to its neighbour in FP8


@pytest.mark.slow
@pytest.mark.parametrize("change", ["none", "hook", "wrap", "replace"])
def test_the_module_form_shares_gemms_and_bypasses_no_later_change(change, on):
    def double(layer, _):
        layer.weight.data.mul_(2)

    original, results = nn.Sequential(Three((32, 16, 16), 16)), []
    x, other = torch.randn(16, 16), nn.Linear(16, 16)
    for fuse in True, False:
        module = fp8fn.transform(original, fuse=fuse).to_module()
        three, gemm = module[0], on(90)
        if change == "hook":
            three.k.register_forward_pre_hook(double)
        three.k = {"wrap": nn.Sequential(nn.Tanh(), three.k), "replace": other}.get(change, three.k)
        results.append(module(x))
        assert change != "none" or len(gemm.calls) == (1 if fuse else 3)
    assert_same(*results, 1e-6)
