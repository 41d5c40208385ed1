"""What stands for a Triton launch on meta tensors, so that a `TorchDispatchMode` can see it."""

import torch
from torch import Tensor


@torch.library.custom_op("fp8fn::traced_launch", mutates_args=())
def traced_launch(
    name: str, reads: list[Tensor], writes: list[Tensor], flops: int, fp32_flops: int = 0
) -> None:
    """Does nothing. Lists what the kernel reads and writes in full, and its matmul FLOPs.

    `fp32_flops` are those that the tensor cores wait for. A delayed state counts as warm.
    """


traced_launch.register_fake(lambda name, reads, writes, flops, fp32_flops=0: None)
