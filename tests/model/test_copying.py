import types
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from fp8fn import transform, value_and_grad
from tests.support import assert_same


def patch_forward(module):
    old = module[0].forward
    module[0].forward = lambda x: old(x).sin()


def hook_over_module(module):
    module[1].register_forward_hook(lambda _, args, y: module[0](y))


def hook_with_default(module):
    module[1].register_forward_hook(lambda _, args, y, layer=module[0]: layer(y))


def nested_closures(module):
    def again(y, count):
        return again(module[0](y), count - 1) if count else y

    module[1].register_forward_hook(lambda _, args, y: again(y, 2))


def network():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4))


@pytest.mark.parametrize(
    "change", [patch_forward, hook_over_module, hook_with_default, nested_closures]
)
def test_closure_over_the_module_sees_the_given_parameters(change):
    module, x = network(), torch.randn(2, 4)
    change(module)
    model = transform(module, "none")
    params = {name: 2 * param for name, param in model.init()[0].items()}
    expected = value_and_grad(lambda p: torch.func.functional_call(module, p, x).sum())(params)
    assert_same(value_and_grad(lambda p: model.apply(p, {}, x).sum())(params), expected)


def test_hook_still_writes_to_the_callers_list():
    module, seen = network(), []
    module[1].register_forward_hook(lambda *_: seen.append(module))
    model = transform(module)
    model.apply(*model.init(), torch.ones(1, 4))
    assert len(seen) == 1


@pytest.mark.parametrize(
    "reference",
    [
        weakref.ref,
        lambda module: eval("lambda: module", {"module": module}),
        lambda module: types.MethodType(lambda self: module, module),
    ],
)
def test_reference_to_the_module_that_cannot_be_copied_is_refused(reference):
    module = network()
    module[1].parent = reference(module)
    with pytest.raises(ValueError, match=r"'1\.parent' refers to the module"):
        transform(module)


@pytest.mark.parametrize("hold", [lambda w: [w], lambda w: {"w": (w,)}, lambda w: lambda: w])
def test_parameter_that_is_also_held_directly_is_refused(hold):
    module = network()
    module.extra = hold(module[1].weight)
    with pytest.raises(ValueError, match=r"'extra' holds '1\.weight' directly"):
        transform(module)


def test_a_model_and_a_module_that_an_earlier_release_pickled_still_run():
    saved = torch.load(Path(__file__).parent / "pickles/before-experts.pt", weights_only=False)
    model, module, x, y = saved.values()
    params, state = model.init()
    casts = model.cast_weights(params, state)
    results = module(x), model.to_module()(x), model.apply(params, state, x, fp8_weights=casts)
    torch.testing.assert_close(results, (y,) * 3)
    results[0].sum().backward()
    torch.optim.SGD(module.parameters()).step()
    assert module.fp8_state.state_dict()["0"]["input"].bins.any()
