import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, vmap

from fp8fn import linear, value_and_grad
from tests.support import assert_same, peak_bytes


def test_order_of_results_is_jaxs():
    def f(params, x, *, scale):
        return (params["w"] * x).sum() * scale, {"x": x + 1, "note": "text", "nothing": None}

    params, x = {"w": torch.tensor([1.0, 2.0]), "unused": torch.ones(3)}, torch.tensor([3.0, 4.0])
    (value, aux), (grad_x, grads) = value_and_grad(f, (-1, 0), has_aux=True)(params, x, scale=2)
    assert (value, aux["x"].tolist(), aux["note"], aux["nothing"]) == (22, [4, 5], "text", None)
    assert_same((grads, grad_x), ({"w": 2 * x, "unused": torch.zeros(3)}, 2 * params["w"]))
    assert not any(t.requires_grad for t in (value, aux["x"], grad_x))


def test_works_under_vmap_and_no_grad():
    x = torch.randn(3, 4)
    with torch.no_grad():
        results = vmap(value_and_grad(lambda x: x.sin().sum()))(x)
    assert_same(results, (x.sin().sum(1), x.cos()), 1e-6)


@pytest.mark.parametrize("recipe", ["none", "rowwise"])
def test_peak_memory_is_that_of_plain_autograd(recipe):
    weights, x = [torch.randn(64, 64) / 8 for _ in range(16)], torch.randn(1024, 64)

    def loss(weights):
        h = x
        for weight in weights:
            h = linear(h, weight, recipe=recipe).tanh()
        return h.sum()

    plain = peak_bytes(lambda: loss([w.detach().requires_grad_() for w in weights]).backward())
    assert peak_bytes(lambda: value_and_grad(loss)(weights)) <= 1.02 * plain


def test_differentiating_the_gradient_raises_but_the_value_is_fine():
    f, x = value_and_grad(lambda x: x.pow(3).sum()), torch.tensor([[2.0]])
    assert grad(lambda x: f(x)[0])(x) == 12
    for second in (lambda x: f(x)[1].sum(), lambda x: vmap(f)(x)[1].sum()):
        with pytest.raises(NotImplementedError, match="no second derivatives"):
            grad(second)(x)
    closed_over = torch.tensor(2.0, requires_grad=True)
    penalty = value_and_grad(lambda x: (x * closed_over).sum())(x)[1].square().sum()
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        (closed_over + penalty).backward()


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (lambda x: x, {}, r"has shape \[2\]"),
        (lambda x: (x.sum(), x), {}, "use has_aux=True"),
        (lambda x: x.sum(), {"has_aux": True}, r"must return \(value, aux\)"),
        (lambda x: x.sum(), {"argnums": 1}, "the call has 1"),
        (lambda x: x.sum(), {"argnums": (0, -1)}, "distinct"),
    ],
)
def test_misuse_is_named(f, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        value_and_grad(f, **options)(torch.ones(2))


def test_none_in_a_differentiated_tree_stays_none():
    def f(params):
        assert params["bias"] is None
        return params["w"].sum()

    grads = value_and_grad(f)({"bias": None, "w": torch.zeros(2)})[1]
    assert_same(grads, {"bias": None, "w": torch.ones(2)})


def test_compiled_code_is_differentiated_as_it_is():
    counter = CompileCounterWithBackend("aot_eager")
    f, x = torch.compile(lambda x: x.sin().sum(), backend=counter), torch.randn(3)
    assert_same(value_and_grad(f)(x), (x.sin().sum(), x.cos()))
    assert counter.frame_count == 1


def test_the_value_of_arguments_that_require_grad_can_be_differentiated():
    x = torch.tensor(2.0, requires_grad=True)
    value, gradient = value_and_grad(lambda x: x.pow(3))(x)
    assert x.grad is None
    value.backward()
    assert x.grad == gradient == 12


def test_a_call_inside_another_leaves_no_graph_behind():
    def inner(x):
        return value_and_grad(lambda y: (x * y).square())(torch.tensor(3.0))[0]

    value, gradient = value_and_grad(inner)(torch.tensor(2.0))
    assert (value, gradient, value.requires_grad, gradient.requires_grad) == (36, 36, False, False)


def test_data_from_inference_mode_is_accepted():
    with torch.inference_mode():
        data = torch.tensor([3.0, 4.0])
    assert value_and_grad(lambda x: (x * data).sum())(torch.ones(2))[1].tolist() == [3, 4]


def test_an_integer_value_is_refused():
    with pytest.raises(RuntimeError, match="has no gradient"):
        value_and_grad(torch.argmax)(torch.ones(2))
