"""What the command's loop and the benchmark ask of the GPU."""

import torch

from fp8fn import costs, optim, parallel
from fp8fn.cli import balancing, step
from fp8fn.cli.batches import Batch
from tests.dry_gpu.counters import counting
from tests.dry_gpu.workers import on_dry_gpu
from tests.experts import tiny_moe


@on_dry_gpu
def test_a_microbatch_reaches_the_gpu_without_a_wait():
    tokens = torch.arange(40).view(4, 10)
    with counting() as counts:
        share = Batch(tokens[:, :-1], tokens[:, 1:], tokens[:, 1:]).share(2, 1, "cuda")
    assert (counts["to_device"], counts["sync"], counts["launches"]) == (3, 0, 0)
    assert all(x.is_cuda and x.shape == (2, 9) and x.is_contiguous() for x in share)


@on_dry_gpu
def test_a_step_balances_experts_and_measures_their_load_without_a_wait():
    tokens, optimizer = torch.arange(34).view(2, 17), optim.adamw(0.01)
    module = tiny_moe(num_hidden_layers=1)  # for DeepSeek's attention, transformers itself waits
    module.model.layers[0].mlp.gate.register_buffer("e_score_correction_bias", torch.zeros(4))
    model = parallel.parallelize(module, parallel.make_mesh(dp=1), "none")
    (params, state), biases = model.init(), balancing.biases_in(model, model.buffers)
    run, batch = step.Step(model, optimizer, 2), Batch(tokens[:, :-1], tokens[:, 1:])
    now, _ = run(step.Training(params, state, optimizer.init(params), biases=biases), batch)
    with counting() as counts:
        now, figures = run(now, batch)
    assert (len(now.biases), len(figures), counts["sync"], counts["to_host"]) == (1, 5, 0, 0)


@on_dry_gpu
def test_benchmark_gives_host_times_and_says_that_it_measured_no_other():
    lines = list(costs.benchmark("delayed", parts="casts"))
    assert lines[1].startswith("This device computes nothing")
    row = next(line for line in lines if "fp8fn delayed" in line)
    gpu, host, share, verdict = (cell.strip() for cell in row.split("|")[3:-1])
    assert (gpu, share, verdict) == ("", "", "0.85: not judged")
    assert float(host) > 0
