"""Finding the linear layers that a module calls on one input, such as q, k and v.

The first of them runs the others ahead of their calls. A layer takes that result only if it gets
the very same tensor, so a wrong guess here would cost time and change no result.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from torch import nn

from fp8fn._internals import has_hooks
from fp8fn._model.huggingface.adapters import base_layer
from fp8fn._model.selection import Selected

_UNCONDITIONAL = (ast.Assign, ast.AnnAssign, ast.Expr, ast.Return)
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp)


def match(module: nn.Module, selected: Selected) -> list[list[nn.Module]] | None:
    """The groups of such layers among the children of `module`, or under their adapters."""
    layers = {
        name: layer
        for name, child in module.named_children()
        if type(layer := base_layer(child)) is nn.Linear
        and selected.fusable_recipe(child)
        and not (has_hooks(child) or has_hooks(layer))
    }
    if len(layers) < 2 or "forward" in vars(module):
        return None
    calls = _calls_by_input(type(module).forward)
    groups: list[list[Any]] = [[layers[n] for n in names if n in layers] for names in calls]
    return [
        group
        for group in groups
        if len({(selected.fusable_recipe(layer), layer.in_features) for layer in group}) == 1
    ]


def link(module: nn.Module, groups: list[list[Any]]) -> None:
    for first, *others in groups:
        first.fp8_followers = tuple(others)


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
