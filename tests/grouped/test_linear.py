import functools

import optree
import pytest
import torch

import fp8fn
from tests import oracle, support
from tests.grouped.support import grouped_and_grads, problem, state_for
from tests.support import ALL_RECIPES, EXACT_RECIPES, Watch, assert_same, error

SIZES = [3, 0, 131, 1, 33]


def by_group(f, x, weight, grad, sizes):
    parts = map(f, x.split(sizes.tolist()), weight, grad.split(sizes.tolist()))
    y, grad_x, grad_weight = zip(*parts, strict=True)
    return torch.cat(y), torch.cat(grad_x), torch.stack(grad_weight)


@pytest.mark.parametrize("recipe", ALL_RECIPES + EXACT_RECIPES)
def test_each_group_gets_the_arithmetic_of_its_recipe(recipe):
    x, weight, grad, sizes = problem(SIZES)
    y, grad_x, grad_weight = grouped_and_grads(x, weight, grad, sizes, recipe)
    expected = by_group(functools.partial(oracle.linear, recipe=recipe), x, weight, grad, sizes)
    for actual, wanted in zip((y, grad_x), expected, strict=False):
        assert max(map(error, actual.split(SIZES), wanted.split(SIZES))) < 1e-6
    assert max(map(error, grad_weight, expected[2])) < 1e-6


