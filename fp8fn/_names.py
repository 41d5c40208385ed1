"""Dotted names of submodules, as `named_modules` gives them."""

import re

_NUMBER = re.compile(r"(?<![^.])(?:0|[1-9][0-9]*)(?![^.])")


def fold_name(name: str, into: str = "*", *, every: bool = False) -> tuple[str, str]:
    """The name with `into` for its first number, or for `every` one, and that first number or "".

    >>> fold_name("layers.12.experts.3.w1"), fold_name("lm_head")
    (('layers.*.experts.3.w1', '12'), ('lm_head', ''))
    """
    first = _NUMBER.search(name)
    return _NUMBER.sub(into, name, count=0 if every else 1), first[0] if first else ""


def join_name(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def is_inside(name: str, outer: str) -> bool:
    return name != outer and name.startswith(join_name(outer, ""))
