"""Models with an `autograd.Function` that has no `setup_context`, which torch.func refuses."""

import pytest
import torch
from torch import nn

from fp8fn import remat, transform, value_and_grad
from fp8fn.parallel import P, make_mesh, shard_map
from tests.support import assert_same


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Block(nn.Sequential):
    def forward(self, x):
        return Round.apply(super().forward(x))


@pytest.mark.parametrize("recomputed", [(), "0"])
def test_model_gets_the_gradients_of_backward(recomputed):
    module, x = nn.Sequential(Block(nn.Linear(4, 4)), nn.Linear(4, 4)), torch.randn(2, 4)
    module(x).sum().backward()
    model = transform(module, "none", remat=recomputed)
    _, grads = value_and_grad(lambda *args: model.apply(*args, x).sum())(*model.init())
    assert_same(grads, {name: param.grad for name, param in module.named_parameters()}, 1e-6)


def test_nested_remat_in_shard_map():
    body, x = remat(lambda x: remat(Round.apply)(x).sum()), torch.randn(3)
    loss = shard_map(body, make_mesh(dp=1), P(), P())
    assert_same(value_and_grad(loss)(x), (x.round().sum(), x.cos()))


def test_frozen_weight_keeps_its_attributes_in_the_second_run():
    class Packed(nn.Module):
        def forward(self, x):
            return Round.apply(x) * self.weight * self.weight.scale

    module, x = Packed(), torch.randn(3)
    module.weight = nn.Parameter(torch.full((3,), 2, dtype=torch.uint8), requires_grad=False)
    module.weight.scale = 0.25
    assert_same(value_and_grad(lambda x: remat(module)(x).sum())(x)[1], x.cos() / 2)