def test_a_cpus_bf16_matmul_is_as_exact_as_its_result():
    x, weight, grad, sizes = problem([32, 64, 0, 5], dtype=torch.bfloat16)
    expected = by_group(functools.partial(oracle.linear, recipe="mxfp8"), x, weight, grad, sizes)
    for a, b in zip(grouped_and_grads(x, weight, grad, sizes, "mxfp8"), expected, strict=True):
        torch.testing.assert_close(a, b.bfloat16(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
def test_it_gives_what_linear_gives_for_any_blocks_and_layout(dtype, transposed):
    blocks = ((3, 7), (5, -1))
    recipe = fp8fn.Recipe(forward=blocks, grad_input=blocks, grad_weight=blocks)
    x, weight, grad, sizes = problem(SIZES, dtype=dtype)
    weight = weight.mT.contiguous().mT if transposed else weight
    dense = functools.partial(support.linear_and_grads, recipe=recipe)
    results = grouped_and_grads(x, weight, grad, sizes, recipe)
    assert_same(results, by_group(dense, x, weight, grad, sizes), 1e-6)
    assert results[2].stride() == weight.stride()


def test_each_group_has_its_own_bias():
    x, weight, grad, sizes = problem([2, 0, 3])
    bias = torch.randn(3, 24, requires_grad=True)
    y = fp8fn.grouped_linear(x, weight, sizes, bias)
    assert_same(y, fp8fn.grouped_linear(x, weight, sizes) + bias[[0, 0, 2, 2, 2]])
    sums = torch.stack([part.sum(0) for part in grad.split([2, 0, 3])])
    assert error(torch.autograd.grad(y, bias, grad)[0], sums) < 1e-6


@pytest.mark.parametrize("sizes", [[0, 0], []])
@pytest.mark.parametrize("recipe", ["rowwise", "delayed", "blockwise", "none"])
def test_no_rows_give_no_rows_and_a_zero_gradient(sizes, recipe):
    weight, sizes = torch.ones(len(sizes), 3, 8), torch.tensor(sizes, dtype=torch.int64)
    results = grouped_and_grads(torch.ones(0, 8), weight, torch.ones(0, 3), sizes, recipe)
    assert_same(results, (torch.ones(0, 3), torch.ones(0, 8), torch.zeros_like(weight)))


def test_an_overflow_stays_in_its_group():
    x, weight, grad, sizes = problem([2, 3])
    x[0, 0] = torch.inf
    y, _, grad_weight = grouped_and_grads(x, weight, grad, sizes, "tensorwise")
    assert y.isfinite().all(1).tolist() == [False, False, True, True, True]
    assert grad_weight.isfinite().flatten(1).all(1).tolist() == [False, True]


def test_each_expert_has_the_state_of_a_layer_and_an_idle_one_keeps_its_own():
    def advance(state, f, *args):
        observed = torch.func.grad(lambda s: f(*args, recipe="delayed", state=s).square().sum())
        return fp8fn.update_state(state, observed(state))

    state, alone = state_for("delayed", 3, history=2), [fp8fn.init_linear_state(history=2)] * 3
    for step, counts in enumerate([[4, 2, 3], [5, 0, 4], [1, 0, 8], [3, 3, 3]]):
        x, weight, _, sizes = problem(counts)
        x, weight = x / 8**step, weight / 4**step
        layers = list(zip(x.split(counts), weight, alone, strict=True))
        y = [fp8fn.linear(rows, w, recipe="delayed", state=s) for rows, w, s in layers]
        assert_same(
            fp8fn.grouped_linear(x, weight, sizes, recipe="delayed", state=state), torch.cat(y)
        )
        state = advance(state, fp8fn.grouped_linear, x, weight, sizes)
        alone = [advance(s, fp8fn.linear, rows, w) if len(rows) else s for rows, w, s in layers]
        assert_same(state, optree.tree_map(lambda *bins: torch.stack(bins), *alone))


@pytest.mark.parametrize("block", [(1, -1), (8, 8), None])
def test_a_quantized_input_and_weight_stand_for_their_values(block):
    x, weight, grad, sizes = problem([5, 0, 9])

    def run(read):
        def layer(x, weight):
            x = fp8fn.quantize(x, block=(1, -1), power_of_two=True)
            weight = fp8fn.quantize(weight, block=block, power_of_two=True)
            return fp8fn.grouped_linear(read(x), read(weight), sizes)

        y, pullback = torch.func.vjp(layer, x, weight)
        return y, *pullback(grad)

    assert_same(run(lambda q: q), run(fp8fn.dequantize), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "backend"), [("delayed", "aot_eager"), ("mxfp8", "inductor")])
def test_new_sizes_compile_nothing_anew(recipe, backend):
    x, weight, grad, sizes = problem(SIZES)
    state = state_for(recipe, len(SIZES))

    def loss(x, weight, state, sizes):
        return (fp8fn.grouped_linear(x, weight, sizes, recipe=recipe, state=state) * grad).sum()

    gradients = torch.func.grad(loss, (0, 1, 2))
    compiled = torch.compile(gradients, fullgraph=True, backend=backend)
    assert_same(compiled(x, weight, state, sizes), gradients(x, weight, state, sizes))
    with torch.compiler.set_stance("fail_on_recompile"):
        sizes = sizes.flip(0)
        assert_same(compiled(x, weight, state, sizes), gradients(x, weight, state, sizes))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"sizes": torch.tensor([2, 2])}, ValueError, "add up to the 5 rows"),
        ({"sizes": torch.tensor([6, -1])}, ValueError, "at least 0"),
        ({"sizes": [2, 3]}, TypeError, "sizes must be a tensor of integers, not list"),
        ({"sizes": torch.tensor([5])}, ValueError, r"sizes \[E\]"),
        ({"weight": torch.ones(3, 8)}, ValueError, "weight must have three dims"),
        ({"x": torch.ones(1, 5, 8)}, ValueError, "Flatten the tokens"),
        ({"bias": torch.ones(3)}, ValueError, r"bias must be \[2, 3\]"),
        ({"sizes": torch.ones(2, dtype=torch.int32, device="meta")}, ValueError, "one device"),
        ({"recipe": "delayed", "state": fp8fn.init_linear_state()}, ValueError, "experts=2"),
    ],
)
def test_bad_arguments_are_named(change, kind, message):
    good = {"x": torch.ones(5, 8), "weight": torch.ones(2, 3, 8), "sizes": torch.tensor([2, 3])}
    with pytest.raises(kind, match=message):
        fp8fn.grouped_linear(**good | change)


