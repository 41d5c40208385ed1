"""Choosing parameters by their names: the keys on the way to each, joined with dots."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from fp8fn._checks import nearest
from fp8fn._internals import key_name, torch_pytree

Decay = Callable[[Tensor], bool] | str | Iterable[str] | None
Decayed = Callable[[Tensor], bool] | tuple[str, ...] | None  # a `Decay` that has been checked


def as_globs(where: str, argument: str, globs: Any) -> tuple[str, ...]:
    listed = (
        tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else (globs,)
    )
    if not all(isinstance(glob, str) for glob in listed):
        raise TypeError(
            f"{where}: {argument} takes globs on the names of parameters, such as '*.weight', "
            f"not {globs!r}."
        )
    return listed


def as_decayed(where: str, decay: Decay) -> Decayed:
    return decay if decay is None or callable(decay) else as_globs(where, "decay", decay)


def which_decay(where: str, decay: Decayed, params: Any, leaves: Sequence[Tensor]) -> list[bool]:
    """For each of the `leaves` of `params`, whether it is decayed."""
    if decay is None or callable(decay):
        return [decay is None or bool(decay(leaf)) for leaf in leaves]
    return [index >= 0 for index in narrowest(where, names_of(params), decay)]


def names_of(params: Any) -> tuple[str, ...]:
    """In the order of `align`."""
    pairs, _ = torch_pytree.tree_flatten_with_path(params)
    return tuple([".".join([key_name(key) for key in path]) for path, x in pairs if x is not None])


@torch.compiler.assume_constant_result
def narrowest(where: str, names: tuple[str, ...], globs: tuple[str, ...]) -> tuple[int, ...]:
    """For each name, the index of the glob that matches it and the fewest others, or -1.

    A glob that matches a module, as "lm_head" does, matches the parameters in it. Of equals the
    last wins, but never "*", as for the recipes of `transform`.
    """
    return _narrowest(where, names, globs)


@functools.lru_cache(maxsize=64)
def _narrowest(where: str, names: tuple[str, ...], globs: tuple[str, ...]) -> tuple[int, ...]:
    owners = [list(itertools.accumulate(name.split("."), "{}.{}".format)) for name in names]
    matches = [
        [i for i, own in enumerate(owners) if glob in own or any(fnmatchcase(n, glob) for n in own)]
        for glob in globs
    ]
    chosen: dict[int, int] = {}
    for index in sorted(range(len(globs)), key=lambda i: (len(matches[i]), globs[i] == "*", -i)):
        found = matches[index]
        if not found:
            raise ValueError(
                f"{where}: the glob {globs[index]!r} matches no parameter that it was given. Globs "
                f"match whole names, and the nearest are {nearest(globs[index], names) or 'none'}."
            )
        chosen = dict.fromkeys(found, index) | chosen
    return tuple(chosen.get(i, -1) for i in range(len(names)))
