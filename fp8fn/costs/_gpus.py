"""GPUs as their datasheets describe them, and the share of each peak that kernels reach."""

import dataclasses
import importlib.util
import math
import re
from dataclasses import dataclass

from fp8fn.kernels import targets

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class GPU:
    """A card. Rates are per second, without sparsity, and links count one direction.

    The fields with defaults are assumptions. Put in your own with `dataclasses.replace`.

    Attributes:
        sm: the compute capability, which chooses the kernels. 90 is an H100.
        memory, bandwidth: the bytes of its memory, and their rate.
        fp32_flops, bf16_flops, fp8_flops: the peak of its matmuls. 0 is for a format that it lacks.
        link, network: the rate of bytes to the other cards of its node, and to other nodes.
        node: the cards in a node.
        matmul_efficiency: the share of the peak that a matmul in bf16 or fp32 reaches.
        fp8_efficiency, fine_fp8_efficiency: the same in FP8, with one scale and with more.
        attention_efficiency: the same for flash attention, of `bf16_flops`.
        memory_efficiency, link_efficiency: the shares of `bandwidth`, and of `link` and `network`.
        kernel_latency, collective_latency: the seconds that each adds, whatever its size.
        host_latency: the seconds that the host takes to launch a kernel, while others run.
        usable_memory: the share of `memory` left by the runtime and the allocator's gaps.

    >>> GPU.named("h100").fp8_flops
    1979000000000000.0
    """

    name: str
    sm: int
    memory: float
    bandwidth: float
    fp32_flops: float
    bf16_flops: float
    fp8_flops: float
    link: float
    network: float = 50e9
    node: int = 8
    matmul_efficiency: float = 0.70
    fp8_efficiency: float = 0.665
    fine_fp8_efficiency: float = 0.60
    attention_efficiency: float = 0.50
    memory_efficiency: float = 0.85
    link_efficiency: float = 0.75
    kernel_latency: float = 3e-6
    collective_latency: float = 20e-6
    host_latency: float = 65e-6
    usable_memory: float = 0.92

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self)[1:]:
            name, value = field.name, getattr(self, field.name)
            may_be_zero = name.endswith("latency") or (name == "fp8_flops" and self.sm < 89)
            most = 1 if name.endswith(("efficiency", "usable_memory")) else math.inf
            if not (0 < value <= most or (may_be_zero and value == 0)):
                limit = " and at most 1" if most == 1 else ""
                raise ValueError(f"GPU: {name} must be positive{limit}, not {value}.")

    @staticmethod
    def named(name: str) -> "GPU":
        """The built-in card of this name, in upper or lower case."""
        if name.lower() not in _NAMED:
            raise ValueError(f"Unknown GPU {name!r}. The GPUs are {', '.join(_NAMED)}.")
        return _NAMED[name.lower()]


# sm, GiB, TB/s, TFLOP/s in fp32, bf16 and FP8, and GB/s to a neighbour by NVLink or else PCIe.
_DATASHEETS = {
    "a100": (80, 80, 2.039, 19.5, 312, 0, 300),
    "l4": (89, 22.5, 0.3, 30.3, 121, 242, 32),
    "l40s": (89, 45, 0.864, 91.6, 362, 733, 32),
    "h100": (90, 80, 3.35, 67, 989, 1979, 450),
    "h100-pcie": (90, 80, 2.0, 51, 756, 1513, 64),
    "h200": (90, 140, 4.8, 67, 989, 1979, 450),
    "h200-nvl": (90, 140, 4.8, 60, 835, 1670, 64),
    "b200": (100, 179, 7.7, 75, 2250, 4500, 900),
}

_NAMED = {
    name: GPU(
        name=name,
        sm=sm,
        memory=memory * GIB,
        bandwidth=bandwidth * 1e12,
        fp32_flops=fp32 * 1e12,
        bf16_flops=bf16 * 1e12,
        fp8_flops=fp8 * 1e12,
        link=link * 1e9,
    )
    for name, (sm, memory, bandwidth, fp32, bf16, fp8, link) in _DATASHEETS.items()
}


def identify(device_name: str) -> GPU | None:
    """The built-in card that CUDA calls so, if there is one. A MIG slice has only a part of it.

    >>> identify("NVIDIA H100 80GB HBM3").name, identify("NVIDIA H100 PCIe").name
    ('h100', 'h100-pcie')
    >>> identify("NVIDIA L40"), identify("NVIDIA H100 NVL")
    (None, None)
    """
    words = re.split("[ -]", device_name.lower())
    family = next((word for word in words if word in _NAMED), None)
    if family is None or "mig" in words:
        return None
    # Every form of the A100 has the same peak.
    forms = [word for word in words if word in ("pcie", "nvl") and family != "a100"]
    return _NAMED.get("-".join([family, *forms]))


def resolve_gpu(gpu: str | GPU) -> GPU:
    """The card that a `gpu` argument stands for."""
    if not isinstance(gpu, (str, GPU)):
        raise TypeError(f"gpu must be a name or a GPU, not {type(gpu).__name__}.")
    return GPU.named(gpu) if isinstance(gpu, str) else gpu


def target_for(gpu: GPU) -> targets.Target:
    """The kernels that the card gets."""
    target = targets.nvidia(gpu.sm)
    if target.triton and importlib.util.find_spec("triton") is None:
        raise ValueError(f"Tracing the kernels of {gpu.name} needs Triton, which is not installed.")
    return target
