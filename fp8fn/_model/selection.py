"""What the arguments of `transform` select: layers, their recipes, and modules to recompute."""

import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from fp8fn._checks import nearest, some
from fp8fn._model import experts
from fp8fn._model.experts import ExpertsConfig
from fp8fn._model.huggingface.adapters import adapter_modules, base_layer, base_model, check_pure
from fp8fn._model.huggingface.experts import experts_layout, find_experts, parent_of, routers_of
from fp8fn._model.huggingface.modules import check_no_checkpointing
from fp8fn._model.linear import HIGH_PRECISION, Fp8Linear, LinearConfig, is_linear, obstacle
from fp8fn._names import is_inside
from fp8fn._recipe import Recipe, quantizes, resolve

Globs = str | Iterable[str]
Recipes = str | Recipe | Mapping[str, str | Recipe]

ADAPTER, ROUTER = "an adapter", "a router"


class Selected(NamedTuple):
    """A `Selection`, by the submodules of one copy of the module."""

    linears: dict[nn.Module, LinearConfig]
    experts: dict[nn.Module, ExpertsConfig]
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
        recipes: the recipe of each layer that is converted: a linear one, or a module of experts.
        left_out: for each other layer, why it stays in high precision.
        recomputed: the modules that run again in backward.
        compiled: the modules that are compiled one by one.
        idle: the adapters and routers that were left out of a delayed recipe. Each still has an
            entry in the state, which nothing reads, so that a state fits either way.
        experts: the modules of experts that run as grouped layers, even if they are skipped.
    """

    recipes: dict[str, Recipe]
    left_out: dict[str, str]
    recomputed: list[str]
    compiled: list[str]
    idle: list[str]
    experts: Sequence[str] = ()

    @property
    def usual_recipe(self) -> Recipe:
        return Counter(self.recipes.values()).most_common(1)[0][0]

    def within(self, module: nn.Module) -> Selected:
        at, recipes = module.get_submodule, self.recipes
        linears = [name for name in recipes if name not in self.experts]
        return Selected(
            {at(n): LinearConfig.of(n, at(n), recipes[n]) for n in linears},
            {
                at(n): ExpertsConfig.of(n, at(n), recipes.get(n, HIGH_PRECISION))
                for n in self.experts
            },
            set(map(at, self.recomputed)),
        )


def select(
    module: nn.Module, recipe: Recipes, skip: Globs, remat: Globs, compile: Globs = ()
) -> Selection:
    if not isinstance(module, nn.Module):
        raise TypeError(f"transform: module must be an nn.Module, not {type(module).__name__}.")
    if any(isinstance(part, (Fp8Linear, experts.Fp8Experts)) for part in module.modules()):
        raise ValueError("transform: this module comes from to_module. Transform the original.")
    check_no_checkpointing(module)
    check_pure(module)
    layers = {name: m for name, m in module.named_modules() if is_linear(m) or experts_layout(m)}
    recipes, apart = _recipes(module, recipe, layers)
    obstacles = {name: _obstacle(layer, parent_of(module, name)) for name, layer in layers.items()}
    left_out = _left_out(module, skip, layers, apart, obstacles)
    idle = [n for n, why in apart.items() if left_out[n] == why and recipes[n].delayed]
    recomputed = _outermost(module, "remat", remat)
    return Selection(
        {name: recipes[name] for name in layers if name not in left_out},
        {name: left_out[name] for name in layers if name in left_out},
        recomputed,
        _compiled(module, compile, recomputed),
        [name for name in idle if apart[name] == ADAPTER or not obstacles[name]],
        [name for name, layer in layers.items() if experts_layout(layer) and not obstacles[name]],
    )


def _recipes(
    module: nn.Module, recipe: Recipes, layers: dict[str, nn.Module]
) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Each layer's recipe, and the adapters and routers that no glob names by themselves."""
    added = adapter_modules(module)
    routers = [name for owner in find_experts(module) for name in routers_of(module, owner)]
    apart = {name: ROUTER for name in routers if name in layers}
    apart |= {name: ADAPTER for name, layer in layers.items() if layer in added}
    if not isinstance(recipe, Mapping):
        return dict.fromkeys(layers, resolve(recipe)), apart
    named: set[str] = set()
    chosen = dict.fromkeys(layers, resolve("rowwise"))
    matches = {glob: _matching(module, "recipe", glob, layers) for glob in recipe}
    for glob in sorted(matches, key=lambda glob: (-len(matches[glob]), glob != "*")):
        chosen |= dict.fromkeys(matches[glob], resolve(recipe[glob]))
        found = set(matches[glob])
        named = named | found if found <= apart.keys() else named - found
    return chosen, {name: why for name, why in apart.items() if name not in named}


def _obstacle(layer: nn.Module, parent: nn.Module) -> str | None:
    return (obstacle if is_linear(layer) else experts.obstacle)(layer, parent)


def _left_out(
    module: nn.Module,
    skip: Globs,
    layers: dict[str, nn.Module],
    apart: dict[str, str],
    reasons: dict[str, str | None],
) -> dict[str, str]:
    chosen = apart | dict.fromkeys(skipped(module, skip, layers), "skipped")
    obstacles = {name: why for name, why in reasons.items() if why and name not in chosen}
    blocked = [f"{name!r} ({reason})" for name, reason in obstacles.items()]
    if len(blocked) + len(chosen) == len(layers):
        raise ValueError(
            f"transform: no layer of {type(module).__name__} would be converted. It has "
            f"{len(layers)} linear layers, of which {len(chosen)} are skipped"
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
        raise _no_match(argument, glob, "linear layer or experts", layers)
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
