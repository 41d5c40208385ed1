"""Copies of a module that have no way back to it, not even through a hook's closure."""

import copy
from collections import OrderedDict
from collections.abc import Container, Iterable
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import nn

from fp8fn._autodiff.closures import attributes, referents, walk
from fp8fn._internals import MANAGED_ATTRIBUTES, fill_copy

T = TypeVar("T")

_CONTAINERS = (dict, OrderedDict, list, set)


class Closures:
    """The functions that a module holds and that close over a part of it."""

    def __init__(self, module: nn.Module) -> None:
        self._parts = _parts(module)
        held = walk(module.modules(), _children)
        found = [
            x for x in held if type(x) in (CellType, FunctionType) and _leads_to(self._parts, x)
        ]
        self._cells = [x for x in found if isinstance(x, CellType)]
        self._functions = [x for x in found if isinstance(x, FunctionType)]

    def deepcopy(self, value: T, memo: dict[int, Any]) -> T:
        """`copy.deepcopy`, which copies these functions too."""
        # The copies are made empty and filled later, since they and the module hold each other.
        memo.update({id(cell): CellType() for cell in self._cells})
        for f in self._functions:
            closure = tuple(memo.get(id(cell), cell) for cell in f.__closure__ or ())
            memo[id(f)] = FunctionType(f.__code__, f.__globals__, f.__name__, None, closure)
            vars(memo[id(f)]).update(vars(f))
        result = copy.deepcopy(value, memo)

        def moved(x: Any) -> Any:
            return copy.deepcopy(x, memo) if _leads_to(self._parts, x) else x

        for cell in self._cells:
            memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
        for f in self._functions:
            memo[id(f)].__defaults__ = tuple(map(moved, f.__defaults__ or ()))
            memo[id(f)].__kwdefaults__ = {k: moved(x) for k, x in (f.__kwdefaults__ or {}).items()}
        return result


class ShallowCopier:
    """Copies a module and its submodules in a few microseconds each.

    A copy has its own dicts, lists and sets, and its own version of each attribute that leads to a
    submodule. It shares all else with the original, such as tensors and configs.
    """

    def __init__(self, module: nn.Module) -> None:
        self._modules, self._closures = dict(module.named_modules()), Closures(module)
        owners = set(map(id, self._modules.values()))
        torchs = vars(nn.Module())
        self._containers: dict[str, list[str]] = {}
        self._links: dict[str, dict[str, Any]] = {}
        for name, owner in self._modules.items():
            added = {key: x for key, x in vars(owner).items() if key not in torchs}
            self._containers[name] = [key for key, x in added.items() if type(x) in _CONTAINERS]
            if links := {k: x for k, x in _plain_attributes(owner).items() if _leads_to(owners, x)}:
                self._links[name] = links

    def copy(self) -> dict[str, Any]:
        """The copies, by the names of the submodules."""
        copies = {name: object.__new__(type(owner)) for name, owner in self._modules.items()}
        memo = {id(owner): copies[name] for name, owner in self._modules.items()}
        for name, owner in self._modules.items():
            fill_copy(copies[name], owner, memo)
            for key in self._containers[name]:
                vars(copies[name])[key] = vars(owner)[key].copy()
        for name, links in self._closures.deepcopy(self._links, memo).items():
            vars(copies[name]).update(links)
        return copies


def check_separate(skeleton: nn.Module, module: nn.Module) -> None:
    """The skeleton may reach weights only where `functional_call` puts them in."""
    originals = _parts(module)
    tensors = {id(x): name for name, x in (*skeleton.named_parameters(), *skeleton.named_buffers())}
    owners = {id(owner) for owner in skeleton.modules()}
    for prefix, owner in skeleton.named_modules():
        for name, value in _plain_attributes(owner).items():
            where = f"{prefix}.{name}".lstrip(".")
            for x in walk([value], lambda x: () if id(x) in owners else _children(x)):
                if id(x) in tensors:
                    raise ValueError(
                        f"transform: {where!r} holds {tensors[id(x)]!r} directly, so it would not "
                        "see the value that apply is given. Read the tensor from its module each "
                        "time, or keep it in an nn.ParameterList."
                    )
                if id(x) in originals:
                    raise ValueError(
                        f"transform: {where!r} refers to {originals[id(x)]} in a way that cannot "
                        "be copied, such as a global variable or a weak reference, so it would "
                        "use the original weights. Use a method of the module, or a hook's "
                        "module argument."
                    )


def _parts(module: nn.Module) -> dict[int, str]:
    named = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
    return {id(x): repr(name) if name else "the module" for name, x in named}


def _leads_to(ids: Container[int], x: Any) -> bool:
    return any(id(found) in ids for found in walk([x], _children))


def _plain_attributes(x: Any) -> dict[str, Any]:
    managed = MANAGED_ATTRIBUTES if isinstance(x, nn.Module) else ()
    return {name: value for name, value in attributes(x).items() if name not in managed}


def _children(x: Any) -> Iterable[Any]:
    held = [*referents(x), *_plain_attributes(x).values()]
    return [*held, *x.children(), *x.parameters(False)] if isinstance(x, nn.Module) else held
