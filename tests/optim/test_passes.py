"""The single passes of eager code on a CPU, and the plain operations that stand in elsewhere."""

import math
from unittest import mock

import optree
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fp8fn import costs, optim
from fp8fn.kernels import eager
from tests.optim.support import DTYPES, awkward, reference_update
from tests.support import assert_same, peak_bytes


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(eager, "_TILE", 500)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
def test_update_takes_any_layout_and_leaves_the_gradients(dtype, tolerance, donate):
    optimizer = optim.adamw(torch.tensor(0.1), decay=lambda p: p.ndim > 1)
    params, grads = awkward(dtype)
    opt_state = reference_update(optimizer, params, grads, optimizer.init(params))[1]
    clipped, before = [grad.float() * 0.3 for grad in grads], [grad.clone() for grad in grads]
    expected = reference_update(optimizer, params, clipped, opt_state)
    ours = optimizer.update(params, grads, opt_state, grad_factor=torch.tensor(0.3), donate=donate)
    assert_same(ours, expected, tolerance)
    assert_same(grads, before)


@pytest.mark.parametrize("donate", [False, True])
def test_skipped_update_changes_nothing(donate):
    optimizer, (params, grads) = optim.adamw(0.1), awkward(torch.bfloat16)
    old = optimizer.update(params, grads, optimizer.init(params))
    before, nan = optree.tree_map(torch.clone, old), torch.tensor(math.nan)
    options = {"grad_factor": nan, "skip": nan.isnan(), "donate": donate}
    assert_same(optimizer.update(old[0], [g + nan for g in grads], old[1], **options), before)


def test_autograd_notices_that_a_saved_parameter_was_donated():
    optimizer, param = optim.adamw(), torch.randn(3, requires_grad=True)
    loss = param.square().sum()
    optimizer.update(param, torch.ones(3), optimizer.init(param), donate=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def step(params, grads, opt_state, lr=0.1, **options):
    grads = optim.accumulate(lambda n: optree.tree_map(lambda g: g * n, grads), (1, 2, 6))
    norm = optim.global_norm(grads)
    options |= {"grad_factor": optim.clip_factor(norm, 1.0), "skip": ~norm.isfinite()}
    return optim.adamw(lr).update(params, grads, opt_state, **options)


@pytest.mark.slow
def test_step_is_the_same_compiled_traced_and_batched():
    params, grads = ({"w": torch.randn(2, 40), "b": torch.randn(2)} for _ in range(2))
    args = params, grads, optim.adamw().init(params)
    expected = step(*args)
    assert_same(torch.compile(step, fullgraph=True, backend="aot_eager")(*args), expected, 1e-6)
    other = optree.tree_map(lambda x: x + 1, args)
    assert_same(make_fx(lambda *args: step(*args))(*other)(*args), expected, 1e-6)
    both = optree.tree_map(lambda *xs: torch.stack(xs), args, other)
    assert_same(optree.tree_map(lambda x: x[0], torch.vmap(step)(*both)), expected, 1e-6)


def test_learning_rate_and_norm_have_gradients():
    lr, grad = torch.tensor(0.1, requires_grad=True), torch.tensor([3.0, -4.0], requires_grad=True)
    optimizer, params = optim.adamw(lr, weight_decay=0), torch.ones(2)
    (
        optimizer.update(params, grad, optimizer.init(params))[0][0] + optim.global_norm(grad)
    ).backward()
    assert_same((lr.grad, grad.grad), (torch.tensor(-1.0), torch.tensor([0.6, -0.8])), 1e-6)


def test_trace_counts_one_read_for_the_norm_and_one_pass_for_the_update():
    def update(param, grad, opt_state):
        factor = optim.clip_factor(optim.global_norm(grad), 1.0)
        return optim.adamw().update(param, grad, opt_state, grad_factor=factor, donate=True)

    param, grad = (torch.empty(2**24, device="meta") for _ in range(2))
    cost = costs.trace(update, param, grad, optim.adamw().init(param))
    assert cost.traffic / param.numel() == pytest.approx(4 + 28, rel=1e-3)


@pytest.mark.usefixtures("small_tiles")
def test_donated_update_and_norm_make_no_copy():
    optimizer, (param, grad) = optim.adamw(), torch.randn(2, 2**16).bfloat16()
    opt_state = optimizer.init(param)

    def update():
        factor = optim.clip_factor(optim.global_norm(grad), 1.0)
        optimizer.update(param, grad, opt_state, grad_factor=factor, donate=True)

    with mock.patch.object(torch, "get_num_threads", return_value=2):
        assert peak_bytes(update) < param.nbytes / 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_clipping_rounds_16_bit_gradients_once(dtype):
    grads = awkward(dtype)[1]
    clipped, norm = optim.clip_by_global_norm(grads, 1.0)
    assert_same(clipped, [(grad.float() * (1.0 / norm)).to(dtype) for grad in grads])


@pytest.mark.usefixtures("small_tiles")
def test_one_microbatch_is_free_and_results_are_never_written_to():
    parts = list(torch.randn(4, 3000))
    before = [part.clone() for part in parts]
    assert optim.accumulate(lambda x: x, parts[:1], weights=[7]) is parts[0]
    assert not optim.accumulate(lambda x: x * math.nan, parts[:1], weights=[0]).any()
    assert_same(optim.accumulate(lambda x: x, parts), torch.stack(parts).mean(0), 1e-6)
    assert_same(parts, before)


def test_misuse_is_named():
    optimizer, param = optim.adamw(), torch.ones(2)
    with pytest.raises(ValueError, match="grad_factor must be a scalar"):
        optimizer.update(param, param, optimizer.init(param), grad_factor=param)
    with pytest.raises(ValueError, match="clip_factor: max_norm must be positive"):
        optim.clip_factor(param[0], 0)


@pytest.mark.parametrize("weights", [None, [1, 1]])
def test_a_function_may_reuse_the_memory_of_its_result(weights):
    assert optim.accumulate(torch.empty(()).fill_, [1.0, 3.0], weights=weights) == 2
