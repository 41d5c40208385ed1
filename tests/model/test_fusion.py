import importlib

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from fp8fn import transform, value_and_grad
from tests.support import FP8_RECIPES, Watch, assert_same, error, tiny_llama


def is_fused(module, recipe="rowwise", **options):
    return "fused" in repr(transform(module, recipe, **options))


def both_ways(module, x, recipe="rowwise"):
    """The loss and all gradients, with fusion and without."""

    def run(model):
        def loss(params, state, x):
            return model.apply(params, state, x).float().sin().sum()

        return value_and_grad(loss, (0, 1, 2))(*model.init(), x)

    return [run(transform(module, recipe, fuse=fuse)) for fuse in (True, False)]


class SwiGlu(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.w2, self.w1, self.w3 = (nn.Linear(16, 16, bias=bias) for _ in range(3))

    def forward(self, x):
        return self.w2(self.w3(x) * F.silu(self.w1(x)))


def swiglu_with(forward):
    return type("Lookalike", (SwiGlu,), {"forward": forward})()


def test_a_users_own_swiglu_is_recognised_by_what_it_does():
    assert is_fused(SwiGlu())
    (loss, grads), (plain_loss, plain_grads) = both_ways(SwiGlu(), torch.randn(40, 16))
    assert torch.equal(loss, plain_loss)
    assert all(0 < error(grads[0][key], plain_grads[0][key]) < 0.08 for key in grads[0])


def test_what_only_looks_like_swiglu_is_left_alone():
    calls = []
    lookalikes = [
        lambda self, x: self.w2(self.w3(x) * F.gelu(self.w1(x))),
        lambda self, x: self.w2(self.w3(x) + F.silu(self.w1(x))),
        lambda self, x: self.w2(self.w3(x) * F.silu(self.w1(x))) * 2,
        lambda self, x: self.w2(self.w1(x) * F.silu(self.w1(x))),
        lambda self, x: self.w2(self.w3(x) * F.silu(self.w1(x)) * x),
        lambda self, x: (self.w2(self.w3(x) * F.silu(self.w1(x))),),
        lambda self, x: calls.append(x) or self.w2(self.w3(x) * F.silu(self.w1(x))),
        lambda self, x: self.w2(self.w3(x) * F.silu(self.w1(x))) if self.training else x,
    ]
    assert not any(is_fused(swiglu_with(forward)) for forward in lookalikes)
    assert not calls
    hooked = SwiGlu()
    hooked.w1.register_forward_hook(lambda *args: args[-1] * 2)
    assert not is_fused(hooked)
    assert not is_fused(SwiGlu(bias=True))
    one_gate = SwiGlu()
    one_gate.w1 = nn.Linear(16, 1, bias=False)
    assert not is_fused(one_gate)
    assert "mlp" not in repr(transform(tiny_llama(hidden_act="gelu"))).partition("fused")[2]


def test_an_mlp_is_fused_only_if_all_of_it_is_in_fp8_and_runs_as_one():
    assert is_fused(SwiGlu(), {"w2": "blockwise"})
    assert not is_fused(SwiGlu(), {"w1": "blockwise"})
    for options in ({"recipe": "none"}, {"skip": "w2"}, {"remat": "w1"}, {"fuse": False}):
        assert not is_fused(SwiGlu(), **options)


class Normed(nn.Module):
    """Two layers share the norm's result, which is also used as it is."""

    def __init__(self, norm, change=lambda y: y):
        super().__init__()
        self.norm, self.change = norm, change
        self.a, self.b = nn.Linear(40, 40), nn.Linear(40, 40)
        nn.init.normal_(norm.weight)

    def forward(self, x):
        y = self.change(self.norm(x))
        return self.a(y) * self.b(y) + y


@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_a_fused_norm_changes_no_result(recipe):
    module = Normed(LlamaRMSNorm(40))
    assert is_fused(module)
    assert_same(*both_ways(module, torch.randn(3, 50, 40), recipe), 1e-5)


@pytest.mark.parametrize("norm", [LlamaRMSNorm, nn.RMSNorm])
@pytest.mark.parametrize(("eps", "dtype"), [(1e-2, torch.bfloat16), (None, torch.float32)])
def test_a_fused_norm_rounds_as_its_module_does(norm, eps, dtype):
    module = Normed(norm(40, **({"eps": eps} if eps else {}))).to(dtype)
    ours, plain = both_ways(module, torch.randn(50, 40).to(dtype) * (1 if eps else 1e-3))
    assert torch.equal(ours[0], plain[0])
    assert_same(ours, plain, torch.finfo(dtype).eps * 4)


def test_a_norms_result_that_was_changed_in_place_is_read_as_it_is():
    module = Normed(LlamaRMSNorm(40), lambda y: y.mul_(3))
    assert_same(*both_ways(module, torch.randn(50, 40)), 1e-5)


def test_a_16_bit_input_may_be_changed_in_place_after_the_norm():
    class Residual(Normed):
        def forward(self, x):
            x = self.b(x)
            x += self.a(self.norm(x))
            return x

    x = torch.randn(50, 40).bfloat16()
    assert_same(*both_ways(Residual(LlamaRMSNorm(40)).bfloat16(), x), 2**-5)


@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
def test_layers_that_share_a_norm_make_one_fp8_copy_of_its_result_in_backward(recipe):
    model = transform(Normed(LlamaRMSNorm(40)), recipe)
    params, state = model.init()
    loss = model.apply(
        {k: p.requires_grad_() for k, p in params.items()}, state, torch.randn(50, 40)
    )
    with Watch() as watch:
        loss.sum().backward()
    assert [shape for _, shape, dtype in watch.results if dtype.itemsize == 1] == [(50, 40)]


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_second_derivatives_through_a_fused_norm_are_right(jacobian):
    module = nn.Sequential(nn.Linear(4, 4), LlamaRMSNorm(4))
    module.forward = lambda x: module[1](x)
    model, x = transform(module), torch.randn(2, 4)
    params, state = model.init()
    ours, plain = (
        jacobian(torch.func.grad(lambda x, f=f: f(x).sin().sum()))(x)
        for f in (lambda x: model.apply(params, state, x), module)
    )
    assert error(ours, plain) < 1e-5


@pytest.mark.parametrize(
    ("family", "recognised"),
    [("Mistral", True), ("Qwen3", True), ("Gemma", False), ("Olmo2", False)],
)
def test_norms_of_other_families_are_told_apart(family, recognised):
    name = family.lower()
    code = importlib.import_module(f"{transformers.__name__}.models.{name}.modeling_{name}")
    assert is_fused(Normed(getattr(code, f"{family}RMSNorm")(40))) == recognised
