import math
import random

import optree
import pytest
import torch
from torch.func import grad, vmap

import fp8fn
from fp8fn import init_linear_state, init_scale_state, linear, update_state
from tests.support import assert_same, error, scale_of

WEIGHT = torch.linspace(-1, 1, 32).view(4, 8)


def layer(state, amax, weight=WEIGHT):
    x = torch.linspace(0, 1, 16).view(2, 8) * amax
    return linear(x, weight, recipe="delayed", state=state).sum()


def advance(state, *amaxes):
    """One step, in which the layer runs once for each amax."""
    return update_state(state, grad(lambda s: sum(layer(s, amax) for amax in amaxes))(state))


def needed(amax, top=448):
    return 2.0 ** math.ceil(math.log2(amax / top))


def test_each_tensor_is_observed_in_its_own_format():
    state = init_linear_state()
    state = update_state(state, grad(lambda s: layer(s, 100.0) * 1e-3)(state))
    scales = {name: scale_of(s) for name, s in state.items()}
    assert scales == {"input": needed(100), "weight": needed(1), "grad_output": needed(1e-3, 57344)}


@pytest.mark.parametrize(("history", "margin"), [(1, 0), (2, 0), (5, 3), (1024, 0)])
def test_scale_is_the_largest_that_the_window_needed(history, margin):
    rng, amaxes = random.Random(history), []
    first = state = init_linear_state(history=history, margin=margin)
    for _ in range(25):
        amaxes.append(10 ** rng.uniform(-20, 20))
        state = advance(state, amaxes[-1])
        assert scale_of(state["input"]) == needed(max(amaxes[-history:])) * 2**margin
    assert_same(optree.tree_map(torch.zeros_like, state), first)


def test_scale_comes_from_the_state_and_larger_values_saturate():
    state = advance(init_linear_state(), 448.0)
    x = torch.tensor([[1e6, 2.0**-12, 0, 0, 0, 0, 0, 0]])
    assert linear(x, torch.eye(8), recipe="delayed", state=state)[0, :2].tolist() == [448, 0]


def test_layer_used_twice_keeps_the_larger_scale():
    state = init_linear_state()
    assert_same(advance(state, 8.0, 1.0)["input"], advance(state, 8.0)["input"])


def test_microbatches_and_vmap_keep_the_larger_scale():
    state, amaxes = init_linear_state(), torch.tensor([8.0, 1.0])
    accumulated = fp8fn.optim.accumulate(lambda amax: grad(layer)(state, amax), amaxes)
    mapped = grad(lambda s: vmap(layer, (None, 0))(s, amaxes).mean())(state)
    assert_same(update_state(state, accumulated), advance(state, 8.0))
    assert_same(update_state(state, mapped)["input"], advance(state, 8.0)["input"])
    with pytest.raises(ValueError, match="sum the observations"):
        update_state(state, vmap(grad(layer), (None, 0))(state, amaxes))


def test_skipped_layer_keeps_its_state():
    warm = advance(init_linear_state(history=2), 8.0)
    states = {"runs": warm, "skipped": warm}
    for _ in range(3):
        states = update_state(states, grad(lambda s: layer(s["runs"], 1.0))(states))
    assert_same(states["skipped"], warm)
    assert scale_of(states["runs"]["input"]) == needed(1)


def test_first_step_keeps_tiny_gradients():
    tiny = grad(lambda w: layer(init_linear_state(), 1.0, w) * 1e-6)(WEIGHT)
    assert error(tiny, torch.linspace(0, 1, 16).view(2, 8).sum(0).expand(4, 8) * 1e-6) < 0.1


def test_step_of_zeros_does_not_crush_the_next():
    state = advance(init_linear_state(), 0.0)
    assert_same(layer(state, 3.0), layer(init_linear_state(), 3.0))


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_overflow_leaves_a_usable_scale(bad):
    warm = advance(init_linear_state(history=1), 8.0)
    assert_same(advance(warm, bad, 1.0)["input"], warm["input"])


def test_margin_cannot_push_a_scale_out_of_range():
    state = advance(init_linear_state(margin=32), 3e38)
    assert scale_of(state["input"]) == 2.0**126


def test_trees_are_matched_by_path_and_may_mix_settings():
    state = {"a": init_linear_state(history=1), "b": [init_linear_state(margin=1)], "c": None}
    seen = grad(lambda s: layer(s["a"], 1.0) + layer(s["b"][0], 64.0))({k: state[k] for k in "ba"})
    new = update_state(state, seen | {"c": None})
    assert [scale_of(s["input"]) for s in (new["a"], new["b"][0])] == [needed(1), 2 * needed(64)]
    assert update_state({}, {}) == {}


def test_misuse_is_named():
    state = init_linear_state()
    with pytest.raises(ValueError, match=r"lacks state\['weight'\]"):
        update_state(state, {"input": state["input"], "grad_output": state["input"]})
    with pytest.raises(TypeError, match="must hold scale states"):
        update_state({"w": WEIGHT}, {"w": WEIGHT})
    with pytest.raises(ValueError, match="Leave states out"):
        layer(optree.tree_map(torch.Tensor.bfloat16, state), 1.0)
    with pytest.raises(ValueError, match="history must be"):
        init_scale_state(history=0)
    with pytest.raises(ValueError, match="margin must be"):
        init_scale_state(margin=-1)


def test_bins_that_backward_did_not_reach_are_told_to_require_grad():
    state = init_linear_state()
    with pytest.raises(ValueError, match=r"requires_grad_\(\) on the bins"):
        update_state(state, optree.tree_map(lambda bins: bins.grad, state))
