"""The passes of one call through this rank's stages, and what they send and receive."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed import P2POp

from fp8fn.parallel._pipeline import messages
from fp8fn.parallel._pipeline.link import BACKWARD, FORWARD, Link
from fp8fn.parallel._pipeline.messages import Entry, Form, Message, entries, placeholder
from fp8fn.parallel._pipeline.passes import Call, Passes
from fp8fn.parallel._pipeline.probe import Result
from fp8fn.parallel._pipeline.stages import Stage
from fp8fn.parallel._pipeline.standins import Visit


@dataclass
class _Flight:
    """A microbatch in a stage, from its arrival until its gradients have left.

    Attributes:
        anchors: for each received tensor that has a gradient, a leaf of zeros without memory.
    """

    received: list[Tensor] = field(default_factory=list)
    anchors: list[Tensor] = field(default_factory=list)
    sent: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)


class Relay(Passes):
    """A schedule calls these methods with a stage and the number of a microbatch.

    A message has what a block hands on, and the routers' sums. Its form goes ahead of a call's
    first one, which the receiver has to wait for anyway.
    """

    def __init__(self, model: Any, call: Call, *, differentiate: bool) -> None:
        super().__init__(model, call, differentiate=differentiate)
        self.link = Link(model._pp, model.mesh.get_group("pp"), call.weights.device)
        self._before, self._after = ((model._pp.rank + n) % model._pp.size for n in (-1, 1))
        self._arriving: dict[int, Form] = {}
        self._leaving: dict[int, Form] = {}
        self._params: dict[int, dict[str, Any]] = {}
        self._flights: dict[tuple[int, int], _Flight] = {}

    def run(self) -> None:
        if len(self.call.batches) > 1:
            self.model._schedule.run(self)
        else:
            for stage in self.model._parts:
                self.link.run(self.receive(stage, 0))
                self.forward(stage, 0)
                self.link.run(self.send(stage, 0))
        self.link.close()

    def receive(self, stage: Stage, number: int) -> list[P2POp]:
        if stage.index == 0:
            return []
        if stage.index not in self._arriving:
            self._arriving[stage.index] = (
                self.model._likely_form(stage, self.call, self.differentiate)
                if self.link.is_fake
                else self.link.receive_form(self._before)
            )
        buffers = self.link.buffers(entries(self._arriving[stage.index]))
        self._flights[stage.index, number] = _Flight(buffers)
        return self.link.receives(buffers, self._before, FORWARD)

    def forward(self, stage: Stage, number: int) -> None:
        flight = self._flights.setdefault((stage.index, number), _Flight())
        flow, visit = self.model._flow, Visit(self.model._flow, stage)
        sums = {}
        if stage.index > 0:
            form = self._arriving[stage.index]
            flight.anchors = [self._anchor(x) for x in entries(form) if x.requires_grad]
            copies = functools.partial(self._copies, form, flight.received, flight.anchors)
            sums, visit.received, flight.received = copies(1), functools.partial(copies, 0), []
        if stage.index not in self._params:
            self._params[stage.index] = self._with_stand_ins(stage)
        part, params = self.model._parts[stage], self._params[stage.index]
        sums = self.through(part, params, number, sums, visit)
        sent, visit.received, visit.sent = visit.sent, None, None  # the context may live on
        if not stage.is_last:
            assert sent is not None, "the model skipped a block that its trial called"
            unread = [(0, *path) for path in _unread(flow, stage.stop - 1)]
            form, flight.sent = messages.pack((sent, sums), unread)
            if self._leaving.setdefault(stage.index, form) != form:
                raise ValueError(
                    f"value_and_grad: what {flow.blocks[stage.stop - 1]!r} hands on differs in "
                    "shape from one microbatch to the next, so it cannot end a stage."
                )
        elif not self.differentiate:
            del self._flights[stage.index, number]

    def send(self, stage: Stage, number: int) -> list[P2POp]:
        if stage.is_last:
            return []
        if number == 0:
            self.link.send_form(self._leaving[stage.index], self._after)
        take = self._flights.__getitem__ if self.differentiate else self._flights.pop
        return self.link.sends(take((stage.index, number)).sent, self._after, FORWARD)

    def receive_grads(self, stage: Stage, number: int) -> list[P2POp]:
        if stage.is_last or not self.differentiate:
            return []
        wanted = [entry for entry in entries(self._leaving[stage.index]) if entry.requires_grad]
        grads = self._flights[stage.index, number].grads = self.link.buffers(wanted)
        return self.link.receives(grads, self._after, BACKWARD)

    def pull_back(self, stage: Stage, number: int) -> None:
        if not self.differentiate:
            return
        flight = self._flights[stage.index, number]
        if stage.is_last:
            self.from_loss(number)
        else:
            self.backward([x for x in flight.sent if x.requires_grad], flight.grads)
        flight.sent, flight.grads = [], []

    def send_grads(self, stage: Stage, number: int) -> list[P2POp]:
        if stage.index == 0 or not self.differentiate:
            return []
        anchors = self._flights.pop((stage.index, number)).anchors
        grads = [x.new_zeros(x.shape) if x.grad is None else x.grad for x in anchors]
        return self.link.sends(grads, self._before, BACKWARD)

    def _anchor(self, entry: Entry) -> Tensor:
        zero = torch.zeros((), dtype=entry.dtype, device=self.link.device)
        return zero.expand(entry.shape).requires_grad_()

    def _copies(self, form: Form, buffers: list[Tensor], anchors: list[Tensor], index: int) -> Any:
        """That part of a message, in new tensors whose gradients go to the anchors."""
        rest, parts = iter(anchors), form["tuple"]
        pairs = zip(buffers, entries(form), strict=True)
        terms = [(x, next(rest) if entry.requires_grad else None) for x, entry in pairs]
        start = len(entries({"tuple": parts[:index]}))
        with torch.enable_grad():
            own = terms[start : start + len(entries(parts[index]))]
            tensors = [x.clone() if anchor is None else x + anchor for x, anchor in own]
        return messages.unpack(Message(parts[index], tensors), self.link.device)

    def _with_stand_ins(self, stage: Stage) -> dict[str, Any]:
        """All parameters, as the stage's part of the model takes them."""
        params = {name: self.call.params[name] for name in stage.params}
        for name, shape in self.model._parts[stage]._shapes.items():
            if name not in params:
                dtype = messages.dtype_of(self.call.params[name])
                params[name] = placeholder(shape, dtype, self.link.device)
        return params


def _unread(flow: Any, block: int) -> list[messages.Path]:
    """The real-valued results of a block that nothing reads, such as attention weights."""
    paths: list[messages.Path] = []

    def note(path: messages.Path, entry: Entry) -> None:
        is_read = any(Result(block, path) in sources for sources in flow.reads[block + 1 :])
        paths.extend([path] * (entry.dtype.is_floating_point and not is_read))

    messages.build(flow.forms[block], note)
    return paths
