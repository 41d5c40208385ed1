"""What the benchmarks measure besides time."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode


class Collectives(TorchDispatchMode):
    """While active, notes in `sizes` the bytes that this rank puts into each collective."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[tuple[str, str], list[int]] = defaultdict(list)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        namespace, _, name = op.name().partition("::")
        if namespace == "_c10d_functional" and name != "wait_tensor":
            self.sizes[name, str(args[0].dtype).removeprefix("torch.")].append(args[0].nbytes)
        return op(*args, **(kwargs or {}))

    def of(self, prefix: str) -> list[int]:
        return [
            n for (name, _), sizes in self.sizes.items() if name.startswith(prefix) for n in sizes
        ]


def peak_bytes(f: Callable[[], Any]) -> int:
    """The most that the CPU allocator held at once during `f()`. It sees inside compiled code."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        f()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def join_fake_job(ranks: int, rank: int = 0) -> None:
    """Be one of `ranks` ranks whose collectives allocate their results and send nothing.

    `peak_bytes` needs that: it misses what gloo frees on threads of its own.
    """
    torch.distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
