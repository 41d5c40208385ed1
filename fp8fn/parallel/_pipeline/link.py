"""Messages between the ranks of the axis "pp"."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._pipeline.messages import Entry, Form

FORMS, FORWARD, BACKWARD = 1, 2, 3  # tags, which NCCL ignores. It goes by order.


class Link:
    """One call's traffic. Forms go by gloo where the job has it, so that no GPU is waited for.

    Attributes:
        is_fake: whether there are no other ranks, as in a trace. Nothing is then sent or received.
    """

    def __init__(self, axis: Axis, group: dist.ProcessGroup, device: torch.device) -> None:
        self.axis, self._group, self.device = axis, group, device
        backend = str(dist.get_backend(group))
        self.is_fake = backend == "fake" or device.type == "meta"
        self._for_forms = torch.device("cpu") if "gloo" in backend else device
        self._pending: list[Any] = []

    def send_form(self, form: Form, to: int) -> None:
        if self.is_fake:
            return
        text = torch.frombuffer(bytearray(json.dumps(form).encode()), dtype=torch.uint8)
        for x in (torch.tensor([len(text)], device="cpu"), text):
            x = x.to(self._for_forms)
            self._pending.append(dist.isend(x, group=self._group, group_dst=to, tag=FORMS))

    def receive_form(self, source: int) -> Form:
        length = torch.empty(1, dtype=torch.int64, device=self._for_forms)
        dist.recv(length, group=self._group, group_src=source, tag=FORMS)
        text = torch.empty(int(length), dtype=torch.uint8, device=self._for_forms)
        dist.recv(text, group=self._group, group_src=source, tag=FORMS)
        return json.loads(bytes(text.tolist()))

    def buffers(self, entries: Sequence[Entry]) -> list[Tensor]:
        make = torch.zeros if self.is_fake else torch.empty
        return [make(entry.shape, dtype=entry.dtype, device=self.device) for entry in entries]

    def sends(self, tensors: Sequence[Tensor], to: int, tag: int) -> list[dist.P2POp]:
        return self._operations(dist.isend, [x.detach().contiguous() for x in tensors], to, tag)

    def receives(self, buffers: Sequence[Tensor], source: int, tag: int) -> list[dist.P2POp]:
        return self._operations(dist.irecv, buffers, source, tag)

    def _operations(self, op: Any, tensors: Sequence[Tensor], peer: int, tag: int) -> list[Any]:
        return [
            dist.P2POp(op, wire.sendable(x), group=self._group, tag=tag, group_peer=peer)
            for x in tensors
            if x.numel() and not self.is_fake
        ]

    def run(self, operations: list[dist.P2POp]) -> None:
        """Without a schedule. Not as a batch, whose first in NCCL would wait for all ranks."""
        for x in operations:
            peer = {"group_dst" if x.op is dist.isend else "group_src": x.group_peer}
            work: Any = x.op(x.tensor, group=self._group, tag=x.tag, **peer)
            work.wait()

    def close(self) -> None:
        while self._pending:
            self._pending.pop().wait()
