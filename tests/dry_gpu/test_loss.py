"""Launches, host syncs and memory of the loss at the size of Llama-3-8B's head."""

import pytest
import torch

import fp8fn
from tests.dry_gpu.counters import counting
from tests.dry_gpu.workers import on_dry_gpu

TOKENS, WIDTH, CLASSES = 8192, 4096, 128256


def measure(dtype, autocast=False, has_bias=False, compiled=False, **options):
    """The counts of forward and backward once their kernels are tuned, and their peak of memory."""
    shapes = [(TOKENS, WIDTH), (CLASSES, WIDTH), (CLASSES,)][: 2 + has_bias]
    leaves = [torch.empty(s, dtype=dtype, device="cuda", requires_grad=True) for s in shapes]
    labels = torch.zeros(TOKENS, dtype=torch.int64, device="cuda")

    def loss(x, weight, bias=None):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return fp8fn.linear_cross_entropy(x, weight, labels, bias, **options)

    total = torch.sum if options.get("reduction") == "none" else lambda loss: loss
    loss = torch.compile(loss, fullgraph=True, disable=not compiled)
    for _ in range(2):
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with counting() as counts:
            torch.autograd.grad(total(loss(*leaves)), leaves)
    assert counts["sync"] == counts["to_host"] == counts["to_device"] == counts["misaligned"] == 0
    return counts, torch.cuda.max_memory_allocated() - held


@pytest.mark.parametrize(
    ("sm", "dtype", "compiled"),
    [(90, torch.bfloat16, False), (80, torch.float32, False), (90, torch.float32, True)],
)
@on_dry_gpu
def test_high_precision_head_is_four_launches_a_chunk(sm, dtype, compiled):
    counts, peak = measure(dtype, autocast=dtype == torch.float32, compiled=compiled)
    assert counts["gemm"] == 12
    assert counts["launches"] <= 25, counts
    assert peak < 1.1 * CLASSES * WIDTH * (4 + dtype.itemsize)  # the gradient, and it scaled


@on_dry_gpu
def test_fp16_with_a_bias_runs():
    assert measure(torch.float16, has_bias=True)[0]["gemm"] == 24


@on_dry_gpu
def test_fp8_head_has_few_launches_besides_its_casts():
    counts, _ = measure(torch.bfloat16, recipe="tensorwise")
    assert counts["launches"] <= 8 * 15 + 5, counts


@on_dry_gpu
def test_each_tokens_capped_loss_takes_one_more_gemm_and_no_more_memory():
    counts, peak = measure(torch.bfloat16, reduction="none", softcap=30.0, logit_scale=0.5)
    assert counts["gemm"] == 16
    assert counts["launches"] <= 32, counts
    assert peak < 1.1 * CLASSES * WIDTH * 6
