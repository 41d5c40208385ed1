"""What a function or a module can reach without being passed it."""

import contextlib
import dis
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_UNBOUND = object()


def walk(roots: Iterable[Any], children: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """The roots and everything that `children` leads to from them, each once."""
    seen: dict[int, Any] = {}
    stack = list(roots)
    while stack:
        node = stack.pop()
        if id(node) not in seen:
            seen[id(node)] = node
            yield node
            stack.extend(children(node))


def referents(x: Any) -> Iterable[Any]:
    """What a container or a callable holds. Of other objects, see `attributes`."""
    if isinstance(x, (list, tuple, set, frozenset)):
        return x
    if isinstance(x, dict):
        return x.values()
    if isinstance(x, CellType):
        return [_contents(x)]
    if isinstance(x, FunctionType):
        # A function that was imported is a library's, and knows nothing of the caller's model.
        own = [
            value
            for value in _globals(x).values()
            if not isinstance(value, FunctionType) or value.__globals__ is x.__globals__
        ]
        return [x.__closure__, x.__defaults__, x.__kwdefaults__, *own]
    if isinstance(x, (MethodType, BuiltinMethodType)):
        return [x.__self__, getattr(x, "__func__", None)]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    return [x()] if isinstance(x, weakref.ref) else ()


def attributes(x: Any) -> dict[str, Any]:
    """The attributes of an instance that is not a tensor or a function."""
    opaque = (type, ModuleType, FunctionType, MethodType, functools.partial, Tensor)
    return {} if isinstance(x, opaque) else getattr(x, "__dict__", {})


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _globals(f: FunctionType) -> dict[str, Any]:
    return {name: f.__globals__[name] for name in _names(f.__code__) if name in f.__globals__}


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> list[str]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names + [name for constant in inner for name in _names(constant)]


class Surroundings:
    """The modules, generators and outer variables that `roots` can reach, as they are now."""

    def __init__(self, *roots: Any) -> None:
        found = list(walk(roots, _nearby))
        self.modules = [x for x in found if isinstance(x, nn.Module)]
        owners = (owner for module in self.modules for owner in module.modules())
        held = (x for owner in owners for x in vars(owner).values())
        self.generators = [x for x in (*found, *held) if type(x) is torch.Generator]
        cells = [(x, _contents(x)) for x in found if isinstance(x, CellType)]
        self._cells = [(cell, value) for cell, value in cells if value is not _UNBOUND]
        self._globals = [(x.__globals__, _globals(x)) for x in found if isinstance(x, FunctionType)]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For a while, give the variables the values that they had. A loop may have moved on."""
        with contextlib.ExitStack() as stack:
            for cell, value in self._cells:
                if _contents(cell) is _UNBOUND:
                    stack.callback(delattr, cell, "cell_contents")
                else:
                    stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = value
            for scope, values in self._globals:
                stack.callback(scope.update, {name: scope[name] for name in values.keys() & scope})
                scope.update(values)
            yield


def _nearby(x: Any) -> Iterable[Any]:
    if isinstance(x, (Tensor, nn.Module)):
        return ()
    held = (y for y in attributes(x).values() if isinstance(y, (nn.Module, torch.Generator)))
    return [*referents(x), *held]
