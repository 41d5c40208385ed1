"""Which tensors of a model's files make up a stack of experts, by transformers' own rules."""

import itertools
import re
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8fn._checks import some
from fp8fn.checkpoint._dense_experts import is_split_when_compressed
from fp8fn.checkpoint._stacks import each_expert
from fp8fn.checkpoint._stored import WHERE, Entry

_INDEX = re.compile(r"\.(\d+)\.[^.]+\.weight$")
_MERGE, _JOIN, _TRANSPOSE = ("MergeModulelist", 0), ("Concatenate", 1), ("Transpose", 1, 2)


class Place(NamedTuple):
    """Where a stored tensor goes in its stack.

    Attributes:
        expert: its index, or None if the tensor has all experts.
        part: its index among the `parts` whose rows are joined, such as gate and up.
        transposed: whether the joined matrix is then transposed. None leaves it to the shapes.
    """

    expert: int | None
    part: int
    parts: list[str]
    transposed: bool | None


def placed(
    module: nn.Module, found: list[Entry], *, strict: bool
) -> list[tuple[str, Place | None]]:
    """The name that transformers loads each entry into, and its place if that is a stack.

    If `strict`, tensors that it would rearrange in another way raise NotImplementedError.
    """
    keys = [entry.key for entry in found]
    if not hasattr(module, "base_model_prefix"):
        return [(key, None) for key in keys]
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    converters = _llama4_rules() if any(map(is_split_when_compressed, module.modules())) else []
    for rule in get_model_conversion_mapping(module):
        if isinstance(rule, WeightRenaming):
            keys = [rule.rename_source_key(key)[0] for key in keys]
        else:
            converters.append(rule)
    results, others = [], []
    for entry, key in zip(found, keys, strict=True):
        place = None
        for rule in converters:
            name, pattern = rule.rename_source_key(key)
            if pattern is None:
                continue
            if not _stacks(rule, entry):
                others.append(repr(key))
            elif place := _place(rule, pattern, key):
                key = name
            break
        results.append((key, place))
    if strict and others:
        raise NotImplementedError(
            f"{WHERE}: transformers fuses or rearranges {some(others)} when it loads them, "
            "which this function cannot. Load the model with transformers, and shard it."
        )
    return results


def _llama4_rules() -> list[Any]:
    """Its FP8 files hold those dense layers, for which transformers needs no rule."""
    from transformers import core_model_loading as loading

    return [
        loading.WeightConverter(
            [f"feed_forward.experts.*.{part}_proj.weight" for part in stack.split("_")],
            f"feed_forward.experts.{stack}_proj",
            [loading.MergeModulelist(0), loading.Concatenate(1), loading.Transpose(1, 2)],
        )
        for stack in ("gate_up", "down")
    ]


def _steps(rule: Any) -> list[tuple[Any, ...]]:
    return [
        (type(op).__name__, *(getattr(op, n) for n in ("dim", "dim0", "dim1") if hasattr(op, n)))
        for op in rule.operations
    ]


def _stacks(rule: Any, entry: Entry) -> bool:
    """Whether the rule only stacks matrices, joins their rows and transposes, in this order."""
    steps = _steps(rule)
    known = steps == [step for step in (_MERGE, _JOIN, _TRANSPOSE) if step in steps]
    return known and len(rule.target_patterns) == 1 and (_MERGE in steps or len(entry.shape) == 3)


def _place(rule: Any, pattern: str, key: str) -> Place | None:
    """None for a tensor that only looks like an expert's weight, such as a packed one."""
    steps, index = _steps(rule), _INDEX.search(key)
    if _MERGE in steps and not index:
        return None
    by_shape = getattr(rule.operations[-1], "check_dims", False)
    return Place(
        int(index[1]) if index and _MERGE in steps else None,
        rule.source_patterns.index(pattern),
        rule.source_patterns,
        None if by_shape else _TRANSPOSE in steps,
    )


def stack_of(name: str, shape: list[int], pieces: list[tuple[Place, Entry]]) -> Entry:
    """One entry for all `pieces`, which must fill the module's stack `name` exactly."""
    (_, _, parts, transposed), first = pieces[0]
    transposed = first.shape != shape if transposed is None else transposed
    count, *matrix = shape
    rows, columns = matrix[::-1] if transposed else matrix
    grid: dict[tuple[int, int], Entry] = {}
    problems = []
    for place, entry in pieces:
        fitting = [count] * (place.expert is None) + [rows // len(parts), columns]
        if entry.shape != fitting:
            problems.append(f"{entry.key!r} has shape {entry.shape}, and not {fitting}")
        elif not entry.is_float:
            problems.append(f"{entry.key!r} is {entry.dtype}, without a scale for FP8")
        own = [(place.expert, entry)] if place.expert is not None else enumerate(each_expert(entry))
        for expert, part in own:
            if expert >= count or grid.setdefault((expert, place.part), part) is not part:
                problems.append(f"{entry.key!r} is one too many")
    for expert, index in itertools.product(range(count), range(len(parts))):
        if (expert, index) not in grid:
            part_name = parts[index].replace("\\", "").removesuffix(".weight").rpartition(".")[2]
            problems.append(f"the {part_name} of expert {expert} is missing")
    if problems:
        raise ValueError(
            f"{WHERE}: the files do not hold the {count} experts of {name!r}: {some(problems)}."
        )
    experts = tuple(tuple(grid[e, i] for i in range(len(parts))) for e in range(count))

    def read() -> torch.Tensor:
        stack = torch.stack([torch.cat([part.read() for part in own]) for own in experts])
        return stack.mT if transposed else stack

    dtype = first.dtype if all(x.dtype == first.dtype for _, x in pieces) else "F32"
    return first._replace(
        dtype=dtype, shape=shape, read=read, experts=experts, transposed=transposed
    )
