"""What the arguments of `transform` select: layers, their recipes, and modules to recompute."""

import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from fp8fn._checks import nearest, some
from fp8fn._model.huggingface.adapters import adapter_modules, base_layer, base_model, check_pure
from fp8fn._model.huggingface.modules import check_no_checkpointing
from fp8fn._model.linear import Fp8Linear, LinearConfig, is_linear, obstacle
from fp8fn._names import is_inside
from fp8fn._recipe import Recipe, quantizes, resolve

Globs = str | Iterable[str]
Recipes = str | Recipe | Mapping[str, str | Recipe]

_ADAPTER = "an adapter"


class Selected(NamedTuple):
    """A `Selection`, by the submodules of one copy of the module."""

    linears: dict[nn.Module, LinearConfig]
    recomputed: set[nn.Module]

    def fusable_recipe(self, layer: nn.Module) -> Recipe | None:
        """The recipe of a layer, or its base layer, that is in FP8 and may run with others."""
        base = base_layer(layer)
        fusable = self.is_in_fp8(base) and self.recomputed.isdisjoint([layer, base])
        return self.linears[base].recipe if fusable else None

    def is_in_fp8(self, layer: nn.Module) -> bool:
        return layer in self.linears and quantizes(self.linears[layer].recipe)


class Selection(NamedTuple):
    """By the names of submodules.

    Attributes:
        recipes: the recipe of each linear layer that is converted.
        left_out: for each other linear layer, why it stays in high precision.
        recomputed: the modules that run again in backward.
        compiled: the modules that are compiled one by one.
        idle: the adapters that were left out of a delayed recipe. Each still has an entry in the
            state, which nothing reads, so that a state fits whether adapters are in FP8 or not.
    """

    recipes: dict[str, Recipe]
    left_out: dict[str, str]
    recomputed: list[str]
    compiled: list[str]
    idle: list[str]

    @property
    def usual_recipe(self) -> Recipe:
        return Counter(self.recipes.values()).most_common(1)[0][0]

    @property
    def own_layers(self) -> int:
        """The number of linear layers, but for the adapters that stay in high precision."""
        return len(self.recipes) + sum(reason != _ADAPTER for reason in self.left_out.values())

    def within(self, module: nn.Module) -> Selected:
        at = module.get_submodule
        linears = {at(n): LinearConfig.of(n, at(n), recipe) for n, recipe in self.recipes.items()}
        return Selected(linears, set(map(at, self.recomputed)))


def select(
    module: nn.Module, recipe: Recipes, skip: Globs, remat: Globs, compile: Globs = ()
) -> Selection:
    if not isinstance(module, nn.Module):
        raise TypeError(f"transform: module must be an nn.Module, not {type(module).__name__}.")
    if any(isinstance(part, Fp8Linear) for part in module.modules()):
        raise ValueError("transform: this module comes from to_module. Transform the original.")
    check_no_checkpointing(module)
    check_pure(module)
    linears = {name: m for name, m in module.named_modules() if is_linear(m)}
    recipes, adapters = _recipes(module, recipe, linears)
    left_out = _left_out(module, skip, linears, adapters)
    recomputed = _outermost(module, "remat", remat)
    return Selection(
        {name: recipes[name] for name in linears if name not in left_out},
        {name: left_out[name] for name in linears if name in left_out},
        recomputed,
        _compiled(module, compile, recomputed),
        [name for name in linears if left_out.get(name) == _ADAPTER and recipes[name].delayed],
    )


def _recipes(
    module: nn.Module, recipe: Recipes, linears: dict[str, nn.Module]
) -> tuple[dict[str, Recipe], set[str]]:
    """Each layer's recipe, and the adapters that did not get theirs from a glob for adapters."""
    added = adapter_modules(module)
    adapters = {name for name, layer in linears.items() if layer in added}
    if not isinstance(recipe, Mapping):
        return dict.fromkeys(linears, resolve(recipe)), adapters
    named: set[str] = set()
    chosen = dict.fromkeys(linears, resolve("rowwise"))
    matches = {glob: _matching(module, "recipe", glob, linears) for glob in recipe}
    for glob in sorted(matches, key=lambda glob: (-len(matches[glob]), glob != "*")):
        chosen |= dict.fromkeys(matches[glob], resolve(recipe[glob]))
        found = set(matches[glob])
        named = named | found if found <= adapters else named - found
    return chosen, adapters - named


def _left_out(
    module: nn.Module, skip: Globs, linears: dict[str, nn.Module], adapters: set[str]
) -> dict[str, str]:
    owners = dict(module.named_modules(remove_duplicate=False))
    chosen = dict.fromkeys(adapters, _ADAPTER)
    chosen |= dict.fromkeys(skipped(module, skip, linears), "skipped")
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
    return chosen | obstacles


def _listed(globs: Globs) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


def _no_match(argument: str, glob: str, kind: str, names: Iterable[str]) -> ValueError:
    return ValueError(
        f"transform: the {argument} glob {glob!r} matches no {kind}. Globs match whole names, "
        f"and the nearest are {nearest(glob, names) or 'none'}."
    )


def skipped(module: nn.Module, globs: Globs, layers: dict[str, nn.Module]) -> set[str]:
    return {name for glob in _listed(globs) for name in _matching(module, "skip", glob, layers)}


def matching_modules(module: nn.Module, fits: Callable[[str], bool]) -> list[nn.Module]:
    """The submodules whose names fit, or else those whose names did before PEFT wrapped them."""
    for root in (module, base_model(module)):
        if found := [m for name, m in root.named_modules(remove_duplicate=False) if fits(name)]:
            break
    return found


def _matching(
    module: nn.Module, argument: str, glob: str, layers: dict[str, nn.Module]
) -> list[str]:
    """The names of the `layers` that `glob` matches, or that lie in a module that it matches."""
    matches = matching_modules(module, lambda name: name == glob or fnmatchcase(name, glob))
    inside = {id(child) for owner in matches for child in owner.modules()}
    found = [name for name, layer in layers.items() if id(layer) in inside]
    if not found:
        raise _no_match(argument, glob, "linear layer", layers)
    return found


def _compiled(module: nn.Module, globs: Globs, recomputed: list[str]) -> list[str]:
    if not isinstance(globs, Iterable):
        raise TypeError(
            f"transform: compile takes globs on module names, such as ['model.layers.*'], "
            f"not {globs!r}."
        )
    names = _outermost(module, "compile", globs)
    for outer, name in itertools.product(recomputed, names):
        if is_inside(name, outer):
            raise ValueError(
                f"transform: {name!r} cannot be compiled apart from {outer!r}, which is "
                "recomputed. Make compile match that module, or one around it."
            )
    return names


def _names_a_part(glob: str, name: str) -> bool:
    """The glob "*" is the root's children: recomputing the whole model would save nothing."""
    return fnmatchcase(name, glob) and bool(name or not glob)


def _outermost(module: nn.Module, argument: str, globs: Globs) -> list[str]:
    """The names of the outermost modules that a glob matches. A list stands for its items."""
    matched: set[int] = set()
    for glob in _listed(globs):
        if not (matches := matching_modules(module, functools.partial(_names_a_part, glob))):
            everything = dict(module.named_modules(remove_duplicate=False))
            raise _no_match(argument, glob, "module", everything)
        matched |= {id(child) for owner in matches for child in owner.modules()}
    names, covered = [], set()
    for name, owner in module.named_modules():
        callable_ = type(owner).forward is not nn.Module.forward
        if id(owner) in matched and id(owner) not in covered and callable_:
            names.append(name)
            covered |= {id(child) for child in owner.modules()}
    return names
