import pytest
import torch
import torch.nn.functional as F
import transformers

import fp8fn
from fp8fn import linear_cross_entropy, transform, value_and_grad
from tests.losses import plain_loss, pulled_back
from tests.support import ALL_RECIPES, assert_same, error, peak_bytes, state_for, tiny_llama

TOKENS = torch.arange(18).view(2, 9) * 3 + 1


def arguments(tokens=(3, 11), dtype=torch.float32, classes=50):
    labels = torch.randint(classes, tokens)
    labels[..., ::4] = -100
    shapes = [(*tokens, 24), (classes, 24), (classes,)]
    return *(torch.randn(shape, dtype=dtype) / 2 for shape in shapes), labels


def chunked(labels, factor=3.0, **options):
    def loss(x, weight, bias, state=None):
        return factor * linear_cross_entropy(x, weight, labels, bias, state=state, **options)

    return loss


def whole(labels, factor=3.0, recipe="none"):
    def loss(x, weight, bias, state=None):
        logits = fp8fn.linear(x, weight, bias, recipe=recipe, state=state)
        return factor * F.cross_entropy(logits.flatten(0, -2), labels.flatten())

    return loss


@pytest.mark.parametrize("chunk", [None, 1, 7, 100])
def test_matches_torch(chunk):
    *args, labels = arguments(dtype=torch.float64)
    ours = value_and_grad(chunked(labels, chunk=chunk), (0, 1, 2))(*args)
    assert_same(ours, value_and_grad(whole(labels), (0, 1, 2))(*args), 1e-12)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "rowwise_with_gw_hp", "blockwise"])
def test_in_fp8_it_matches_linear_and_observes_the_same_scales(recipe):
    *args, labels = arguments()
    state = state_for(recipe)
    results = [
        value_and_grad(f(labels, 1.0, recipe=recipe), (0, 1, 2, 3))(*args, state)
        for f in (chunked, whole)
    ]
    assert_same(*[(loss, grads[:3]) for loss, grads in results], 1e-3)
    assert_same(*[fp8fn.update_state(state, grads[3]) for _, grads in results])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("logit_scale", "softcap"), [(1.0, None), (-0.3, None), (3, 2), (1.0, 1e4)]
)
def test_reductions_caps_and_scales_match_torch(reduction, logit_scale, softcap):
    *args, labels = arguments(dtype=torch.float64)
    options = {"reduction": reduction, "logit_scale": logit_scale, "softcap": softcap}
    ours = pulled_back(
        lambda x, w, b: linear_cross_entropy(x, w, labels, b, chunk=7, **options), *args
    )
    expected = pulled_back(lambda *a: plain_loss(F.linear(*a), labels, **options), *args)
    assert_same(ours, expected, 1e-12)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_each_tokens_loss_in_fp8_matches_linear_for_any_cotangent(recipe):
    *args, labels = arguments()
    state, options = state_for(recipe), {"reduction": "none", "softcap": 3.0, "logit_scale": 0.5}

    def ours(x, weight, bias, state):
        layer = {"recipe": recipe, "state": state, "chunk": labels.numel()}
        return linear_cross_entropy(x, weight, labels, bias, **layer, **options)

    def theirs(x, weight, bias, state):
        logits = fp8fn.linear(x, weight, bias, recipe=recipe, state=state)
        return plain_loss(logits, labels, **options)

    results = [pulled_back(f, *args, state) for f in (ours, theirs)]
    assert_same(*[result[:4] for result in results], 1e-4)
    assert_same(*[fp8fn.update_state(state, result[4]) for result in results])


def test_a_loss_scale_reaches_fp16_gradients_before_they_underflow():
    x, weight, bias, labels = arguments((64, 32), torch.float16)
    args = (x, weight * 2e-3, bias)
    ours = value_and_grad(chunked(labels, 2.0**14))(*args)[1]
    assert error(ours, value_and_grad(whole(labels, 2.0**14))(*(a.float() for a in args))[1]) < 2e-3


