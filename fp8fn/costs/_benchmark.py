"""Timing a training step, a block, experts, casts and linear layers on this machine."""

import dataclasses
import functools
import gc
import importlib.metadata
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8fn._layers.plan import describe_kernels
from fp8fn._recipe import Recipe, quantizes
from fp8fn.costs import _steps, _workloads
from fp8fn.costs._rivals import Rival, rivals
from fp8fn.costs._timing import ROUNDS, Run, host_seconds, measure
from fp8fn.costs._workloads import BLOCK_TARGET, CAST_TARGET, LINEAR_TARGETS, STEP_TARGET, Problem

# The most important first, since a deadline cuts from the end.
_PARTS = ("step", "block", "experts", "casts", "linears")
_RECIPES = ("rowwise", "tensorwise", "delayed", "blockwise")

_PACKAGES = ("torch", "triton", "transformers", "torchao", "transformer_engine")
_FP8_NOISE = 0.2  # rounding to e5m2 and e4m3 leaves about 0.06 in each matmul
_LATE = "not run: out of time"


def benchmark(
    recipes: Sequence[str] | None = None,
    *,
    compile: bool | None = None,
    minutes: float = 7,
    parts: Sequence[str] | None = None,
) -> Iterator[str]:
    """The lines of a Markdown report, as they are measured.

    A GPU runs the shapes of Llama-3-8B, and Qwen3-30B-A3B's experts, against bf16, compiled. A CPU
    runs small ones against fp32, and compiles only if asked. By default, the recipes are those that
    have a target on an H100, and the `parts` are "step", "block", "experts", "casts" and "linears",
    in that order. Nothing new is built or compiled after `minutes`. It needs transformers, and it
    resets `torch.compile`'s caches.
    """
    recipes, parts = _names(recipes or _RECIPES), _names(parts or _PARTS)
    if not all(quantizes(Recipe.named(name)) for name in recipes):
        raise ValueError("benchmark: the recipe 'none' is the baseline. Name recipes in FP8.")
    if not minutes > 0:
        raise ValueError(f"benchmark: minutes must be positive, not {minutes}.")
    if unknown := [part for part in parts if part not in _PARTS]:
        raise ValueError(f"benchmark: {unknown[0]!r} is not one of the parts {', '.join(_PARTS)}.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    compile = device.type == "cuda" if compile is None else compile
    return _Session(device, recipes, compile, time.monotonic() + 60 * minutes).report(parts)


def _names(given: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([given] if isinstance(given, str) else given))


class _Contender(NamedTuple):
    """With `same_weights`, its first two results must be near the baseline's."""

    name: str
    build: Callable[[], Run]
    target: float | None = None
    is_ours: bool = True
    same_weights: bool = True


@dataclasses.dataclass
class _Session:
    device: torch.device
    recipes: list[str]
    compile: bool
    deadline: float

    def report(self, parts: Sequence[str]) -> Iterator[str]:
        start = time.monotonic()
        sizes = _workloads.LLAMA_3_8B if self.on_gpu else _workloads.SMALL
        yield from self.introduction()
        for part in parts:
            if part == "step":
                yield from self.heading("Training", "Speed-up")
                yield from self.steps(sizes)
            elif part == "block":
                yield from self.heading("Layer", "Speed-up")
                targets = dict.fromkeys(LINEAR_TARGETS, BLOCK_TARGET)
                yield from self.layers(part, _workloads.block_problem(sizes, self.device), targets)
            elif part == "experts":
                yield from self.heading("Layer", "Speed-up")
                shape = _workloads.QWEN3_30B_EXPERTS if self.on_gpu else _workloads.SMALL_EXPERTS
                targets = dict.fromkeys(LINEAR_TARGETS, _workloads.EXPERTS_TARGET)
                yield from self.layers(
                    part, _workloads.experts_problem(shape, self.device), targets
                )
            elif part == "casts":
                yield from self.heading("Cast", "Share of a copy's bandwidth")
                for columns in (sizes.width, sizes.hidden):
                    yield from self.casts(sizes.tokens, columns)
            else:
                yield from self.heading("Layer", "Speed-up")
                for k, n in sizes.linears:
                    label = f"linear {sizes.tokens}x{k}x{n}"
                    problem = _workloads.linear_problem(sizes.tokens, k, n, self.device)
                    yield from self.layers(label, problem, LINEAR_TARGETS)
        yield f"\nThis took {time.monotonic() - start:.0f} s."

    def introduction(self) -> Iterator[str]:
        versions = [*filter(None, map(_version, _PACKAGES))]
        versions += [f"CUDA {torch.version.cuda}"] * self.on_gpu
        verb = "Measured" if self.computes else "Run"
        yield f"{verb} on {self.hardware}, with {', '.join(versions)}."
        if not self.computes:
            yield "This device computes nothing, so no result is checked and no GPU time measured."
        yield (
            f"Each time is the median of {ROUNDS} rounds, in which the contender and the baseline "
            f"take turns. Layers are {'compiled' if self.compile else 'eager'}, forward and "
            "backward."
        )
        if self.on_gpu:
            yield "Host time is what a call takes to queue its work on an idle GPU."
        for library in rivals(self.device):
            if not library.wraps:
                yield f"{library.name} runs its own fused modules, which are not compiled."
        if not self.has_targets:
            yield "The targets are for compiled code on an H100, so they are not judged here."
        yield ""
        yield from (f"- {name}: {describe_kernels(name, self.device)}" for name in self.recipes)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @functools.cached_property
    def computes(self) -> bool:
        """A stand-in for a GPU runs the host's code, and gives zeros."""
        return torch.ones(2, device=self.device).sum().item() == 2

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    @property
    def hardware(self) -> str:
        if self.on_gpu:
            return torch.cuda.get_device_name(self.device)
        return f"a CPU ({platform.machine()}, {torch.get_num_threads()} threads)"

    @property
    def has_targets(self) -> bool:
        return "H100" in self.hardware and self.compile

    def casts(self, rows: int, columns: int) -> Iterator[str]:
        """A cast's bandwidth counts only the bytes that it must move, so waste lowers it."""
        label = f"{rows}x{columns}"
        if self.is_late:
            yield self.absent(label, "all", _LATE)
            return
        x = torch.randn(rows, columns, device=self.device, dtype=_workloads.dtype_on(self.device))
        plain = functools.partial(torch.empty_like(x).copy_, x)
        runs = [_workloads.cast(x, name) for name in self.recipes]
        copy, *seconds = measure([plain, *runs], x.device)
        yield self.row(label, "copy", plain, copy, 1)
        for name, run, taken in zip(self.recipes, runs, seconds, strict=True):
            share = _workloads.least_cast_bytes(x, name) / taken / (2 * x.nbytes / copy)
            target = CAST_TARGET if name in LINEAR_TARGETS else None
            yield self.row(label, f"fp8fn {name}", run, taken, share, target)

    def steps(self, sizes: _workloads.Sizes) -> Iterator[str]:
        task = functools.cache(lambda: _steps.task(sizes, self.device))

        def build(recipe: str) -> Run:
            return _steps.in_fp8(task(), recipe, self.compile)

        targets = dict.fromkeys(LINEAR_TARGETS, STEP_TARGET)
        contenders = [
            _Contender(f"fp8fn {recipe}", functools.partial(build, recipe), targets.get(recipe))
            for recipe in self.recipes
        ]
        yield from self.contest("step", lambda: _steps.in_torch(task(), self.compile), contenders)

    def layers(self, label: str, problem: Problem, targets: dict[str, float]) -> Iterator[str]:
        ours = Rival("fp8fn", tuple(self.recipes), _workloads.in_fp8)
        others = [] if label == "experts" else rivals(self.device)  # they convert linear layers

        def build(library: Rival, recipe: str) -> Run:
            return _compiled(library.build(problem, recipe), self.compile and library.wraps)

        contenders = [
            _Contender(
                f"{library.name} {recipe}",
                functools.partial(build, library, recipe),
                targets.get(recipe) if library is ours else None,
                is_ours=library is ours,
                same_weights=library.wraps,
            )
            for library in (ours, *others)
            for recipe in self.recipes
            if recipe in library.recipes
        ]
        baseline = functools.partial(_compiled, problem.layer(problem.module), self.compile)
        yield from self.contest(label, baseline, contenders)

    def contest(
        self, label: str, build_baseline: Callable[[], Run], contenders: list[_Contender]
    ) -> Iterator[str]:
        """One contender at a time, so that its row comes at once and its memory is freed."""
        if self.is_late:
            yield self.absent(label, "all", _LATE)
            return
        torch.compiler.reset()  # or contenders would add up to the limit on recompilations
        baseline = build_baseline()
        expected = baseline()[:2]
        (seconds,) = measure([baseline], self.device)
        yield self.row(label, "bf16" if self.on_gpu else "fp32", baseline, seconds, 1)

        def timed(contender: _Contender) -> str:
            results = (run := contender.build())()[:2]
            if self.computes:
                _check(contender.name, results, expected if contender.same_weights else None)
            theirs, taken = measure([baseline, run], self.device)
            return self.row(label, contender.name, run, taken, theirs / taken, contender.target)

        for contender in contenders:
            try:
                line = (
                    self.absent(label, contender.name, _LATE) if self.is_late else timed(contender)
                )
            except Exception as error:  # another library's failure must not cost us the rest
                if contender.is_ours and not isinstance(error, torch.OutOfMemoryError):
                    raise
                why = f"failed: {type(error).__name__}: {error}".splitlines()[0]
                line = self.absent(label, contender.name, why[:120])
            yield line
            if self.on_gpu:
                gc.collect()

    def heading(self, kind: str, figure: str) -> list[str]:
        numbers = ["GPU ms", "Host ms", figure] if self.on_gpu else ["ms", figure]
        return [
            "",
            _line(kind, "Contender", *numbers, "Target"),
            f"|---|---|{'--:|' * len(numbers)}---|",
        ]

    def row(
        self,
        label: str,
        name: str,
        run: Run,
        seconds: float,
        figure: float,
        target: float | None = None,
    ) -> str:
        verdict = ""
        if target is not None:
            met = "met" if figure >= target else "not met"
            verdict = f"{target:.2f}: {met if self.has_targets else 'not judged'}"
        host = [f"{host_seconds(run, self.device) * 1e3:.3f}"] if self.on_gpu else []
        taken, ratio = (f"{seconds * 1e3:.3f}", f"{figure:.2f}") if self.computes else ("", "")
        return _line(label, name, taken, *host, ratio, verdict)

    def absent(self, label: str, name: str, why: str) -> str:
        return _line(label, name, *[""] * (2 + self.on_gpu), why)


def _line(*cells: str) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def _compiled(layer: _workloads.Layer, wanted: bool) -> Run:
    def forward(x: Tensor) -> Tensor:
        return layer.forward(x)

    if not wanted:
        return layer
    # Code of its own for each contender: Dynamo keeps its guards, and counts, by code object.
    forward.__code__ = forward.__code__.replace()
    return dataclasses.replace(layer, forward=torch.compile(forward, fullgraph=True, dynamic=False))


def _check(name: str, results: Sequence[Tensor], expected: Sequence[Tensor] | None) -> None:
    """A time counts only if a result and a gradient are right, or at least finite."""
    for ours, theirs in zip(results, expected or results, strict=True):
        error = ((ours - theirs).float().norm() / theirs.float().norm()).item()
        if not error < _FP8_NOISE:
            raise ArithmeticError(f"benchmark: {name} differs from the baseline by {error:.0%}.")


def _version(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None
