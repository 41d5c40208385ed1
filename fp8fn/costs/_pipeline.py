"""The cost of a step on the axis "pp", from traces of two microbatches on a few of its ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8fn.costs._gpus import GPU
from fp8fn.costs._trace import Cost, Trace, cost_of
from fp8fn.kernels.ops import after
from fp8fn.parallel._comm import wire
from fp8fn.parallel._pipeline.stages import Stage

_SUMS = ("flops", "fp8_flops", "traffic", "wire", "kernels")


class Pipeline(NamedTuple):
    ranks: int
    stages: Sequence[Stage]
    microbatches: int

    @property
    def loops(self) -> int:
        """The stages on each rank."""
        return len(self.stages) // self.ranks

    def telling_ranks(self, module: nn.Module) -> list[int]:
        """Those that may be the slowest or the fullest: the ends, and the largest between them."""

        def size(rank: int) -> int:
            names = set().union(*(stage.params for stage in self.stages[rank :: self.ranks]))
            return sum(module.get_parameter(name).numel() for name in names)

        return sorted({0, max(range(1, self.ranks - 1), key=size, default=0), self.ranks - 1})

    def in_flight(self, rank: int) -> float:
        """The most microbatches' worth of activations that torch's schedule leaves on a rank."""
        later = self.ranks - 1 - rank
        ahead = later if self.loops == 1 else 2 * later + (self.loops - 1) * self.ranks
        return min(ahead + 1, self.loops * self.microbatches) / self.loops


class TwoMicrobatches:
    """In place of a model's schedule: one after the other, with sends that a trace can see.

    Attributes:
        marks: tensors that are made before the second microbatch, after its forward, and after its
            backward. They depend on all that was sent, so a trace must return them.
        sent: the bytes that one microbatch sends.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages, self._token = stages, torch.empty(1, device="meta")
        self.marks: list[Tensor] = []
        self.sent = 0

    def run(self, relay: Any) -> None:
        axis = relay.link.axis

        def sends(tensors: Sequence[Tensor], to: int, _: int) -> list[Any]:
            for x in tensors:
                arrived = wire.start_send(x.detach(), axis, to, to, x.shape)()
                self._token, self.sent = after(self._token, arrived), self.sent + x.nbytes
            return []

        relay.link.sends = sends
        for number in range(2):
            self.marks, self.sent = [self._mark()], 0
            for stage in self._stages:
                relay.receive(stage, number)
                relay.forward(stage, number)
                relay.send(stage, number)
            self.marks.append(self._mark())
            for stage in reversed(self._stages):
                relay.receive_grads(stage, number)
                relay.pull_back(stage, number)
                relay.send_grads(stage, number)
            self.marks.append(self._mark())

    def _mark(self) -> Tensor:
        self._token = after(self._token, self._token)
        return self._token


def two_microbatches(model: Any, prepare: Callable[[Any], Any], *, chunked: bool) -> Any:
    """A function from parameters, state and a microbatch to what `value_and_grad` gives for two.

    It changes `model`. Unless it is `chunked`, the loss holds all the logits.
    """
    model.microbatches, model._schedule = 2, TwoMicrobatches(list(model._parts))
    model._needs_logits.update([] if chunked else [True])

    def gradients(params: Any, state: Any, tokens: Tensor) -> Any:
        tokens = torch.cat([tokens, tokens])
        value, (grads, observed) = model.value_and_grad(
            prepare(params), state, tokens, shift_labels=tokens, use_cache=False
        )
        return value, ({name: grads[name].to(x.dtype) for name, x in params.items()}, observed)

    return gradients


def cost_of_rank(
    graph: Trace, sent: int, pipeline: Pipeline, rank: int, gpu: GPU
) -> tuple[Cost, float]:
    """That of a whole step without the bubble, and the seconds for one microbatch.

    The last results of `graph` are the `marks`.
    """
    start, turn, end = (
        next(i for i, k in enumerate(graph.kernels) if any(w.buffer is mark for w in k.writes))
        for mark in graph.results[-3:]
    )
    both = cost_of(graph, gpu)
    one = cost_of(Trace(graph.kernels[start:end], graph.live[start:end], []), gpu)
    more = pipeline.microbatches - 2
    activations = graph.live[turn] - graph.live[start]
    peak = one.peak_memory + (pipeline.in_flight(rank) - 1) * activations
    if pipeline.loops > 1:  # that schedule waits for its sends only at the end of the step
        peak += (pipeline.microbatches - 1) * sent
    step = Cost(
        **{name: getattr(both, name) + more * getattr(one, name) for name in _SUMS},
        peak_memory=max(both.peak_memory, round(peak)),
        times={name: both.times[name] + more * one.times[name] for name in both.times},
    )
    return step, max(one.seconds, one.kernels * gpu.host_latency)


def cost_of_step(costs: Sequence[tuple[Cost, float]], pipeline: Pipeline) -> Cost:
    """The slowest rank's, with the largest peak of any, and the time that it waits for others."""
    slowest, seconds = max(costs, key=lambda pair: pair[1])
    bubble = (pipeline.ranks - 1) / pipeline.loops * seconds
    peak = max(cost.peak_memory for cost, _ in costs)
    return replace(slowest, peak_memory=peak, times=slowest.times | {"bubble": bubble})
