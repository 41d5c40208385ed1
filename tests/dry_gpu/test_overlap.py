"""Overlap on the GPU route, as the first of four ranks."""

import re

import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code

import fp8fn
from fp8fn.parallel import P, column_linear, make_mesh, shard_map
from tests.dry_gpu.counters import counting
from tests.dry_gpu.workers import on_dry_gpu


@on_dry_gpu
def test_compiled_rings_keep_their_order_and_the_buffers_that_they_send():
    dist.init_process_group("cuda:nccl", store=dist.HashStore(), rank=0, world_size=4)
    try:
        mesh, options = make_mesh(tp=4), {"sequence_parallel": True, "overlap": True}
        shapes = [(2, 64, 256), (128, 256)]
        x, weight = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)

        def body(x, weight):
            return column_linear(x, weight, mesh, size=254, **options).sum()[None]

        mapped = shard_map(body, mesh, (P(None, "tp"), P("tp")), P("tp"))
        step = fp8fn.value_and_grad(lambda x, weight: mapped(x, weight).sum())
        compiled = torch.compile(step, fullgraph=True)
        _, (code,) = run_and_get_code(compiled, x, weight)
        for f in (step, compiled):
            with counting() as counts:
                f(x, weight)
            assert (counts["gemm"], counts["sync"], counts["misaligned"]) == (8, 0, 0)
    finally:
        dist.destroy_process_group()

    calls = re.findall(r"= torch\.ops\.\w+\.(all_to_all_single|wait_after|matmul)\.\w+(.*)", code)
    assert "".join(name[0] for name, _ in calls) == "amw" * 3 + "m" + "ma" * 3 + "m" + "www"
    # Inductor would give other values the memory of one that no wait names.
    buffers = [(name, re.findall(r"buf\d+", arguments)) for name, arguments in calls]
    sent = {names[0] for name, names in buffers if name == "all_to_all_single"}
    assert sent == {names[1] for name, names in buffers if name == "wait_after"}
