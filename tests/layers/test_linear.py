import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import fp8fn
from fp8fn import Recipe, linear
from tests import oracle
from tests.support import (
    ALL_RECIPES,
    EXACT_RECIPES,
    FP8_RECIPES,
    Watch,
    assert_same,
    error,
    linear_and_grads,
    state_for,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def operands(*leading, k=48, n=24, dtype=torch.float32, device=None):
    """x, weight and an output gradient, with rows and columns of unlike magnitudes."""
    shapes = [(*leading, k), (n, k), (*leading, n)]
    spread = [
        torch.randn(s) * torch.rand(*s[:-1], 1).mul(3).exp() * torch.rand(s[-1]) for s in shapes
    ]
    return [(t / 8).to(device, dtype) for t in spread]


def tolerance(dtype, device):
    """One rounding of the result. A GPU's FP8 sums are short of fp32, and may come out in bf16."""
    if device.type == "cuda":
        return torch.finfo(torch.bfloat16).eps
    return 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("recipe", ALL_RECIPES + EXACT_RECIPES)
@pytest.mark.parametrize("seed", range(12))
def test_matches_fp64_for_any_shape_dtype_and_magnitude(recipe, seed, device):
    rng = random.Random(f"{recipe} {seed}")
    torch.manual_seed(seed)
    dtype = DTYPES[seed % 3]
    leading = rng.choice([(), (1,), (17,), (2, 5), (3, 1, 44), (140,)])
    k, n = (rng.choice([1, 10, 32, 70, 129, 260]) for _ in range(2))
    x, weight, g = operands(*leading, k=k, n=n, dtype=dtype, device=device)
    if dtype != torch.float16:
        x, weight, g = (t * 10 ** rng.uniform(-14, 14) for t in (x, weight, g))
    results = linear_and_grads(x, weight, g, recipe)
    for actual, expected in zip(results, oracle.linear(x, weight, g, recipe), strict=True):
        assert actual.dtype == dtype
        assert error(actual, expected) <= tolerance(dtype, device)


@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_differs_from_full_precision_by_rounding_noise(recipe, device):
    x, weight, g = operands(96, device=device)
    y, grad_x, grad_weight = linear_and_grads(x, weight, g, recipe)
    exact = oracle.linear(x, weight, g, "none")
    assert 0.01 < error(y, exact[0]) < 0.05
    assert 0.01 < error(grad_x, exact[1]) < 0.08
    assert error(grad_weight, exact[2]) < 0.08


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(4))
def test_matches_torchao(recipe, dtype, seed):
    float8 = pytest.importorskip("torchao.float8")
    torch.manual_seed(seed)
    x, _, g = operands(2, 40, k=64, n=96, dtype=dtype)
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    layer = float8.convert_to_float8_training(torch.nn.Linear(64, 96, dtype=dtype), config=config)
    inputs = (x.requires_grad_(), layer.weight, layer.bias)
    theirs, ours = layer(x), linear(*inputs, recipe=recipe)
    assert_same(ours, theirs, 2e-3)
    assert_same(torch.autograd.grad(ours, inputs, g), torch.autograd.grad(theirs, inputs, g), 2e-3)


@pytest.mark.parametrize(
    "matmuls",
    [
        (((2, 16), (8, 8)), ((1, 64), (-1, -1)), ((-1, 1), (1, -1))),
        (None, ((1, -1), (1, -1)), ((1, 32), (1, 32))),
        (((1, -1), (1, -1)), None, None),
    ],
)
def test_recipe_built_from_formats_and_blocks(matmuls):
    names = dict(zip(["forward", "grad_input", "grad_weight"], matmuls, strict=True))
    x, weight, g = operands(70)
    results = linear_and_grads(x, weight, g, Recipe(**names, grad_dtype=oracle.E5M2))
    expected = oracle.linear(x, weight, g, (oracle.E5M2, False, *matmuls))
    assert max(map(error, results, expected)) < 1e-5


