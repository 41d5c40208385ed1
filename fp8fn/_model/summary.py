"""The text that shows which of a module's layers run in FP8."""

from torch import nn

from fp8fn._model.huggingface.adapters import switches
from fp8fn._model.huggingface.experts import find_experts, top_k
from fp8fn._model.linear import is_linear
from fp8fn._model.selection import ADAPTER, Selection
from fp8fn._names import fold_name
from fp8fn._recipe import MATMULS, Recipe, quantizes
from fp8fn._text import printable


def _note(recipe: Recipe, usual: Recipe) -> str:
    if not quantizes(recipe):
        return "high precision: the recipe quantizes nothing"
    return "FP8" if recipe == usual else f"FP8: {recipe!r}"


def summarize(module: nn.Module, selection: Selection, noted: dict[str, list[str]]) -> str:
    """A line for each layer, each other module with a weight matrix, and each note."""
    recipes, usual = selection.recipes, selection.usual_recipe
    notes = {}
    for name, owner in module.named_modules():
        if name in recipes:
            notes[name] = _note(recipes[name], usual)
        elif name in selection.left_out:
            notes[name] = f"high precision: {selection.left_out[name]}"
        elif any(param.ndim > 1 for param in owner.parameters(recurse=False)):
            notes[name] = f"high precision: {type(owner).__name__} is not a linear layer"
    rows = _fold(notes)
    width = max(len(name) for name, _ in rows)
    linears = [name for name in notes if is_linear(module.get_submodule(name))]
    count = sum(quantizes(recipes[name]) for name in linears if name in recipes)
    total = sum(selection.left_out.get(name) != ADAPTER for name in linears)
    modes = sorted({"train" if owner.training else "eval" for owner in module.modules()})
    lines = [
        f"Transformed({printable(type(module).__name__)}, {usual!r}, {' and '.join(modes)} mode): "
        f"{count} of {total} linear layers in FP8",
        *(f"  {name:{width}}  {note}" for name, note in rows),
        f"  {_share(module, recipes)} of the matmul FLOPs are in FP8",
    ]
    if (adapters := switches(module)) is not None:
        lines.append(f"  adapters: {printable(adapters)}")
    kinds = noted | {"recomputed in backward": selection.recomputed, "compiled": selection.compiled}
    for what, names in kinds.items():
        if names:
            folded = (name for name, _ in _fold(dict.fromkeys(names, "")))
            lines.append(f"  {what}: {', '.join(folded)}")
    return "\n".join(lines)


def _share(module: nn.Module, recipes: dict[str, Recipe]) -> str:
    """FP8's share of the products with weights in a training step, rounded down.

    A token meets each weight once, but only its own experts.
    """
    experts, in_fp8, total = find_experts(module), 0, 0
    for name, owner in module.named_modules():
        weights = [x for x in owner.parameters(recurse=False) if x.ndim > 1]
        size = 0 if isinstance(owner, nn.Embedding) else sum(x.numel() for x in weights)
        if name in experts:
            size = top_k(module, name) * sum(x.shape[1:].numel() for x in weights if x.ndim == 3)
        in_fp8 += size * sum(getattr(recipes.get(name), one, None) is not None for one in MATMULS)
        total += size * len(MATMULS)
    return f"{1000 * in_fp8 // max(total, 1) / 10}%"


def _fold(notes: dict[str, str]) -> list[tuple[str, str]]:
    """Rows of name and note, with runs like layers.0.up to layers.29.up as layers.{0-29}.up."""
    runs: list[list[str]] = []
    awaited: dict[tuple[str, str, str], list[str]] = {}  # the run that each name would continue
    for name, note in notes.items():
        kind, number = fold_name(name)
        if (run := awaited.pop((kind, number, note), None)) is None:
            runs.append(run := [])
        run.append(name)
        awaited[kind, str(int(number or 0) + 1), note] = run
    rows = []
    for run in runs:
        first, last = run[0], run[-1]
        span = f"{{{fold_name(first)[1]}-{fold_name(last)[1]}}}"
        names = [fold_name(first, span)[0]] if len(run) > 2 else run
        rows += [(printable(name or "(root)"), printable(notes[first])) for name in names]
    return rows
