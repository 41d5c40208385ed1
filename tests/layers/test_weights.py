"""Weights that are stored in FP8, and weights that are cast once for several microbatches."""

import pytest
import torch
import transformers
from torch import nn
from torch.func import vjp

import fp8fn
from fp8fn import Quantized, dequantize, quantize, transform, value_and_grad
from fp8fn.kernels import targets
from tests.support import (
    ALL_RECIPES,
    FP8_RECIPES,
    Watch,
    assert_same,
    error,
    state_for,
    tiny_llama,
)

TOKENS = torch.arange(18).view(2, 9) * 3 + 1
BLOCKS = [None, (1, -1), (128, 128), (1, 32), (32,)]


def llama():
    return tiny_llama(num_hidden_layers=1)


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def result_and_grad(x, weight, recipe):
    state = state_for(recipe, x.device)
    y, pullback = vjp(lambda x: fp8fn.linear(x, weight, recipe=recipe, state=state), x)
    return y, *pullback(torch.linspace(0, 99, y.numel()).sin().view(y.shape).to(y))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise", "mxfp8", "none"])
def test_a_stored_weight_gives_what_its_values_give(recipe, block):
    """From one power of two to another, a cast changes only what underflows."""
    x, weight = (
        torch.randn(2, 9, 150),
        quantize(torch.randn(140, 150), block=block, power_of_two=True),
    )
    expected = result_and_grad(x, dequantize(weight), recipe)
    assert_same(result_and_grad(x, weight, recipe), expected, 1e-5)


def test_forward_does_not_round_a_stored_weight_again():
    x, weight = torch.randn(9, 40), quantize(torch.randn(30, 40), block=(1, -1))
    cast = dequantize(quantize(x, block=(1, -1), power_of_two=True))
    assert error(fp8fn.linear(x, weight), cast @ dequantize(weight).mT) < 1e-6


def test_the_source_of_a_quantized_weight_gets_its_gradient():
    x, weight = torch.randn(9, 40), torch.randn(30, 40)
    through = torch.func.grad(
        lambda w: fp8fn.linear(x, quantize(w), recipe="tensorwise").sin().sum()
    )
    direct = torch.func.grad(lambda w: fp8fn.linear(x, w, recipe="tensorwise").sin().sum())
    assert_same(through(weight), direct(weight))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fp8fn. sm")
@pytest.mark.parametrize("sm", [89, 90, 100])
@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_every_gpu_route_traces_with_any_stored_weight(recipe, sm):
    x = torch.empty(300, 150, dtype=torch.bfloat16, device="meta")
    with targets.assume(targets.nvidia(sm)):
        for block in BLOCKS:
            y, grad = result_and_grad(x, quantize(x[:140], block=block), recipe)
            assert (y.shape, grad.shape, grad.dtype) == ((300, 140), x.shape, x.dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "recipe", "remat"),
    [(llama, "rowwise", "model.layers"), (llama, "delayed", ()), (gpt2, "mxfp8", ())],
)
def test_a_model_trains_over_frozen_fp8_weights(make, recipe, remat):
    module = make()
    for param in module.parameters():
        param.requires_grad_(param.ndim == 1)
    model = transform(module, recipe, remat=remat)
    params, state = model.init()
    stored = model.quantize_frozen(params)
    tied = ["lm_head"] if make is gpt2 else []
    in_fp8 = {key for key, x in stored.items() if isinstance(x, Quantized)}
    assert in_fp8 == {f"{name}.weight" for name in model.layers if name not in tied}

    trained = {key: x for key, x in params.items() if key not in model.frozen}
    step = value_and_grad(lambda t, base: model.loss(base | t, state, TOKENS, labels=TOKENS))
    assert_same(step(trained, stored), step(trained, params), 1e-4)
    if remat:
        compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
        assert_same(compiled(trained, stored), step(trained, stored), 1e-4)


def test_other_modules_get_the_values_of_a_quantized_parameter():
    model = transform(tiny_llama(), skip="lm_head")
    params, state = model.init()
    stored = {key: quantize(params[key]) for key in ("lm_head.weight", "model.embed_tokens.weight")}
    values = {key: dequantize(q) for key, q in stored.items()}
    assert_same(*(model.apply(params | p, state, TOKENS).logits for p in (stored, values)))


def test_a_stored_weight_that_bypasses_its_layer_is_nan_with_a_warning():
    class Bypass(nn.Sequential):
        def forward(self, x):
            return x @ self[0].weight.mT

    model = transform(Bypass(nn.Linear(4, 4, bias=False)))
    with pytest.warns(UserWarning, match="without calling the layers"):
        model.apply(*model.init(), torch.ones(2, 4))
    with pytest.warns(UserWarning, match="gives NaN for a Quantized weight"):
        y = model.apply({"0.weight": quantize(torch.ones(4, 4))}, {}, torch.ones(2, 4))
    assert y.isnan().all()


def gradients(model):
    def loss(params, state, casts=None):
        return model.apply(params, state, TOKENS, labels=TOKENS, fp8_weights=casts).loss

    return value_and_grad(loss, (0, 1))


@pytest.mark.parametrize(
    ("make", "recipe", "remat"),
    [*((llama, r, ()) for r in FP8_RECIPES), (gpt2, "delayed", "transformer.h")],
)
def test_microbatches_cast_no_weight_and_give_the_same_bits(make, recipe, remat):
    model = transform(make(), recipe, remat=remat)
    params, state = model.init()
    casts = model.cast_weights(params, state)
    with Watch() as watch:
        result = gradients(model)(params, state, casts)
    assert_same(result, gradients(model)(params, state))
    cast = [x for name, (x, *_) in watch.calls if name.startswith("fp8fn::cast")]
    assert cast
    assert all(TOKENS.numel() in x.shape for x in cast)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_casts_of_older_weights_are_refused(compiled):
    model = transform(nn.Linear(8, 8), "delayed")
    params, state = model.init()
    x = torch.randn(3, 8)
    step = value_and_grad(lambda p, casts: model.apply(p, state, x, fp8_weights=casts).sum())
    expected, cast_weights = step(params, None), model.cast_weights
    if compiled:
        step, cast_weights = (torch.compile(f, fullgraph=True) for f in (step, cast_weights))
    casts = cast_weights(params, state)
    assert_same(step(params, casts), expected, 1e-6)
    with pytest.raises(RuntimeError, match="changed since cast_weights"):
        step({key: x + 1e-6 for key, x in params.items()}, casts)


def test_casts_for_another_recipe_are_refused():
    ours, other = (transform(nn.Linear(8, 8), recipe) for recipe in ("rowwise", "tensorwise"))
    params, state = ours.init()
    with pytest.raises(ValueError, match=r"lacks .*rowwise.* and adds .*tensorwise"):
        ours.apply(params, state, torch.ones(8), fp8_weights=other.cast_weights(params, state))
