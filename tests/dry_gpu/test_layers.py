"""Launches, host syncs and alignment of single layers, through the real CUDA host code."""

import torch

from tests.dry_gpu.counters import counting
from tests.dry_gpu.workers import on_dry_gpu


@on_dry_gpu
def test_the_counters_see_launches_and_syncs():
    x = torch.empty(64, 64, device="cuda", dtype=torch.bfloat16)
    with counting() as counts:
        (x @ x).neg()[0, 0].item()
    assert (counts["gemm"], counts["torch"], counts["sync"]) == (1, 1, 1)
