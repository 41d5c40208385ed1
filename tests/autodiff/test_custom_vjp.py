from typing import NamedTuple

import pytest
import torch
from torch.func import grad, vmap

from fp8fn._autodiff.custom_vjp import custom_vjp
from tests.support import assert_same


class Affine(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    name: str = "a constant"


def forward(factor, wanted, x, layer):
    _, of_layer = wanted
    y = x * layer.weight + layer.bias
    residuals = {"sines": x.sin() if of_layer.weight else None, "layer": layer}
    return ((y, 2 * y), (x.abs().max(), layer.bias)), residuals


def backward(factor, wanted, grads, sines, layer):
    """Not the true derivative, so that it shows when autograd's own is taken."""
    grad_y, unused = grads
    assert (unused, layer.name) == (None, "a constant")
    grad_weight = None if sines is None else grad_y * sines
    return factor * grad_y * layer.weight, Affine(grad_weight)


affine = custom_vjp(forward, backward, has_aux=True)


def loss(x, weight, bias):
    (y, _), _ = affine(3.0, x, Affine(weight, bias))
    return y.sum()


def expected(x, weight, bias):
    return 3 * weight, x.sin(), torch.zeros_like(bias)


def test_gradients_come_from_backward_and_none_is_zero():
    args = torch.randn(3, 4).unbind()
    assert_same(grad(loss, (0, 1, 2))(*args), expected(*args))
    assert_same(grad(loss)(*args), expected(*args)[0])


def test_vmap_is_a_loop():
    args = torch.randn(3, 2, 4).unbind()
    assert_same(vmap(grad(loss, (0, 1, 2)))(*args), expected(*args))


@pytest.mark.slow
def test_compiled_gradients_of_raw_leaves_come_from_backward():
    args = [torch.randn(4) for _ in range(3)]
    compiled = torch.compile(grad(loss, (0, 1, 2)), fullgraph=True, backend="aot_eager")
    assert_same(compiled(*args), expected(*args))


def test_aux_has_no_gradient():
    x = torch.tensor([1.0, -2.0], requires_grad=True)
    (y, _), (amax, bias) = affine(3.0, x, Affine(x, torch.ones(2)))
    assert (y.requires_grad, amax.requires_grad) == (True, False)
    assert (float(amax), bias.tolist()) == (2.0, [1.0, 1.0])


def test_an_input_among_the_residuals_may_not_be_changed_before_backward():
    x, weight, bias = torch.ones(2, requires_grad=True), torch.ones(2), torch.ones(2)
    value = loss(x, weight, bias)
    weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_a_second_derivative_raises_even_through_a_residual_that_autograd_cannot_see():
    x, weight, bias = torch.randn(3, 4)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        grad(lambda x: grad(loss, 1)(x, weight, bias).sum())(x)
