"""The module form's delayed scaling in other people's loops, against the pure training step."""

import copy
import io

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard

import fp8fn
from tests.ranks import mesh_of, on_ranks
from tests.support import assert_same, tiny_llama


def small():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
    return fp8fn.transform(module, "delayed")


def llama():
    torch.manual_seed(0)
    return fp8fn.transform(tiny_llama(), "delayed", skip=["lm_head"])


def inputs(*sizes):
    """Inputs so different in size that each leaves its own mark on the state."""
    return [size * torch.randn(4, 16, generator=torch.Generator().manual_seed(3)) for size in sizes]


def square(call, x):
    return call(x).square().mean()


def next_token(call, tokens):
    return call(input_ids=tokens, labels=tokens, use_cache=False).loss


def pure_training(model, steps, loss=square, lr=0.125):
    """The params and state after SGD on the sum of the losses of each step's microbatches."""
    params, state = model.init(history=4)

    def loss_fn(params, state, x):
        return loss(lambda *args, **kwargs: model.apply(params, state, *args, **kwargs), x)

    grad_fn = fp8fn.value_and_grad(loss_fn, argnums=(0, 1))
    for parts in steps:
        results = [grad_fn(params, state, x)[1] for x in parts]
        grads, observed = torch.utils._pytree.tree_map(lambda *each: sum(each), *results)
        params = {name: param - lr * grads[name] for name, param in params.items()}
        state = fp8fn.update_state(state, observed)
    return params, state


def start(model, **options):
    module = model.to_module(state=model.init_state(history=4))
    return module, torch.optim.SGD(module.parameters(), lr=0.125, **options)


def train(module, optimizer, steps, loss=square):
    for parts in steps:
        for x in parts:
            loss(module, x).backward()
        optimizer.step()
        optimizer.zero_grad()


def outcome(module):
    return dict(module.named_parameters()), module.fp8_state.state_dict()


STEPS = [inputs(8, 1), inputs(1, 0.1), inputs(0.5, 64)]


def test_state_advances_once_for_all_microbatches():
    module, optimizer = start(model := small())
    train(module, optimizer, STEPS)
    assert_same(outcome(module), pure_training(model, STEPS))


def test_evaluation_and_other_optimizers_do_not_count():
    module, optimizer = start(model := small())
    stranger = torch.optim.SGD([nn.Parameter(torch.ones(1))])

    def loss(module, x):
        with torch.inference_mode():
            module.eval()(1e6 * x)
        probe = (1e6 * x).requires_grad_()
        torch.autograd.grad(square(module, probe), probe)
        stranger.step()
        return square(module.train(), x)

    train(module, optimizer, STEPS, loss)
    assert_same(outcome(module), pure_training(model, STEPS))


def test_two_optimizers_of_one_module_make_one_step():
    module, _ = start(model := small())
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.125) for layer in module[::2]]
    for parts in STEPS:
        train(module, optimizers[0], [parts])
        train(module, optimizers[1], [[]])
    assert_same(outcome(module), pure_training(model, STEPS))


def test_gradients_without_observations_warn():
    module, optimizer = start(small())
    square(module, *inputs(1)).backward(inputs=list(module.parameters()))
    optimizer.step()
    with pytest.warns(UserWarning, match="not advancing: gradients came without"):
        optimizer.step()


@pytest.mark.parametrize("take", [lambda part: part, copy.deepcopy], ids=["kept", "copied"])
def test_a_part_without_its_module_warns(take):
    part = take(small().to_module()[0])
    square(part, *inputs(1)).backward()
    with pytest.warns(UserWarning, match="not advancing: its module is gone"):
        torch.optim.SGD(part.parameters()).step()


def test_a_state_that_was_loaded_but_not_restored_is_not_saved_again():
    module, optimizer = start(small())
    module.fp8_state.save_with(optimizer)
    saved, (module, unaware) = optimizer.state_dict(), start(small())
    unaware.load_state_dict(saved)
    train(module, unaware, [inputs(1)])
    assert "fp8_state" not in unaware.state_dict()["param_groups"][0]


def test_a_frozen_module_advances_with_the_optimizer_of_its_input():
    module, _ = start(model := small())
    prompt = nn.Parameter(torch.zeros(16))
    optimizer = torch.optim.SGD([prompt], lr=0.0)
    train(module.requires_grad_(False), optimizer, STEPS, lambda m, x: square(m, x + prompt))
    assert_same(module.fp8_state.state_dict(), pure_training(model, STEPS, lr=0.0)[1])


