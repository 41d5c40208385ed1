"""What the command's loop and the benchmark ask of the GPU."""

import torch

from fp8fn import costs
from fp8fn.cli.batches import Batch
from tests.dry_gpu.counters import counting
from tests.dry_gpu.workers import on_dry_gpu


@on_dry_gpu
def test_a_microbatch_reaches_the_gpu_without_a_wait():
    tokens = torch.arange(40).view(4, 10)
    with counting() as counts:
        share = Batch(tokens[:, :-1], tokens[:, 1:], tokens[:, 1:]).share(2, 1, "cuda")
    assert (counts["to_device"], counts["sync"], counts["launches"]) == (3, 0, 0)
    assert all(x.is_cuda and x.shape == (2, 9) and x.is_contiguous() for x in share)


@on_dry_gpu
def test_benchmark_gives_host_times_and_says_that_it_measured_no_other():
    lines = list(costs.benchmark("delayed", parts="casts"))
    assert lines[1].startswith("This device computes nothing")
    row = next(line for line in lines if "fp8fn delayed" in line)
    gpu, host, share, verdict = (cell.strip() for cell in row.split("|")[3:-1])
    assert (gpu, share, verdict) == ("", "", "0.85: not judged")
    assert float(host) > 0
