"""Launches that are planned once for their tensors' layouts. A call only allocates and launches.

A planner gets meta tensors in place of the inputs, makes meta tensors for the results, and says
which launches fill them. The first call of each launch goes through Triton's own launcher, which
compiles and specialises it. Later calls hand the compiled kernel its pointers.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from fp8fn.kernels.targets import Target, target_of
from fp8fn.kernels.triton import launch
from fp8fn.kernels.triton.launch import Launch


class Step(NamedTuple):
    """The arguments of `launch.run`. Tensors must be the inputs or the results, or their views."""

    launch: Launch
    reads: list[Tensor]
    writes: list[Tensor]
    flops: int = 0
    fp32_flops: int = 0


class Blueprint(NamedTuple):
    """What a planner returns. The first `zeroed` results start as zeros."""

    results: list[Tensor]
    steps: list[Step]
    zeroed: int = 0


Planner = Callable[[Any, list[Tensor], torch.device], Blueprint]


def run(planner: Planner, static: Hashable, inputs: Sequence[Any]) -> list[Tensor]:
    """The results of `planner(static, inputs, device)`, which is called once for each layout.

    Any input but the first may be None.
    """
    device = inputs[0].device
    # Triton specialises a kernel on its pointers' alignment.
    layouts = [
        x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)
        for x in inputs
    ]
    return _plan(planner, static, target_of(device), *layouts)(inputs)


@functools.lru_cache(maxsize=4096)
def _plan(planner: Planner, static: Hashable, target: Target, *layouts: Any) -> "_Program":
    inputs = [x and torch.empty_strided(x[0], x[1], dtype=x[2], device="meta") for x in layouts]
    device = layouts[0][3]
    return _Program(inputs, planner(static, inputs, device), device)


class _Program:
    def __init__(self, inputs: list[Tensor], blueprint: Blueprint, device: torch.device) -> None:
        self.device, self.steps = device, blueprint.steps
        tensors = [*inputs, *blueprint.results]
        self.indices = {x.untyped_storage(): i for i, x in enumerate(tensors) if x is not None}
        self.makers = [
            functools.partial(torch.zeros, x.shape, dtype=x.dtype, device=device)
            if index < blueprint.zeroed
            else functools.partial(
                torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=device
            )
            for index, x in enumerate(blueprint.results)
        ]
        self.launchers: list[tuple[Any, Callable[[list[int]], Any]]] | None = None

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = [make() for make in self.makers]
        tensors = [*inputs, *results]
        if self.launchers is None or launch.is_forced():
            self._launch_by_triton(tensors)
            return results
        pointers = [0 if x is None else x.data_ptr() for x in tensors]
        with torch.cuda.device(self.device.index):
            for start, arguments in self.launchers:
                start(*arguments(pointers))
        return results

    def _launch_by_triton(self, tensors: list[Tensor]) -> None:
        launchers = []
        for call, reads, writes, *flops in self.steps:
            planned: Any = (call.args, reads, writes)
            real: Any = optree.tree_map(lambda x: self._real(x, tensors), planned)
            args, reads, writes = real
            if settled := launch.run(call._replace(args=args), reads, writes, *flops):
                start, tile = settled
                launchers.append((start, self._filler((*call.args, tile.rows, tile.cols))))
        if len(launchers) == len(self.steps):
            self.launchers = launchers  # type: ignore[assignment]

    def _real(self, planned: Any, tensors: list[Tensor]) -> Any:
        """For a meta tensor, the same view of the call's own tensor."""
        if not isinstance(planned, Tensor):
            return planned
        base = tensors[self.indices[planned.untyped_storage()]].view(planned.dtype)
        start = base.storage_offset() + planned.storage_offset()
        return base.as_strided(planned.shape, planned.stride(), start)

    def _filler(self, planned: tuple[Any, ...]) -> Callable[[list[int]], Any] | None:
        """A function that puts addresses in place of the tensors in `planned`, if it has any."""
        places = [
            (i, self.indices[x.untyped_storage()], x.storage_offset() * x.itemsize)
            for i, x in enumerate(planned)
            if isinstance(x, Tensor)
        ]
        tuples = [(i, self._filler(x)) for i, x in enumerate(planned) if isinstance(x, tuple)]
        nested = [(i, fill) for i, fill in tuples if fill is not None]

        def filled(pointers: list[int]) -> tuple[Any, ...]:
            items = [*planned]
            for i, index, offset in places:
                items[i] = pointers[index] + offset
            for i, fill in nested:
                items[i] = fill(pointers)
            return tuple(items)

        return filled if places or nested else None
