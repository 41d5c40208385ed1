"""Timing casts, linear layers and a block on this machine."""

import dataclasses
import functools
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._layers.plan import describe_kernels
from fp8fn._recipe import Recipe, quantizes
from fp8fn.costs import _workloads
from fp8fn.costs._rivals import Rival, rivals
from fp8fn.costs._workloads import BLOCK_TARGET, CAST_TARGET, LINEAR_TARGETS, Problem

Run = Callable[[], Any]

_WARM_UP, _ROUNDS = 3, 15
_PACKAGES = ("torch", "triton", "transformers", "torchao", "transformer_engine")
_FP8_NOISE = 0.2  # rounding to e5m2 and e4m3 leaves about 0.06 in each matmul
_LATE = "not run: out of time"


def benchmark(
    recipes: Sequence[str] | None = None, *, compile: bool | None = None, minutes: float = 7
) -> Iterator[str]:
    """The lines of a Markdown report, as they are measured.

    A GPU runs the shapes of Llama-3-8B against bf16, compiled. A CPU runs small ones against fp32,
    and compiles only if asked. By default, the recipes are those that have a target on an H100.
    Nothing new is built or compiled after `minutes`. It needs transformers, and it resets
    `torch.compile`'s caches.
    """
    recipes = list(
        dict.fromkeys([recipes] if isinstance(recipes, str) else recipes or LINEAR_TARGETS)
    )
    if not all(quantizes(Recipe.named(name)) for name in recipes):
        raise ValueError("benchmark: the recipe 'none' is the baseline. Name recipes in FP8.")
    if not minutes > 0:
        raise ValueError(f"benchmark: minutes must be positive, not {minutes}.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    compile = device.type == "cuda" if compile is None else compile
    return _Session(device, recipes, compile, time.monotonic() + 60 * minutes).report()


@dataclasses.dataclass
class _Session:
    device: torch.device
    recipes: list[str]
    compile: bool
    deadline: float

    def report(self) -> Iterator[str]:
        on_gpu, start = self.device.type == "cuda", time.monotonic()
        sizes = _workloads.LLAMA_3_8B if on_gpu else _workloads.SMALL
        versions = [
            *filter(None, map(_version, _PACKAGES)),
            *[f"CUDA {torch.version.cuda}"] * on_gpu,
        ]
        yield f"Measured on {self.hardware}, with {', '.join(versions)}."
        yield (
            f"Each time is the median of {_ROUNDS} rounds, in which the contenders take turns. "
            f"Layers are {'compiled' if self.compile else 'eager'}, forward and backward."
        )
        for library in rivals(self.device):
            if not library.wraps:
                yield f"{library.name} runs its own fused modules, which are not compiled."
        if not self.has_targets:
            yield "The targets are for compiled code on an H100, so they are not judged here."
        yield ""
        yield from (f"- {name}: {describe_kernels(name, self.device)}" for name in self.recipes)

        yield from _heading("Cast", "Share of a copy's bandwidth")
        for columns in (sizes.width, sizes.hidden):
            yield from self.casts(sizes.tokens, columns)
        yield from _heading("Layer", "Speed-up")
        problem = _workloads.block_problem(sizes, self.device)  # first, in case time runs out
        yield from self.layers("block", problem, dict.fromkeys(LINEAR_TARGETS, BLOCK_TARGET))
        for k, n in sizes.linears:
            problem = _workloads.linear_problem(sizes.tokens, k, n, self.device)
            yield from self.layers(f"linear {sizes.tokens}x{k}x{n}", problem, LINEAR_TARGETS)
        yield f"\nThis took {time.monotonic() - start:.0f} s."

    @property
    def hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"a CPU ({platform.machine()}, {torch.get_num_threads()} threads)"

    @property
    def has_targets(self) -> bool:
        return "H100" in self.hardware and self.compile

    def casts(self, rows: int, columns: int) -> Iterator[str]:
        """A cast's bandwidth counts only the bytes that it must move, so waste lowers it."""
        x = torch.randn(rows, columns, device=self.device, dtype=_workloads.dtype_on(self.device))
        runs = [_workloads.cast(x, name) for name in self.recipes]
        copy, *seconds = measure([functools.partial(torch.empty_like(x).copy_, x), *runs], x.device)
        yield self.row(f"{rows}x{columns}", "copy", copy, 1)
        for name, taken in zip(self.recipes, seconds, strict=True):
            share = _workloads.least_cast_bytes(x, name) / taken / (2 * x.nbytes / copy)
            yield self.row(
                f"{rows}x{columns}",
                f"fp8fn {name}",
                taken,
                share,
                CAST_TARGET if name in LINEAR_TARGETS else None,
            )

    def layers(self, label: str, problem: Problem, targets: dict[str, float]) -> Iterator[str]:
        torch.compiler.reset()  # or contenders would add up to the limit on recompilations
        ours = Rival("fp8fn", tuple(self.recipes), _workloads.in_fp8)
        baseline = "fp32" if problem.x.is_cpu else "bf16"
        if time.monotonic() > self.deadline:
            yield f"| {label} | all | | | {_LATE} |"
            return
        runs = {baseline: _compiled(problem.layer(problem.module), self.compile)}
        expected, absent = runs[baseline]()[:2], {}
        for library in (ours, *rivals(self.device)):
            for recipe in (recipe for recipe in self.recipes if recipe in library.recipes):
                name = f"{library.name} {recipe}"
                if time.monotonic() > self.deadline:
                    absent[name] = _LATE
                    continue
                try:
                    run = _compiled(library.build(problem, recipe), self.compile and library.wraps)
                    _check(name, run()[:2], expected if library.wraps else None)
                    runs[name] = run
                except Exception as error:  # another library's failure must not cost us the rest
                    if library is ours:
                        raise
                    absent[name] = f"failed: {type(error).__name__}: {error}".splitlines()[0]
        seconds = dict(zip(runs, measure(list(runs.values()), self.device), strict=True))
        for name, taken in seconds.items():
            target = targets.get(name.removeprefix(f"{ours.name} "))
            yield self.row(label, name, taken, seconds[baseline] / taken, target)
        yield from (f"| {label} | {name} | | | {why[:120]} |" for name, why in absent.items())

    def row(
        self, label: str, name: str, seconds: float, figure: float, target: float | None = None
    ) -> str:
        verdict = ""
        if target is not None:
            met = "met" if figure >= target else "not met"
            verdict = f"{target:.2f}: {met if self.has_targets else 'not judged'}"
        return f"| {label} | {name} | {seconds * 1e3:.3f} | {figure:.2f} | {verdict} |"


def _heading(kind: str, figure: str) -> list[str]:
    return ["", f"| {kind} | Contender | ms | {figure} | Target |", "|---|---|--:|--:|---|"]


def _compiled(layer: _workloads.Layer, wanted: bool) -> Run:
    def forward(x: Tensor) -> Tensor:
        return layer.forward(x)

    if not wanted:
        return layer
    # Code of its own for each contender: Dynamo keeps its guards, and counts, by code object.
    forward.__code__ = forward.__code__.replace()
    return dataclasses.replace(layer, forward=torch.compile(forward, fullgraph=True, dynamic=False))


def _check(name: str, results: Sequence[Tensor], expected: Sequence[Tensor] | None) -> None:
    """A time counts only if the result and the input's gradient are right, or at least finite."""
    for ours, theirs in zip(results, expected or results, strict=True):
        error = ((ours - theirs).float().norm() / theirs.float().norm()).item()
        if not error < _FP8_NOISE:
            raise ArithmeticError(f"benchmark: {name} differs from the baseline by {error:.0%}.")


def measure(runs: list[Run], device: torch.device) -> list[float]:
    """The median seconds of each. They take turns, so that a card's heat slows all alike."""
    clock = _gpu_clock(device) if device.type == "cuda" else _cpu_clock
    readings: list[list[Callable[[], float]]] = [[] for _ in runs]
    for turn in range(_WARM_UP + _ROUNDS):
        for offset in range(len(runs)):
            index = (turn + offset) % len(runs)
            readings[index].append(clock(runs[index]))
    return [statistics.median(read() for read in each[_WARM_UP:]) for each in readings]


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


def _version(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None
