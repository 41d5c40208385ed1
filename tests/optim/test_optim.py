import math
import pickle

import optree
import pytest
import torch

import fp8fn
from fp8fn import optim
from tests.support import assert_same, peak_bytes


def tree(dtype=torch.float32):
    return {
        "w": torch.randn(5, 3, dtype=dtype),
        "rest": [torch.randn(3, dtype=dtype), torch.randn((), dtype=dtype)],
    }


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("options", [{}, {"betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.3}])
def test_adamw_matches_torch(dtype, tolerance, options):
    params = tree(dtype)
    theirs = optree.tree_map(torch.clone, params)
    reference = torch.optim.AdamW(optree.tree_leaves(theirs), lr=0.01, **options)
    optimizer = optim.adamw(0.01, **options)
    opt_state = optimizer.init(params)
    for _ in range(30):
        grads = tree(dtype)
        optree.tree_map(lambda param, grad: setattr(param, "grad", grad), theirs, grads)
        reference.step()
        params, opt_state = optimizer.update(params, dict(reversed(grads.items())), opt_state)
    assert_same(params, theirs, tolerance)


def test_update_changes_neither_its_arguments_nor_the_states_form():
    optimizer, params = optim.adamw(0.1), tree(torch.float16)
    args = params, optree.tree_map(lambda p: p * 1e-5, params), optimizer.init(params)
    before = optree.tree_map(torch.clone, args)
    new_params, new_state = optimizer.update(*args)
    assert_same(args, before)
    assert_same(optree.tree_map(torch.zeros_like, new_state), before[2])
    assert new_params["w"].dtype == torch.float16
    assert new_params["w"].isfinite().all()  # fp16 moments would divide by zero


def test_schedule_and_choice_of_decayed_parameters():
    optimizer = optim.adamw(lambda step: 0.1 * step, weight_decay=1.0, decay=lambda p: p.ndim > 1)
    params = [torch.ones(1, 1), torch.ones(1)]
    opt_state = optimizer.init(params)
    for _ in range(3):
        params, opt_state = optimizer.update(params, [p * 0 for p in params], opt_state)
    assert [p.item() for p in params] == pytest.approx([0.9 * 0.8, 1])


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_matches_torch(max_norm):
    grads = tree()
    params = optree.tree_map(torch.zeros_like, grads)
    optree.tree_map(lambda param, grad: setattr(param, "grad", grad.clone()), params, grads)
    norm = torch.nn.utils.clip_grad_norm_(optree.tree_leaves(params), max_norm)
    expected = optree.tree_map(lambda param: param.grad, params), norm
    assert_same(optim.clip_by_global_norm(grads, max_norm), expected, 1e-6)


def test_norm_of_zeros_large_halves_and_overflow():
    assert_same(
        optim.clip_by_global_norm([torch.zeros(2)], 1.0), ([torch.zeros(2)], torch.zeros(()))
    )
    assert optim.global_norm([torch.full((4,), 60000.0, dtype=torch.float16)]) == 120000
    assert not optim.global_norm([torch.ones(2), torch.tensor(math.nan)]).isfinite()


def test_weighted_microbatches_give_the_whole_batchs_gradient():
    weight, x = torch.randn(4), torch.randn(7, 4)
    f = fp8fn.value_and_grad(lambda weight, x: (x @ weight).square().mean())
    for weights in ([5, 0, 2], torch.tensor([5, 0, 2])):
        result = optim.accumulate(lambda x: f(weight, x), x.split([5, 0, 2]), weights=weights)
        assert_same(result, f(weight, x), 1e-6)


def test_accumulation_does_not_round_in_bf16_or_keep_microbatches():
    one = torch.ones(4096, dtype=torch.bfloat16)
    assert_same(optim.accumulate(lambda _: one, range(1000)), one)
    few, many = (
        peak_bytes(lambda n=n: optim.accumulate(lambda _: one + 1, range(n))) for n in (3, 20)
    )
    assert many == few


def test_where_skips_a_step_without_a_trace():
    old = tree(), fp8fn.init_linear_state()
    new = optree.tree_map(lambda leaf: leaf + math.nan, old)
    assert_same(optim.where(torch.tensor(False), new, old), old)
    assert_same(optim.where(torch.tensor(True), new, old), new)


def test_misuse_is_named():
    optimizer, params = optim.adamw(), {"w": torch.ones(2, 2)}
    with pytest.raises(ValueError, match=r"lacks params\['w'\] and adds grads\['v'\]"):
        optimizer.update(params, {"v": torch.ones(2, 2)}, optimizer.init(params))
    with pytest.raises(ValueError, match=r"grads\['w'\] is of shape \[2\]"):
        optimizer.update(params, {"w": torch.ones(2)}, optimizer.init(params))
    with pytest.raises(TypeError, match="holds scale state"):
        optim.clip_by_global_norm((params, fp8fn.init_linear_state()), 1.0)
    with pytest.raises(ValueError, match="lr must be"):
        optim.adamw(-1.0)
    with pytest.raises(ValueError, match="one weight for each"):
        optim.accumulate(torch.sin, torch.ones(2), weights=[1])


def test_update_with_swapped_arguments_shows_the_call():
    optimizer, params = optim.adamw(), tree()
    with pytest.raises(TypeError, match=r"update\(params, grads, opt_state\)"):
        optimizer.update(params, optimizer.init(params), params)


@pytest.mark.parametrize("compiled", [False, True])
def test_donated_update_reuses_memory_and_a_skipped_one_changes_nothing(compiled):
    optimizer, params, grads = optim.adamw(0.1), {"w": torch.randn(3)}, {"w": torch.randn(3)}
    update = torch.compile(optimizer.update, backend="aot_eager", disable=not compiled)
    opt_state, memory = optimizer.init(params), params["w"].data_ptr()
    expected = optimizer.update(params, grads, opt_state)
    for skip, gradient in [(False, grads), (True, {"w": torch.full((3,), torch.nan)})]:
        params, opt_state = update(
            params, gradient, opt_state, skip=torch.tensor(skip), donate=True
        )
        assert_same((params, opt_state), expected, 1e-6)
        assert params["w"].data_ptr() == memory


def test_quantized_leaf_is_refused_by_name():
    optimizer, plain = optim.adamw(), {"w": torch.ones(2, 2)}
    stored, opt_state = {"w": fp8fn.quantize(plain["w"])}, optimizer.init(plain)
    for call in (
        lambda: optimizer.init(stored),
        lambda: optimizer.update(stored, plain, opt_state),
        lambda: optimizer.update(plain, stored, opt_state),
        lambda: optim.global_norm(stored),
        lambda: optim.clip_by_global_norm(stored, 1.0),
        lambda: optim.accumulate(lambda _: stored, range(1)),
        lambda: optim.accumulate(lambda _: stored, range(2)),
    ):
        with pytest.raises(TypeError, match="holds a Quantized"):
            call()


def test_where_chooses_a_quantized_leaf_whole():
    new, old = (fp8fn.quantize(torch.randn(2, 3), block=(1, -1)) for _ in range(2))
    assert_same(optim.where(torch.tensor(False), new, old), old)


def test_pickled_optimizer_takes_the_same_step():
    optimizer, params, grads = optim.adamw(torch.cos, weight_decay=0.5), tree(), tree()
    copy = pickle.loads(pickle.dumps(optimizer))
    expected = optimizer.update(params, grads, optimizer.init(params))
    assert_same(copy.update(params, grads, copy.init(params)), expected)
