"""The cost of a step through many like blocks, from traces with two of them and with three."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import nn

from fp8fn.costs._gpus import GPU
from fp8fn.costs._trace import Cost, Trace, cost_of

_SHALLOW = 2  # the first block and the last differ from those between, on a mesh
_SUMS = ("flops", "fp8_flops", "traffic", "wire", "kernels")


def like_blocks(module: Any, *selections: set[str]) -> str | None:
    """The name of the model's list of blocks, if all are alike, also in the names selected."""
    depth = getattr(module.config, "num_hidden_layers", 0)
    modules = dict(module.named_modules())
    lists = [n for n, m in modules.items() if isinstance(m, nn.ModuleList) and len(m) == depth]
    types = set(getattr(module.config, "layer_types", None) or ())
    if len(lists) != 1 or len(types) > 1 or depth <= _SHALLOW + 1:
        return None

    def describe(prefix: str) -> list[Any]:
        return [
            (
                type(owner),
                [name in selection for selection in selections],
                [(p.shape, p.dtype, p.requires_grad) for p in owner.parameters(recurse=False)],
                {k: v for k, v in vars(owner).items() if isinstance(v, int) and k != "layer_idx"},
            )
            for name, owner in modules[prefix].named_modules(prefix=prefix)
        ]

    prefixes = [f"{lists[0]}.{index}" for index in range(depth)]
    if any(prefix not in modules for prefix in prefixes):  # one block is used twice
        return None
    first, *others = map(describe, prefixes)
    return lists[0] if all(other == first for other in others) else None


def cost_of_step(step: Callable[[], Trace], module: Any, blocks: str | None, gpu: GPU) -> Cost:
    """The cost of `step`, which runs `module` as it finds it and returns the loss first."""
    if blocks is None:
        return cost_of(step(), gpu)
    all_blocks, graphs = module.get_submodule(blocks), []
    try:
        for depth in (_SHALLOW, _SHALLOW + 1):
            module.set_submodule(blocks, all_blocks[:depth])
            graphs.append(step())
    finally:
        module.set_submodule(blocks, all_blocks)

    def extend(shallow: Any, deeper: Any) -> Any:
        return shallow + (deeper - shallow) * (len(all_blocks) - _SHALLOW)

    a, b = (cost_of(graph, gpu) for graph in graphs)
    return Cost(
        **{name: extend(getattr(a, name), getattr(b, name)) for name in _SUMS},
        peak_memory=max(map(extend, *_peaks(*graphs))),
        times={name: max(extend(a.times[name], b.times[name]), 0.0) for name in a.times},
    )


def _peaks(shallow: Trace, deeper: Trace) -> list[tuple[int, int]]:
    """For each graph, the peaks until the last block's backward ends, and from the first one's on.

    One grows with depth as activations do and the other as gradients do, so either may come to be
    the larger. Between them, memory changes by the same amount with each block.
    """
    backward = [
        sum(k.flops for k in graph.kernels[_end_of_forward(graph) :]) for graph in (shallow, deeper)
    ]
    block = backward[1] - backward[0]
    peaks = []
    for graph, blocks_between in ((shallow, 0), (deeper, 1)):
        flops = [kernel.flops for kernel in graph.kernels]
        left = list(itertools.accumulate(reversed(flops), initial=0))[::-1]
        pairs = list(zip(graph.live, left, strict=True))
        early = max(live for live, rest in pairs if rest > block * (1 + blocks_between))
        peaks.append((early, max(live for live, rest in pairs if rest <= block)))
    return peaks


def _end_of_forward(graph: Trace) -> int:
    """The index of the kernel that finishes the loss."""
    loss = graph.results[0]
    return max(i for i, k in enumerate(graph.kernels) if any(w.buffer is loss for w in k.writes))
