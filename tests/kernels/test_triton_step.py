"""The Triton kernels of the loss and the optimizer, through the public functions."""

import math

import optree
import pytest
import torch
import torch.nn.functional as F

from fp8fn import linear_cross_entropy, optim, value_and_grad
from fp8fn.kernels import adamw, targets
from fp8fn.kernels.check_step import check_step_kernels
from tests.kernels.support import RUNS_FP8_KERNELS
from tests.losses import plain_loss, pulled_back
from tests.optim.support import DTYPES, awkward, on, reference_update
from tests.support import assert_same, error

pytestmark = RUNS_FP8_KERNELS


@pytest.fixture(autouse=True)
def launched(device, monkeypatch):
    """The names of the kernels that ran. Without a GPU, the target is one that has no FP8."""
    launch, names = pytest.importorskip("fp8fn.kernels.triton.launch"), []
    run = launch.run
    monkeypatch.setattr(launch, "run", lambda it, *a: names.append(it.name) or run(it, *a))
    with targets.assume(targets.target_of(device) if device.type == "cuda" else targets.nvidia(80)):
        yield names


def loss_and_grads(x, weight, bias, labels, **options):
    def loss(x, weight, bias):
        return linear_cross_entropy(x, weight, labels, bias, **options)

    return value_and_grad(loss, (0, 1, 2))(x, weight, bias)


def head(device, dtype=torch.float32, classes=1100):
    tensors = [torch.randn(shape).to(device, dtype) for shape in [(6, 8), (classes, 8), (classes,)]]
    return *tensors, torch.tensor([0, 3, classes - 1, 3, 7, 1], device=device)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3), (torch.float16, 1e-3)]
)
def test_loss_is_that_of_the_cpu_route(dtype, tolerance, device, launched):
    args = head(device, dtype)
    args[2][20:1090] = -math.inf
    ours = loss_and_grads(*args, ignore_index=3, chunk=4)
    assert launched == ["softmax_gradient"] * 2
    with targets.assume(targets.CPU):
        expected = loss_and_grads(*on("cpu", args), ignore_index=3, chunk=4)
    assert_same(ours, expected, tolerance)


@pytest.mark.parametrize(("logit_scale", "softcap"), [(-0.3, None), (3, 2), (1.0, 1e4)])
def test_each_tokens_capped_loss_is_torchs(logit_scale, softcap, device, launched):
    *args, labels = head(device)
    labels[2] = -100
    options = {"reduction": "none", "logit_scale": logit_scale, "softcap": softcap}
    ours = pulled_back(
        lambda x, w, b: linear_cross_entropy(x, w, labels, b, chunk=6, **options), *args
    )
    assert launched == ["softmax_gradient"] * 2
    expected = pulled_back(lambda *a: plain_loss(F.linear(*a), labels, **options), *args)
    assert_same(ours, expected, 1e-5)


def test_loss_without_gradients_and_in_fp64(device, launched):
    x, weight, bias, labels = head(device)
    expected = F.cross_entropy(F.linear(x.double(), weight.double(), bias.double()), labels)
    exact = linear_cross_entropy(x.double(), weight.double(), labels, bias.double())
    assert error(exact, expected) < 1e-14
    assert not launched
    strided = labels.repeat_interleave(2)[::2]
    assert error(linear_cross_entropy(x, weight, strided, bias), expected) < 1e-6


@pytest.mark.parametrize("label", [50, -1, 2**32])
def test_label_out_of_range_gives_no_number(label, device):
    *args, labels = head(device, classes=50)
    labels[1] = label
    loss, grads = loss_and_grads(*args, labels)
    assert not any(x.isfinite().all() for x in (loss, *grads))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_logit_that_is_not_finite_reaches_the_loss(value, device):
    x, weight, bias, labels = head(device, classes=50)
    bias[20] = value
    assert not loss_and_grads(x, weight, bias, labels)[0].isfinite()


def test_ignored_labels_give_zeros(device):
    *args, labels = head(device, classes=50)
    loss, grads = loss_and_grads(*args, torch.full_like(labels, -100))
    assert not any(x.any() for x in (loss, *grads))


