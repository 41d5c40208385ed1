"""A deep copy of a module that has no way back to the module or its weights."""

import copy
from collections.abc import Iterable
from types import CellType, FunctionType
from typing import Any

from torch import nn

from fp8fn._autodiff.closures import attributes, referents, walk
from fp8fn._internals import MANAGED_ATTRIBUTES


def copy_with_closures(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """`copy.deepcopy`, which also copies the functions that close over a part of `module`."""
    parts = _parts(module)

    def leads_back(x: Any) -> bool:
        return any(id(found) in parts for found in walk([x], _children))

    found = list(walk(module.modules(), _children))
    cells = [x for x in found if isinstance(x, CellType) and leads_back(x)]
    functions = [x for x in found if isinstance(x, FunctionType) and leads_back(x)]
    # The copies are made empty and filled later, since they and the module hold each other.
    memo.update({id(cell): CellType() for cell in cells})
    for f in functions:
        closure = tuple(memo.get(id(cell), cell) for cell in f.__closure__ or ())
        memo[id(f)] = FunctionType(f.__code__, f.__globals__, f.__name__, None, closure)
        vars(memo[id(f)]).update(vars(f))
    result = copy.deepcopy(module, memo)

    def moved(x: Any) -> Any:
        return copy.deepcopy(x, memo) if leads_back(x) else x

    for cell in cells:
        memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    for f in functions:
        memo[id(f)].__defaults__ = tuple(map(moved, f.__defaults__ or ()))
        memo[id(f)].__kwdefaults__ = {k: moved(x) for k, x in (f.__kwdefaults__ or {}).items()}
    return result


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


def _plain_attributes(x: Any) -> dict[str, Any]:
    managed = MANAGED_ATTRIBUTES if isinstance(x, nn.Module) else ()
    return {name: value for name, value in attributes(x).items() if name not in managed}


def _children(x: Any) -> Iterable[Any]:
    held = [*referents(x), *_plain_attributes(x).values()]
    return [*held, *x.children(), *x.parameters(False)] if isinstance(x, nn.Module) else held
