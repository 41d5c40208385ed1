"""Timing calls on a CPU or a GPU."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Run = Callable[[], Any]

WARM_UP, ROUNDS, HOST_ROUNDS = 3, 15, 5


def measure(runs: list[Run], device: torch.device) -> list[float]:
    """The median seconds of each. They take turns, so that a card's heat slows all alike."""
    clock = _gpu_clock(device) if device.type == "cuda" else _cpu_clock
    readings: list[list[Callable[[], float]]] = [[] for _ in runs]
    for turn in range(WARM_UP + ROUNDS):
        for offset in range(len(runs)):
            index = (turn + offset) % len(runs)
            readings[index].append(clock(runs[index]))
    return [statistics.median(read() for read in each[WARM_UP:]) for each in readings]


def host_seconds(run: Run, device: torch.device) -> float:
    """The median time that a call takes to queue its work. The GPU is idle when it starts."""
    readings = []
    for _ in range(HOST_ROUNDS):
        torch.cuda.synchronize(device)
        readings.append(_cpu_clock(run)())
    return statistics.median(readings)


def _cpu_clock(run: Run) -> Callable[[], float]:
    start = time.perf_counter()
    run()
    seconds = time.perf_counter() - start
    return lambda: seconds


def _gpu_clock(device: torch.device) -> Callable[[Run], Callable[[], float]]:
    """Events on the stream, which are read only once all rounds are queued."""
    # Zeroing this empties the cache, and takes long enough for the launches to get ahead.
    scratch = torch.empty(2**31, dtype=torch.uint8, device=device)

    def clock(run: Run) -> Callable[[], float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        scratch.zero_()
        start.record()
        run()
        end.record()

        def read() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1e3

        return read

    return clock
