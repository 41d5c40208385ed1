"""The text that shows which of a module's layers run in FP8."""

from torch import nn

from fp8fn._model.huggingface.adapters import switches
from fp8fn._model.selection import Selection
from fp8fn._names import fold_name
from fp8fn._recipe import Recipe, quantizes
from fp8fn._text import printable


def _note(recipe: Recipe, usual: Recipe) -> str:
    if not quantizes(recipe):
        return "high precision: the recipe quantizes nothing"
    return "FP8" if recipe == usual else f"FP8: {recipe!r}"


def summarize(module: nn.Module, selection: Selection, noted: dict[str, list[str]]) -> str:
    """A line for each linear layer, each other module with a weight matrix, and each note."""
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
    count = sum(map(quantizes, recipes.values()))
    modes = sorted({"train" if owner.training else "eval" for owner in module.modules()})
    lines = [
        f"Transformed({printable(type(module).__name__)}, {usual!r}, {' and '.join(modes)} mode): "
        f"{count} of {selection.own_layers} linear layers in FP8",
        *(f"  {name:{width}}  {note}" for name, note in rows),
    ]
    if (adapters := switches(module)) is not None:
        lines.append(f"  adapters: {printable(adapters)}")
    kinds = noted | {"recomputed in backward": selection.recomputed, "compiled": selection.compiled}
    for what, names in kinds.items():
        if names:
            folded = (name for name, _ in _fold(dict.fromkeys(names, "")))
            lines.append(f"  {what}: {', '.join(folded)}")
    return "\n".join(lines)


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
