"""`to_module`, against `apply` and the pure training step."""

import copy
import gc
import io
import weakref
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import fp8fn
from tests.support import assert_same, error, tiny_llama

SKIP = ["*lm_head"]
GREEDY = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}


def batch():
    tokens = torch.randint(3, 64, (2, 8), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def logits(module):
    return module(**batch()).logits


def loss_and_grads(module):
    module.zero_grad()
    loss = module(**batch()).loss
    loss.backward()
    return loss, {name: p.grad for name, p in module.named_parameters() if p.requires_grad}


def pure_loss_and_grads(model, params, state):
    def loss_fn(trained):
        return model.apply(params | trained, state, **batch()).loss

    return fp8fn.value_and_grad(loss_fn)({n: p for n, p in params.items() if n not in model.frozen})


def with_lora(module, targets=("q_proj", "v_proj", "up_proj"), **options):
    torch.manual_seed(2)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(module, config)


def tiny_gpt2():
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, **dropout)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize(
    ("make", "recipe", "options"),
    [
        (tiny_llama, "rowwise", {}),
        (tiny_llama, "delayed", {"remat": ["model.layers.*"]}),
        (tiny_llama, {"*": "mxfp8", "*.down_proj": "delayed"}, {"fuse": False}),
        (tiny_gpt2, "tensorwise", {}),
    ],
)
def test_loss_and_gradients_are_those_of_apply(make, recipe, options):
    model = fp8fn.transform(make(), recipe, **options)
    assert_same(loss_and_grads(model.to_module()), pure_loss_and_grads(model, *model.init()))


@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2])
def test_it_has_the_class_keys_and_ties_of_the_original(make):
    original = make()
    original.get_output_embeddings().weight = original.get_input_embeddings().weight
    original.get_input_embeddings().requires_grad_(False)
    module = fp8fn.transform(original, "delayed").to_module()

    def layout(m):
        return [(n, p.requires_grad) for n, p in (*m.named_parameters(), *m.named_buffers())]

    assert type(module) is type(original)
    assert module.config.to_dict() == original.config.to_dict()
    assert layout(module) == layout(original)
    assert list(module.state_dict()) == list(original.state_dict())
    assert_same(dict(module.state_dict()), dict(original.state_dict()))
    assert module.get_output_embeddings().weight is module.get_input_embeddings().weight


def test_training_it_changes_nothing_that_it_was_made_from():
    original = tiny_llama()
    model = fp8fn.transform(original, "delayed")
    params, state = model.init()

    def everything():
        applied = model.apply(params, state, **batch()).logits
        return dict(original.state_dict()), params, state, model.buffers, applied

    before = copy.deepcopy(everything())
    for module in model.to_module(), model.to_module(params, state):
        loss_and_grads(module)
        torch.optim.SGD(module.parameters(), lr=1.0).step()
        module.config.num_hidden_layers = 1
        module.model.rotary_emb.inv_freq.zero_()
    assert_same(everything(), before)


def test_dropping_it_frees_its_weights_at_once():
    module = fp8fn.transform(tiny_llama(), "delayed").to_module()
    loss_and_grads(module)
    weight = weakref.ref(module.model.layers[0].self_attn.q_proj.weight)
    gc.disable()
    try:
        del module
        assert weight() is None
    finally:
        gc.enable()


def test_it_follows_train_and_eval():
    model = fp8fn.transform(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)))
    module, x = model.to_module(), torch.randn(16, 8)
    assert (module(x) == 0).any()
    assert module[1].num_batches_tracked == 1
    assert (module.eval()(x) != 0).all()
    assert (module.train()(x) == 0).any()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradient_checkpointing_changes_no_gradient(reentrant, autocast):
    module = fp8fn.transform(tiny_llama(), "delayed", skip=SKIP).to_module()
    module.forward = torch.autocast("cpu", torch.bfloat16, enabled=autocast)(module.forward)
    expected = loss_and_grads(module)
    module.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(loss_and_grads(module), expected)


@pytest.mark.parametrize("part", ["self_attn", "mlp", "input_layernorm", "self_attn.k_proj"])
def test_any_part_of_a_block_can_be_checkpointed(part):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    module = fp8fn.transform(tiny_llama(), skip=SKIP).to_module()
    loss, grads = loss_and_grads(module)
    block = module.model.layers[0]
    block.set_submodule(part, checkpoint_wrapper(block.get_submodule(part)))
    again, others = loss_and_grads(module)
    assert_same((again, [*others.values()]), (loss, [*grads.values()]))