def test_none_is_plain_linear_also_in_fp64():
    x, weight, _ = operands(5, dtype=torch.float64)
    bias = torch.randn(24, dtype=torch.float64)
    assert_same(linear(x, weight, bias, recipe="none"), F.linear(x, weight, bias))


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_bias_and_its_gradient_are_in_high_precision(recipe):
    x, weight, g = operands(3, 5)
    bias, state = torch.randn(24, requires_grad=True), state_for(recipe)
    y = linear(x, weight, bias, recipe=recipe, state=state)
    y.backward(g)
    assert_same(y, linear(x, weight, recipe=recipe, state=state) + bias, 1e-6)
    assert_same(bias.grad, g.sum((0, 1)), 1e-6)


@pytest.mark.parametrize("recipe", ["rowwise", "rowwise_with_gw_hp", "none"])
def test_fp32_weight_serves_bf16_input_and_autocast(recipe):
    x, weight, g = operands(9)
    results = linear_and_grads(x.bfloat16(), weight, g.bfloat16(), recipe)
    assert [t.dtype for t in results] == [torch.bfloat16, torch.bfloat16, torch.float32]
    with torch.autocast("cpu", torch.bfloat16):
        results = linear_and_grads(x, weight, g.bfloat16(), recipe)
    assert [t.dtype for t in results] == [torch.bfloat16, torch.float32, torch.float32]
    assert max(map(error, results, oracle.linear(x, weight, g.bfloat16(), recipe))) < 2**-8


@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_layout_of_the_operands_does_not_matter(recipe, device):
    x, weight, g = operands(20, device=device)
    odd = x.repeat_interleave(2, 1)[:, ::2], weight.T.contiguous().T, g[:1].expand(20, -1)
    dense = [t.contiguous() for t in odd]
    assert_same(linear_and_grads(*odd, recipe), linear_and_grads(*dense, recipe), 1e-6)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.parametrize("zero", ["x", "row", "weight", "grad"])
def test_zeros_give_exact_zeros_and_finite_gradients(recipe, zero, device):
    x, weight, g = operands(6, device=device)
    {"x": x, "row": x[2], "weight": weight, "grad": g}[zero].zero_()
    y, grad_x, grad_weight = results = linear_and_grads(x, weight, g, recipe)
    assert all(t.isfinite().all() for t in results)
    zeros = {"x": [y, grad_weight], "row": [y[2]], "weight": [y, grad_x], "grad": results[1:]}
    assert not any(t.any() for t in zeros[zero])


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("spoiled", range(3))
def test_overflow_is_not_hidden(recipe, bad, spoiled, device):
    tensors, state = operands(6, device=device), state_for(recipe, device)
    seen = grad(lambda s, x: linear(x, tensors[1], recipe=recipe, state=s).sum(), (0, 1))
    state = fp8fn.update_state(state, seen(state, tensors[0])[0])
    tensors[spoiled][1, 3] = bad
    finite = [bool(t.isfinite().all()) for t in linear_and_grads(*tensors, recipe, state)]
    assert finite == [[False, True, False], [False, False, True], [True, False, False]][spoiled]


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.parametrize(("m", "k", "n"), [(0, 32, 8), (4, 0, 8), (4, 32, 0)])
def test_empty_dims(recipe, m, k, n, device):
    x, weight, g = operands(m, k=k, n=n, device=device)
    zeros = tuple(torch.zeros_like(t) for t in (g, x, weight))
    assert_same(linear_and_grads(x, weight, g, recipe), zeros)


@pytest.mark.parametrize("recipe", [name for name in FP8_RECIPES if name != "rowwise_with_gw_hp"])
def test_input_is_kept_in_fp8_and_only_for_the_weights_gradient(recipe):
    def kept(x, weight):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            linear(x, weight, recipe=recipe, state=state_for(recipe))
        return sum(t.nbytes for t in saved if t is not weight)

    x, weight, _ = operands(512, k=256)
    x.requires_grad_()
    assert kept(x, weight) < 4096
    assert x.numel() <= kept(x, weight.requires_grad_()) <= 1.13 * x.numel()


