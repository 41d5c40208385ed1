"""Inductor, from the first call, on raw leaves: the case in which a custom backward is dropped."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, vmap

import fp8fn
from fp8fn import linear
from tests.support import ALL_RECIPES, FP8_RECIPES, assert_same, peak_bytes, state_for, tiny_llama


def make_step(recipe):
    def loss(x, weight, state, g):
        y = linear(x, weight, recipe=recipe, state=state)
        return (y * g).sum(), y

    def step(x, weight, state, g):
        (*grads, observed), y = grad(loss, (0, 1, 2), has_aux=True)(x, weight, state, g)
        return (y, *grads), fp8fn.update_state(state, observed)

    return step


def inputs(tokens, k=40, n=10, dtype=torch.float32, device=None):
    shapes = [(tokens, k), (n, k), (tokens, n)]
    # Wide enough to reach FP8's subnormal values.
    return [(torch.randn(s) * torch.randn(s).mul(3).exp()).to(device, dtype) for s in shapes]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_new_lengths_match_eager_without_a_graph_for_each(recipe, device):
    step, counter = make_step(recipe), CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    state = state_for(recipe, device)
    for tokens in (17, 18, 35, 128, 130):
        x, weight, g = inputs(tokens, device=device)
        results, new_state = compiled(x, weight, state, g)
        expected, state = step(x, weight, state, g)
        assert_same(results, expected, 1e-6)
        assert_same(new_state, state)
    # torch specializes on dims of size 1, so tokens that fit one block have a graph of their own.
    assert counter.frame_count == (2 if recipe in ("blockwise", "mxfp8") else 1)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "mxfp8"])
def test_no_tokens(recipe):
    step, (x, weight, g) = make_step(recipe), inputs(0)
    _, state = step(torch.ones(2, 40), weight, state_for(recipe), torch.ones(2, 10))
    for run in (step, torch.compile(step, fullgraph=True)):
        (y, _, grad_weight), new_state = run(x, weight, state, g)
        assert y.shape == (0, 10)
        assert_same(grad_weight, torch.zeros(10, 40))
        assert_same(new_state, state)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_overflow_and_zeros_in_bf16_match_eager(recipe):
    step, (x, weight, g) = make_step(recipe), inputs(24, dtype=torch.bfloat16)
    compiled, (_, state) = (
        torch.compile(step, fullgraph=True),
        step(x, weight, state_for(recipe), g),
    )
    for value in (0.0, 1e30, math.inf, -math.nan):
        x[3] = value
        (results, new_state), (expected, expected_state) = (
            run(x, weight, state, g) for run in (compiled, step)
        )
        assert_same(new_state, expected_state)
        for a, b in zip(results, expected, strict=True):
            assert torch.equal(a.isfinite(), b.isfinite())
            assert_same(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_backward_outside_the_graph_matches_eager_and_keeps_fp8(recipe):
    x, weight, g = inputs(256, k=64)
    leaves, saved = (x.requires_grad_(), weight.requires_grad_()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = torch.compile(linear, fullgraph=True)(*leaves, recipe=recipe)
    expected = torch.autograd.grad(linear(*leaves, recipe=recipe), leaves, g)
    assert_same(torch.autograd.grad(y, leaves, g), expected, 1e-6)
    assert sum(t.nbytes for t in saved) < 1.3 * x.numel()


@pytest.mark.slow
def test_activations_stay_in_fp8_inside_one_graph():
    def peak(recipe):
        def loss(weights, x):
            for weight in weights:
                x = linear(x, weight, recipe=recipe)
            return x.square().sum()

        step = torch.compile(fp8fn.value_and_grad(loss), fullgraph=True)
        args = [torch.randn(32, 32) / 6 for _ in range(10)], torch.randn(4096, 32)
        step(*args)
        return peak_bytes(lambda: step(*args))

    assert peak("tensorwise") < 0.6 * peak("none")


@pytest.mark.slow
def test_vmap_of_grad():
    xs, weight = torch.randn(2, 5, 16), torch.randn(8, 16)
    f = vmap(grad(lambda weight, x: linear(x, weight)[:, :3].sum()), (None, 0))
    assert_same(torch.compile(f, fullgraph=True)(weight, xs), f(weight, xs), 1e-6)


@pytest.mark.slow
def test_parameters_that_require_grad_compile_but_give_no_second_derivative():
    x, weight = torch.randn(4, 16, requires_grad=True), torch.randn(8, 16, requires_grad=True)
    f = grad(lambda weight: linear(x, weight, recipe="mxfp8").sum())
    result = torch.compile(f, fullgraph=True)(weight)
    assert_same(result, f(weight), 1e-6)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        result.sum().backward()


@pytest.mark.slow
def test_recipes_can_be_made_and_changed_under_compile():
    x, weight, _ = inputs(8)

    def f(recipe, run):
        made = fp8fn.Recipe(forward=((1, run), None), power_of_two=True)
        return linear(x, weight, recipe=recipe), linear(x, weight, recipe=made)

    compiled = torch.compile(f, fullgraph=True, backend="aot_eager")
    for recipe, run in zip(map(fp8fn.Recipe.named, FP8_RECIPES[2:]), (4, 8, 16, 32), strict=True):
        assert_same(compiled(recipe, run), f(recipe, run), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "remat", "backend", "tolerance"),
    # Across layers, FP8 turns the last bit of a fused sum into a whole rounding step.
    # Inductor's gradients without FP8 are compared tightly in test_compiled_blocks.py.
    [("none", [], "aot_eager", 1e-4), ("delayed", ["model.layers.*"], "inductor", 0.05)],
)
def test_whole_training_step_is_one_graph_from_the_first_step(recipe, remat, backend, tolerance):
    module = tiny_llama(num_hidden_layers=1, tie_word_embeddings=True)
    model = fp8fn.transform(module, recipe, skip=["lm_head", "*.[vo]_proj"], remat=remat)
    optimizer, tokens = fp8fn.optim.adamw(1e-2), torch.randint(64, (2, 9))

    def loss_fn(params, state):
        logits = model.apply(params, state, tokens[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def step(params, state, opt_state):
        loss, (grads, observed) = fp8fn.value_and_grad(loss_fn, argnums=(0, 1))(params, state)
        grads, _ = fp8fn.optim.clip_by_global_norm(grads, 1.0)
        params, opt_state = optimizer.update(params, grads, opt_state)
        return (params, fp8fn.update_state(state, observed), opt_state), (loss, grads)

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    params, state = model.init()
    carry = (params, state, optimizer.init(params))
    for _ in range(3):
        new, results = compiled(*carry)
        expected_new, expected = step(*carry)
        assert_same(results, expected, tolerance)
        assert_same(new[1], expected_new[1])
        carry = new
    assert counter.frame_count == 1


def test_graph_break_under_value_and_grad_does_not_zero_the_gradient():
    def loss(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.sum()

    x = torch.randn(3)
    assert_same(torch.compile(fp8fn.value_and_grad(loss), backend="aot_eager")(x)[1], x.cos())


class Breaks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("remat", "inside"), [([], True), (["0"], False)], ids=["grad inside", "backward outside"]
)
def test_graph_break_in_the_model_gives_the_same_numbers(remat, inside):
    model = fp8fn.transform(torch.nn.Sequential(Breaks()), "delayed", remat=remat)
    (params, state), x = model.init(), torch.randn(4, 8)

    def loss(params):
        return model.apply(params, state, x).sum()

    if inside:
        _, grads = torch.compile(fp8fn.value_and_grad(loss), backend="aot_eager")(params)
    else:
        leaves = {name: p.clone().requires_grad_() for name, p in params.items()}
        torch.compile(loss, backend="aot_eager")(leaves).backward()
        grads = {name: p.grad for name, p in leaves.items()}
    assert_same(grads, grad(loss)(params), 1e-6)
