"""What a function sees around it at one moment, so that it can see the same later."""

import contextlib
import functools
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import optree
import torch
from torch import Tensor, nn

from fp8fn._autodiff import closures
from fp8fn._autodiff.closures import (
    Variable,
    assigned,
    attributes,
    referents,
    variables,
    walk,
    words,
)

Values = dict[FunctionType, dict[Variable, Any]]

_CALLED = ("forward", "__call__")


class Snapshot:
    """The modules, generators and variables that `roots` can reach, as they are now."""

    def __init__(self, *roots: Any) -> None:
        found = [x for x in walk(roots, _nearby) if not isinstance(x, Tensor)]
        tops = (x for x in found if isinstance(x, nn.Module))
        self.modules = list(dict.fromkeys(module for top in tops for module in top.modules()))
        held = (x for module in self.modules for x in vars(module).values())
        self.generators = [x for x in (*found, *held) if type(x) is torch.Generator]
        self._objects = [x for x in found if hasattr(x, "__dict__")] + self.modules
        self._values: Values = {f: variables(f) for f in found if isinstance(f, FunctionType)}
        members = (x for cls in set(map(type, self._objects)) for x in _members(cls))
        called = [f for name, f in members if name in _CALLED]
        self._watched = {f: variables(f) for f in called} | self._values

    @contextlib.contextmanager
    def restored(self, tree: Any) -> Iterator[Any]:
        """`tree`, whose functions see the values that their variables had: a loop may have gone on.

        A function that leads to a changed variable is replaced by a copy that has its own. Code
        that an object calls cannot be replaced. An outer variable that it reads is set back for a
        while, but a global one never is, since other threads and modules read that.
        """
        changed = {
            variable
            for f, old in self._watched.items()
            for variable, value in variables(f).items()
            if value is not old[variable] and (f in self._values or variable not in assigned(f))
        }
        with contextlib.ExitStack() as stack:
            if changed:
                changed.update(*map(assigned, self._values))  # copies must see each other's writes
                changed -= self._set_back(changed, stack)
            yield _Copier(self._values, changed).copy(tree) if changed else tree

    def _set_back(self, changed: set[Variable], stack: contextlib.ExitStack) -> set[Variable]:
        """Those of the variables that code behind an object reads, until `stack` closes."""
        old = {variable: x for values in self._values.values() for variable, x in values.items()}
        readers = {v: f for f in self._behind_objects() for v in changed.intersection(variables(f))}
        for (place, name), f in readers.items():
            what = f"{f.__qualname__} reads {name!r}, which"
            if (place, name) not in old:  # it may be no more than a counter for a log
                warnings.warn(
                    f"remat: {what} has changed since the first run. If the result depends on it, "
                    "the gradients are wrong: pass it as an argument.",
                    stacklevel=1,
                )
            elif place == id(f.__globals__):
                raise _cannot_restore(what)
            else:
                (cell,) = (cell for cell in f.__closure__ or () if id(cell) == place)
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = old[place, name]
        return set(readers)

    def _behind_objects(self) -> list[FunctionType]:
        """The functions that may run as a method, a hook or an attribute that some code names."""
        names = set(_CALLED).union(*(words(f.__code__) for f in self._values))

        def held(x: Any) -> list[Any]:
            cls = x if isinstance(x, type) else type(x)
            members = [(name, y) for name, y in _members(cls) if y not in self._values]
            return [
                y
                for name, y in (*members, *attributes(x).items())
                if name in names or name.startswith("__") or isinstance(y, OrderedDict)
            ]

        while True:
            roots = [y for x in self._objects for y in held(x)]
            reached = walk(roots, lambda x: [*referents(x), *held(x)])
            found = [f for f in reached if isinstance(f, FunctionType)]
            if not (more := set[str]().union(*(words(f.__code__) for f in found)) - names):
                return found
            names |= more


def _nearby(x: Any) -> Iterable[Any]:
    if isinstance(x, (Tensor, nn.Module)):
        return ()
    held = (y for y in attributes(x).values() if isinstance(y, (nn.Module, torch.Generator)))
    return [*referents(x), *held]


@functools.lru_cache(maxsize=1024)
def _members(cls: type) -> list[tuple[str, FunctionType]]:
    """Its methods and properties, without torch's, which know nothing of the caller's variables."""
    own = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    members = [
        (name, x.fget if isinstance(x, property) else getattr(x, "__func__", x))
        for base in own
        for name, x in vars(base).items()
    ]
    return [(name, f) for name, f in members if isinstance(f, FunctionType)]


class _Copier:
    """Copies whatever leads to a `changed` variable, and gives the copies the old `values`."""

    def __init__(self, values: Values, changed: set[Variable]) -> None:
        self.values, self.changed = values, changed
        self.copies: dict[int, Any] = {}

    def copy(self, x: Any) -> Any:
        if not self.is_stale(x):
            return x
        if isinstance(x, FunctionType):
            return self.copies.get(id(x)) or self.copy_function(x)
        if isinstance(x, MethodType):
            return MethodType(self.copy(x.__func__), self.copy(x.__self__))
        if isinstance(x, functools.partial):
            return type(x)(self.copy(x.func), *self.copy(x.args), **self.copy(x.keywords))
        if optree.tree_is_leaf(x):
            raise _cannot_restore(f"a function in a {type(x).__name__} reads a variable that")
        return optree.tree_map(self.copy, x, is_leaf=lambda node: node is not x)

    def is_stale(self, x: Any) -> bool:
        def children(x: Any) -> Iterable[Any]:
            if isinstance(x, FunctionType):
                return [*self.values.get(x, {}).values(), x.__defaults__, x.__kwdefaults__]
            return referents(x)

        functions = (f for f in walk([x], children) if isinstance(f, FunctionType))
        return any(self.changed.intersection(self.values.get(f, ())) for f in functions)

    def copy_function(self, f: FunctionType) -> FunctionType:
        """The copy is made empty and filled later, since a function may refer to itself."""
        stale = {v: x for v, x in self.values[f].items() if v in self.changed or self.is_stale(x)}
        scope = self.copies.setdefault(id(f.__globals__), dict(f.__globals__))
        cells = tuple(
            self.copies.setdefault(id(cell), CellType()) if (id(cell), name) in stale else cell
            for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
        )
        copy = self.copies[id(f)] = FunctionType(f.__code__, scope, f.__name__, None, cells)
        copy.__defaults__, copy.__kwdefaults__ = self.copy((f.__defaults__, f.__kwdefaults__))
        vars(copy).update(vars(f))
        for (place, name), value in stale.items():
            if value is closures.UNBOUND:
                continue
            if place == id(f.__globals__):
                scope[name] = self.copy(value)
            else:
                self.copies[place].cell_contents = self.copy(value)
        return copy


def _cannot_restore(what: str) -> ValueError:
    return ValueError(
        f"remat: {what} has changed since the first run, so recomputing would give wrong "
        "gradients. Pass the value as an argument, or change it only after backward."
    )
