import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vmap

import fp8fn
from fp8fn import linear, remat, value_and_grad
from tests.support import assert_same, peak_bytes


def test_outputs_gradients_and_state_are_bitwise_those_without_it():
    weights = [torch.randn(16, 16) for _ in range(2)]

    def block(weights, state, x):
        return linear(linear(x, weights[0]).sin(), weights[1], recipe="delayed", state=state)

    def train(block):
        state, history = fp8fn.init_linear_state(history=2), []
        step = value_and_grad(lambda *args: block(*args).square().sum(), (0, 1, 2))
        for amax in (1, 8, 2):
            x = torch.linspace(-amax, amax, 64).view(4, 16)
            history.append(step(weights, state, x))
            state = fp8fn.update_state(state, history[-1][1][1])
        return history, state

    assert_same(train(remat(block)), train(block))


def test_arguments_and_results_are_pytrees_with_constants():
    def f(tree, count, *, mask, name):
        y = tree["x"].sin() * count * mask
        return {"y": y, "unused": y.exp(), "index": y.argmax(), "name": name, "same": tree["x"]}

    def loss(x, f):
        doubled = (x * 2).detach()  # made inside grad, and closed over
        out = f(lambda *a, **k: f_with(doubled, *a, **k))({"x": x}, 3, mask=x > 0, name="n")
        assert out["name"] == "n"
        return out["y"].add_(1).sum() + out["index"] + out["same"].square().sum()

    def f_with(constant, *args, **kwargs):
        out = f(*args, **kwargs)
        return out | {"y": out["y"] * constant}

    x = torch.randn(6)
    assert_same(grad(loss)(x, remat), grad(loss)(x, lambda f: f), 1e-6)


@pytest.mark.slow
def test_nests_and_works_with_vmap_either_way_round():
    weight, xs = torch.randn(8, 8), torch.randn(3, 2, 8)

    def plain(weight, x):
        return linear(linear(x, weight).sin(), weight).square().sum()

    def nested(weight, x):
        return remat(lambda w, x: linear(remat(linear)(x, w).sin(), w).square().sum())(weight, x)

    for outer in (
        lambda f: vmap(grad(f), (None, 0)),
        lambda f: grad(lambda w, xs: vmap(f, (None, 0))(w, xs).sum()),
    ):
        assert_same(outer(nested)(weight, xs), outer(plain)(weight, xs), 1e-6)
        compiled = torch.compile(outer(nested), fullgraph=True, backend="aot_eager")
        assert_same(compiled(weight, xs), outer(plain)(weight, xs), 1e-6)


def backward(loss):
    def run(weights):
        leaves = [weight.detach().requires_grad_() for weight in weights]
        return torch.autograd.grad(loss(leaves), leaves)

    return run


WAYS = {
    "value_and_grad": value_and_grad,
    "func.grad": grad,
    "backward": backward,
    "compiled value_and_grad": lambda f: torch.compile(value_and_grad(f), fullgraph=True),
    "backward of compiled": lambda f: backward(torch.compile(f, fullgraph=True)),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_saves_memory(way):
    weights, x = [torch.randn(256, 16) / 16 for _ in range(12)], torch.randn(1024, 16)

    def peak(wrap):
        def loss(weights):
            h = x
            for weight in weights:
                h = wrap(lambda w, h: (h @ w.T).sin() @ w)(weight, h)
            return h.sum()

        run = WAYS[way](loss)
        run(weights)
        return peak_bytes(lambda: run(weights))

    assert peak(remat) < 0.4 * peak(lambda f: f)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_both_runs_draw_the_same_random_numbers(way):
    def loss(weights):
        x, offset = weights
        y = remat(lambda x: F.dropout(x, 0.5) * torch.rand_like(x) * torch.empty_like(x).normal_())(
            x
        )
        return (y + offset * y.detach()).sum()  # so the gradient of `offset` is y

    run = WAYS[way](loss)
    results = [run([torch.ones(64), torch.zeros(64)]) for _ in range(2)]
    first, second = (r[1] if "value" in way else r for r in results)
    assert_same(first[0], first[1], 1e-6)
    assert 10 < first[0].count_nonzero() < 54
    assert not torch.equal(first[0], second[0])


def test_generators_end_where_they_would_without_it():
    def f(x, generator):
        return (F.dropout(x) * torch.rand(32, generator=generator)).sum()

    def run(f):
        torch.manual_seed(1)
        generator = torch.Generator().manual_seed(2)
        return grad(f)(torch.ones(32), generator), torch.rand(1), torch.rand(1, generator=generator)

    assert_same(run(remat(f)), run(f))


def test_autocast_is_restored():
    def loss(x, f):
        with torch.autocast("cpu", torch.bfloat16):
            return f(x).float().sum()

    x, f = torch.randn(8, 8), lambda x: (x @ x.exp()).sin()
    assert_same(grad(loss)(x, remat(f)), grad(loss)(x, f))


def test_tensor_that_is_closed_over_gets_its_gradient_with_a_warning():
    def loss(weight, x, wrap=remat):
        return wrap(lambda x: (x @ weight).sin())(x).sum()

    args = torch.randn(4, 4), torch.randn(2, 4)
    expected = grad(loss, (0, 1))(*args, lambda f: f)
    with pytest.warns(UserWarning, match="closes over"):
        assert_same(grad(loss, (0, 1))(*args), expected)
    compiled = torch.compile(grad(loss, (0, 1)), fullgraph=True, backend="aot_eager")
    assert_same(compiled(*args), expected, 1e-6)


@pytest.mark.filterwarnings("error:remat")
def test_module_gets_its_gradients_and_updates_its_buffers_once():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), torch.randn(8, 4)
    twin = copy.deepcopy(module)
    remat(module)(x)[0].sum().backward()
    twin(x)[0].sum().backward()
    assert_same([p.grad for p in module.parameters()], [p.grad for p in twin.parameters()])
    assert_same(dict(module.named_buffers()), dict(twin.named_buffers()))


