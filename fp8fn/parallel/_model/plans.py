"""Tensor-parallel plans: which module gets which style, and whether a mesh fits them."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from fp8fn._checks import nearest
from fp8fn._model.huggingface import adapters
from fp8fn._model.huggingface.families import JOINED_PROJECTIONS, PLANS
from fp8fn._model.huggingface.modules import attention_heads, find_head, known_class
from fp8fn._model.linear import is_linear, obstacle
from fp8fn._model.selection import matching_modules
from fp8fn._names import is_inside
from fp8fn.parallel._comm.mesh import ALONE, Axis, span

STYLES = ("column", "row", "vocabulary", "split", "gather")


@dataclass
class Assignment:
    """A plan as it applies to one module on one rank, by the names of submodules.

    Attributes:
        styles: the style of each submodule that has one.
        shared_heads: for a column layer with fewer heads than ranks, which every rank stores whole,
            the start and the length of the rows that this rank uses.
        groups: for its attention module, the query heads that use those rows here.
    """

    styles: dict[str, str] = field(default_factory=dict)
    shared_heads: dict[str, tuple[int, int]] = field(default_factory=dict)
    groups: dict[str, int] = field(default_factory=dict)

    @property
    def sequence_parallel(self) -> bool:
        return "split" in self.styles.values()

    def check_recomputed(self, recomputed: list[str]) -> None:
        gathering = [name for name, style in self.styles.items() if style == "gather"]
        for name, part in itertools.product(gathering, recomputed):
            if is_inside(part, name):
                raise ValueError(
                    f"parallelize: {part!r} cannot be recomputed apart from {name!r}, which "
                    "gathers its input. Make remat match that module, or one around it."
                )


def assign(module: nn.Module, plan: Mapping[str, str] | None, ranks: int, rank: int) -> Assignment:
    """Apply `plan`, or the ready one for the module's family, to a rank of the axis "tp"."""
    if ranks == 1:
        return Assignment()
    result = Assignment(_styles(module, _ready_plan(module) if plan is None else plan))
    if "gather" in result.styles.values() and not result.sequence_parallel:
        raise ValueError("parallelize: the plan has 'gather', but no 'split' that cuts the tokens.")
    for name, style in list(result.styles.items()):
        if style in ("column", "row", "vocabulary"):
            adapters.check_shardable(name, module.get_submodule(name))
            _fit(module, name, result, ranks, rank)
            _hand_down(module, name, result)
    return result


def _hand_down(module: nn.Module, name: str, result: Assignment) -> None:
    """The style of a LoRA layer is that of its base layer, and of one half of each adapter."""
    style, rows = result.styles.pop(name), result.shared_heads.pop(name, None)
    for part in (adapters.base_name(module, name), *adapters.halves(module, name, style)):
        result.styles[part] = style
        if rows is not None:
            result.shared_heads[part] = rows


def vocabulary(
    module: nn.Module, assignment: Assignment, tp: Axis
) -> tuple[Axis, int | None] | None:
    """The axis that shards the logits and their whole width, or None if the head is not known."""
    if tp.size == 1:
        return ALONE, None
    if (head := find_head(module)) is None:
        return None
    head = adapters.base_name(module, head)
    is_sharded = assignment.styles.get(head) == "column"
    return (tp, features(module.get_submodule(head))[0]) if is_sharded else (ALONE, None)


def _ready_plan(module: nn.Module) -> Mapping[str, str]:
    module = adapters.base_model(module)
    if (name := known_class(module, PLANS)) is None:
        raise ValueError(
            f"parallelize: the mesh has the axis 'tp', but there are ready plans only for "
            f"{', '.join(PLANS)}. For {type(module).__name__}, pass plan={{glob: style}}."
        )
    return PLANS[name]


def _styles(module: nn.Module, plan: Mapping[str, str]) -> dict[str, str]:
    modules, styles = dict(module.named_modules()), dict[str, str]()
    for glob, style in plan.items():
        if style not in STYLES:
            raise ValueError(f"parallelize: plan[{glob!r}] is {style!r}, not one of {STYLES}.")
        found = set(matching_modules(module, functools.partial(fnmatchcase, pat=glob)))
        matches = [name for name, owner in modules.items() if owner in found]
        if not matches:
            raise ValueError(
                f"parallelize: the plan's glob {glob!r} matches no module. The nearest are "
                f"{nearest(glob, modules)}."
            )
        for name in matches:
            if styles.setdefault(name, style) != style:
                raise ValueError(f"parallelize: {name!r} is both {styles[name]!r} and {style!r}.")
    return {name: styles[name] for name in modules if name in styles}


def can_shard(module: nn.Module, name: str) -> bool:
    """Whether a submodule is a linear layer that holds its weight and only multiplies by it."""
    layer, parent = module.get_submodule(name), module.get_submodule(name.rpartition(".")[0])
    return (
        is_linear(layer)
        and obstacle(layer, parent) is None
        and "weight" in dict(layer.named_parameters(recurse=False))
    )


def features(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's N and K."""
    rows, columns = layer.get_parameter("weight").shape
    return (rows, columns) if isinstance(layer, nn.Linear) else (columns, rows)


def _fit(module: nn.Module, name: str, result: Assignment, ranks: int, rank: int) -> None:
    base, style = adapters.base_name(module, name), result.styles[name]
    layer = module.get_submodule(base)
    if style == "vocabulary" and isinstance(layer, nn.Embedding) and layer.max_norm is None:
        size = layer.num_embeddings
    elif style != "vocabulary" and can_shard(module, base):
        size = features(layer)[style == "row"]
    else:
        kind = (
            "an nn.Embedding without max_norm" if style == "vocabulary" else "a plain linear layer"
        )
        raise ValueError(f"parallelize: the style {style!r} needs {kind}, which {name!r} is not.")
    if style == "column" and any(
        part in name.rpartition(".")[2].lower() for part in JOINED_PROJECTIONS
    ):
        raise ValueError(
            f"parallelize: {name!r} holds several projections end to end, which cutting its rows "
            "would mix up. Give each a layer of its own."
        )
    if span(size, ranks, ranks - 1)[1] == 0:
        raise ValueError(
            f"parallelize: the {size} features of {name!r} leave some of tp={ranks} none."
        )

    parent_name = name.rpartition(".")[0]
    if style == "vocabulary" or not (found := attention_heads(module.get_submodule(parent_name))):
        return
    head_dim, queries, groups = found
    if size % (head_dim * ranks) == 0:
        return
    heads = max(size // head_dim, 1)
    queries = queries or heads
    if heads == queries or queries % ranks or ranks % heads or heads * groups != queries:
        raise ValueError(
            f"parallelize: tp={ranks} would cut through a head of {parent_name!r}, which has "
            f"{queries} query heads and {queries // groups} key-value heads. tp must divide the "
            "first number, and divide or be a multiple of the second."
        )
    result.shared_heads[name] = (rank * heads // ranks * head_dim, head_dim)
    result.groups[parent_name] = queries // ranks
