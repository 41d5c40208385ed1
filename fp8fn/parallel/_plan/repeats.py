"""Blocks that repeat an earlier one. A probe passes over them, and they get that one's plan."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from fp8fn._internals import has_hooks
from fp8fn._names import is_inside

T = TypeVar("T")


def block_lists(module: nn.Module, prefix: str = "") -> list[list[str]]:
    """The names of the items of each outermost module list."""
    children = [(f"{prefix}{name}", child) for name, child in module.named_children()]
    if isinstance(module, nn.ModuleList):
        return [[name for name, _ in children]]
    return [found for name, child in children for found in block_lists(child, f"{name}.")]


def find_repeats(module: nn.Module) -> dict[str, str]:
    """For each block that repeats one, the name of that one.

    The first two of a kind both run, since the first may hand something on. So does a list's last.
    """
    repeats: dict[str, str] = {}
    for names in block_lists(module):
        alike: dict[str, list[str]] = {}
        for index, name in enumerate(names[:-1]):
            kind = _describe(module.get_submodule(name), index, len(names))
            alike.setdefault(kind, []).append(name)
        repeats |= {name: group[1] for group in alike.values() for name in group[2:]}
    return repeats


def _describe(block: nn.Module, index: int, count: int) -> str:
    """All that may tell a block from another, but for its number."""
    facts: list[Any] = [(name, x.shape) for name, x in block.named_parameters()]
    for name, owner in block.named_modules():
        is_changed = has_hooks(owner) or "forward" in vars(owner)
        facts.append((name, id(owner) if is_changed else id(type(owner))))
        for key, x in vars(owner).items():
            if isinstance(x, (int, float, str)) and not (key.startswith("layer") and x == index):
                facts.append((key, x))
        lists = getattr(getattr(owner, "config", None), "__dict__", {}).values()
        facts += [x[index] for x in lists if isinstance(x, (list, tuple)) and len(x) == count]
    return repr(facts)


def pass_over(module: nn.Module, repeats: Mapping[str, str]) -> None:
    """Each repeat returns its hidden states, with whatever else its original last returned."""
    results: dict[nn.Module, Any] = {}

    def forward_like(original: nn.Module) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden, result = args[0] if args else kwargs["hidden_states"], results[original]
            return (hidden, *result[1:]) if isinstance(result, (tuple, list)) else hidden

        return forward

    for original in set(repeats.values()):
        layer = module.get_submodule(original)
        layer.register_forward_hook(lambda block, _, result: results.update({block: result}))
    for name, original in repeats.items():
        vars(module.get_submodule(name))["forward"] = forward_like(module.get_submodule(original))


def renamed(table: Mapping[str, T], original: str, repeat: str) -> dict[str, T]:
    """The entries for what is inside `original`, under the names that `repeat` has for it."""
    inside = {name: x for name, x in table.items() if is_inside(name, original)}
    return {repeat + name.removeprefix(original): x for name, x in inside.items()}