@pytest.mark.parametrize("options", [{}, {"betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.3}])
def test_adamw_matches_torch_after_clipping(options, device, launched):
    params = [torch.randn(5, 3, device=device), torch.randn((), device=device)]
    theirs = [param.clone() for param in params]
    reference, optimizer = torch.optim.AdamW(theirs, 0.01, **options), optim.adamw(0.01, **options)
    opt_state = optimizer.init(params)
    for _ in range(8):
        grads = [torch.randn_like(param) for param in params]
        factor = optim.clip_factor(optim.global_norm(grads), 1.0)
        params, opt_state = optimizer.update(params, grads, opt_state, grad_factor=factor)
        for param, grad in zip(theirs, grads, strict=True):
            param.grad = grad
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        reference.step()
    assert launched.count("adamw") == 16
    assert_same(params, theirs, 1e-6)
    assert_same(opt_state["square"], [reference.state[p]["exp_avg_sq"] for p in theirs], 1e-6)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
def test_adamw_takes_any_layout(dtype, tolerance, donate, device, launched):
    optimizer = optim.adamw(lambda step: 0.1 / (step + 1), decay=lambda p: p.ndim > 1)
    params, grads = awkward(dtype, device)
    opt_state = reference_update(optimizer, params, grads, optimizer.init(params))[1]
    options = {"grad_factor": torch.tensor(0.5), "skip": torch.tensor(False, device=device)}
    expected = reference_update(optimizer, params, grads, opt_state, **options)
    ours = optimizer.update(params, grads, opt_state, **options, donate=donate)
    assert_same(ours, expected, tolerance)
    assert launched.count("adamw") == sum(param.numel() > 0 for param in params)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_compact_adamw_gives_the_references_codes_in_any_layout(dtype, donate, device, launched):
    optimizer, (params, grads) = optim.adamw(0.1, compact=True), awkward(dtype, device)
    opt_state = reference_update(optimizer, params, grads, optimizer.init(params))[1]
    opt_state["step"] += 2**33  # where the rounding's noise overflows 32 bits
    expected = reference_update(optimizer, params, grads, opt_state, grad_factor=0.5)
    ours = optimizer.update(params, grads, opt_state, grad_factor=0.5, donate=donate)
    assert_same(ours, expected, 1e-3)
    assert launched.count("adamw") == sum(param.numel() > 0 for param in params)
    assert optimizer.update(ours[0], [g * math.nan for g in grads], ours[1])[0][0].isnan().all()


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("donate", [False, True])
def test_skipped_adamw_changes_nothing(donate, compact, device):
    optimizer, (params, grads) = optim.adamw(0.1, compact=compact), awkward(torch.bfloat16, device)
    old = reference_update(optimizer, params, grads, optimizer.init(params))
    before, nan = optree.tree_map(torch.clone, old), torch.tensor(math.nan, device=device)
    options = {"grad_factor": nan, "skip": nan.isnan(), "donate": donate}
    assert_same(optimizer.update(old[0], [g + nan for g in grads], old[1], **options), before)


def test_norm_takes_any_layout_in_few_launches(device, launched):
    grads = [*awkward(torch.float32, device)[1], *awkward(torch.float16, device)[1]]
    grads += list(torch.randn(20, 16, device=device))
    expected = torch.cat([grad.double().flatten() for grad in grads]).norm()
    assert error(optim.global_norm(grads), expected) < 1e-6
    assert 0 < len(launched) <= 6
    assert optim.global_norm([torch.full((4,), 6e4, dtype=torch.float16, device=device)]) == 120000
    assert optim.global_norm([grads[0], grads[0] * math.nan]).isnan()


@pytest.mark.parametrize("as_tensor", [False, True])
def test_microbatches_take_a_launch_each(as_tensor, device, launched):
    parts = [torch.randn(7, 5, device=device).bfloat16() for _ in range(4)]
    parts[1], parts[2] = parts[1] * math.nan, parts[2].mT.contiguous().mT
    weights = torch.tensor([3, 0, 1, 2], device=device) if as_tensor else [3, 0, 1, 2]
    expected = (3 * parts[0].float() + parts[2] + 2 * parts[3].float()) / 6
    assert_same(optim.accumulate(lambda x: x, parts, weights=weights), expected.bfloat16())
    assert launched == ["weighted_sum"] * 4


def test_checks_pass_and_catch_an_update_that_ignores_its_factor(device, monkeypatch):
    assert [ok for *_, ok in check_step_kernels(device)] == [True] * 6
    update = adamw.update
    monkeypatch.setattr(adamw, "update", lambda xs, s: update(xs, s._replace(grad_factor=None)))
    assert [name for name, *_, ok in check_step_kernels(device) if not ok] == ["AdamW"]
