"""Launches and host syncs of experts, through the real CUDA host code."""

import functools
from unittest import mock

import pytest
import torch

import fp8fn
from benchmarks import experts_host
from benchmarks.recording import join_fake_job
from fp8fn.parallel import dispatch
from tests.dry_gpu.counters import counting
from tests.dry_gpu.workers import on_dry_gpu
from tests.grouped.support import mlp_and_grads, mlp_problem, state_for

launch = pytest.importorskip("fp8fn.kernels.triton.launch")


@pytest.mark.parametrize(
    ("sm", "recipe", "gemms"),
    [(90, "rowwise", 0), (90, "none", 0), (90, "delayed", 6), (100, "mxfp8", 0)],
)
@on_dry_gpu
def test_launches_do_not_depend_on_the_experts_and_nothing_waits(sm, recipe, gemms):
    found = []
    for count in (16, 48):
        state = {name: state_for(recipe, count, device="cuda") for name in ("gate_up", "down")}
        problem = mlp_problem(256, 128, 128, count, device="cuda", dtype=torch.bfloat16)
        mlp = functools.partial(fp8fn.expert_mlp, recipe=recipe, state=state)
        with mock.patch.object(launch, "TUNED_FROM", 2**62):
            with mock.patch.object(launch, "run", wraps=launch.run) as run:
                mlp_and_grads(mlp, *problem)
            with counting() as counts:
                mlp_and_grads(mlp, *problem)
        found.append(counts)
    assert found[0] == found[1]
    assert (counts["sync"], counts["misaligned"]) == (0, 0)
    assert sum(call.args[0].name == "grouped_gemm" for call in run.call_args_list) == gemms


@pytest.mark.parametrize("ep", [1, 8])
@on_dry_gpu
def test_a_block_of_qwen3_waits_for_the_device_only_to_exchange_counts(ep):
    with mock.patch.object(launch, "TUNED_FROM", 2**62):
        assert experts_host.measure("rowwise", ep)["sync"] == (ep > 1)


@on_dry_gpu
def test_a_compiled_dispatch_reads_all_its_counts_in_one_wait():
    join_fake_job(4)
    try:
        axis = torch.distributed.init_device_mesh("cuda", (4,), mesh_dim_names=("ep",))
        x, experts = torch.ones(8, 16, device="cuda"), torch.zeros(8, 2, device="cuda").long()

        @torch.compile(backend="aot_eager", fullgraph=True)
        def send(x, experts):
            return dispatch(x, experts, axis, num_experts=4, recipe="none")[0]

        send(x, experts)
        with counting() as counts:
            send(x, experts)
    finally:
        torch.distributed.destroy_process_group()
    assert counts["sync"] == 1