def test_discarded_gradients_take_their_observations_along():
    module, optimizer = start(model := small())
    for parts in STEPS:
        square(module, 1e6 * parts[0]).backward()
        optimizer.zero_grad()
        train(module, optimizer, [parts])
    assert_same(outcome(module), pure_training(model, STEPS))


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_grad_scaler_skips_leaves_the_state(fused):
    module, optimizer = start(model := small(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)  # 1 after the skipped step
    for index, parts in enumerate([inputs(1e6), *STEPS]):
        for x in parts:
            scaler.scale(square(module, x)).backward()
        if index == 0:
            module[2].bias.grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert_same(outcome(module), pure_training(model, STEPS))


def test_an_overflow_that_was_discarded_unseen_never_reaches_the_state():
    module, optimizer = start(small())
    train(module, optimizer, STEPS[:1])
    before = module.fp8_state.state_dict()
    (square(module, *inputs(1e6)) * torch.inf).backward()
    optimizer.zero_grad(set_to_none=False)
    train(module, optimizer, STEPS[1:2])
    assert_same(module.fp8_state.state_dict(), before)


def reloaded(tree):
    torch.save(tree, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("way", ["to_module", "load_state_dict", "save_with"])
def test_saved_state_resumes_bit_for_bit(way):
    module, optimizer = start(model := small())
    module.fp8_state.save_with(optimizer)
    train(module, optimizer, STEPS[:1])
    saved = reloaded([module.state_dict(), module.fp8_state.state_dict(), optimizer.state_dict()])

    module = model.to_module(saved[0], saved[1] if way == "to_module" else None)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.125)
    if way == "load_state_dict":
        module.fp8_state.load_state_dict(saved[1])
    if way == "save_with":
        module.fp8_state.save_with(optimizer)
        optimizer.load_state_dict(saved[2])
    train(module, optimizer, STEPS[1:])
    assert_same(outcome(module), pure_training(model, STEPS))


def test_an_optimizer_checkpoint_without_the_state_warns():
    module, optimizer = start(small())
    saved = optimizer.state_dict()
    module.fp8_state.save_with(optimizer)
    with pytest.warns(UserWarning, match="has no scale state"):
        optimizer.load_state_dict(saved)


@pytest.fixture
def fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_accelerate_accumulates_saves_and_resumes(tmp_path, fresh_accelerate):
    model = small()
    for steps in STEPS[:1], STEPS[1:]:
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        module, optimizer = accelerator.prepare(*start(model))
        accelerator.register_for_checkpointing(module.fp8_state)
        if any(tmp_path.iterdir()):
            accelerator.load_state(tmp_path)
        for x in (x for parts in steps for x in parts):
            with accelerator.accumulate(module):
                accelerator.backward(2 * square(module, x))
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
    assert_same(outcome(module), pure_training(model, STEPS))


TOKENS = torch.randint(64, (12, 8), generator=torch.Generator().manual_seed(1))


def trainer_for(module, folder, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        learning_rate=0.125,
        save_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(module, arguments, train_dataset=data, eval_dataset=data[:2])


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_gives_the_numbers_of_the_pure_step(reentrant, tmp_path, fresh_accelerate):
    module, _ = start(model := llama())
    seen = []
    module.register_forward_pre_hook(
        lambda m, _, kwargs: seen.append(kwargs["input_ids"]) if m.training else None,
        with_kwargs=True,
    )
    trainer_for(
        module,
        tmp_path,
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        eval_strategy="steps",
        eval_steps=1,
    ).train()
    steps = [seen[0:2], seen[2:4], seen[4:6]]
    expected = pure_training(model, steps, lambda call, tokens: next_token(call, tokens) / 2)
    assert_same(outcome(module), expected)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_trainer_resumes_bit_for_bit_under_bf16(lora, tmp_path, fresh_accelerate):
    outcomes = []
    for checkpoint in None, str(tmp_path / "checkpoint-1"):
        module, _ = start(llama())
        if lora:
            module = peft.get_peft_model(module, peft.LoraConfig(task_type="CAUSAL_LM"))
        trainer = trainer_for(module, tmp_path, bf16=True)
        module.fp8_state.save_with(trainer.create_optimizer())
        trainer.train(resume_from_checkpoint=checkpoint)
        outcomes.append(outcome(module))
    assert_same(*outcomes)
    assert all(layer["input"].bins.max() == 4 for layer in outcomes[0][1].values())


@pytest.mark.ranks
def test_ddp_ranks_share_the_state_of_all_their_batches():
    def run():
        module, optimizer = start(small())
        ddp = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        for parts in STEPS:
            x = parts[dist.get_rank()]
            with ddp.no_sync():
                square(ddp, x).backward()
            train(ddp, optimizer, [[x]])
        return outcome(module)

    for result in on_ranks(2, run):
        assert_same(result, pure_training(small(), STEPS))


@pytest.mark.ranks
def test_ranks_in_separate_groups_keep_separate_states():
    def run():
        model, steps = small(), [[parts[dist.get_rank()]] for parts in STEPS]
        group = mesh_of(dp=1, tp=2)["dp"].get_group()
        module = copy.deepcopy(model.to_module(state=model.init_state(history=4), group=group))
        train(module, torch.optim.SGD(module.parameters(), lr=0.125), steps)
        assert_same(outcome(module), pure_training(model, steps))

    on_ranks(2, run)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.ranks
def test_fsdp_on_each_block_gives_the_numbers_of_the_pure_step(checkpointing):
    steps = TOKENS[:8].view(2, 2, 2, 1, 8)  # step, microbatch, rank

    def run():
        module, _ = start(llama())
        if checkpointing:
            module.gradient_checkpointing_enable()
        for part in (*module.model.layers, module):
            fully_shard(part, mesh=mesh_of(dp=2))
        optimizer = torch.optim.SGD(module.parameters(), lr=2**-20, momentum=1e-9)
        for parts in steps[:, :, dist.get_rank()]:
            for index, tokens in enumerate(parts):
                module.set_requires_gradient_sync(index == 1 or checkpointing)
                next_token(module, tokens).backward()
            grads = {name: p.grad.full_tensor() for name, p in module.named_parameters()}
            train(module, optimizer, [[]])
        module.fp8_state.save_with(optimizer)
        saved = get_optimizer_state_dict(module, optimizer)
        module.fp8_state.load_state_dict(llama().init_state())
        set_optimizer_state_dict(module, optimizer, saved)
        return grads, module.fp8_state.state_dict()

    module, _ = start(model := llama())
    _, state = pure_training(model, steps.flatten(1, 2), next_token, 2**-21)
    train(
        module, torch.optim.SGD(module.parameters(), lr=2**-21), steps[:1].flatten(1, 2), next_token
    )
    for tokens in steps[1].flatten(0, 1):
        next_token(module, tokens).backward()
    for grads, found in on_ranks(2, run):
        assert_same(found, state)
        assert_same(grads, {name: p.grad / 2 for name, p in module.named_parameters()}, 1e-5)