def test_what_cannot_be_recomputed_raises():
    with pytest.raises(ValueError, match="changed an argument in place"):
        grad(lambda x: remat(lambda x: x.mul_(2).sum())(x + 1))(torch.ones(2))
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        grad(grad(remat(torch.sin)))(torch.tensor(1.0))


class Inner(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.layer, self.unused, self.run = nn.Linear(4, 4), nn.Linear(4, 4), run

    def block(self, x):
        return self.layer(x).tanh()

    def forward(self, x, wrap):
        return self.run(self, x, wrap).sum()


@pytest.mark.filterwarnings("error:remat")
@pytest.mark.parametrize("argnums", [1, (0, 1)])
@pytest.mark.parametrize(
    "run",
    [
        lambda self, x, wrap: wrap(self.block)(x),
        lambda self, x, wrap: wrap(lambda x: self.block(x))(x),
        lambda self, x, wrap: wrap(Inner.block)(self, x),
    ],
    ids=["method", "closure", "argument"],
)
def test_module_that_is_reached_indirectly_keeps_the_weights_of_functional_call(run, argnums):
    module, x = Inner(run), torch.randn(2, 4)
    params = {name: 3 * param.detach() for name, param in module.named_parameters()}
    f = grad(lambda p, *args: torch.func.functional_call(module, p, args), argnums)
    assert_same(f(params, x, remat), f(params, x, lambda f: f))


def test_unused_parameter_gets_no_gradient():
    module = Inner(None)
    remat(module.block)(torch.ones(4)).sum().backward()
    assert module.layer.weight.grad is not None
    assert module.unused.weight.grad is None


def test_loop_variable_has_its_value_from_the_first_run():
    def f(x):
        for k in (1, 2, 3):
            x = remat(lambda x: x * k)(x)  # noqa: B023
        return x

    assert grad(f)(torch.tensor(1.0)) == 6
    x = torch.tensor(1.0, requires_grad=True)
    script = {"remat": remat, "x": x}
    exec("for k in (1, 2, 3): x = remat(lambda x: x * k)(x)\nx.backward()", script)
    assert (x.grad, script["k"]) == (6, 3)


def test_generator_of_a_module_is_replayed():
    module = Inner(lambda self, x, _: x * torch.rand(4, generator=self.generator))
    module.generator = torch.Generator()
    value, gradient = value_and_grad(remat(module))(torch.ones(4), None)
    assert_same(gradient.sum(), value)


@pytest.mark.filterwarnings("error:remat")
def test_lstm_gets_its_gradients():
    lstm, x = nn.LSTM(4, 4), torch.randn(3, 4)
    expected = grad(lambda x: lstm(x)[0].sum())(x)
    assert_same(grad(lambda x: remat(lstm)(x)[0].sum())(x), expected, 1e-6)