@pytest.mark.parametrize("recipe", ["rowwise", "delayed", "blockwise"])
@pytest.mark.parametrize("x_dim", [0, None])
def test_vmap_over_weights_is_three_grouped_matmuls(recipe, x_dim):
    x, weights = torch.randn(4, 2, 5, 40), torch.randn(4, 24, 40) * torch.rand(4, 1, 1)
    state = support.state_for(recipe)

    def loss(x, weight, state):
        return fp8fn.linear(x, weight, recipe=recipe, state=state).sin().sum()

    gradients = torch.func.grad(loss, (0, 1, 2))
    with Watch() as watch:
        mapped = torch.vmap(gradients, (x_dim, 0, None))(x if x_dim == 0 else x[0], weights, state)
    each = [gradients(x[i if x_dim == 0 else 0], w, state) for i, w in enumerate(weights)]
    assert_same(mapped, optree.tree_map(lambda *parts: torch.stack(parts), *each), 1e-6)
    assert len(watch.arguments("fp8fn::grouped_matmul")) == 3
    assert not watch.arguments("fp8fn::matmul")


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("bmk,bkn->bmn", (3, 5, 40), (3, 40, 7)),
        ("bhqd,bhkd->hbkq", (2, 3, 4, 40), (2, 3, 5, 40)),
        ("...mk,...nk", (2, 3, 4, 40), (3, 5, 40)),
        ("bmk,bnk->bmn", (1, 5, 40), (3, 7, 40)),
        ("tec, ech -> th", (5, 4, 10), (4, 10, 7)),
        ("bxmk,bnnk->bnm", (3, 2, 5, 40), (3, 7, 7, 40)),
        ("bk,bk->b", (30, 40), (30, 40)),
        ("m,n->mn", (5,), (7,)),
    ],
)
def test_einsum_is_torchs_on_values_that_fp8_holds(equation, a, b):
    a, b = (torch.randint(-3, 4, shape).float() for shape in (a, b))
    expected, pull_expected = torch.func.vjp(functools.partial(torch.einsum, equation), a, b)
    actual, pullback = torch.func.vjp(functools.partial(fp8fn.einsum, equation), a, b)
    grad = torch.randint_like(expected, -3, 4)
    assert_same((actual, *pullback(grad)), (expected, *pull_expected(grad)))


@pytest.mark.parametrize("count", [3, None])
def test_einsum_gives_each_entry_of_the_batch_its_own_scales(count):
    a, b = torch.randn(3, 5, 40) * torch.tensor([1, 1e3, 1e6]).view(3, 1, 1), torch.randn(3, 40, 7)
    state = fp8fn.init_linear_state(experts=count)
    y = fp8fn.einsum("bmk,bkn->bmn", a, b, recipe="delayed", state=state)
    for i in range(3):
        assert error(y[i], oracle.linear(a[i], b[i].T, y[i], "delayed")[0]) < 1e-6


@pytest.mark.slow
def test_einsum_compiles_as_one_graph():
    gradient = torch.func.grad(lambda a, b: fp8fn.einsum("...mk,...kn", a, b).square().sum(), 1)
    a, b = torch.randn(3, 5, 8), torch.randn(3, 8, 7)
    assert_same(torch.compile(gradient, fullgraph=True, backend="aot_eager")(a, b), gradient(a, b))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ab->a", "two operands"),
        ("abc,cd", "does not fit operands"),
        ("ab,bc->az", "a new one"),
        ("ab,cb", "sizes 3 and 4"),
    ],
)
def test_a_bad_equation_is_named(equation, message):
    with pytest.raises(ValueError, match=message):
        fp8fn.einsum(equation, torch.ones(2, 3), torch.ones(3, 4))
