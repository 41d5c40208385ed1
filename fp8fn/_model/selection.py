"""What the arguments of `transform` select: layers, their recipes, and modules to recompute."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from fp8fn._checks import nearest, some
from fp8fn._model.skeleton import is_linear, join_name, obstacle
from fp8fn._recipe import Recipe, resolve

Globs = str | Iterable[str]
Recipes = str | Recipe | Mapping[str, str | Recipe]
Reasons = dict[str, str | None]  # for each linear layer, why it is left out, if it is


@dataclass(frozen=True)
class Selection:
    """By the names of submodules.

    Attributes:
        recipes: the recipe of each linear layer that is converted.
        left_out: for each other linear layer, why it stays in high precision.
        recomputed: the modules that run again in backward.
    """

    recipes: dict[str, Recipe]
    left_out: dict[str, str]
    recomputed: list[str]

    @staticmethod
    def of(
        recipe: Recipe | Mapping[str, Recipe], reasons: Reasons, recomputed: list[str]
    ) -> "Selection":
        each = recipe if isinstance(recipe, Mapping) else dict.fromkeys(reasons, recipe)
        recipes = {name: each[name] for name, reason in reasons.items() if reason is None}
        return Selection(recipes, {name: why for name, why in reasons.items() if why}, recomputed)

    @property
    def usual_recipe(self) -> Recipe:
        return Counter(self.recipes.values()).most_common(1)[0][0]


def select(
    module: nn.Module, recipe: Recipes, skip: Globs, remat: Globs
) -> tuple[dict[str, Recipe], Reasons, list[str]]:
    """The arguments of `Selection.of`."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"transform: module must be an nn.Module, not {type(module).__name__}.")
    if any(getattr(owner, "gradient_checkpointing", False) is True for owner in module.modules()):
        raise ValueError(
            "transform: the module's own gradient checkpointing cannot work in a pure function. "
            "Call gradient_checkpointing_disable(), and pass remat=[...] instead."
        )
    linears = {name: m for name, m in module.named_modules() if is_linear(m)}
    recipes, left_out = _recipes(module, recipe, linears), _left_out(module, skip, linears)
    return (
        recipes,
        {name: left_out.get(name) for name in linears},
        outermost(module, "remat", remat),
    )


def _recipes(
    module: nn.Module, recipe: Recipes, linears: dict[str, nn.Module]
) -> dict[str, Recipe]:
    if not isinstance(recipe, Mapping):
        return dict.fromkeys(linears, resolve(recipe))
    chosen = dict.fromkeys(linears, resolve("rowwise"))
    matches = {glob: _matching(module, "recipe", glob, linears) for glob in recipe}
    for glob in sorted(matches, key=lambda glob: (-len(matches[glob]), glob != "*")):
        chosen |= dict.fromkeys(matches[glob], resolve(recipe[glob]))
    return chosen


def _left_out(module: nn.Module, skip: Globs, linears: dict[str, nn.Module]) -> dict[str, str]:
    owners = dict(module.named_modules(remove_duplicate=False))
    chosen = skipped(module, skip, linears)
    obstacles = {
        name: reason
        for name, layer in linears.items()
        if name not in chosen and (reason := obstacle(layer, owners[name.rpartition(".")[0]]))
    }
    blocked = [f"{name!r} ({reason})" for name, reason in obstacles.items()]
    if len(blocked) + len(chosen) == len(linears):
        raise ValueError(
            f"transform: no layer of {type(module).__name__} would be converted. It has "
            f"{len(linears)} linear layers, of which {len(chosen)} are skipped"
            + (f", and these cannot be converted: {some(blocked)}." if blocked else ".")
        )
    if blocked:
        warnings.warn(
            f"transform: these layers stay in high precision: {some(blocked)}. List them in skip "
            "to accept that.",
            stacklevel=4,
        )
    return dict.fromkeys(chosen, "skipped") | obstacles


def _listed(globs: Globs) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


def _no_match(argument: str, glob: str, kind: str, names: Iterable[str]) -> ValueError:
    return ValueError(
        f"transform: the {argument} glob {glob!r} matches no {kind}. Globs match whole names, "
        f"and the nearest are {nearest(glob, names) or 'none'}."
    )


def skipped(module: nn.Module, globs: Globs, layers: dict[str, nn.Module]) -> set[str]:
    return {name for glob in _listed(globs) for name in _matching(module, "skip", glob, layers)}


def _matching(
    module: nn.Module, argument: str, glob: str, layers: dict[str, nn.Module]
) -> list[str]:
    """The names of the `layers` that `glob` matches, or that lie in a module that it matches."""
    everything = module.named_modules(remove_duplicate=False)
    matches = (owner for name, owner in everything if name == glob or fnmatchcase(name, glob))
    inside = {id(child) for owner in matches for child in owner.modules()}
    found = [name for name, layer in layers.items() if id(layer) in inside]
    if not found:
        raise _no_match(argument, glob, "linear layer", layers)
    return found


def to_compile(module: nn.Module, globs: Globs, recomputed: list[str]) -> list[str]:
    """The names of the modules that are compiled one by one."""
    if not isinstance(globs, Iterable):
        raise TypeError(
            f"transform: compile takes globs on module names, such as ['model.layers.*'], "
            f"not {globs!r}."
        )
    names = outermost(module, "compile", globs)
    for outer, name in itertools.product(recomputed, names):
        if name != outer and name.startswith(join_name(outer, "")):
            raise ValueError(
                f"transform: {name!r} cannot be compiled apart from {outer!r}, which is "
                "recomputed. Make compile match that module, or one around it."
            )
    return names


def outermost(module: nn.Module, argument: str, globs: Globs) -> list[str]:
    """The names of the outermost modules that a glob matches. A list stands for its items."""
    everything = dict(module.named_modules(remove_duplicate=False))
    matched: set[int] = set()
    for glob in _listed(globs):
        # "*" is the root's children: recomputing the whole model at once would save nothing.
        matches = [
            m for name, m in everything.items() if fnmatchcase(name, glob) and (name or not glob)
        ]
        if not matches:
            raise _no_match(argument, glob, "module", everything)
        matched |= {id(child) for owner in matches for child in owner.modules()}
    names, covered = [], set()
    for name, owner in module.named_modules():
        callable_ = type(owner).forward is not nn.Module.forward
        if id(owner) in matched and id(owner) not in covered and callable_:
            names.append(name)
            covered |= {id(child) for child in owner.modules()}
    return names
