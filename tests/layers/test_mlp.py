import pytest
import torch
import torch.nn.functional as F
from torch.func import vjp, vmap

import fp8fn
from fp8fn import gated_mlp
from fp8fn.kernels import targets
from tests.support import ALL_RECIPES, FP8_RECIPES, assert_same, error, state_for

LAYERS = ("gate", "up", "down")


def arguments(recipe, tokens=(2, 19), dtype=torch.float32, device=None):
    shapes = [(*tokens, 40), (150, 40), (150, 40), (24, 150)]
    x, *weights = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    return x, *(w / 6 for w in weights), {name: state_for(recipe, device) for name in LAYERS}


def fused(recipe):
    return lambda *args: gated_mlp(*args[:4], recipe=recipe, state=args[4])


def in_three_layers(recipe, rounded=False):
    """With `rounded`, backward sees gate and up in e4m3, under a power of two for each row."""

    def to_e4m3(x):
        scale = 2 ** (x.abs().amax(-1, keepdim=True) / 448).log2().ceil()
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    def mlp(x, gate, up, down, state):
        def layer(x, weight, name):
            return fp8fn.linear(x, weight, recipe=recipe, state=state[name])

        pair = layer(x, gate, "gate"), layer(x, up, "up")
        a, b = (to_e4m3(y.detach()) + (y - y.detach()) if rounded else y for y in pair)
        return layer(F.silu(a) * b, down, "down")

    return mlp


def result_and_grads(f, args):
    y, pullback = vjp(f, *args)
    return y, *pullback(torch.linspace(-1, 2, y.numel()).sin().view(y.shape).to(y))


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_forward_is_three_layers_and_backward_reads_gate_and_up_from_fp8(recipe):
    args = arguments(recipe)
    y, *grads, observed = result_and_grads(fused(recipe), args)
    plain_y, *_, plain_observed = result_and_grads(in_three_layers(recipe), args)
    assert_same((y, observed), (plain_y, plain_observed))
    rounded = recipe not in ("none", "rowwise_with_gw_hp")
    assert_same(grads, list(result_and_grads(in_three_layers(recipe, rounded), args)[1:5]), 1e-5)


@pytest.mark.parametrize("recipe", FP8_RECIPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_are_near_the_exact_ones(recipe, dtype, device):
    args = arguments(recipe, dtype=dtype, device=device)
    wide = (*(x.double() for x in args[:4]), dict.fromkeys(LAYERS, ()))
    exact = result_and_grads(in_three_layers("none"), wide)
    for ours, theirs in zip(result_and_grads(fused(recipe), args)[:5], exact, strict=False):
        assert ours.dtype == dtype
        assert error(ours, theirs) < 0.12  # e5m2 and four roundings to e4m3


@pytest.mark.parametrize(
    ("recipe", "position"),
    [*(("delayed", n) for n in range(5)), *(("rowwise_with_gw_hp", n) for n in range(4))],
)
def test_each_gradient_alone_is_the_one_among_all(recipe, position):
    args = arguments(recipe)

    def of_one(arg):
        return fused(recipe)(*args[:position], arg, *args[position + 1 :])

    among_all = result_and_grads(fused(recipe), args)[1 + position]
    assert_same(result_and_grads(of_one, [args[position]])[1], among_all)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "backend", "lengths"),
    [("rowwise", "inductor", [35]), ("mxfp8", "aot_eager", [35, 70])],
)
def test_compiled_from_raw_leaves_and_once_for_all_lengths(recipe, backend, lengths):
    step = fp8fn.value_and_grad(lambda *args: fused(recipe)(*args).square().sum(), (0, 1, 2, 3))
    compiled = torch.compile(step, fullgraph=True, dynamic=len(lengths) > 1, backend=backend)
    for tokens in lengths:
        args = arguments(recipe, (tokens,))
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(compiled(*args), step(*args), 1e-4)


def test_vmap_is_each_example_alone():
    x, *rest = arguments("tensorwise")
    grad = torch.func.grad(lambda x, *rest: fused("tensorwise")(x, *rest).square().sum(), (0, 1, 3))
    together = vmap(grad, (0, None, None, None, None))(x, *rest)
    assert_same(tuple(g[1] for g in together), grad(x[1], *rest))


@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_no_tokens_zeros_and_overflow(recipe):
    y, _, *grads, _ = result_and_grads(fused(recipe), arguments(recipe, (0,)))
    assert y.shape == (0, 24)
    assert not any(grad.any() for grad in grads)
    x, *rest = arguments(recipe)
    assert not any(t.any() for t in result_and_grads(fused(recipe), (x * 0, *rest))[:5])
    x[0, 0, 0] = torch.inf
    assert not any(t.isfinite().all() for t in result_and_grads(fused(recipe), (x, *rest))[:5])


@pytest.mark.filterwarnings("ignore:fp8fn. sm")
@pytest.mark.parametrize("sm", [89, 90, 100])
@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_every_gpu_route_traces(recipe, sm):
    args = arguments(recipe, dtype=torch.bfloat16, device="meta")
    with targets.assume(targets.nvidia(sm)):
        grads = result_and_grads(fused(recipe), args)[1:5]
    assert [(g.shape, g.dtype) for g in grads] == [(x.shape, x.dtype) for x in args[:4]]


def test_misuse_is_named():
    x, gate, up, down, _ = arguments("rowwise")
    with pytest.raises(ValueError, match=r"down \[N, H\], but they are .* \[150, 24\]"):
        gated_mlp(x, gate, up, down.mT)
    with pytest.raises(ValueError, match="a state for each layer"):
        gated_mlp(x, gate, up, down, recipe="delayed", state=fp8fn.init_linear_state())
    with pytest.raises(ValueError, match="would be ignored"):
        gated_mlp(x, gate, up, down, state=[fp8fn.init_linear_state()] * 3)
    first = torch.func.grad(lambda x: gated_mlp(x, gate, up, down).square().sum())
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.func.grad(lambda x: first(x).sum())(x)
