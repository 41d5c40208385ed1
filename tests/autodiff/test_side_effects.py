import collections
import types

import pytest
import torch
from torch import nn
from torch.func import grad, vmap

from fp8fn import remat, transform, value_and_grad
from tests.support import assert_same


def autograd(f):
    def run(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(f(x), x)

    return run


WAYS = [grad, autograd, lambda f: vmap(grad(f)), lambda f: grad(lambda x: vmap(f)(x).sum())]


@pytest.mark.parametrize("way", WAYS)
def test_tensor_that_is_stored_gets_its_gradient_with_a_warning(way):
    def loss(x, wrap=remat):
        box = types.SimpleNamespace()

        def f(x):
            box.aux = x.sin()
            return box.aux.exp()

        return wrap(f)(x).sum() + box.aux.square().sum()

    x = torch.randn(2, 3)
    with pytest.warns(UserWarning, match="leaves the function"):
        assert_same(way(loss)(x), way(lambda x: loss(x, lambda f: f))(x), 1e-6)


def test_result_that_is_not_a_pytree_gets_its_gradient_with_a_warning():
    f, x = remat(lambda x: types.SimpleNamespace(y=x.sin())), torch.randn(3)
    with pytest.warns(UserWarning, match="leaves the function"):
        assert_same(grad(lambda x: f(x).y.sum())(x), x.cos())


@pytest.mark.filterwarnings("error:remat")
@pytest.mark.parametrize("way", WAYS)
def test_detached_tensor_may_be_stored(way):
    seen = []

    def f(x):
        y = remat(torch.sin)(x)
        seen.append(y.detach())
        return y.exp().sum()

    x = torch.randn(2, 3)
    assert_same(way(remat(f))(x), way(f)(x), 1e-6)


def test_changes_to_list_and_dict_arguments_reach_the_caller_once():
    def f(x, losses, *, shared):
        losses.append(x.square().sum())
        shared["inner"]["y"] = shared.pop("old") * x
        return x.sin()

    def loss(x, f):
        losses, inner = [x.sum()], {}
        shared = {"old": x.cos(), "inner": inner}
        y = f(x, losses, shared=shared)
        assert list(shared) == ["inner"]
        assert shared["inner"] is inner
        return (y + inner["y"]).sum() + sum(losses)

    x = torch.randn(3)
    assert_same(value_and_grad(loss)(x, remat(f)), value_and_grad(loss)(x, f), 1e-6)


def test_change_to_another_container_raises():
    with pytest.raises(ValueError, match="changed an argument of type deque"):
        remat(lambda x, queue: queue.append(x))(torch.ones(1), collections.deque())


@pytest.mark.filterwarnings("ignore:remat")
@pytest.mark.parametrize("f", [lambda x, y: x * y, lambda x, y: y])
def test_argument_that_is_also_closed_over_gets_both_gradients(f):
    x = torch.randn(3)
    actual = grad(lambda x: remat(lambda y: (f(y, x) + y, f(y, x)))(x)[1].sum())(x)
    assert_same(actual, grad(lambda x: f(x, x).sum())(x))


def test_buffer_that_is_rebound_carries_its_gradient():
    class Block(nn.Sequential):
        def forward(self, x):
            self.aux = self[0](x).square().sum()
            return x.sin()

    module = nn.Sequential(Block(nn.Linear(4, 4)))
    module[0].register_buffer("aux", torch.zeros(()))
    module.register_forward_hook(lambda self, args, y: y.sum() + self[0].aux)

    def run(model):
        return value_and_grad(model.apply)(*model.init(), torch.ones(2, 4))

    assert_same(run(transform(module, remat="0")), run(transform(module)))
