"""The text that shows which of a module's layers run in FP8."""

import re

from torch import nn

from fp8fn._model.selection import Selection
from fp8fn._recipe import Recipe, quantizes


def _note(recipe: Recipe, usual: Recipe) -> str:
    if not quantizes(recipe):
        return "high precision: the recipe quantizes nothing"
    return "FP8" if recipe == usual else f"FP8: {recipe!r}"


def summarize(
    module: nn.Module, selection: Selection, fused: list[str], compiled: list[str]
) -> str:
    """A line for each linear layer and each other module with a weight matrix."""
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
    lines = [
        f"Transformed({type(module).__name__}, {usual!r}): "
        f"{count} of {len(recipes) + len(selection.left_out)} linear layers in FP8",
        *(f"  {name:{width}}  {note}" for name, note in rows),
    ]
    kinds = {"fused": fused, "recomputed in backward": selection.recomputed, "compiled": compiled}
    for what, names in kinds.items():
        if names:
            folded = (name for name, _ in _fold(dict.fromkeys(names, "")))
            lines.append(f"  {what}: {', '.join(folded)}")
    return "\n".join(lines)


def _fold(notes: dict[str, str]) -> list[tuple[str, str]]:
    """Rows of name and note, with runs like layers.0.up to layers.29.up as layers.{0-29}.up."""
    runs: dict[tuple[str, str, str, int], list[int]] = {}
    open_runs: dict[tuple[str, str, str], list[int]] = {}
    for name, note in notes.items():
        match = re.fullmatch(r"(.*?\.|)(\d+)(\..*|)", name)
        head, index, tail = (match[1], int(match[2]), match[3]) if match else (name, -1, "")
        run = open_runs.get((head, tail, note))
        if run is None or run[-1] != index - 1:
            run = open_runs[head, tail, note] = runs[head, tail, note, index] = []
        run.append(index)
    rows = []
    for (head, tail, note, _), run in runs.items():
        if len(run) > 2:
            rows.append((f"{head}{{{run[0]}-{run[-1]}}}{tail}", note))
        else:
            rows += [(f"{head}{i}{tail}" if i >= 0 else head or "(root)", note) for i in run]
    return rows