@pytest.mark.parametrize("tokens", [(0,), (1,)])
def test_no_labels_give_zeros(tokens):
    *args, labels = arguments(tokens)
    loss, grads = value_and_grad(chunked(labels), (0, 1, 2))(*args)
    assert not any(x.any() for x in (loss, *grads))


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_the_logits_never_exist_at_once(compiled):
    *args, labels = arguments((1024,), classes=2048)
    step = value_and_grad(chunked(labels), (0, 1, 2))
    step = torch.compile(step, fullgraph=True) if compiled else step
    assert_same(step(*args), value_and_grad(whole(labels), (0, 1, 2))(*args), 1e-5)
    assert peak_bytes(lambda: step(*args)) < 0.4 * 1024 * 2048 * 4


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_each_tokens_loss_holds_no_logits_for_backward(backend):
    *args, labels = arguments((4, 256), classes=2048)
    options = {"reduction": "none", "softcap": 3.0}

    def preference(losses):
        return -F.logsigmoid(losses.sum(1).diff() / 100).sum()

    ours = value_and_grad(
        lambda x, w, b: preference(linear_cross_entropy(x, w, labels, b, **options)), (0, 1, 2)
    )
    step = torch.compile(ours, fullgraph=True, backend=backend, dynamic=True) if backend else ours
    theirs = value_and_grad(
        lambda *a: preference(plain_loss(F.linear(*a), labels, **options)), (0, 1, 2)
    )
    assert_same(step(*args), theirs(*args), 1e-5)
    assert peak_bytes(lambda: step(*args)) < 0.5 * 1024 * 2048 * 4


@pytest.mark.parametrize(
    ("skip", "tied", "remat"), [("lm_head", True, "*"), ((), False, "model.layers")]
)
def test_a_models_loss_is_that_of_its_own_logits(skip, tied, remat):
    model = transform(tiny_llama(tie_word_embeddings=tied), skip=skip, remat=remat)
    params, state = model.init()
    ours = value_and_grad(lambda p: model.loss(p, state, TOKENS, labels=TOKENS))
    own = value_and_grad(lambda p: model.apply(p, state, TOKENS, labels=TOKENS).loss)(params)
    assert_same(ours(params), own, 1e-5)


@pytest.mark.slow
def test_a_models_own_loss_still_compiles_as_one_graph():
    model = transform(tiny_llama(num_hidden_layers=1), "none")
    params, state = model.init()

    def both(params):
        inputs = {"input_ids": TOKENS, "labels": TOKENS}
        return model.apply(params, state, **inputs).loss, model.loss(params, state, **inputs)

    assert error(*torch.compile(both, fullgraph=True, backend="eager")(params)) < 1e-6


def small(family, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=64, **sizes, **options)
    return transform(transformers.AutoModelForCausalLM.from_config(config).eval(), "none")


def test_a_routers_loss_and_a_given_count_are_as_in_the_models_own():
    options = {"intermediate_size": 8, "num_key_value_heads": 2, "output_router_logits": True}
    model = small("mixtral", router_aux_loss_coef=0.5, experts_implementation="eager", **options)
    inputs = {"input_ids": TOKENS, "labels": TOKENS, "num_items_in_batch": torch.tensor(100)}
    assert (
        error(model.loss(*model.init(), **inputs), model.apply(*model.init(), **inputs).loss) < 1e-6
    )


def test_bytes_are_labels_even_where_the_ignored_index_would_wrap():
    x, weight, labels = torch.randn(3, 8), torch.randn(256, 8), torch.tensor([156, 156, 1])
    loss = linear_cross_entropy(x, weight, labels.to(torch.uint8))
    assert error(loss, F.cross_entropy(x @ weight.mT, labels)) < 1e-6


def test_misuse_is_named():
    x, weight, _, labels = arguments()
    with pytest.raises(ValueError, match=r"labels must be integers of that shape"):
        linear_cross_entropy(x, weight, labels[:, 1:])
    with pytest.raises(IndexError, match="50 is out of bounds"):
        linear_cross_entropy(x, weight, torch.full_like(labels, 50))
    for name, value in [("reduction", "max"), ("softcap", 0), ("logit_scale", torch.ones(()))]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            linear_cross_entropy(x, weight, labels, **{name: value})
    model = transform(torch.nn.Linear(24, 50))
    with pytest.raises(NotImplementedError, match="call linear_cross_entropy"):
        model.loss(*model.init(), x, shift_labels=labels)
