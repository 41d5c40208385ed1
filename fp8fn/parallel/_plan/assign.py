"""Tensor-parallel plans: which module gets which style, and whether a mesh fits them."""

import contextlib
import functools
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from fp8fn._checks import nearest
from fp8fn._model.huggingface import adapters
from fp8fn._model.huggingface.families import JOINED_PROJECTIONS
from fp8fn._model.huggingface.modules import attention_heads, find_head, known_class
from fp8fn._model.selection import matching_modules
from fp8fn.parallel._comm.mesh import ALONE, Axis, span
from fp8fn.parallel._plan.assignment import Assignment, can_shard, features, parent_name
from fp8fn.parallel._plan.dataflow import Unit
from fp8fn.parallel._plan.derive import Derivation

STYLES = ("column", "row", "vocabulary", "split", "gather", "gather_values")


def assign(
    module: nn.Module, plan: Mapping[str, str] | None, ranks: int, rank: int, may_split: bool = True
) -> Assignment:
    """Apply `plan`, or one that is derived from the module, to a rank of the axis "tp".

    A derived one has sequence parallelism only with `may_split`.
    """
    if ranks == 1:
        return Assignment()
    result = (
        _derived(module, ranks, rank, may_split)
        if plan is None
        else _given(module, plan, ranks, rank)
    )
    for name, style in list(result.styles.items()):
        if style in ("column", "row", "vocabulary"):
            _check_layer(module, name, style, 1 if name in result.rows else ranks)
            _hand_down(module, name, result)
    return result


def _derived(module: nn.Module, ranks: int, rank: int, may_split: bool) -> Assignment:
    kind = type(adapters.base_model(module)).__name__
    way_out = f"For {kind}, pass plan={{glob: style}}."
    if not _is_transformers(module):
        raise ValueError(
            "parallelize: the mesh has the axis 'tp', whose plan is derived only for a "
            f"transformers model. {way_out}"
        )
    try:
        derivation = Derivation(module, ranks, rank)
    except Exception as error:
        raise ValueError(
            "parallelize: the plan for 'tp' comes from a run on a few tokens with stand-ins for "
            f"the weights, which raised {type(error).__name__}: {error}. {way_out}"
        ) from error
    for unit in derivation.failed:
        _check_heads(module, unit, ranks)
    if not derivation.units:
        raise ValueError(
            f"parallelize: 'tp' has nothing to shard in the blocks of {kind}, because the code "
            "between their linear layers needs all the features. Use the axis 'dp'."
        )
    return derivation.plan(may_split)


def _given(module: nn.Module, plan: Mapping[str, str], ranks: int, rank: int) -> Assignment:
    """Where it agrees with the derived plan, it gets that one's parts, norms and sizes."""
    styles, result = _styles(module, plan), Assignment()
    if "split" not in styles.values():
        for style in {"gather", "gather_values"}.intersection(styles.values()):
            raise ValueError(
                f"parallelize: the plan has {style!r}, but no 'split' that cuts the tokens."
            )
    derivation = None
    if _is_transformers(module):
        with contextlib.suppress(Exception):  # a plan is how to shard a model that has no other
            derivation = Derivation(module, ranks, rank)
    for unit in derivation.units if derivation else ():
        if derivation and _agrees(styles, unit):
            derivation.add(unit, result, whole=unit.columns.keys() - styles.keys())
    for unit in derivation.failed if derivation else ():
        if _agrees(styles, unit):
            _check_heads(module, unit, ranks)
    for name in [name for name in styles if name not in result.styles]:
        if styles[name] in ("column", "row"):
            _check_layer(module, name, styles[name], ranks)
            _fit_by_name(module, name, styles[name], result, ranks, rank)
    result.styles = styles | result.styles
    return result


def _agrees(styles: Mapping[str, str], unit: Unit) -> bool:
    """Column layers may be left out, as keys and values often are. They are then stored whole."""
    has_rows = all(styles.get(name) == "row" for name in unit.rows)
    return has_rows and all(styles.get(name, "column") == "column" for name in unit.columns)


def _is_transformers(module: nn.Module) -> bool:
    return known_class(adapters.base_model(module), ["PreTrainedModel"]) is not None


def _hand_down(module: nn.Module, name: str, result: Assignment) -> None:
    """The style of a LoRA layer is that of its base layer, and of one half of each adapter."""
    layers = adapters.base_name(module, name), *adapters.halves(module, name, result.styles[name])
    tables: list[dict[str, Any]] = [result.styles, result.parts, result.rows]
    for table in [table for table in tables if name in table]:
        table.update(dict.fromkeys(layers, table.pop(name)))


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


def _check_layer(module: nn.Module, name: str, style: str, ranks: int) -> None:
    adapters.check_shardable(name, module.get_submodule(name))
    base = adapters.base_name(module, name)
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
    if span(size, ranks, ranks - 1)[1] == 0:
        raise ValueError(
            f"parallelize: the {size} features of {name!r} leave some of tp={ranks} none."
        )


def _fit_by_name(
    module: nn.Module, name: str, style: str, result: Assignment, ranks: int, rank: int
) -> None:
    """For a layer that no probe has tried, what its name and its owner's attributes tell."""
    if style == "column" and any(
        part in name.rpartition(".")[2].lower() for part in JOINED_PROJECTIONS
    ):
        raise ValueError(
            f"parallelize: {name!r} holds several projections end to end, which cutting its rows "
            "would mix up. Give each a layer of its own."
        )
    owner = parent_name(name)
    size = features(adapters.base_layer(module.get_submodule(name)))[style == "row"]
    if (
        not (found := attention_heads(module.get_submodule(owner)))
        or size % (found[0] * ranks) == 0
    ):
        return
    (head_dim, queries, groups), heads = found, max(size // found[0], 1)
    queries = queries or heads
    if heads == queries or queries % ranks or ranks % heads or heads * groups != queries:
        raise _cut_through_a_head(owner, ranks, queries, groups)
    result.rows[name] = ((rank * heads // ranks * head_dim, head_dim),)
    result.sizes[owner] = {"num_key_value_groups": queries // ranks}


def _check_heads(module: nn.Module, unit: Unit, ranks: int) -> None:
    for name in unit.owners:
        _, heads, groups = attention_heads(module.get_submodule(name)) or (0, None, 1)
        if heads and (heads % ranks or (heads // groups % ranks and ranks * groups % heads)):
            raise _cut_through_a_head(name, ranks, heads, groups)


def _cut_through_a_head(name: str, ranks: int, queries: int, groups: int) -> ValueError:
    return ValueError(
        f"parallelize: tp={ranks} would cut through a head of {name!r}, which has {queries} query "
        f"heads and {queries // groups} key-value heads. tp must divide the first number, and "
        "divide or be a multiple of the second."
    )
