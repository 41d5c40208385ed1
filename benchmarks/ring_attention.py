"""Measure causal ring attention on two CPU ranks of one thread each: speed, memory and traffic.

The baseline is one such rank's `scaled_dot_product_attention` on the whole sequence.

    python benchmarks/ring_attention.py
"""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from recording import peak_bytes
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode

from fp8fn.parallel import launch, make_mesh, ring_attention, shard_sequence

RANKS = 2
HEADS, KV_HEADS, HEAD_DIM = 9, 3, 64  # those of SmolLM2-135M
SPEED_LENGTH = 4096
MEMORY_LENGTHS = [2048, 4096, 8192, 20480]

Row = tuple[str, str, str]


def operands(length: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """q, k, v and a cotangent, the same on every rank."""
    torch.manual_seed(0)
    counts = HEADS, KV_HEADS, KV_HEADS, HEADS
    return [torch.randn(1, heads, length, HEAD_DIM, dtype=dtype) for heads in counts]


def with_grads(attend: Callable[..., Tensor], tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
    """A function that runs forward and backward."""
    qkv = [x.detach().requires_grad_() for x in tensors[:3]]

    def run() -> list[Tensor]:
        out = attend(*qkv)
        return [out.detach(), *torch.autograd.grad(out, qkv, tensors[3])]

    return run


def ring(mesh: DeviceMesh, tensors: list[Tensor], **options: Any) -> Callable[[], list[Tensor]]:
    length = tensors[0].shape[2]
    shares = [shard_sequence(x, mesh, dim=2) for x in tensors]
    return with_grads(lambda *qkv: ring_attention(*qkv, mesh, length=length, **options), shares)


def speed(mesh: DeviceMesh, rounds: int, clock: Callable[[], float]) -> list[Row]:
    def seconds(run: Callable[[], object]) -> float:
        """The time of the slowest rank."""
        dist.barrier()
        start = clock()
        run()
        taken = torch.tensor(clock() - start)
        dist.all_reduce(taken, dist.ReduceOp.MAX)
        return float(taken)

    tensors = operands(SPEED_LENGTH)
    whole = with_grads(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True), tensors
    )
    rings = {"ring": ring(mesh, tensors), "ring with fp8=True": ring(mesh, tensors, fp8=True)}
    for ours, theirs in zip(rings["ring"](), whole(), strict=True):
        torch.testing.assert_close(ours, shard_sequence(theirs, mesh, dim=2), rtol=1e-4, atol=1e-4)
    runs = [whole if dist.get_rank() == 0 else lambda: None, *rings.values()]
    alone, *others = zip(*([seconds(run) for run in runs] for _ in range(rounds)), strict=True)
    rows = [(f"One rank, {SPEED_LENGTH:,} tokens", f"{1e3 * statistics.median(alone):.0f} ms", "")]
    for name, times, target in zip(rings, others, ("at least 1.7 times", ""), strict=True):
        ratio = statistics.median(a / b for a, b in zip(alone, times, strict=True))
        result = f"{1e3 * statistics.median(times):.0f} ms, {ratio:.2f} times as fast"
        rows.append((f"Two ranks, {name}", result, target))
    return rows


def memory(mesh: DeviceMesh, lengths: list[int]) -> list[Row]:
    rows = []
    for name in "causal", "four documents":
        for length in lengths:
            ids = shard_sequence(torch.arange(length)[None] * 4 // length, mesh, fill=-1)
            run = ring(mesh, operands(length), documents=None if name == "causal" else ids)
            peak = torch.tensor(peak_bytes(run))
            dist.all_reduce(peak, dist.ReduceOp.MAX)
            result = f"{peak / 2**20:.0f} MiB, {peak / ids.numel() / 2**10:.1f} KiB a token"
            rows.append((f"A rank's peak, {length:,} tokens, {name}", result, "linear"))
    return rows


class Sent(TorchDispatchMode):
    """Counts the bytes that this rank puts into collectives."""

    nbytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.name().startswith("_c10d_functional::all"):
            self.nbytes += args[0].nbytes
        return op(*args, **(kwargs or {}))


def traffic(mesh: DeviceMesh) -> list[Row]:
    qkv = [shard_sequence(x, mesh, dim=2) for x in operands(SPEED_LENGTH, torch.bfloat16)[:3]]
    with Sent() as wide:
        ring_attention(*qkv, mesh, length=SPEED_LENGTH)
    with Sent() as narrow:
        ring_attention(*qkv, mesh, length=SPEED_LENGTH, fp8=True)
    result = f"{narrow.nbytes:,} of {wide.nbytes:,}, {narrow.nbytes / wide.nbytes:.3f}"
    return [("Bytes of K and V, FP8 against bf16", result, "at most 0.53")]


def on_each_rank(args: argparse.Namespace) -> list[Row]:
    mesh, clock = make_mesh(cp=RANKS), time.process_time if args.cpu_time else time.perf_counter
    return speed(mesh, args.rounds, clock) + memory(mesh, args.lengths) + traffic(mesh)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--lengths", nargs="*", type=int, default=MEMORY_LENGTHS, help="for memory")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine; leaves out all waiting"
    )
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    rows = launch(on_each_rank, RANKS, args)[0]

    print(f"{platform.machine()}, torch {torch.__version__}, fp32, {HEADS} query and ", end="")
    print(f"{KV_HEADS} KV heads of {HEAD_DIM}, forward and backward, medians of ", end="")
    print(f"{args.rounds} rounds of {'CPU' if args.cpu_time else 'wall'} time\n")
    print("| Measure | Result | Target |\n|---|--:|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
