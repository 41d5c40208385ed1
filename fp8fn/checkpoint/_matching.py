"""Which of the tensors in a model's files belongs to which of a module's."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from torch import nn

from fp8fn._checks import some
from fp8fn._text import printable
from fp8fn.checkpoint import _adapters
from fp8fn.checkpoint._module import Tensors, aliases, persistent_buffers
from fp8fn.checkpoint._stacking import Place, placed, stack_of
from fp8fn.checkpoint._stored import WHERE, Entry

Entries = dict[str, list[Entry]]

# Constants that older releases of transformers stored.
_OBSOLETE = (
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.(attn|attention)\.(masked_)?bias$",
)


def find(
    module: nn.Module, path: Path, found: list[Entry], *, rename: bool = True
) -> tuple[Entries, list[str]]:
    """`match` for all that the module needs from `path`. Only new adapters have no entry.

    Without `rename`, transformers has loaded the tensors, and they have their final names.
    """
    entries, unused = match(module, found, rename=rename)
    wanted: Tensors = dict(module.named_parameters()) | persistent_buffers(module)
    new = [names for names in _adapters.lora_names(module).values() if not entries.keys() & names]
    for name in itertools.chain(*new):
        del wanted[name]
    _check_fit(path, wanted, entries, unused)
    return entries, unused


def match(
    module: nn.Module, found: list[Entry], *, rename: bool = True, strict: bool = True
) -> tuple[Entries, list[str]]:
    """What the files hold for each tensor of the module, and the keys that belong to none.

    If `strict`, the pieces of a stack of experts become one entry, and tensors that transformers
    would rearrange in another way raise NotImplementedError.
    """
    base = _adapters.base_of(module)
    first_names = {alias: name for name, group in aliases(module).items() for alias in group}
    if _adapters.has_adapters(module):
        first_names |= {_adapters.base_name(module, k): name for k, name in first_names.items()}
    prefix = f"{getattr(base, 'base_model_prefix', '')}."
    expected = [*_OBSOLETE, *_ignored(base)]
    entries: Entries = {}
    pieces: dict[tuple[str, str], list[tuple[Place, Entry]]] = {}
    unused = []
    targets = placed(base, found, strict=strict) if rename else [(x.key, None) for x in found]
    for entry, (renamed, place) in zip(found, targets, strict=True):
        names = [n for k in (renamed, entry.key) for n in (k, prefix + k, k.removeprefix(prefix))]
        name = next((first_names[n] for n in names if n in first_names), None)
        if name and place and strict:
            pieces.setdefault((name, renamed), []).append((place, entry))
        elif name:
            entries.setdefault(name, []).append(entry)
        elif not _matches(entry.key, expected):
            unused.append(entry.key)
    for (name, _), own in pieces.items():
        stack = stack_of(name, list(module.get_parameter(name).shape), own)
        entries.setdefault(name, []).append(stack)
    for name in set(first_names.values()) - entries.keys():
        if original := entries.get(first_names.get(_adapters.original_name(name), name)):
            entries[name] = original
    return entries, unused


def dropped(module: nn.Module, found: list[Entry]) -> list[str]:
    """The keys of weights that transformers leaves out unasked, such as a head for drafting."""
    patterns = _ignored(_adapters.base_of(module))
    keys = [x.key for x in found if _matches(x.key, patterns) and not _matches(x.key, _OBSOLETE)]
    if not keys:  # as for most models, which spares them a second match
        return []
    entries, _ = match(module, found, strict=False)
    used = {entry.key for group in entries.values() for entry in group}
    return [key for key in keys if key not in used]


def _ignored(base: nn.Module) -> list[str]:
    return list(getattr(base, "_keys_to_ignore_on_load_unexpected", None) or ())


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)


def _check_fit(path: Path, wanted: Tensors, entries: Entries, unused: list[str]) -> None:
    problems = []
    if missing := [repr(name) for name in wanted if name not in entries]:
        problems.append(f"The files lack {some(missing, 20)}, and add {some(map(repr, unused))}.")
    for name, x in wanted.items():
        for entry in entries.get(name, ()):
            if entry.shape != list(x.shape):
                problems.append(f"{name!r} has shape {list(x.shape)}, but {entry.shape} there.")
            elif x.is_floating_point() != entry.is_float:
                problems.append(
                    f"{name!r} is {x.dtype}, but {entry.dtype} there. Is that model quantized?"
                )
    if problems:
        more = [f"And {len(problems) - 20} more."] if len(problems) > 20 else []
        lines = [f"{WHERE}: the module does not fit {printable(path)}.", *problems[:20], *more]
        raise ValueError("\n  ".join(lines))
