import pytest
import torch
from torch.func import grad, vjp, vmap

import fp8fn
from fp8fn import dequantize, quantize, scaled_matmul
from tests.oracle import E4M3, E5M2
from tests.support import assert_same, error, linear_and_grads, scale_of

BLOCK_PAIRS = [
    (None, None),
    ((1, -1), (1, -1)),
    ((1, -1), None),
    (None, (1, 32)),
    ((1, 128), (128, 128)),
    ((1, 32), (1, 32)),
    ((-1, 1), (-1, 1)),
    ((4, 16), (3, 7)),
]


@pytest.mark.parametrize(("block_a", "block_b"), BLOCK_PAIRS)
@pytest.mark.parametrize("leading", [(13,), (2, 7)])
def test_product_and_gradients_for_any_blocks(block_a, block_b, leading):
    x, weight, g = (
        torch.randn(*leading, 150),
        torch.randn(10, 150),
        torch.randn(*leading, 10) * 1e-9,
    )

    def product(x, weight):
        return scaled_matmul(quantize(x, block=block_a), quantize(weight, block=block_b).mT)

    y, pullback = vjp(product, x, weight)
    a, b = dequantize(quantize(x, block=block_a)), dequantize(quantize(weight, block=block_b))
    assert error(y, a.double() @ b.double().T) < 1e-6
    grad_x, grad_weight = pullback(g)
    assert error(grad_x, g @ weight) < 0.08
    assert error(grad_weight, g.flatten(0, -2).T @ x.flatten(0, -2)) < 0.08


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.compile(fullgraph=True)], ids=["eager", "compiled"]
)
def test_single_scales_give_the_tensorwise_linear(wrap, device):
    x, weight, g = (torch.randn(shape, device=device) for shape in [(9, 20), (5, 20), (9, 5)])

    def both(x, weight):
        y, pullback = vjp(lambda x, w: scaled_matmul(quantize(x), quantize(w).mT), x, weight)
        return y, *pullback(g)

    assert_same(wrap(both)(x, weight), linear_and_grads(x, weight, g, "tensorwise"), 1e-6)


def test_one_quantized_input_feeds_several_products():
    x, weights = torch.randn(8, 32), torch.randn(3, 16, 32)

    def loss(x, shared):
        once = quantize(x)
        inputs = [once if shared else quantize(x) for _ in weights]
        products = (scaled_matmul(a, quantize(w).mT) for a, w in zip(inputs, weights, strict=True))
        return sum(y.sin().sum() for y in products)

    assert_same(grad(loss)(x, True), grad(loss)(x, False), 1e-6)


@pytest.mark.parametrize("block", [None, (1, -1)])
def test_state_scales_the_output_gradient_and_observes_it(block):
    x, b = torch.randn(4, 8), quantize(torch.ones(8, 2))

    def loss(x, state, size):
        return scaled_matmul(quantize(x, block=block), b, state).sum() * size

    state = fp8fn.init_scale_state()
    state = fp8fn.update_state(state, grad(loss, 1)(x, state, 57344 * 2.0**-30))
    assert scale_of(state) == 2.0**-30
    assert_same(grad(loss)(x, state, 1.0), torch.full((4, 8), 2 * 57344 * 2.0**-30))  # saturated


@pytest.mark.parametrize(("dtype_a", "dtype_b"), [(E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)])
def test_any_pair_of_formats_and_any_output_dtype(dtype_a, dtype_b):
    a, b = (
        quantize(torch.randn(6).bfloat16(), dtype=dtype_a),
        quantize(torch.randn(6, 3), dtype=dtype_b),
    )
    assert scaled_matmul(a, b).dtype == torch.bfloat16
    expected = dequantize(a, torch.float64) @ dequantize(b, torch.float64)
    assert error(scaled_matmul(a, b, out_dtype=torch.float32), expected) < 1e-6


def test_vmap_of_grad_is_a_loop():
    xs, weight = torch.randn(3, 4, 8), torch.randn(8, 5)
    f = grad(lambda w, x: scaled_matmul(quantize(x, block=(1, -1)), quantize(w)).square().sum())
    assert_same(vmap(f, (None, 0))(weight, xs), torch.stack([f(weight, x) for x in xs]))


def test_second_derivative_raises():
    first = grad(lambda x, w: scaled_matmul(quantize(x), quantize(w)).sum())
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        grad(lambda w: first(torch.ones(2, 2), w).sum())(torch.ones(2, 2))


def test_bad_argument_is_named():
    a = quantize(torch.ones(2, 8))
    with pytest.raises(TypeError, match="b must be Quantized"):
        scaled_matmul(a, torch.ones(8, 2))
    with pytest.raises(ValueError, match=r"pass b\.mT"):
        scaled_matmul(a, a)
    with pytest.raises(ValueError, match="out_dtype"):
        scaled_matmul(a, a.mT, out_dtype=E4M3)
