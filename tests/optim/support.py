"""Inputs and a reference for the optimizer's tests, on a CPU and in Triton."""

from unittest import mock

import optree
import torch

from fp8fn.kernels import adamw, compact

DTYPES = [(torch.float32, 1e-6), (torch.bfloat16, 2e-3), (torch.float16, 3e-4)]

# Each of Muon's 15 matmuls rounds to bf16, so another order of sums moves it by this much.
ROUNDING = 0.03


def on(device, tree):
    return optree.tree_map(lambda x: x.to(device), tree)


def awkward(dtype, device="cpu"):
    """Parameters and gradients that are ragged, transposed, expanded, strided, scalar and empty."""

    def new(*shape):
        return torch.randn(shape).to(device, dtype)

    pairs = [
        (new(50, 47), new(50, 47)),
        (new(5, 3), new(3, 5).mT),
        (new(3, 5).mT, new(3, 5).mT),
        (new(4, 1, 3, 2).transpose(0, 2), new(1, 4, 1).expand(3, 1, 4, 2)),
        (new(9)[1::2], new().expand(4)),
        (new(), new()),
        (new(0, 3), new(0, 3)),
    ]
    return [param for param, _ in pairs], [grad for _, grad in pairs]


def reference_update(optimizer, *args, **options):
    with mock.patch.object(adamw, "update", adamw.reference):
        return optimizer.update(*args, **options)


def decoded(param, opt_state):
    """The fp32 parameter and moments that one leaf of compact AdamW stands for."""
    return compact.decode(param, opt_state["mean"], opt_state["square"])