@pytest.mark.parametrize(("argnums", "matmuls"), [((0,), 2), ((1,), 2), ((2,), 1), ((0, 1, 2), 3)])
def test_no_gradient_is_computed_that_was_not_asked_for(argnums, matmuls):
    x, weight, _ = operands(8)
    with Watch() as watch:
        grad(lambda *args: linear(*args).sum(), argnums)(x, weight, torch.zeros(24))
    assert len(watch.arguments("fp8fn::matmul")) == matmuls
    shapes = [shape for op, shape, _ in watch.results if op == "fp8fn::cast"]
    assert sum(shape in [(8, 48), (24, 48), (8, 24)] for shape in shapes) == 2 * matmuls


@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_backward_grad_and_vjp_agree(recipe):
    x, weight, g = operands(2, 9)
    _, *expected = linear_and_grads(x, weight, g, recipe)

    def loss(x, weight):
        return linear(x, weight, recipe=recipe, state=state_for(recipe)).mul_(g).sum()

    assert_same(list(grad(loss, (0, 1))(x, weight)), expected)
    loss(x.requires_grad_(), weight.requires_grad_()).backward()
    assert_same([x.grad, weight.grad], expected)


@pytest.mark.parametrize("recipe", FP8_RECIPES)
@pytest.mark.parametrize("batched_weight", [False, True])
def test_vmap_is_a_loop_inside_and_outside_grad(recipe, batched_weight):
    xs, weight, _ = operands(3, 5)
    weights = torch.stack([weight * (100**i if batched_weight else 1) for i in range(3)])
    given, dims = (weights, (0, 0)) if batched_weight else (weight, (0, None))

    def loss(x, weight):
        return linear(x, weight, recipe=recipe, state=state_for(recipe)).square().sum()

    looped = [grad(loss, (0, 1))(x, w) for x, w in zip(xs, weights, strict=True)]
    grad_x, grad_weight = (torch.stack(column) for column in zip(*looped, strict=True))
    assert_same(vmap(grad(loss, (0, 1)), dims)(xs, given), (grad_x, grad_weight))
    outside = grad(lambda *args: vmap(loss, dims)(*args).sum(), (0, 1))(xs, given)
    assert_same(outside, (grad_x, grad_weight if batched_weight else grad_weight.sum(0)), 1e-6)


def test_jacrev_gives_the_quantized_weight():
    x, weight, _ = operands(k=6, n=4)
    expected = oracle.round_trip(weight, oracle.E4M3, (-1, 1), True)
    assert error(torch.func.jacrev(linear)(x, weight), expected) == 0


def test_second_and_forward_mode_derivatives_raise():
    x, weight, _ = operands(4)

    def first(x):  # linear in x, so the cotangent does not depend on it
        return grad(lambda weight: linear(x, weight).sum())(weight).sum()

    with pytest.raises(NotImplementedError, match="no second derivatives"):
        grad(first)(x)
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(lambda x: linear(x, weight), (x,), (x,))
    y = linear(x.requires_grad_(), weight.requires_grad_())
    (grad_x,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        grad_x.square().sum().backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": "rowise"}, "Unknown recipe 'rowise'.*rowwise"),
        ({"recipe": "delayed"}, "init_linear_state"),
        ({"state": fp8fn.init_linear_state()}, "state would be ignored"),
        ({"weight": torch.ones(8, 3)}, r"x is \[2, 8\] and weight is \[8, 3\]"),
        ({"weight": torch.ones(3, 8, device="meta")}, "weight is on meta"),
        ({"bias": torch.ones(1)}, r"bias must be \[3\]"),
        ({"x": torch.ones(2, 8, dtype=torch.float64)}, "x is torch.float64"),
    ],
)
def test_bad_argument_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear(**({"x": torch.ones(2, 8), "weight": torch.ones(3, 8)} | changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forward": (1, 128)}, "forward must be None or a pair of blocks"),
        ({"grad_input": ((1, 0), None)}, "each positive or -1"),
        ({"grad_dtype": torch.bfloat16}, "grad_dtype is torch.bfloat16"),
        ({"delayed": True}, "needs power_of_two=True"),
        ({"delayed": True, "power_of_two": True, "forward": ((1, -1), None)}, "forward="),
    ],
)
def test_bad_recipe_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**options)
