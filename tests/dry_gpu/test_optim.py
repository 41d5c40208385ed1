"""Launches, host syncs and memory of the eager optimizer, through the real CUDA host code."""

import pytest
import torch

from fp8fn import optim
from tests.dry_gpu.counters import counting
from tests.dry_gpu.workers import on_dry_gpu
from tests.optim.support import awkward


def tensors(dtype=torch.float32):
    shapes = [(4096, 4096), (4096,), (2**31 + 16,)] + [(64, 64)] * 29
    return [torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes]


def assert_launches(counts, most):
    assert counts["launches"] <= most, counts
    assert counts["sync"] == counts["to_host"] == counts["to_device"] == 0, counts


@pytest.mark.parametrize(
    ("sm", "dtype", "donate", "compact"),
    [
        (90, torch.float32, True, False),
        (80, torch.bfloat16, False, False),
        (90, torch.bfloat16, True, True),
    ],
)
@on_dry_gpu
def test_update_is_one_launch_a_tensor(sm, dtype, donate, compact):
    params, grads = tensors(dtype), tensors(dtype)
    optimizer = optim.adamw(lambda step: 1e-3 * step, decay=lambda p: p.ndim > 1, compact=compact)
    opt_state, factor = optimizer.init(params), torch.ones((), device="cuda")
    options = {"grad_factor": factor, "skip": factor.isnan(), "donate": donate}
    versions, held = [p._version for p in params], torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with counting() as counts:
        optimizer.update(params, grads, opt_state, **options)
    assert counts["triton"] == len(params) + 1
    assert_launches(counts, len(params) + 2)
    assert [p._version > old for p, old in zip(params, versions, strict=True)] == [donate] * 32
    assert (torch.cuda.max_memory_allocated() - held < 2**20) == donate


@on_dry_gpu
def test_update_copies_no_strided_tensor_and_takes_scalars_from_the_host():
    params, grads = awkward(torch.float16, "cuda")
    optimizer = optim.adamw(torch.tensor(1e-3))
    opt_state = optimizer.init(params)
    for _ in range(2):  # the second time, kernels start without Triton's look-up
        with counting() as counts:
            optimizer.update(params, grads, opt_state, grad_factor=0.5, donate=True)
        assert_launches(counts, len(params))  # one is empty


@on_dry_gpu
def test_muon_with_a_schedule_never_waits():
    params, grads = (
        [torch.empty(n, device="cuda") for n in [(64, 256), (4, 64, 32)]] for _ in range(2)
    )
    optimizer, skip = optim.muon(optim.warmup_cosine(0.1, 2, 9)), grads[0].sum().isnan()
    opt_state = optimizer.init(params)
    with counting() as counts:
        optimizer.update(params, grads, opt_state, skip=skip, donate=True)
    assert counts["gemm"] == 2 * 15
    assert_launches(counts, 120)


@on_dry_gpu
def test_norm_is_few_launches_and_clipping_one_a_tensor():
    grads = tensors(torch.bfloat16)[3:]
    with counting() as counts:
        norm = optim.global_norm(grads)
    assert_launches(counts, 4)
    with counting() as counts:
        optim.clip_by_global_norm(grads, 1.0, norm=norm)
    assert_launches(counts, len(grads) + 3)


@pytest.mark.parametrize("microbatches", [1, 3])
@on_dry_gpu
def test_each_of_several_microbatches_is_one_launch_a_tensor(microbatches):
    grads = tensors(torch.bfloat16)
    with counting() as counts:
        optim.accumulate(lambda _: grads, range(microbatches), weights=[5] * microbatches)
    assert_launches(counts, microbatches * len(grads) if microbatches > 1 else 0)
