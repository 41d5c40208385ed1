"""Which blocks make up each stage, and which parameters it needs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from fp8fn._checks import some
from fp8fn._names import join_name
from fp8fn.parallel._pipeline.dataflow import RANDOM
from fp8fn.parallel._pipeline.probe import Flow, Inside, Result, refusal

Stages = int | Sequence[int] | None


@dataclass(frozen=True)
class Stage:
    """The blocks from `start` to `stop`, with what the model does before each of them.

    The last stage also has what comes after. Stage i runs on rank i modulo the size of "pp".

    Attributes:
        modules: the names of the modules whose parameters it reads.
        params: the names of those parameters.
    """

    index: int
    start: int
    stop: int
    is_last: bool
    modules: frozenset[str]
    params: frozenset[str]


def check_options(ranks: int, stages: Stages, microbatches: int | None) -> None:
    if microbatches is not None and (type(microbatches) is not int or microbatches < 1):
        raise ValueError(
            f"parallelize: microbatches must be a positive integer, not {microbatches!r}."
        )
    if stages is None:
        count = ranks
    elif ranks == 1:
        raise ValueError("parallelize: stages needs the axis 'pp', with two or more ranks.")
    else:
        numbers = stages if isinstance(stages, Sequence) else [stages]
        if not numbers or not all(type(n) is int and n > 0 for n in numbers):
            raise ValueError(
                "parallelize: stages is their number, or the number of blocks in each, not "
                f"{stages!r}."
            )
        count = len(stages) if isinstance(stages, Sequence) else stages
    if count % ranks:
        raise ValueError(f"parallelize: {count} stages cannot be dealt evenly to pp={ranks}.")
    if microbatches is not None and (
        microbatches % ranks if count > ranks else microbatches < ranks
    ):
        rule = "a multiple of" if count > ranks else "at least"
        raise ValueError(
            f"parallelize: with {count} stages, microbatches must be {rule} pp={ranks}, not "
            f"{microbatches}."
        )


def cut(module: nn.Module, flow: Flow, ranks: int, stages: Stages) -> list[Stage]:
    """All stages, for options that have been checked."""
    total = len(flow.blocks)
    sizes = stages if isinstance(stages, Sequence) else _even(module, total, stages or ranks)
    if sum(sizes) != total:
        raise ValueError(
            f"parallelize: the stages have {sum(sizes)} blocks in all, but the model has {total}."
        )
    edges = [0, *itertools.accumulate(sizes)]
    for edge in edges[1:-1]:
        if cause := _crossing(flow, edge):
            free = [str(n) for n in range(1, total) if not _crossing(flow, n)]
            advice = f". With stages=, a stage can start at block {some(free, 12)}" if free else ""
            raise refusal(module, cause + advice)
    names = {id(param): name for name, param in module.named_parameters()}
    slots = {
        join_name(prefix, key): (prefix, names[id(param)])
        for prefix, owner in module.named_modules()
        for key, param in owner.named_parameters(recurse=False, remove_duplicate=False)
    }
    needed = [_slots(module, flow, start, stop) for start, stop in itertools.pairwise(edges)]
    # What the trial did not use, such as a vision tower, goes with the first stage.
    used = {slots[slot][1] for own in needed for slot in own}
    needed[0] |= {slot for slot, (_, name) in slots.items() if name not in used}
    return [
        Stage(
            *(index, start, stop, stop == total),
            modules=frozenset(slots[slot][0] for slot in own),
            params=frozenset(slots[slot][1] for slot in own),
        )
        for index, ((start, stop), own) in enumerate(zip(itertools.pairwise(edges), needed))  # noqa: B905
    ]


def _even(module: nn.Module, blocks: int, count: int) -> list[int]:
    """The last stage has the head and the first the embedding, so spare blocks go to others."""
    if blocks < count:
        raise refusal(module, f"it has {blocks} blocks for {count} stages")
    spare = [*range(1, count - 1), 0][: blocks % count]
    return [blocks // count + (index in spare) for index in range(count)]


def _crossing(flow: Flow, edge: int) -> str | None:
    """What keeps a stage from starting at this block."""
    readers = [*map(repr, flow.blocks), "the head"]
    for reader, sources in list(zip(readers, flow.reads, strict=True))[edge:]:
        found = [
            source.block
            for source in sources
            if isinstance(source, (Result, Inside))
            and source.block + isinstance(source, Result) < edge
        ]
        if found:
            return (
                f"{reader} reads a tensor of {flow.blocks[min(found)]!r} that "
                f"{flow.blocks[edge - 1]!r} does not hand on"
            )
    if RANDOM in flow.reads[0] and _repeats_start(flow, edge):
        return "later blocks read the embeddings after dropout, which each stage would draw anew"
    return None


def _repeats_start(flow: Flow, edge: int) -> bool:
    """Whether a later stage makes again a random tensor from before the first block."""
    first = {source for source in flow.reads[0] if isinstance(source, str)} - {RANDOM}
    return any(RANDOM in sources and not first.isdisjoint(sources) for sources in flow.reads[edge:])


def _slots(module: nn.Module, flow: Flow, start: int, stop: int) -> set[str]:
    """All those in the blocks, since a trial does not reach every expert, and the others read."""
    inside = {
        id(m) for name in flow.blocks[start:stop] for m in module.get_submodule(name).modules()
    }
    own = {
        join_name(prefix, key)
        for prefix, owner in module.named_modules()
        if id(owner) in inside
        for key, _ in owner.named_parameters(recurse=False, remove_duplicate=False)
    }
    reads: Any = flow.reads[start : stop + (stop == len(flow.blocks))]
    return own | {x for sources in reads for x in sources if isinstance(x, str) and x != RANDOM}
