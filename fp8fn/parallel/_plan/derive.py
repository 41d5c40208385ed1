"""The plan of a transformers model, from how it computes. Each choice is tried first."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._model.huggingface.modules import find_head, is_causal_lm
from fp8fn._names import is_inside
from fp8fn.parallel._comm.mesh import span
from fp8fn.parallel._plan import features, tokens
from fp8fn.parallel._plan.assignment import Assignment, Spans, parent_name
from fp8fn.parallel._plan.dataflow import Dataflow, Unit
from fp8fn.parallel._plan.probe import BATCH, TOKENS, Probe, check_close, probing
from fp8fn.parallel._plan.repeats import renamed


class Derivation:
    """What a probe finds of a module, for one rank of the axis "tp".

    Attributes:
        units: those that can be sharded.
        failed: those whose code does not give the right result on shards.
    """

    def __init__(self, module: nn.Module, ranks: int, rank: int) -> None:
        self._ranks, self._rank = ranks, rank
        with probing():
            self._probe = Probe(module)
            self._flow = Dataflow(self._probe)
            found = self._flow.units(ranks)
            self._tried = features.verified(self._probe, found, ranks)
        self.units = self._with_repeats(self._tried)
        self.failed = [unit for unit in found if all(unit.rows != x.rows for x in self._tried)]

    def _with_repeats(self, units: list[Unit]) -> list[Unit]:
        repeats = self._probe.repeats.items()
        copies = [unit.repeated(original, name) for name, original in repeats for unit in units]
        return units + [unit for unit in copies if unit.rows]

    def plan(self, may_split: bool = True) -> Assignment:
        probe, flow, units = self._probe, self._flow, self._tried
        result, head = Assignment(), find_head(probe.module)
        with probing():
            result.styles |= self._vocabulary(head)
            # The head gathers the tokens in FP8, unless the code before it needs them all.
            ends = [(head, "")] if head in result.styles else []
            ends += (
                [(flow.final, "gather_values")] if head and flow.final not in (None, head) else []
            )
            for last, style in ends if may_split else ():
                if last and (found := tokens.sequence_styles(flow, units, last, style)):
                    units, styles = found
                    result.styles |= styles
                    for name, original in probe.repeats.items():
                        result.styles |= renamed(styles, original, name)
                    result.last = [head] if style and head else []
                    break
        for unit in self._with_repeats(units):
            self.add(unit, result)
        sharded = {*result.styles, head}
        in_blocks = [n for n in flow.feeders if any(is_inside(n, block) for block in flow.blocks)]
        result.whole = [name for name in in_blocks if name not in sharded]
        return result

    def add(self, unit: Unit, result: Assignment, whole: Collection[str] = ()) -> None:
        """Give the unit's layers their styles, and all that its code needs on this rank.

        Every rank stores all of the column layers in `whole`.
        """
        probe, ranks, rank = self._probe, self._ranks, self._rank
        result.styles |= dict.fromkeys(unit.columns, "column") | dict.fromkeys(unit.rows, "row")
        for name, spans in unit.columns.items():
            size = probe.layers[name][0]
            is_chunked = spans == [(span(size, ranks, r),) for r in range(ranks)]
            parts = None if is_chunked else _parts(spans)
            if name in whole or not (is_chunked or parts):
                result.rows[name] = spans[rank]
            elif parts:
                result.parts[name] = parts
        for name, (dim, spans) in unit.slices.items():
            key = name.rpartition(".")[2]
            result.slices.setdefault(parent_name(name), {})[key] = dim, spans[rank]
        result.items |= {name: items[rank] for name, items in unit.items.items()}
        result.sizes |= features.local_sizes(probe, unit, ranks, rank)
        result.norms |= unit.norms

    def _vocabulary(self, head: str | None) -> dict[str, str]:
        """The embedding and the head, each if it can be sharded with all that it is tied to."""
        probe, flow, styles = self._probe, self._flow, {}
        table = probe.model.get_input_embeddings()
        if _looks_up_rows(table):
            name = next(name for name, owner in probe.module.named_modules() if owner is table)
            styles[name] = "vocabulary"
        if head in probe.layers and self._takes_sharded_logits(head):
            styles[head] = "column"
        names = {id(param): name for name, param in probe.module.named_parameters()}
        held = {name: list(probe.module.get_submodule(name).parameters()) for name in styles}
        everything = [id(param) for params in held.values() for param in params]
        own = {
            name: all(
                everything.count(id(x)) == flow.users[id(x)] and names[id(x)] not in flow.read
                for x in params
            )
            for name, params in held.items()
        }
        is_tied = len(set(everything)) < len(everything)
        return {n: s for n, s in styles.items() if (all(own.values()) if is_tied else own[n])}

    def _takes_sharded_logits(self, head: str) -> bool:
        """Whether it treats each logit on its own, and leaves the loss to `loss_function`."""
        probe, seen = self._probe, []
        if not is_causal_lm(probe.model):
            return False

        def loss_function(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            seen.append(logits)
            return logits.new_zeros(())

        own = functools.partial(features.share, ranks=self._ranks, rank=self._ranks - 1)
        probe.model.loss_function = loss_function
        try:
            expected = own(probe.run({}, {}))
            result = probe.run({}, {head: own}, labels=torch.zeros(BATCH, TOKENS).long())
            for logits in (result, torch.stack(seen)):
                check_close(logits, expected)
        except Exception:  # code that cannot take shards fails in its own ways
            return False
        return True


def _looks_up_rows(table: Any) -> bool:
    """Whether an embedding's result depends on a token's row, and not on that row's number."""
    if not isinstance(table, nn.Embedding) or table.max_norm is not None:
        return False
    ids, shift = torch.arange(2), {"weight": table.weight[1:]}
    table.padding_idx = None
    return torch.equal(table(ids + 1), torch.func.functional_call(table, shift, ids))


def _parts(spans: list[Spans]) -> tuple[int, ...] | None:
    """The sizes of the parts, if each rank needs an even chunk of each."""
    ranks = len(spans)
    even = [tuple((start + rank * n, n) for start, n in spans[0]) for rank in range(ranks)]
    ends = [start + ranks * n for start, n in spans[0]]
    adjoining = [start for start, _ in spans[0]] == [0, *ends[:-1]]
    return tuple(ranks * n for _, n in spans[0]) if spans == even and adjoining else None
