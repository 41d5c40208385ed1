"""What a function or a module can reach without being passed it."""

import dis
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

# An outer or a global variable: the id of its cell or of its module's dict, and its name.
Variable = tuple[int, str]

UNBOUND = object()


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


def variables(f: FunctionType) -> dict[Variable, Any]:
    """The outer and global variables that `f` names, with their values."""
    cells = zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
    outer = {(id(cell), name): _contents(cell) for name, cell in cells}
    return outer | {(id(f.__globals__), name): value for name, value in _globals(f).items()}


def assigned(f: FunctionType) -> set[Variable]:
    """Those of its `variables` that `f` assigns to."""
    names = _names(f.__code__, "STORE_DEREF", "STORE_GLOBAL")
    return {variable for variable in variables(f) if variable[1] in names}


@functools.lru_cache(maxsize=4096)
def words(code: CodeType) -> frozenset[str]:
    """The names and strings in `code` and the functions inside it: all that it can look up."""
    inner = [words(x) for x in code.co_consts if isinstance(x, CodeType)]
    return frozenset(code.co_names).union([x for x in code.co_consts if type(x) is str], *inner)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def _globals(f: FunctionType) -> dict[str, Any]:
    names = _names(f.__code__, "LOAD_GLOBAL", "STORE_GLOBAL")
    return {name: f.__globals__.get(name, UNBOUND) for name in names}


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType, *instructions: str) -> set[str]:
    """The names that these instructions refer to, in `code` and the functions inside it."""
    names = {op.argval for op in dis.get_instructions(code) if op.opname in instructions}
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names.union(*(_names(constant, *instructions) for constant in inner))
