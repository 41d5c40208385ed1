import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8fn
from fp8fn import Recipe, transform
from tests.support import assert_same


def module():
    inner = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20))
    return nn.Sequential(nn.Linear(10, 20), inner, nn.Linear(20, 3))


def test_each_layer_computes_under_its_own_recipe_and_only_delayed_ones_have_state():
    model = transform(module(), {"0": "delayed", "1.1": "none", "1": "mxfp8"})
    params, state = model.init()
    assert list(state) == ["0"]
    x = torch.randn(5, 10)

    def by_hand(params, state):
        def layer(x, name, **options):
            return fp8fn.linear(x, params[f"{name}.weight"], params[f"{name}.bias"], **options)

        y = layer(layer(x, "0", recipe="delayed", state=state["0"]), "1.0", recipe="mxfp8")
        y = F.linear(y, params["1.1.weight"], params["1.1.bias"])
        return layer(y, "2", recipe="rowwise").square().sum()

    ours = fp8fn.value_and_grad(lambda p, s: model.apply(p, s, x).square().sum(), (0, 1))
    assert_same(ours(params, state), fp8fn.value_and_grad(by_hand, (0, 1))(params, state))
    assert "3 of 4 linear layers in FP8" in repr(model)
    assert "FP8: Recipe.named('mxfp8')" in repr(model)


@pytest.mark.parametrize("step", [1, -1])
def test_the_narrowest_glob_wins_in_any_order(step):
    globs = [("*", "tensorwise"), ("1", "blockwise"), ("1.0", "mxfp8")]
    names = ["tensorwise", "mxfp8", "blockwise", "tensorwise"]
    model = transform(module(), dict(globs[::step]))
    assert list(model.recipes.values()) == [Recipe.named(name) for name in names]
    assert model.recipe == Recipe.named("tensorwise")


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"recipe glob '1\.2' matches no linear layer"):
        transform(module(), {"1.2": "none"})
    with pytest.raises(ValueError, match="Unknown recipe 'rowise'"):
        transform(module(), {"1": "rowise"})