@pytest.mark.parametrize("options", [{}, {"remat": ["model.layers.*"]}])
def test_generate_with_a_cache_gives_the_logits_of_apply(options):
    model = fp8fn.transform(tiny_llama().eval(), skip=SKIP, **options)
    made = model.to_module().generate(
        batch()["input_ids"], return_dict_in_generate=True, output_logits=True, **GREEDY
    )
    expected = model.apply(*model.init(), made.sequences[:, :-1]).logits[:, -3:]
    assert made.past_key_values.get_seq_length() == 10
    assert error(torch.stack(made.logits, 1), expected) < 1e-5


def test_hidden_states_can_be_asked_for():
    model = fp8fn.transform(tiny_llama())
    expected = model.apply(*model.init(), **batch(), output_hidden_states=True).hidden_states
    assert len(expected) == 3
    assert_same(model.to_module()(**batch(), output_hidden_states=True).hidden_states, expected)


def test_save_pretrained_writes_what_the_original_would(tmp_path):
    original = tiny_llama(tie_word_embeddings=True)
    module = fp8fn.transform(original, "delayed").to_module()
    module.save_pretrained(tmp_path / "fp8")
    original.save_pretrained(tmp_path / "original")
    ours, theirs = ({f.name: f.read_bytes() for f in d.iterdir()} for d in tmp_path.iterdir())
    assert ours == theirs


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copy_trains_alike_and_apart(duplicate):
    def step(module):
        loss_and_grads(module)
        torch.optim.SGD(module.parameters(), lr=1.0).step()
        return logits(module), module.fp8_state.state_dict()

    module = fp8fn.transform(tiny_llama(), "delayed", remat=["model.layers.0"]).to_module()
    step(module)
    assert_same(step(duplicate(module)), step(module))


def test_to_converts_the_weights_and_leaves_the_scales():
    original = tiny_llama()
    module = fp8fn.transform(original, "delayed").to_module().to(torch.bfloat16)
    model = fp8fn.transform(original.to(torch.bfloat16), "delayed")
    assert_same(loss_and_grads(module), pure_loss_and_grads(model, *model.init()))


def test_the_scales_follow_the_weights_to_another_device():
    module = fp8fn.transform(nn.Linear(16, 16), "delayed").to_module().to("meta")
    assert module(torch.ones(4, 16, device="meta")).is_meta


