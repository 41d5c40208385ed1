"""Whether a model's code gives the right result on a rank's features, and with which sizes."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fp8fn._internals import tensor_dicts
from fp8fn._model.huggingface.modules import attention_heads
from fp8fn._names import fold_name
from fp8fn.parallel._comm.mesh import span
from fp8fn.parallel._plan.assignment import CONFIG, Spans, parent_name, resize
from fp8fn.parallel._plan.dataflow import Unit
from fp8fn.parallel._plan.probe import Change, Probe, Recording, check_close
from fp8fn.parallel._sharding.parts import take

# Modules keep their sizes in their own ways. Each guess changes more of them than the one before.
_HEADS, _CONFIG_HEADS, _WIDTHS, _CONFIG_WIDTHS = GUESSES = range(4)

Sizes = dict[str, dict[str, int]]


def verified(probe: Probe, units: list[Unit], ranks: int) -> list[Unit]:
    """The units that work, each with the first guess under which it and all those like it do."""
    recording = probe.record(name for unit in units for name in (*unit.rows, *unit.norms))
    kinds = [_kind(probe, unit) for unit in units]
    guesses, tried = dict.fromkeys(kinds, 0), _ranks_to_try(units, ranks)
    while True:
        live = [i for i, kind in enumerate(kinds) if guesses[kind] in GUESSES]
        trial = [replace(units[i], guess=guesses[kinds[i]]) for i in live]
        failures = (_first_failure(probe, recording, trial, ranks, r) for r in tried)
        if not trial or (failed := next((i for i in failures if i is not None), None)) is None:
            return trial
        guesses[kinds[live[failed]]] += 1


def _ranks_to_try(units: list[Unit], ranks: int) -> list[int]:
    """The ends, and any rank that needs other amounts, as when its heads straddle two groups."""
    columns = [spans for unit in units for spans in unit.columns.values()]
    amounts = {tuple(tuple(n for _, n in x[rank]) for x in columns): rank for rank in range(ranks)}
    return sorted({0, *amounts.values()})


def _kind(probe: Probe, unit: Unit) -> Any:
    """What units in different blocks share if they run alike: names, shapes and switches."""
    values = [x for name in unit.owners for x in vars(probe.module.get_submodule(name)).values()]
    layers = [(fold_name(name)[0], probe.layers[name]) for name in (*unit.columns, *unit.rows)]
    classes = [type(x) for name in unit.owners for x in probe.module.get_submodule(name).children()]
    return *layers, *classes, *(bool(x) for x in values if type(x) in (bool, float))


def _first_failure(
    probe: Probe, recording: Recording, trial: list[Unit], ranks: int, rank: int
) -> int | None:
    """Runs the model as one rank. The index of the unit that was running when it went wrong."""
    running = [0]

    def entering(index: int, change: Change, x: Tensor) -> Tensor:
        running[0] = index
        return change(x)

    own = functools.partial(share, ranks=ranks, rank=rank)
    before: dict[str, Change] = {}
    after: dict[str, Change] = {}
    with contextlib.ExitStack() as stack:
        for index, unit in enumerate(trial):
            for name, spans in unit.columns.items():
                columns = functools.partial(take, dim=-1, spans=spans[rank])
                after[name] = functools.partial(entering, index, columns)
            for name in (*unit.rows, *unit.norms):
                before[name] = functools.partial(entering, index, recording.gather(name, own))
            after |= dict.fromkeys(unit.norms, own)
            for name, sizes in local_sizes(probe, unit, ranks, rank).items():
                stack.enter_context(_resized(probe.module.get_submodule(name), sizes))
            for name, (dim, spans) in unit.slices.items():
                stack.enter_context(_sliced(probe.module, name, dim, spans[rank]))
            for name, items in unit.items.items():
                stack.enter_context(_shortened(probe.module, name, items[rank]))
        try:
            check_close(probe.run(before, after), recording.result)
        except Exception:  # code that cannot take shards fails in its own ways
            return running[0]
    return None


def share(x: Tensor, ranks: int, rank: int, dim: int = -1) -> Tensor:
    return x.narrow(dim, *span(x.shape[dim], ranks, rank)).contiguous()


def local_sizes(probe: Probe, unit: Unit, ranks: int, rank: int) -> Sizes:
    """For each owner of the unit's layers, the integer attributes that change on this rank."""
    width = probe.layers[unit.rows[0]][1]
    widths = {
        probe.layers[name][0]: sum(length for _, length in spans[rank])
        for name, spans in unit.columns.items()
    }
    widths[width] = span(width, ranks, rank)[1]
    result = {}
    for name in unit.owners:
        owner = probe.module.get_submodule(name)
        heads = attention_heads(owner)
        numbers = _integers(owner) | _integers(getattr(owner, "config", None), CONFIG)
        local = {}
        for key, value in numbers.items():
            of_config = key.startswith(CONFIG)
            if key.endswith("_groups") and heads and not of_config:
                local[key] = min(value, max(widths[width] // heads[0], 1))
            elif key.endswith(("heads", "n_head")):
                if unit.guess >= (_CONFIG_HEADS if of_config else _HEADS):
                    local[key] = max(value // ranks, 1)
            elif unit.guess >= (_CONFIG_WIDTHS if of_config else _WIDTHS):
                local[key] = widths.get(value, value)
        result[name] = {key: value for key, value in local.items() if value != numbers[key]}
    return {name: sizes for name, sizes in result.items() if sizes}


def _integers(owner: Any, prefix: str = "") -> dict[str, int]:
    attributes = getattr(owner, "__dict__", {})
    return {prefix + key: value for key, value in attributes.items() if type(value) is int}


@contextlib.contextmanager
def _resized(module: nn.Module, sizes: dict[str, int]) -> Iterator[None]:
    before = {key: vars(module)[key] for key in (*sizes, "config") if key in vars(module)}
    resize(module, sizes)
    try:
        yield
    finally:
        vars(module).update(before)


@contextlib.contextmanager
def _sliced(module: nn.Module, name: str, dim: int, spans: Spans) -> Iterator[None]:
    held, key = tensor_dicts(module.get_submodule(parent_name(name)))[0], name.rpartition(".")[2]
    whole = held[key]
    held[key] = take(whole, dim, spans)
    try:
        yield
    finally:
        held[key] = whole


@contextlib.contextmanager
def _shortened(module: nn.Module, name: str, items: list[int]) -> Iterator[None]:
    whole = module.get_submodule(name)
    module.set_submodule(name, nn.ModuleList(whole.get_submodule(str(i)) for i in items))
    try:
        yield
    finally:
        module.set_submodule(name, whole)
