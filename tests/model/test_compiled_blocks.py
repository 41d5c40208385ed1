"""`transform(compile=)`: one graph for all blocks, with the results of eager code."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from fp8fn import transform, value_and_grad
from tests.support import assert_same, tiny_llama

TOKENS = torch.arange(24).view(2, 12)


@pytest.fixture
def graphs(monkeypatch):
    """Counts the graphs. They run with eager kernels, so results can be compared tightly."""
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    return counter


def gradients(model, tokens=TOKENS, **options):
    return value_and_grad(lambda p, s: model.loss(p, s, tokens, labels=tokens, **options), (0, 1))(
        *model.init()
    )


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "remat"), [("delayed", ()), ("none", "model.layers")])
def test_all_blocks_share_one_graph(recipe, remat, graphs):
    module = tiny_llama(num_hidden_layers=10)
    model = transform(module, recipe, remat=remat, compile="model.layers.*")
    assert "compiled: model.layers.{0-9}" in repr(model)
    for _ in range(2):
        results = gradients(model)
    assert graphs.frame_count == 1
    assert_same(results, gradients(transform(module, recipe)), 1e-5)


@pytest.mark.slow
def test_inductor_gives_the_plain_modules_gradients_on_packed_documents():
    module, positions = tiny_llama(), torch.tensor([[*range(5), *range(7)]] * 2)
    model = transform(module, "none", compile="model.layers")
    loss, (grads, _) = gradients(model, position_ids=positions)
    expected = module(TOKENS, labels=TOKENS, position_ids=positions, use_cache=False).loss
    expected.backward()
    assert_same((loss, grads), (expected, {n: p.grad for n, p in module.named_parameters()}), 1e-5)


def test_many_models_do_not_add_up_to_the_limit_on_recompiles(graphs):
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        for width in (8, 16):
            model = transform(nn.Sequential(nn.Linear(width, width)), compile="0")
            model.apply(*model.init(), torch.ones(3, width))
    assert graphs.frame_count == 2


def test_parameters_that_require_grad_get_the_same_gradients(graphs):
    module = tiny_llama()
    model, params = (
        transform(module, "none", compile="model.layers"),
        dict(module.named_parameters()),
    )
    expected = gradients(model)[1][0]
    assert_same(
        value_and_grad(lambda p: model.loss(p, {}, TOKENS, labels=TOKENS))(params)[1], expected
    )


def test_torch_func_runs_the_blocks_uncompiled_and_says_so(graphs):
    module = tiny_llama()
    model = transform(module, compile="model.layers")
    params, state = model.init()
    with pytest.warns(UserWarning, match="run uncompiled"):
        grads = torch.func.grad(lambda p: model.loss(p, state, TOKENS, labels=TOKENS))(params)
    assert graphs.frame_count == 0
    assert_same(grads, gradients(transform(module))[1][0], 1e-5)


@pytest.mark.slow
def test_a_whole_step_is_still_one_graph(graphs):
    model = transform(tiny_llama(num_hidden_layers=1), "blockwise", compile="model.layers")
    step = value_and_grad(lambda p, s: model.loss(p, s, TOKENS, labels=TOKENS), (0, 1))
    with warnings.catch_warnings(action="error", category=UserWarning):
        results = torch.compile(step, fullgraph=True)(*model.init())
    assert graphs.frame_count == 1
    assert_same(results, gradients(model), 1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the argument has two names by version
def test_a_cache_is_written_once_and_compiles_nothing(graphs):
    model = transform(tiny_llama(), compile="model.layers")
    with torch.no_grad():
        cache = model.apply(*model.init(), TOKENS, use_cache=True).past_key_values
        model = transform(tiny_llama(), compile="model.layers")
        model.apply(*model.init(), TOKENS[:, :1], past_key_values=cache)
    assert (cache.get_seq_length(), graphs.frame_count) == (13, 0)


class Bypassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.bypassed = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return nn.functional.dropout(self.used(x.mul_(2)) @ self.bypassed.weight)


def test_the_first_call_is_audited_and_gives_what_later_ones_do(graphs):
    model = transform(nn.Sequential(Bypassing()), compile="0")

    def call():
        torch.manual_seed(1)
        return model.apply(*model.init(), torch.ones(3, 8))

    with pytest.warns(UserWarning, match="0.bypassed"):
        first = call()
    assert_same(first, call())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compile": "model.layer.*"}, "the compile glob 'model.layer.\\*' matches no module"),
        ({"compile": True}, "compile takes globs"),
        ({"compile": "*.mlp", "remat": "model.layers"}, "cannot be compiled apart"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        transform(tiny_llama(), **options)
