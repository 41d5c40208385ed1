"""The cost of a step through blocks that repeat, from traces with two repeats and with three."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fp8fn.costs._gpus import GPU
from fp8fn.costs._trace import Cost, Trace, cost_of

_SHALLOW = 2  # the first block and the last differ from those between, on a mesh
_SUMS = ("flops", "fp8_flops", "traffic", "wire", "kernels")


class Pattern(NamedTuple):
    """In the list of blocks with this name, those from `start` on repeat with a `period`."""

    name: str
    start: int
    period: int


def like_blocks(module: Any, *selections: set[str]) -> Pattern | None:
    """The pattern that leaves the fewest blocks to trace. Like blocks are also selected alike."""
    depth = getattr(module.config, "num_hidden_layers", 0)
    modules = dict(module.named_modules())
    lists = [n for n, m in modules.items() if isinstance(m, nn.ModuleList) and len(m) == depth]
    if len(lists) != 1:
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
    types = getattr(module.config, "layer_types", None) or ()
    blocks = [(types[i : i + 1], describe(prefix)) for i, prefix in enumerate(prefixes)]
    kinds = [blocks.index(block) for block in blocks]
    patterns = [
        Pattern(lists[0], start, period)
        for period in range(1, depth)
        for start in range(depth % period, depth - (_SHALLOW + 1) * period, period)
        if kinds[start:-period] == kinds[start + period :]
    ]
    return min(patterns, key=lambda one: one.start + (_SHALLOW + 1) * one.period, default=None)


def cost_of_step(step: Callable[[], Trace], module: Any, blocks: Pattern | None, gpu: GPU) -> Cost:
    """The cost of `step`, which runs `module` as it finds it and returns the loss first."""
    if blocks is None:
        return cost_of(step(), gpu)
    (name, start, period), graphs = blocks, []
    all_blocks = module.get_submodule(name)
    try:
        for repeats in (_SHALLOW, _SHALLOW + 1):
            module.set_submodule(name, all_blocks[: start + repeats * period])
            graphs.append(step())
    finally:
        module.set_submodule(name, all_blocks)

    def extend(shallow: Any, deeper: Any) -> Any:
        return shallow + (deeper - shallow) * ((len(all_blocks) - start) // period - _SHALLOW)

    a, b = (cost_of(graph, gpu) for graph in graphs)
    return Cost(
        **{name: extend(getattr(a, name), getattr(b, name)) for name in _SUMS},
        peak_memory=max(map(extend, *_peaks(graphs[0], graphs[1], bool(start)))),
        times={name: max(extend(a.times[name], b.times[name]), 0.0) for name in a.times},
    )


def _peaks(shallow: Trace, deeper: Trace, has_start: bool) -> list[tuple[int, int]]:
    """For each graph, the peaks until the last repeat's backward ends, and from the first one's on.

    One grows with depth as activations do and the other as gradients do, so either may come to be
    the larger. Between them, memory changes by the same amount with each repeat.
    """
    a, b = (
        [k.flops for k in g.kernels[_end_of_forward(g) :] if k.flops] for g in (shallow, deeper)
    )
    repeat = sum(b) - sum(a)
    # Backward reaches the blocks before the repeats where the two graphs part.
    alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))
    late = repeat + has_start * (sum(a) - sum(flops for flops, _ in alike))
    peaks = []
    for graph, between in ((shallow, 0), (deeper, repeat)):
        flops = [kernel.flops for kernel in graph.kernels]
        left = list(itertools.accumulate(reversed(flops), initial=0))[::-1]
        pairs = list(zip(graph.live, left, strict=True))
        early = max(live for live, rest in pairs if rest > late + between)
        peaks.append((early, max(live for live, rest in pairs if rest <= late)))
    return peaks


def _end_of_forward(graph: Trace) -> int:
    """The index of the kernel that finishes the loss."""
    loss = graph.results[0]
    return max(i for i, k in enumerate(graph.kernels) if any(w.buffer is loss for w in k.writes))
