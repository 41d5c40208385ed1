"""Finding the linear layers that a module calls on one input, such as q, k and v.

The first of them runs the others ahead of their calls. A layer takes that result only if it gets
the very same tensor, so a wrong guess here would cost time and change no result.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from fp8fn._internals import has_hooks
from fp8fn._recipe import Recipe

_UNCONDITIONAL = (ast.Assign, ast.AnnAssign, ast.Expr, ast.Return)
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp)


def link_siblings(owner: nn.Module, copy: nn.Module, recipes: Mapping[int, Recipe]) -> None:
    """Link such layers in the skeleton's `copy` of `owner`. `recipes` is by the id of a layer."""
    layers = {
        name: layer
        for name, layer in owner.named_children()
        if type(layer) is nn.Linear and id(layer) in recipes and not has_hooks(layer)
    }
    for names in _calls_by_input(type(owner).forward) if len(layers) > 1 else ():
        names = [name for name in names if name in layers]
        kinds = {(recipes[id(layers[name])], layers[name].in_features) for name in names}
        members = [copy.get_submodule(name) for name in names]
        if len(names) > 1 and len(kinds) == 1 and not any(m.fp8_sibling for m in members):
            for name, member in zip(names, members, strict=True):
                vars(member)["fp8_sibling"] = name
            vars(members[0])["fp8_followers"] = tuple(members[1:])


@functools.cache
def _calls_by_input(forward: Any) -> list[list[str]]:
    """For each value of a variable, the attributes that `forward` always calls on it, in order."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
    except (OSError, TypeError, SyntaxError):  # there is no source to read
        return []
    if not isinstance(function, ast.FunctionDef):
        return []
    found: list[list[str]] = []
    current: dict[str, list[str]] = {}
    for statement in function.body:
        for attribute, variable in (
            _calls(statement) if isinstance(statement, _UNCONDITIONAL) else ()
        ):
            if variable not in current:
                found.append(current.setdefault(variable, []))
            current[variable].append(attribute)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                current.pop(node.id, None)
            elif isinstance(node, ast.Return):
                current.clear()
    # A layer that is called in two places could be handed the other one's result.
    used = [node.attr for node in ast.walk(function) if isinstance(node, ast.Attribute)]
    return [[name for name in names if used.count(name) == 1] for names in found]


def _calls(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each `self.attribute(variable)` that `node` is sure to evaluate."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), attribute), [ast.Name(variable)], []):
            yield attribute, variable
        case _ if not isinstance(node, _CONDITIONAL):
            for child in ast.iter_child_nodes(node):
                yield from _calls(child)
