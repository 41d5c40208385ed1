"""What layers share through a memo never changes what each would give without one."""

import weakref

import pytest
import torch
from torch import nn

import fp8fn
from fp8fn._layers.linear import apply_linear
from fp8fn._layers.memo import Memo
from fp8fn._layers.rms_norm import rms_norm
from fp8fn._layers.weights import Weight
from tests.support import assert_same

ROWWISE = fp8fn.Recipe.named("rowwise")


class Branches(nn.Module):
    def __init__(self, in_a_row):
        super().__init__()
        self.norm, self.in_a_row = nn.RMSNorm(16), in_a_row
        self.a, self.b, self.c = (nn.Linear(16, 16, bias=False) for _ in range(3))

    def forward(self, x):
        y = self.norm(x)
        return self.a(y) + self.c(self.b(y)) if self.in_a_row else self.c(self.a(y)) + self.b(y)


@pytest.mark.parametrize("in_a_row", [False, True])
@pytest.mark.parametrize("small", ["a", "b"])
def test_layers_behind_one_norm_whose_states_differ_get_the_unfused_gradients(in_a_row, small):
    module, x = Branches(in_a_row), torch.randn(20, 16)

    def step(model, params, state):
        return fp8fn.value_and_grad(lambda p, s: model.apply(p, s, x).sin().sum(), (0, 1))(
            params, state
        )[1]

    fused, plain = (fp8fn.transform(module, "delayed", fuse=fuse) for fuse in (True, False))
    params, state = plain.init()
    _, observed = step(plain, params | {"norm.weight": params["norm.weight"] / 1000}, state)
    state[small] = fp8fn.update_state(state, observed)[small]
    assert_same(step(fused, params, state), step(plain, params, state), 1e-5)


def test_each_example_has_its_own_state_behind_a_norm():
    x, gain, weight = torch.randn(20, 16), torch.ones(16), torch.randn(8, 16)
    recipe = fp8fn.Recipe.named("delayed")
    bins = torch.zeros(2, 256)
    bins[0, 110] = bins[1, 122] = 1  # the first scale saturates

    def grad(bins, memo):
        def loss(weight):
            layer = Weight.fresh(weight, recipe, (bins, torch.zeros(256), torch.zeros(256)))
            return apply_linear(rms_norm(x, gain, 1e-6, False, memo), layer, None, memo).sum()

        return torch.func.grad(loss)(weight)

    batched = torch.func.vmap(lambda bins: grad(bins, Memo.new(x.device)))(bins)
    assert_same(batched, torch.stack([grad(one, None) for one in bins]))


@pytest.mark.parametrize("changed", ["x", "gain", "y"])
def test_a_tensor_that_was_changed_in_place_is_cast_anew(changed):
    tensors = {"x": torch.randn(20, 16), "gain": torch.ones(16)}
    weight, memo = Weight.fresh(torch.randn(8, 16), ROWWISE), Memo.new(torch.device("cpu"))
    y = tensors["y"] = rms_norm(tensors["x"], tensors["gain"], 1e-6, False, memo)
    apply_linear(y, weight, None, memo)
    tensors[changed].mul_(3)
    assert_same(apply_linear(y, weight, None, memo), fp8fn.linear(y, weight.values))


def test_a_memo_leaves_nothing_on_tensors_and_keeps_none_alive():
    x, memo = torch.randn(20, 16), Memo.new(torch.device("cpu"))
    weight = torch.randn(8, 16, requires_grad=True)
    y = rms_norm(x, torch.ones(16), 1e-6, False, memo)
    apply_linear(y, Weight.fresh(weight, ROWWISE), None, memo).sum().backward()
    assert [vars(tensor) for tensor in (x, y, weight)] == [{}, {}, {}]
    references = [weakref.ref(x), weakref.ref(y)]
    del x, y
    assert [reference() for reference in references] == [None, None]
