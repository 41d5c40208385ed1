"""The fast CPU casts, eager and as Inductor compiles them, against their reference."""

import pytest
import torch

from fp8fn.kernels.blocks import ROW, TENSOR
from fp8fn.kernels.cast import emulation, fusible, reference
from fp8fn.kernels.formats import Cast
from tests.oracle import E4M3, E5M2
from tests.support import assert_same


def eager(x, how, bins):
    (data, values), scale, _ = emulation.cast(x, how, [True, False], bins, None)
    return data, scale, values, emulation.decode(data, scale, how.block)


def fused(x, how, bins):
    amax = fusible.amax(x, how.block)
    data, scale = fusible.cast(x, how, amax, bins, stored=True)
    values, _ = fusible.cast(x, how, amax, bins, stored=False)
    return data, scale, values, fusible.decode(data, scale, after=scale)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernels", [eager, torch.compile(fused, fullgraph=True)], ids=["eager", "fused"]
)
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("delayed", [False, True])
def test_every_bf16_value_and_its_fp32_neighbours(kernels, dtype, delayed):
    exact = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = torch.stack([exact - 1, exact, exact + 1]).view(torch.float32).view(-1, 1024)
    bins = torch.eye(256)[127] if delayed else None
    how = Cast(dtype, TENSOR if delayed else ROW, power_of_two=delayed)
    data, scale, _ = reference.cast(x, how, bins)
    values = data.float() * scale
    assert_same(kernels(x, how, bins), (data, scale, values, values))
