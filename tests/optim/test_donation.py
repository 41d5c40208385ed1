"""`donate=True` with tensors that share memory."""

import optree
import pytest
import torch

from fp8fn import optim
from tests.support import assert_same

OPTIMIZER = optim.adamw(0.1)


def arguments(a, b):
    params = {"a": a, "b": b}
    return params, optree.tree_map(torch.ones_like, params), OPTIMIZER.init(params)


def sharing(kind):
    x = torch.randn(4, 4)
    pairs = {
        "two names": (x, x),
        "detached": (x, x.detach()),
        "rows": (x[:3], x[2:]),
        "row and column": (x[1], x[:, 3]),
        "expanded": (torch.ones(4), x[:1].expand(4, 4)),
    }
    params, grads, opt_state = arguments(*pairs.get(kind, (x, x + 1)))
    if kind == "both moments":
        opt_state["square"] = opt_state["mean"]
    if kind == "gradient":
        grads["b"] = params["a"].mT
    return params, grads, opt_state


KINDS = ["two names", "detached", "rows", "row and column", "expanded", "both moments", "gradient"]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_shared_memory_is_refused_before_any_write(kind, compiled):
    args = sharing(kind)
    before = optree.tree_map(torch.clone, args)
    update = torch.compile(OPTIMIZER.update, backend="aot_eager", disable=not compiled)
    with pytest.raises(ValueError, match="would write to memory"):
        update(*args, donate=True)
    assert_same(args, before)
    assert_same(OPTIMIZER.update(*args), OPTIMIZER.update(*before), 1e-6)


def test_error_names_both_leaves():
    with pytest.raises(ValueError, match=r"params\['a'\] shares with grads\['b'\]"):
        OPTIMIZER.update(*sharing("gradient"), donate=True)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dim", [0, 1])
def test_disjoint_views_are_updated_in_place_and_gradients_may_be_shared(dim, compiled):
    buffer = torch.randn(4, 4)
    params, grads, opt_state = arguments(*buffer.chunk(2, dim))
    grads["b"] = grads["a"]
    expected = OPTIMIZER.update(params, grads, opt_state)
    update = torch.compile(OPTIMIZER.update, backend="aot_eager", disable=not compiled)
    assert_same(update(params, grads, opt_state, donate=True), expected, 1e-6)
    assert_same(buffer, torch.cat([*expected[0].values()], dim), 1e-6)


@pytest.mark.slow
def test_one_graph_is_refused_too():
    update = torch.compile(OPTIMIZER.update, backend="aot_eager", fullgraph=True, dynamic=True)
    update(*sharing(None), donate=True)
    with pytest.raises(Exception, match="would write to memory"):
        update(*sharing("two names"), donate=True)
