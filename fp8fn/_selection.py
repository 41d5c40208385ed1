"""Which modules the globs given to `transform` select."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from fp8fn._checks import nearest

Globs = str | Iterable[str]


def _listed(globs: Globs) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


def _no_match(argument: str, glob: str, kind: str, names: Iterable[str]) -> ValueError:
    return ValueError(
        f"transform: the {argument} glob {glob!r} matches no {kind}. Globs match whole names, "
        f"and the nearest are {nearest(glob, names) or 'none'}."
    )


def skipped(module: nn.Module, globs: Globs, layers: dict[str, nn.Module]) -> set[str]:
    """The names of the `layers` that a glob matches, or that lie in a module that one matches."""
    names: set[str] = set()
    everything = dict(module.named_modules(remove_duplicate=False))
    for glob in _listed(globs):
        matches = (owner for name, owner in everything.items() if fnmatchcase(name, glob))
        inside = {id(child) for owner in matches for child in owner.modules()}
        found = {name for name, layer in layers.items() if id(layer) in inside}
        if not found:
            raise _no_match("skip", glob, "linear layer", layers)
        names |= found
    return names


def recomputed(module: nn.Module, globs: Globs) -> list[str]:
    """The names of the outermost modules that a glob matches. A list stands for its items."""
    everything = dict(module.named_modules(remove_duplicate=False))
    matched: set[int] = set()
    for glob in _listed(globs):
        # "*" is the root's children: recomputing the whole model at once would save nothing.
        matches = [
            m for name, m in everything.items() if fnmatchcase(name, glob) and (name or not glob)
        ]
        if not matches:
            raise _no_match("remat", glob, "module", everything)
        matched |= {id(child) for owner in matches for child in owner.modules()}
    names, covered = [], set()
    for name, owner in module.named_modules():
        callable_ = type(owner).forward is not nn.Module.forward
        if id(owner) in matched and id(owner) not in covered and callable_:
            names.append(name)
            covered |= {id(child) for child in owner.modules()}
    return names
