"""Which layers of a model feed which, and which of their features each rank would need.

A row layer reads only what other layers of its block computed, and not the residual stream. Those
that feed nothing but row layers are column layers. Each rank takes an even share of a row layer's
input, and the gradient of that share shows the features and the parameters that it depends on.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._model.huggingface.modules import configured_rows
from fp8fn._names import is_inside
from fp8fn.parallel._comm.mesh import span
from fp8fn.parallel._plan.assignment import Spans, parent_name
from fp8fn.parallel._plan.probe import Probe
from fp8fn.parallel._plan.repeats import block_lists, renamed

_STREAM = ""  # as a source: an embedding, or a layer outside the blocks


@dataclass
class Unit:
    """Column layers and the row layers that they feed, such as one attention or one MLP.

    Attributes:
        columns: for each, the output features that each rank needs.
        norms: those between the two that span all features, with their widths.
        slices: for each parameter that ranks need parts of, the dim and each rank's entries.
        items: for each list with a module for each head, the items that each rank needs.
        guess: which of its owners' sizes change with the features, as in `features.GUESSES`.
    """

    rows: list[str]
    columns: dict[str, list[Spans]]
    norms: dict[str, int] = field(default_factory=dict)
    slices: dict[str, tuple[int, list[Spans]]] = field(default_factory=dict)
    items: dict[str, list[list[int]]] = field(default_factory=dict)
    guess: int = 0

    def repeated(self, original: str, repeat: str) -> "Unit":
        """What of it lies in the block `original`, as it is in `repeat`."""
        rows = list(renamed(dict.fromkeys(self.rows), original, repeat))
        tables: list[Any] = [self.columns, self.norms, self.slices, self.items]
        columns, norms, slices, items = (renamed(table, original, repeat) for table in tables)
        return Unit(rows, columns, norms, slices, items, self.guess)

    @property
    def owners(self) -> list[str]:
        """The modules whose code lies between the layers."""
        return list(dict.fromkeys(map(parent_name, [*self.columns, *self.rows])))


class Dataflow:
    """One run of a probe, in which each layer's result starts an autograd graph of its own.

    A source is the name of such a layer, or of a parameter.

    Attributes:
        blocks: the items of module lists that ran, in order.
        final: the first layer or norm that ran after the last of them.
        feeders: for each layer that ran, in order, the sources of its input.
        read: the sources of anything at all. A layer's weight is one only if other code reads it.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe, self.blocks = probe, list[str]()
        self.final: str | None = None
        self.feeders: dict[str, set[str]] = {}
        self._inputs: dict[str, list[Tensor]] = {}
        self._outputs: dict[str, list[Tensor]] = {}
        self._norms: dict[str, tuple[int, set[str]]] = {}
        self._normed: list[Tensor] = []
        self._params = dict(probe.module.named_parameters())
        self._names = {id(param): name for name, param in self._params.items()}
        self._behind: dict[Any, frozenset[str]] = {}
        self._streams: list[Tensor] = []
        before, after = {}, {}
        listed = {name for names in block_lists(probe.module) for name in names}
        for name, owner in probe.module.named_modules():
            inside = any(block in listed for block in _prefixes(name)[:-1])
            if name in listed:
                before[name] = functools.partial(self._block, name)
            elif name in probe.layers:
                before[name] = functools.partial(self._input, name)
                after[name] = functools.partial(self._output, name if inside else _STREAM)
            elif isinstance(owner, nn.Embedding) and not inside:
                after[name] = functools.partial(self._output, _STREAM)
            elif _is_norm(owner):
                before[name] = functools.partial(self._norm_input, name)
                after[name] = functools.partial(self._norm_output, name)
        self._result = self._sources(probe.run(before, after, grad=True))
        self.read = self._result.union(*self.feeders.values())

    def units(self, ranks: int) -> list[Unit]:
        """Those in which the ranks would need different features."""
        rows = self._rows()
        consumed = self._result.union(*(s for name, s in self.feeders.items() if name not in rows))
        columns = {n for row in rows for n in self.feeders[row] - consumed if self._is_free(n)}
        groups: list[tuple[list[str], set[str]]] = []
        for row in rows:
            own = self.feeders[row] & columns
            joined = [group for group in groups if group[1] & own]  # as by shared keys and values
            groups = [group for group in groups if not group[1] & own]
            groups.append(
                ([r for g in joined for r in g[0]] + [row], own.union(*(g[1] for g in joined)))
            )
        order = {name: index for index, name in enumerate(self.feeders)}
        units = [
            Unit(rows, {name: [] for name in sorted(names, key=order.__getitem__)})
            for rows, names in groups
            if names
        ]
        return [unit for unit in units if self._find_needs(unit, ranks)]

    def _rows(self) -> list[str]:
        """Those that the config names come first, and then later layers before earlier ones."""
        named, rows, feeding = configured_rows(self.probe.module), set(), set[str]()
        for name in sorted(self.feeders, key=named.__contains__)[::-1]:
            sources = self.feeders[name]
            if _STREAM not in sources and name not in feeding and self._is_free(name):
                rows.add(name)
                feeding |= sources
        return [name for name in self.feeders if name in rows]

    def _is_free(self, name: str) -> bool:
        """Whether a layer of a block sees every token, and is alone in using its parameters."""
        if name not in self._outputs or "experts" in name.split("."):
            return False
        params = list(self.probe.module.get_submodule(name).parameters())
        return all(self.users[id(x)] == 1 and self._names[id(x)] not in self.read for x in params)

    @functools.cached_property
    def users(self) -> Counter[int]:
        """By the id of each parameter, the number of modules that hold it."""
        owners = self.probe.module.modules()
        return Counter(id(x) for owner in owners for x in owner.parameters(recurse=False))

    def _find_needs(self, unit: Unit, ranks: int) -> bool:
        sources = set().union(*(self.feeders[row] for row in unit.rows))
        params = [
            name for name in sorted(sources & self._params.keys()) if self._is_own(name, unit)
        ]
        wanted = {name: self._outputs[name] for name in unit.columns}
        wanted |= {name: [self._params[name]] for name in params}
        leaves = [x for tensors in wanted.values() for x in tensors]
        needs: dict[str, list[Tensor]] = {name: [] for name in wanted}
        for rank in range(ranks):
            inputs = [x for row in unit.rows for x in self._inputs[row] if x.requires_grad]
            shares = [x.narrow(-1, *span(x.shape[-1], ranks, rank)) for x in inputs]
            weights = [self.probe.noise(*x.shape) for x in shares]
            grads = iter(torch.autograd.grad(shares, leaves, weights, True, materialize_grads=True))
            for name, tensors in wanted.items():
                used = [next(grads) != 0 for _ in tensors]
                if name in unit.columns:
                    used = [torch.cat([x.flatten(0, -2) for x in used]).any(0)]
                needs[name].append(used[0])
        if not all(self._note_share(unit, name, needs[name]) for name in params):
            return False
        unit.columns = {name: [_spans(x) for x in needs[name]] for name in unit.columns}
        unit.norms = {n: w for n, (w, fed) in self._norms.items() if fed & unit.columns.keys()}
        covered = all(torch.stack(needs[name]).any(0).all() for name in unit.columns)
        return covered and any(len(set(spans)) > 1 for spans in unit.columns.values())

    def _note_share(self, unit: Unit, param: str, needs: list[Tensor]) -> bool:
        """Whether each rank can be given the entries of a parameter that it needs."""
        used = [bool(x.any()) for x in needs]
        if any(used) and not all(used):
            name, _, index = parent_name(param).rpartition(".")
            if not isinstance(self.probe.module.get_submodule(name), nn.ModuleList):
                return False
            for own in compress(unit.items.setdefault(name, [[] for _ in needs]), used):
                own[:] = sorted({*own, int(index)})
            return True
        for dim in range(self._params[param].ndim):
            along = [x.movedim(dim, 0).reshape(x.shape[dim], -1).any(1) for x in needs]
            # The gradient of a bias on keys is rounding noise, with zeros here and there.
            first, last = along[0], along[-1]
            is_regular = first.sum() == last.sum() or not (first & last).any()
            if is_regular and any(not torch.equal(x, first) for x in along):
                unit.slices[param] = dim, [_spans(x) for x in along]
                break
        return True

    def _is_own(self, param: str, unit: Unit) -> bool:
        return any(is_inside(param, owner) for owner in unit.owners)

    def _block(self, name: str, x: Tensor) -> Tensor:
        self.blocks.append(name)
        self.final = None
        return x

    def _note_call(self, name: str) -> None:
        if self.final is None and self.blocks and not is_inside(name, self.blocks[-1]):
            self.final = name

    def _input(self, name: str, x: Tensor) -> Tensor:
        self._note_call(name)
        self._inputs.setdefault(name, []).append(x.clone())
        self.feeders.setdefault(name, set()).update(self._sources(x))
        return x

    def _output(self, source: str, y: Tensor) -> Tensor:
        if not isinstance(y, Tensor):  # from a table of positions
            return y
        leaf = y.detach().requires_grad_()
        self._names[id(leaf)] = source
        (self._outputs.setdefault(source, []) if source else self._streams).append(leaf)
        with torch.enable_grad():
            return leaf.clone()

    def _norm_input(self, name: str, x: Tensor) -> Tensor:
        self._note_call(name)
        self._normed.append(x)
        return x

    def _norm_output(self, name: str, y: Tensor) -> Tensor:
        """A norm over all of a token's features will get them all. It counts as elementwise."""
        x = self._normed.pop()
        if not (isinstance(y, Tensor) and y.shape == x.shape and x.ndim == 3):
            return y
        self._norms[name] = x.shape[-1], set(self._sources(x))
        return y.detach() + (x - x.detach())

    def _sources(self, x: Tensor) -> frozenset[str]:
        stack, known = [x.grad_fn] if x.grad_fn else [], self._behind
        while stack:
            node: Any = stack[-1]
            earlier = [other for other, _ in node.next_functions if other is not None]
            if unknown := [other for other in earlier if other not in known]:
                stack += unknown
                continue
            own = [self._names.get(id(node.variable), _STREAM)] if hasattr(node, "variable") else []
            known[stack.pop()] = frozenset(own).union(*(known[other] for other in earlier))
        return known.get(x.grad_fn, frozenset())


def _prefixes(name: str) -> list[str]:
    """The names of the modules around a submodule, outermost first, and then its own."""
    return [name.rsplit(".", depth)[0] for depth in range(name.count("."), -1, -1)]


def _is_norm(module: nn.Module) -> bool:
    is_leaf = next(module.children(), None) is None
    return is_leaf and "norm" in type(module).__name__.lower()


def _spans(needed: Tensor) -> Spans:
    """The runs of True."""
    edges = nn.functional.pad(needed.int(), (1, 1)).diff().nonzero().flatten().tolist()
    return tuple((start, end - start) for start, end in zip(edges[::2], edges[1::2], strict=True))
