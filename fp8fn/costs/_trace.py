"""What a function would cost on a GPU, from a run on meta tensors."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._internals import torch_pytree
from fp8fn.costs._fusion import fuse, total
from fp8fn.costs._gpus import GPU, resolve_gpu, target_for
from fp8fn.costs._operations import Buffer, Kind, Operation
from fp8fn.costs._recorder import Recorder, flash_attention
from fp8fn.kernels import targets


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A prediction for one GPU.

    Attributes:
        flops: those of matmuls, convolutions and attention. `fp8_flops` of them are in FP8.
            Experts count their own tokens, and no padding.
        traffic: the bytes that kernels read from memory and write to it.
        peak_memory: the most bytes that are held at once, with the arguments.
        wire: the bytes that are sent to other ranks.
        kernels: how many are launched.
        times: the seconds for "matmuls", "attention", "other kernels" and "waiting" for the wire.
            Those of an `Estimate` also have "host", for as long as the GPU waits for launches,
            and in a pipeline "bubble", for as long as it waits for the other stages.
    """

    flops: int
    fp8_flops: int
    traffic: int
    peak_memory: int
    wire: int
    kernels: int
    times: dict[str, float]

    @property
    def seconds(self) -> float:
        return sum(self.times.values())


def trace(f: Callable[..., Any], *args: Any, gpu: str | GPU = "h100") -> Cost:
    """The predicted cost of `torch.compile(f)(*args)` on `gpu`. No GPU is needed.

    `f` runs once, on meta tensors in place of those in the pytrees `args`, so it has no values.
    Only work that reaches its result or changes an argument counts. Autocast does not act on meta
    tensors: pass the dtypes that you mean.

    >>> a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    >>> cost = trace(lambda a: (a @ a).relu() + 1, a)
    >>> cost.flops == 2 * 4096**3, cost.traffic // a.nbytes, cost.kernels
    (True, 4, 2)
    """
    gpu = resolve_gpu(gpu)
    return cost_of(record(f, args, gpu), gpu)


class Trace(NamedTuple):
    """The kernels of a call, the bytes live during each, and its results' buffers in order."""

    kernels: list[Operation]
    live: list[int]
    results: list[Buffer]


def cost_of(graph: Trace, gpu: GPU) -> Cost:
    launched = [kernel for kernel in graph.kernels if kernel.kind is not Kind.WAIT]
    return Cost(
        flops=sum(kernel.flops for kernel in launched),
        fp8_flops=sum(kernel.flops for kernel in launched if kernel.arithmetic.endswith("fp8")),
        traffic=round(sum(map(_traffic, launched))),
        peak_memory=max(graph.live),
        wire=round(sum(kernel.sent for kernel in launched)),
        kernels=len(launched),
        times=_times(graph.kernels, gpu),
    )


def record(f: Callable[..., Any], args: Any, gpu: GPU) -> Trace:
    args = torch_pytree.tree_map_only(Tensor, _on_meta, args)
    recorder = Recorder()

    def buffers(tree: Any) -> list[Buffer]:
        leaves = torch_pytree.tree_leaves(tree)
        return [recorder.access(x).buffer for x in leaves if isinstance(x, Tensor) and x.is_meta]

    inputs = set(buffers(args))
    with targets.assume(target_for(gpu)), flash_attention(), recorder:
        result = f(*args)
    results = buffers(result)
    kernels = fuse(recorder.operations, set(results))
    if recorder.operations and not kernels:
        raise ValueError(
            "trace: nothing that the function computes reaches its result. Return the tensors "
            "that matter, such as the gradients."
        )
    inputs |= {read.buffer for kernel in kernels for read in kernel.reads if read.buffer.is_input}
    return Trace(kernels, _live_bytes(kernels, inputs, set(results)), results)


def _on_meta(x: Tensor) -> Tensor:
    if x.is_meta:
        return x
    like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return like.requires_grad_(x.requires_grad)


def _traffic(kernel: Operation) -> float:
    return total(kernel.reads) + total(kernel.writes)


def _live_bytes(kernels: list[Operation], inputs: set[Buffer], results: set[Buffer]) -> list[int]:
    """A buffer is live from the first kernel that touches it to the last."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, kernel in enumerate(kernels):
        for buffer, _, _ in (*kernel.reads, *kernel.writes):
            first.setdefault(buffer, index)
            last[buffer] = index
    changes = [sum(buffer.nbytes for buffer in inputs)] + [0] * len(kernels)
    for buffer in first.keys() - inputs:
        changes[first[buffer]] += buffer.nbytes
        if buffer not in results:
            changes[last[buffer] + 1] -= buffer.nbytes
    return list(itertools.accumulate(changes))


def _times(kernels: Iterable[Operation], gpu: GPU) -> dict[str, float]:
    """A kernel takes the longer of its arithmetic and its traffic. Collectives run beside them."""
    rates = {
        "fp32": gpu.fp32_flops * gpu.matmul_efficiency,
        "bf16": gpu.bf16_flops * gpu.matmul_efficiency,
        "fp8": gpu.fp8_flops * gpu.fp8_efficiency,
        "fine_fp8": gpu.fp8_flops * gpu.fine_fp8_efficiency,
        "attention": gpu.bf16_flops * gpu.attention_efficiency,
    }
    times = dict.fromkeys(("matmuls", "attention", "other kernels", "waiting"), 0.0)
    free: dict[tuple[int, ...], float] = defaultdict(float)  # when each group's last transfer ends
    arrival: dict[Buffer, float] = {}
    for kernel in kernels:
        now = sum(times.values())
        if kernel.kind is Kind.COLLECTIVE:
            group = tuple(kernel.ranks)
            free[group] = max(now, free[group]) + _transfer(kernel, gpu)
            arrival[kernel.writes[0].buffer] = free[group]
        elif kernel.kind is Kind.WAIT:
            times["waiting"] += max(arrival.get(kernel.reads[0].buffer, 0) - now, 0)
        else:
            key = "other kernels"
            seconds = _traffic(kernel) / (gpu.bandwidth * gpu.memory_efficiency)
            if kernel.flops:
                rescaling = kernel.fp32_flops / gpu.fp32_flops
                flops = kernel.flops + kernel.padding_flops
                seconds = max(seconds, flops / rates[kernel.arithmetic] + rescaling)
                key = "attention" if kernel.arithmetic == "attention" else "matmuls"
            times[key] += seconds + gpu.kernel_latency
    return times


def _transfer(collective: Operation, gpu: GPU) -> float:
    """Rings over several nodes share out their bytes among the cards that they have in each.

    An all-to-all needs the network only for the ranks of other nodes.
    """
    nodes = Counter(rank // gpu.node for rank in collective.ranks)
    rate = gpu.link
    if len(nodes) > 1:
        nearby, ranks = min(nodes.values()), len(collective.ranks)
        rings = 1 if collective.name == "all_to_all_single" else nearby
        abroad = (ranks - nearby) / (ranks - 1) if collective.to_all else 1
        rate = min(rate, gpu.network * rings / abroad)
    return collective.sent / (rate * gpu.link_efficiency) + gpu.collective_latency
