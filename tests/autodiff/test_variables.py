"""What the second run of `remat` sees of variables that have changed since the first."""

import functools

import pytest
import torch
from torch import nn
from torch.func import grad

from fp8fn import remat

LOOP = """
x = start = torch.tensor(1.0, requires_grad=True)
for k in (1, 2, 3):
    x = remat(f)(x)
x.backward()
"""


def run_script(source, **names):
    script = {"remat": remat, "torch": torch, "nn": nn, "functools": functools, **names}
    exec(source + LOOP, script)
    return script


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda x: x * k",
        "def scale(x): return x * k\nf = lambda x: scale(x)",
        "steps = {'a': [lambda x: x * k]}\nf = lambda x: steps['a'][0](x)",
        "f = functools.partial(lambda g, x: g(x), lambda x: x * k)",
        "def f(x, g=lambda x: x * k): return g(x)",
        "def f(x, n=2): return f(x, n - 1) if n else x * k",
        "class A:\n def scale(self, x): return x * k\nf = A().scale",
        "def g(x):\n global y; y = x * k\ndef f(x): g(x); return y.clone()",
        "f = torch.enable_grad()(lambda x: remat(lambda y: y * k)(x))",
    ],
)
@pytest.mark.filterwarnings("ignore:remat")
def test_global_has_its_value_from_the_first_run(source):
    script = run_script(source)
    assert (script["start"].grad, script["k"]) == (6, 3)


def test_others_never_see_an_old_value():
    seen = []
    source = "def look(): seen.append(globals()['k'])\ndef f(x): look(); return x * k"
    script = run_script(source, seen=seen)
    assert script["start"].grad == 6
    assert seen == [1, 2, 3, 3, 3, 3]


def test_variable_that_the_function_assigns_changes_once():
    calls = 0

    def f(x):
        nonlocal calls
        calls += 1
        return x * calls

    assert grad(lambda x: remat(f)(remat(f)(x)))(torch.tensor(1.0)) == 2
    assert calls == 2


def test_function_among_the_arguments_sees_its_variable_as_it_was():
    def f(x):
        for k in (1, 2, 3):
            x = remat(functools.partial(lambda g, x: g(x)))(lambda x: x * k, x)  # noqa: B023
        return x

    assert grad(f)(torch.tensor(1.0)) == 6


@pytest.mark.parametrize(
    "source",
    [
        "class A:\n p = property(lambda self: k)\na = A()\nf = lambda x: x * a.p + k",
        "class A:\n def g(self, x): return x * k\na = A()\na.b = A()\nf = lambda x: a.b.g(x) + k",
        "g = functools.cache(lambda: k)\nf = lambda x: x * g() + k",
        "class A:\n def scale(self, x): return x * k\na = A()\nf = lambda x: a.scale(x) + k",
        "m = nn.Identity()\nm.register_forward_hook(lambda *a: a[2] * k)\nf = lambda x: m(x) + k",
        "steps = {lambda x: x * k}\nf = lambda x: [*steps][0](x)",
    ],
    ids=["property", "nested", "cached", "method", "hook", "set"],
)
def test_code_that_cannot_be_given_the_old_value_raises(source):
    with pytest.raises(ValueError, match="has changed since the first run"):
        run_script(source)


def test_method_that_nothing_calls_may_read_the_variable():
    source = "class A:\n def go(self, x): return x * k\n def log(self): print(k)\nf = A().go"
    assert run_script(source)["start"].grad == 6


def test_forward_that_alone_reads_the_variable_gets_a_warning():
    source = "class A(nn.Module):\n def forward(self, x): return x * (2 if k else 2)\nf = A()"
    with pytest.warns(UserWarning, match="A.forward reads 'k', which has changed"):
        assert run_script(source)["start"].grad == 8


def test_method_sees_an_outer_variable_as_it_was():
    class Factor:
        value = property(lambda self: k)

    factor, x = Factor(), torch.tensor(1.0, requires_grad=True)
    y = x
    for k in (2, 3):
        y = remat(lambda y: y * k * factor.value)(y)  # noqa: B023
    y.backward()
    assert (x.grad, k) == (36, 3)


def test_module_may_count_its_calls():
    class Counted(nn.Module):
        def forward(self, x):
            nonlocal calls
            calls += 1
            return x.sin()

    calls = 0
    assert grad(remat(Counted()))(torch.tensor(0.0)) == 1