def test_a_module_on_meta_can_be_filled_afterwards():
    original, x = nn.Linear(16, 16), torch.randn(4, 16)
    module = fp8fn.transform(nn.Linear(16, 16, device="meta"), "delayed").to_module()
    module.to_empty(device="cpu").load_state_dict(original.state_dict())
    assert_same(module(x), fp8fn.transform(original, "delayed").to_module()(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.RMSNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.layer(self.norm(x))


class Checkpointed(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        return x


@pytest.mark.slow
@pytest.mark.parametrize("by_blocks", [False, True])
def test_it_compiles_as_one_graph_that_lasts_across_steps(by_blocks, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    original, x = Checkpointed([Block(), Block()]), torch.randn(8, 16, requires_grad=True)
    compiled = fp8fn.transform(original, "delayed", compile=["0", "1"] * by_blocks).to_module()
    outcomes = []
    for module in (
        compiled if by_blocks else torch.compile(compiled),
        fp8fn.transform(original, "delayed").to_module(),
    ):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
        for _ in range(2):
            module(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        outcomes.append([[*module.parameters()], module.fp8_state.state_dict()])
    assert_same(*outcomes, 1e-6)
    assert counter.frame_count == 1


def test_it_keeps_as_little_for_backward_as_apply():
    def saved_bytes(run):
        sizes = {}

        def note(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            run()
        return sum(sizes.values())

    model = fp8fn.transform(tiny_llama(), skip=SKIP)
    module = model.to_module()
    pure = saved_bytes(lambda: model.apply(dict(module.named_parameters()), {}, **batch()))
    assert saved_bytes(lambda: module(**batch())) == pure


# Adapters, hooks and other later changes


@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
def test_peft_before_and_after_give_the_numbers_of_apply(recipe):
    original = tiny_llama()
    after = with_lora(fp8fn.transform(original, recipe, skip=SKIP).to_module())
    model = fp8fn.transform(with_lora(original), recipe, skip=[*SKIP, "*lora_*"])
    expected = pure_loss_and_grads(model, *model.init())
    assert_same(loss_and_grads(model.to_module()), expected)
    assert_same(loss_and_grads(after), expected)


@pytest.mark.parametrize("before", [False, True])
def test_adapters_can_be_disabled_and_merged(before):
    def converted(module, skip=SKIP):
        return fp8fn.transform(module, skip=skip).to_module()

    original = tiny_llama()
    base = converted(original)
    reference = with_lora(copy.deepcopy(original))
    module = converted(reference, [*SKIP, "*lora_*"]) if before else with_lora(converted(original))
    assert error(logits(module), logits(base)) > 0.1
    with module.disable_adapter():
        assert_same(logits(module), logits(base))
    merged = converted(reference.merge_and_unload())
    assert_same(logits(module.merge_and_unload()), logits(merged))


def test_a_delayed_head_that_peft_copies_keeps_advancing():
    module = fp8fn.transform(tiny_llama(), "delayed").to_module()
    adapted = with_lora(module, modules_to_save=["lm_head"])
    loss_and_grads(adapted)
    torch.optim.SGD(adapted.parameters(), lr=1.0).step()
    state = adapted.fp8_state.state_dict()
    assert all(layer["input"].bins.any() for layer in state.values())
    assert "lm_head" in state


def double_result(module, name):
    module.get_submodule(name).register_forward_hook(lambda _, args, y: 2 * y)


def double_argument(module, name):
    module.get_submodule(name).register_forward_pre_hook(lambda _, args: 2 * args[0])


def double_gradient(module, name):
    module.get_submodule(name).register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],))


def patch_forward(module, name):
    layer = module.get_submodule(name)
    layer.forward = lambda x, forward=layer.forward: 2 * forward(x)


def wrap(module, name):
    module.set_submodule(name, nn.Sequential(module.get_submodule(name), nn.Tanh()))


def add_bias(module, name):
    layer = module.get_submodule(name)
    if isinstance(layer, nn.Linear):
        layer.bias = nn.Parameter(torch.ones(layer.out_features))


@pytest.mark.parametrize(
    "change", [double_result, double_argument, double_gradient, patch_forward, wrap, add_bias]
)
def test_fusion_never_bypasses_a_later_change(change):
    original = tiny_llama(num_hidden_layers=1)
    for part in ["mlp.up_proj", "mlp.down_proj"] + ["mlp.act_fn"] * (change is not add_bias):
        modules = [fp8fn.transform(original, fuse=fuse).to_module() for fuse in (True, False)]
        for module in modules:
            for name in part, "input_layernorm", "self_attn.k_proj":
                change(module, f"model.layers.0.{name}")
        assert_same(*map(loss_and_grads, modules), 1e-5)


def test_a_hook_on_all_modules_sees_every_layer():
    module, called = fp8fn.transform(tiny_llama()).to_module(), []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: called.append(layer)):
        logits(module)
    assert {layer for layer in module.modules() if isinstance(layer, nn.Linear)} <= {*called}


def test_a_later_hook_may_change_the_result_of_a_norm_unseen():
    def triple(norm, args, y):
        y.data.mul_(3)

    original = nn.Sequential(Block())
    modules = [fp8fn.transform(original, fuse=fuse).to_module() for fuse in (True, False)]
    for module in modules:
        module[0].norm.register_forward_hook(triple)
        module(torch.linspace(-1, 1, 64).view(4, 16)).square().sum().backward()
    assert_same(*(module[0].layer.weight.grad for module in modules), 1e-5)


# Frozen weights in FP8


def quantized_base(make=tiny_llama, recipe="rowwise"):
    original = make()
    for name, param in original.named_parameters():
        param.requires_grad_(param.ndim == 1 and "bias" not in name)
    model = fp8fn.transform(original, recipe, skip=SKIP)
    params, state = model.init()
    return original, model, model.quantize_frozen(params), state


@pytest.mark.parametrize(("make", "recipe"), [(tiny_llama, "delayed"), (tiny_gpt2, "rowwise")])
def test_quantized_weights_stay_in_fp8_and_give_the_numbers_of_apply(make, recipe):
    original, model, params, state = quantized_base(make, recipe)
    module = through_torch_save(model.to_module(params))
    assert_same(loss_and_grads(module), pure_loss_and_grads(model, params, state))

    def size(m):
        return sum(x.nbytes for x in (*m.parameters(), *m.buffers()))

    quantized = sum(q.data.numel() for q in params.values() if isinstance(q, fp8fn.Quantized))
    assert size(module) < size(original) - 2.5 * quantized


def test_quantized_weights_are_saved_as_their_values_and_load_again():
    original, model, params, _ = quantized_base()
    module = model.to_module(params)
    saved, expected = copy.deepcopy(module.state_dict()), logits(module)
    values = {n: fp8fn.dequantize(q) for n, q in params.items() if isinstance(q, fp8fn.Quantized)}
    assert_same(dict(saved), dict(original.state_dict()) | values)
    module.load_state_dict(tiny_llama().state_dict())
    assert error(logits(module), expected) > 0.5
    module.load_state_dict(saved)
    assert_same(logits(module), expected)
    with pytest.raises(RuntimeError, match=r"Missing key.*q_proj.weight"):
        module.load_state_dict({n: x for n, x in saved.items() if "q_proj" not in n})


def test_to_leaves_quantized_weights_exact():
    _, model, params, _ = quantized_base(recipe="tensorwise")
    module = model.to_module(params).to(torch.bfloat16)
    name = "model.layers.0.mlp.up_proj.weight"
    assert_same(module.state_dict()[name], fp8fn.dequantize(params[name], torch.bfloat16))
    assert logits(module).dtype == torch.bfloat16


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_adapters_train_over_quantized_weights_and_refuse_to_merge(options):
    _, model, params, _ = quantized_base()
    values = {n: fp8fn.dequantize(q) for n, q in params.items() if isinstance(q, fp8fn.Quantized)}
    stored, plain = (with_lora(model.to_module(p), **options) for p in (params, params | values))
    assert_same(loss_and_grads(stored), loss_and_grads(plain))
    for safe in False, True:
        with pytest.raises(RuntimeError, match="stored in FP8"):
            stored.merge_adapter(safe_merge=safe)


# Errors


def test_params_and_state_that_do_not_fit_are_refused():
    model = fp8fn.transform(nn.Sequential(nn.Linear(8, 8)), "delayed")
    params, state = model.init()
    with pytest.raises(ValueError, match=r"to_module: params.*lacks '0.bias'"):
        model.to_module({"0.weight": params["0.weight"]})
    with pytest.raises(ValueError, match=r"to_module: state.*lacks '0'"):
        model.to_module(params, {})
    with pytest.raises(ValueError, match=r"state.*adds '0'"):
        fp8fn.transform(nn.Sequential(nn.Linear(8, 8))).to_module(params, state)
    with pytest.raises(ReferenceError, match="Keep the result"):
        model.to_module().fp8_state.state_dict()
    module = model.to_module()
    with pytest.raises(ValueError, match=r"load_state_dict: .*init_linear_state"):
        module.fp8_state.load_state_dict({"0": state["0"]["input"]})


def test_it_follows_later_settings_of_the_config_and_the_norms():
    plain, tokens = tiny_llama(), torch.randint(32, (2, 8))
    mask = torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
    module = fp8fn.transform(plain, {"*": "none", "lm_head": "rowwise"}).to_module()
    for each in (plain, module):
        each.config.is_causal, each.model.norm.variance_epsilon = False, 1.0
    ours, theirs = (each.model(tokens, attention_mask=mask)[0] for each in (module, plain))
    torch.testing.assert_close(ours, theirs)


def test_it_shows_its_recipes_and_is_not_transformed_again():
    module = fp8fn.transform(nn.Sequential(nn.Linear(4, 4)), "mxfp8").to_module()
    assert "recipe=mxfp8" in repr(module)
    with pytest.raises(ValueError, match="comes from to_module"):
        fp8fn.transform(module, "none")


def test_a_parallelized_model_is_refused():
    model = fp8fn.parallel.parallelize(tiny_llama(), fp8fn.parallel.make_mesh(dp=1))
    with pytest.raises(NotImplementedError, match="fully_shard"):
        model.to_module()
