"""Whether the code between a model's units takes a shard of the tokens: sequence parallelism."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from fp8fn._model.huggingface.experts import find_experts
from fp8fn._names import fold_name, is_inside
from fp8fn.parallel._plan.assignment import parent_name
from fp8fn.parallel._plan.dataflow import Dataflow, Unit
from fp8fn.parallel._plan.features import share
from fp8fn.parallel._plan.probe import (
    BATCH,
    TOKENS,
    Change,
    MismatchError,
    Probe,
    Recording,
    check_close,
)

# How the owner of column layers may come by all tokens, best first. With "", each layer gathers.
_GATHERS = ("gather", "gather_values", "")


def sequence_styles(
    flow: Dataflow, units: list[Unit], last: str, style: str
) -> tuple[list[Unit], dict[str, str]] | None:
    """The units that stay and the styles that shard the tokens, or None if that would be wrong.

    The module `last` gathers them for good, in this `style`: as a column layer if that is "".
    Beside experts, tokens are flattened. A unit there is left to each rank's own tokens.
    """
    probe = flow.probe
    layers = [name for unit in units for name in (*unit.columns, *unit.rows)]
    owners = {parent_name(name) for unit in units for name in unit.columns}
    recording = probe.record({*layers, *owners, last, flow.blocks[0]})
    mixtures = [parent_name(name) for name in find_experts(probe.module)]
    units = [
        unit
        for unit in units
        if all(_has_tokens(recording, name) for name in unit.columns)
        or not any(is_inside(unit.rows[0], mixture) for mixture in mixtures)
    ]
    needed = [flow.blocks[0], last, *(name for unit in units for name in unit.rows)]
    if _has_untried_paths(flow) or not all(_has_tokens(recording, name) for name in needed):
        return None
    columns: dict[str, list[str]] = {}
    for name in (name for unit in units for name in unit.columns):
        columns.setdefault(parent_name(name), []).append(name)
    kinds = {name: (fold_name(name)[0], type(probe.module.get_submodule(name))) for name in columns}
    choices = {
        kind: list(_GATHERS if name not in flow.blocks and _has_tokens(recording, name) else [""])
        for name, kind in kinds.items()
    }
    rows = [name for unit in units for name in unit.rows]
    while choices and all(choices.values()):
        styles = {name: choices[kind][0] for name, kind in kinds.items()}
        trial = _Trial(probe, recording, columns, styles)
        if all(trial.works(flow.blocks[0], rows, last, rank) for rank in range(2)):
            styles |= {flow.blocks[0]: "split", last: style}
            return units, {name: style for name, style in styles.items() if style}
        if trial.running is None:
            break
        choices[kinds[trial.running]].pop(0)
    return None


def _has_tokens(recording: Recording, name: str) -> bool:
    inputs = recording.inputs[name]
    return bool(inputs) and all(x.shape[:-1] == (BATCH, TOKENS) for x in inputs)


def _has_untried_paths(flow: Dataflow) -> bool:
    """Whether other inputs than tokens may reach the blocks, by cross attention or between them."""
    stack = parent_name(flow.blocks[0])
    decoder = flow.probe.module.get_submodule(parent_name(stack))
    passed = tuple(f"{name}." for name in flow.probe.repeats)
    idle = [n for n in flow.probe.layers if n not in flow.feeders and not n.startswith(passed)]
    return any("visual" in name for name in inspect.signature(decoder.forward).parameters) or any(
        is_inside(name, stack) and "experts" not in name.split(".") for name in idle
    )


class _Trial:
    """Runs of the model as one of two ranks. `running` is the owner that was entered last."""

    def __init__(
        self,
        probe: Probe,
        recording: Recording,
        columns: dict[str, list[str]],
        styles: dict[str, str],
    ) -> None:
        self.probe, self.recording, self.columns, self.styles = probe, recording, columns, styles
        self.running: str | None = None
        self._gathered: Any = None  # the stand-in that a module got, and the values

    def works(self, first: str, rows: list[str], last: str, rank: int) -> bool:
        own = functools.partial(share, ranks=2, rank=rank, dim=-2)
        before: dict[str, Change] = {first: own, last: self.recording.gather(last, own)}
        before |= {name: self.recording.gather(name, lambda x: x) for name in rows}
        for owner, style in self.styles.items():
            for name in [owner] if style else self.columns[owner]:
                gather = self.recording.gather(name, own)
                before[name] = functools.partial(self._enter, owner, gather)
            if style == "gather":
                before |= dict.fromkeys(self.columns[owner], self._values)
        try:
            check_close(self.probe.run(before, dict.fromkeys(rows, own)), self.recording.result)
        except Exception:  # code that cannot take shards fails in its own ways
            return False
        return True

    def _enter(self, owner: str, gather: Change, x: Tensor) -> Tensor:
        whole = gather(x)
        self.running = owner
        if self.styles[owner] != "gather":
            return whole
        self._gathered = torch.full_like(whole, torch.nan), whole
        return self._gathered[0]

    def _values(self, x: Tensor) -> Tensor:
        if x is not self._gathered[0]:
            raise MismatchError
        return self._gathered[1]
