"""The schedules of torch.distributed.pipelining, on stages that are functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import P2POp
from torch.distributed.device_mesh import DeviceMesh

from fp8fn.parallel._pipeline.stages import Stage


class Schedule:
    """1F1B, or interleaved 1F1B for several stages on each rank."""

    def __init__(self, stages: Sequence[Stage], mesh: DeviceMesh, microbatches: int) -> None:
        from torch.distributed import pipelining  # slow to import

        cls = type("Stage", (_Delegating, pipelining.PipelineStage), {})
        group, self._microbatches = mesh.get_group("pp"), microbatches
        device = torch.device(mesh.device_type)
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device())
        count, none = len(stages) * group.size(), torch.empty(0, device="meta")
        self._stages = [
            cls(nn.Identity(), x.index, count, device, none, none, group=group) for x in stages
        ]
        for theirs, own in zip(self._stages, stages, strict=True):
            theirs.own = own
        options: Any = {"loss_fn": lambda result, _: result, "scale_grads": False}
        self._schedule: Any = (
            pipelining.Schedule1F1B(self._stages[0], microbatches, **options)
            if len(stages) == 1
            else pipelining.ScheduleInterleaved1F1B(self._stages, microbatches, **options)
        )

    def run(self, relay: Any) -> None:
        target = torch.empty(self._microbatches, device="cpu")
        try:
            for stage in self._stages:
                stage.relay = relay
            with torch.enable_grad():
                self._schedule.step(target=target, return_outputs=False)
        finally:
            for stage in self._stages:
                stage.relay = None


class _Delegating:
    """The six things that a schedule asks of a stage, done by a `Relay`.

    torch's own stage wants a module that owns its parameters, fixes its shapes at the first step,
    and keeps buffers for all microbatches.
    """

    own: Stage
    relay: Any

    def get_fwd_recv_ops(self, number: int) -> list[P2POp]:
        return self.relay.receive(self.own, number)

    def forward_one_chunk(self, number: int, *_: Any, **__: Any) -> Tensor:
        self.relay.forward(self.own, number)
        return torch.empty(0, device="cpu")

    def get_fwd_send_ops(self, number: int) -> list[P2POp]:
        return self.relay.send(self.own, number)

    def get_bwd_recv_ops(self, number: int) -> list[P2POp]:
        return self.relay.receive_grads(self.own, number)

    def backward_one_chunk(self, number: int, *_: Any, **__: Any) -> None:
        self.relay.pull_back(self.own, number)

    def get_bwd_send_ops(self, number: int) -> list[P2POp]:
        return self.relay.send_grads(self.own, number)
