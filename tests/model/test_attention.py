"""transformers' attention under `transform`, against the module itself."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp8fn
from fp8fn._model.huggingface import attention
from tests.model.families import tiny
from tests.support import Watch, assert_same

LENGTH = 11
TOKENS = torch.arange(2 * LENGTH).view(2, LENGTH) * 7 % 47 + 1
PADDED = {"attention_mask": torch.tensor([[0, 0, 1, 1, 0] + [1] * 6, [1] * 6 + [0] * 5])}
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 0, 0, 5, 6]])
PACKED = {"position_ids": POSITIONS, "use_cache": False}
CALLS = [{}, PADDED, PACKED, {"position_ids": POSITIONS}, PADDED | PACKED]
WINDOW = {"sliding_window": 3, "use_sliding_window": True}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 4}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "first_k_dense_replace": 2}
SPECIAL = {
    "Gemma2": MIXED | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "GptOss": MIXED,
    "DeepseekV2": LATENT,
    "DeepseekV3": LATENT,
}


def assert_like_the_module(module, calls, *, routed, tolerance=2e-5, **options):
    """All logits count, those of padding too. Where attention is left alone, they are bitwise."""
    model = fp8fn.transform(module, "none", fuse=False, **options)
    for inputs in calls:
        with mock.patch.object(attention, "attend", wraps=attention.attend) as attend:
            torch.manual_seed(1)
            actual = model.apply(*model.init(), TOKENS, **copy.deepcopy(inputs))[0]
        torch.manual_seed(1)
        assert_same(actual, module(TOKENS, **copy.deepcopy(inputs))[0], tolerance * routed)
        if not routed or inputs is PADDED or inputs is PACKED:
            assert attend.call_count == 2 * routed


@pytest.mark.slow
@pytest.mark.parametrize("family", [x for x in attention.FAMILIES if x not in SPECIAL])
def test_each_family_gives_its_own_logits(family):
    with torch.no_grad():
        for options in WINDOW, MIXED:
            assert_like_the_module(tiny(family, **options), CALLS, routed=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", SPECIAL)
def test_caps_sinks_and_latent_attention_give_their_own_logits(family):
    module = tiny(family, **SPECIAL[family])
    calls = [x for x in CALLS if family != "Gemma2" or "attention_mask" not in x]
    assert_like_the_module(module, calls, routed=True)
    if family == "Gemma2":
        assert_like_the_module(module, [PADDED, {"output_attentions": True}], routed=False)
        for block in module.train().model.layers:
            block.self_attn.attention_dropout = 0.5
        assert_like_the_module(module, [PACKED], routed=False)


def test_a_window_is_that_of_the_mask_where_the_layer_names_another():
    module = tiny("SmolLM3", **MIXED | {"use_sliding_window": False})
    assert_like_the_module(module, CALLS, routed=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "compiled"), [({}, False), (PADDED, False), (PACKED, False), (PACKED, True)]
)
def test_gradients_need_no_mask_and_no_repeated_keys(inputs, compiled):
    module = tiny("Qwen3", **MIXED).train()
    model = fp8fn.transform(module, "none", remat="model.layers.0")
    run = fp8fn.value_and_grad(lambda p: model.loss(p, {}, TOKENS, labels=TOKENS, **inputs))
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    with (
        mock.patch("transformers.masking_utils.and_masks", side_effect=AssertionError),
        mock.patch("transformers.integrations.sdpa_attention.repeat_kv", None),
    ):
        actual = run(model.init()[0])
    loss = module(TOKENS, labels=TOKENS, **inputs).loss
    names, params = zip(*module.named_parameters(), strict=True)
    grads = dict(zip(names, torch.autograd.grad(loss, params), strict=True))
    assert_same(actual, (loss, grads), 2e-5)


def test_no_value_is_read_and_no_tensor_is_square():
    module = tiny("Mistral", **WINDOW).to("meta")
    model = fp8fn.transform(module, "none")
    tokens = torch.empty(1, 777, dtype=torch.int64, device="meta")
    for inputs in {}, {"attention_mask": tokens}, {"position_ids": tokens, "use_cache": False}:
        with Watch() as watch:
            model.apply(*model.init(), tokens, **inputs)
        shapes = [x.shape for _, args in watch.calls for x in args if isinstance(x, torch.Tensor)]
        assert shapes
        assert not any(shape[-2:] == (777, 777) for shape in shapes)


def test_blocks_that_are_compiled_apart_share_a_graph_for_any_packing():
    module, graphs = tiny(num_hidden_layers=3), []
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
    with mock.patch.object(torch, "compile", functools.partial(torch.compile, **options)):
        model = fp8fn.transform(module, "none", fuse=False, compile="model.layers")
    for positions in POSITIONS, POSITIONS.flip(1):
        inputs = PACKED | {"position_ids": positions}
        actual, _ = model.apply_with_buffers(*model.init(), model.buffers, TOKENS, **inputs)
        assert_same(actual.logits, module(TOKENS, **inputs).logits, 2e-5)
    assert len(graphs) == 1


def test_the_cache_and_the_hidden_states_of_a_default_call():
    module = tiny("Mistral", **WINDOW)
    model = fp8fn.transform(module, "none")
    name = "cache" if "cache" in vars(module(TOKENS)) else "past_key_values"
    results = []
    for call in module, lambda *args, **kwargs: model.apply(*model.init(), *args, **kwargs):
        first = call(TOKENS, output_hidden_states=True, **PADDED)
        mask = torch.cat([PADDED["attention_mask"], torch.ones(2, 2, dtype=torch.int64)], 1)
        second = call(TOKENS[:, :2], attention_mask=mask, **{name: first[name]})
        results.append((first.hidden_states, second.logits))
    assert_same(*results[::-1], 2e-5)


def test_calls_that_ids_cannot_describe_are_left_alone():
    square = torch.rand(2, 1, LENGTH, LENGTH)
    calls = [
        {"attention_mask": square},
        {"attention_mask": square > 0.3},
        PADDED | {"is_causal": False},
        PADDED | {"output_attentions": True},
        PADDED | {"past_key_values": transformers.DynamicCache()},
        PACKED | {"position_bias": square},
    ]
    assert_like_the_module(tiny(), calls, routed=False)
    assert_like_the_module(
        tiny("Qwen3"), [{"attention_mask": {"full_attention": square}}], routed=False
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {"attn_implementation": "eager"}),
        ("Llama", {"attention_dropout": 0.5}),
        ("Llama", {"is_causal": False}),
        ("GPT2", {}),  # whose attention has dropout
        ("GPT2", {"attn_pdrop": 0.0, "add_cross_attention": True}),
        ("Gemma3Text", {"use_bidirectional_attention": True}),
        ("Llama4Text", {"attention_chunk_size": 4, "intermediate_size_mlp": 8}),
        ("OPT", {"ffn_dim": 8}),
        ("Bloom", {}),
        ("Bert", {}),
    ],
)
def test_models_that_need_their_mask_are_left_alone(family, options):
    assert_like_the_module(tiny(family, **options).train(), [{}, PADDED], routed=False)


def test_an_encoder_and_decoder_is_left_alone():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=8, num_layers=1)
    module = transformers.T5ForConditionalGeneration(config).eval().requires_grad_(False)
    assert_like_the_module(module, [PADDED | {"decoder_input_ids": TOKENS[:, :4]}], routed=False)


def test_code_that_changes_the_mask_still_gets_it():
    def flipped(layer, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].mT}

    class Flipped(transformers.models.llama.modeling_llama.LlamaAttention):
        def forward(self, **kwargs):
            return super().forward(**flipped(self, (), kwargs)[1])

    hooked, subclassed = tiny(), tiny()
    hooked.model.layers[1].register_forward_pre_hook(flipped, with_kwargs=True)
    subclassed.model.layers[0].self_attn.__class__ = Flipped
    for module in hooked, subclassed:
        assert_like_the_module(module, [PADDED, PACKED], routed=False)


def test_a_layer_with_dropout_of_its_own_gets_a_mask_after_all():
    module = tiny("Mistral", **WINDOW)
    for block in module.train().model.layers:
        block.self_attn.attention_dropout = 0.5
    assert_like_the_module(module, CALLS, routed=False)


def test_the_math_kernel_keeps_its_second_derivatives_and_forward_mode():
    module = tiny()
    model, x = fp8fn.transform(module, "none", fuse=False), torch.randn(2, LENGTH, 32)
    results = []
    for call in lambda **kwargs: model.apply(*model.init(), **kwargs), module:

        def loss(x, call=call):
            return call(inputs_embeds=x, **PACKED).logits.square().mean()

        with sdpa_kernel(SDPBackend.MATH):
            second = torch.func.grad(lambda x: torch.func.grad(loss)(x).square().sum())(x)
            results.append((second, torch.func.jvp(loss, (x,), (x.sin(),))))
    assert_same(*results, 2e-5)


def test_the_module_and_its_config_are_not_changed():
    module = tiny("Mistral", **WINDOW)
    before = copy.deepcopy(vars(module.config)), [set(vars(x)) for x in module.modules()]
    fp8fn.transform(module)
    assert (vars(module.config), [set(vars(x)) for x in module.modules()]) == before
    assert not module.model._forward_pre_hooks


def test_a_process_that_unpickles_a_model_learns_the_implementation():
    pickled = pickle.dumps(attention._DescribeMask())
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, clear=True):
        pickle.loads(pickled)
        assert "fp8fn" in transformers.AttentionInterface()


def test_a_block_that_is_used_with_a_window_and_without_is_left_alone():
    types = ["sliding_attention", "full_attention"]
    module = tiny("Qwen3", layer_types=types, use_sliding_window=True, sliding_window=3)
    module.model.layers[1] = module.model.layers[0]
    model, tokens = fp8fn.transform(module, "none"), torch.arange(12).view(1, -1)
    assert_same(model.apply(*model.init(), tokens).logits, module(tokens).logits, 2e-5)


def test_a_window_that_changes_between_calls_is_followed():
    class Narrowing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny("Mistral")

        def forward(self, tokens, window):
            self.inner.config.sliding_window = window
            return self.inner(tokens, use_cache=False).logits

    module, tokens = Narrowing(), torch.arange(12).view(1, -1)
    model = fp8fn.transform(module, "none")
    for window in (2, 7):
        assert_same(model.apply(*model.init(), tokens, window), module(tokens, window), 2e-5)


def test_a_hook_on_the_decoder_sees_the_callers_mask():
    module, seen, mask = tiny(), [], torch.tensor([[0, 1, 1]])
    hook = lambda m, args, kwargs, out: seen.append(kwargs["attention_mask"])  # noqa: E731
    module.model.register_forward_hook(hook, with_kwargs=True)
    model = fp8fn.transform(module, "none")
    result = model.apply(*model.init(), mask, attention_mask=mask)
    assert_same(result.logits, module(mask, attention_mask=mask).logits, 2e-5)
    assert all(torch.equal(x, mask) for x in seen)
