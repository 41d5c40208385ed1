"""The measurements of a model, as records, as a table and as a suggestion."""

import glob
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from fp8fn._recipe import Recipe, name_of
from fp8fn._state import LINEAR_TENSORS
from fp8fn.numerics._advice import MAX_FLUSHED, MIN_SNR, Limits, Record
from fp8fn.numerics._layer import LayerStats
from fp8fn.numerics._table import Table, details, summary

_FIGURES = ("scale", "flushed", "clipped", "ties", "snr")
_MOST_TIES = 0.01  # weights from bf16 have 1/16, those from fp16 1/128, and trained ones none


@dataclass(eq=False, repr=False)
class Report:
    """What `report` returns. It shows as a table, in a terminal and in a notebook.

    Attributes:
        loss: the loss of the pass that was measured.
    """

    loss: float
    _layers: dict[str, LayerStats]
    _modules: dict[str, list[str]]  # the layers of each: itself, or the two of its experts
    _skipped: list[str]
    _compared: list[Recipe]
    _tokens: int
    _first_non_finite: tuple[str, str] | None  # a layer and its tensor

    def records(self, *, per_matmul: bool = False, per_expert: bool = False) -> list[Record]:
        """A dict of plain values for each layer, tensor and recipe.

        - `layer`, `tensor`, `recipe`: names. `active` says whether the layer ran under this recipe.
        - `calls`: how often the tensor occurred. With 0 the figures are None.
        - `amax`: the largest magnitude. If it is not finite, the other figures are NaN.
        - `scale`: the largest scale, or None in high precision.
        - `flushed`, `clipped`: the shares of its nonzero values that became zero, or saturated.
        - `ties`: the share of them that lie exactly between two FP8 values.
        - `snr`: its squared norm over that of the rounding error, in dB; infinite if it is exact.
        - `loss_noise`: the estimated change of one token's loss from rounding it in forward, as a
          share of the loss. It is None for a gradient, and if the loss is 0. It is NaN if the loss
          is not finite, and a loss near zero inflates it.

        Each tensor is cast for two matmuls, and each figure is the worse of the two. With
        `per_matmul`, each cast has its own record, with the key `matmul`.

        A module of experts has the layers "gate_up" and "down" within it. Their loss noise is that
        of all experts together, and each other figure that of the worst. The key `expert` has the
        one that is nearest to the limits. With `per_expert`, each has its own records.
        """
        return [
            record
            for name, layer in self._layers.items()
            for expert in (range(layer.experts) if per_expert and layer.experts else [None])
            for record in self._records(name, per_matmul, expert)
        ]

    def table(self, *, worst: int | None = None) -> Table:
        """Every layer's figures, or those of the `worst` few layers, and then a summary of all."""
        if worst is not None and (not isinstance(worst, int) or worst < 0):
            raise ValueError(f"table: worst must be a number of layers, not {worst!r}.")
        shown = list(self._layers) if worst is None else self._ranked()[:worst]
        notes = [f"Loss: {self.loss:.5g}. Layers shown: {len(shown)} of {len(self._layers)}."]
        if self._first_non_finite:
            notes.append(f"The first tensor that is not finite is {self._culprit()}.")
        if idle := sum(self._idle(layers[0]) for layers in self._modules.values()):
            notes.append(f"Experts without tokens, of which only weights are measured: {idle}.")
        notes += [warning] if (warning := self._tie_warning()) else []
        recipes = dict.fromkeys(r for layer in self._layers.values() for r in layer.recipes)
        custom = [recipe_label(recipe) for recipe in recipes if name_of(recipe) is None]
        short = {label: f"custom {number}" for number, label in enumerate(custom, 1)}
        notes += [f"{name} is {label}." for label, name in short.items()]
        tables = [details([self._records(name) for name in shown], short)] if shown else []
        return Table("\n\n".join([*tables, summary(self._views(), short), "\n".join(notes)]))

    def suggest(
        self,
        *,
        min_snr: float = MIN_SNR,
        max_flushed: float = MAX_FLUSHED,
        max_loss_noise: float | None = None,
    ) -> dict[str, str | Recipe]:
        """A recipe for each layer, as `transform` takes it, with "*" for the most common one.

        A layer keeps its recipe unless a figure passes a limit. Then it gets the first of the
        compared recipes that is nowhere coarser, clearly better and within the limits, or else
        "none". By default `max_loss_noise` is three times that of the median layer, and at least
        0.01. Layers that were skipped get "none". A module of experts gets one recipe, which suits
        both layers of every expert.
        """
        if self._first_non_finite or not math.isfinite(self.loss):
            raise ValueError(
                f"suggest: {self._culprit()} is not finite, which no recipe mends. Find its cause, "
                "or take the report at an earlier step."
            )
        limits = Limits(self._view().values(), min_snr, max_flushed, max_loss_noise)
        common = Counter(layer.recipes[0] for layer in self._layers.values()).most_common(1)[0][0]
        chosen = {"*": common} | dict.fromkeys(self._skipped, Recipe.named("none"))
        for name, layers in self._modules.items():
            recipes = self._layers[layers[0]].recipes
            records = {r: [self._under(layer, r) for layer in layers] for r in recipes}
            if (recipe := limits.choose(recipes[0], records)) != common:
                chosen[name] = recipe
        return {_as_glob(name): name_of(recipe) or recipe for name, recipe in chosen.items()}

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def _tie_warning(self) -> str | None:
        """Only for trained weights with finer values than bf16's, which every update moves."""
        casts = [
            layer.casts["weight", layer.recipes[0]]["forward"]
            for layer in self._layers.values()
            if layer.follows_updates
        ]
        share = sum(c.ties.sum() for c in casts) / max(sum(c.nonzero.sum() for c in casts), 1)
        if share <= _MOST_TIES:
            return None
        return (
            f"{share:.1%} of the trained weights lie on a tie between two FP8 values, so the "
            "first updates will reach the matmuls many times too large. Start from "
            "init(dither=True) or from_pretrained(..., dither=True), as fp8fn train does."
        )

    def _idle(self, name: str) -> int:
        """How many of a layer's experts got no token."""
        layer = self._layers[name]
        return int((layer.calls["input"] == 0).sum()) if layer.experts else 0

    def _records(
        self, name: str, per_matmul: bool = False, expert: int | None = None
    ) -> list[Record]:
        keys = self._layers[name].casts
        records = [self._by_matmul(name, tensor, recipe, expert) for tensor, recipe in keys]
        return [r for pair in records for r in pair] if per_matmul else list(map(_worse, records))

    def _by_matmul(
        self, name: str, tensor: str, recipe: Recipe, expert: int | None = None
    ) -> list[Record]:
        """The record of each cast of one tensor, for one expert or else for all."""
        layer, at = self._layers[name], slice(None) if expert is None else slice(expert, expert + 1)
        calls, noise = int(layer.calls[tensor][at].max()), None
        unknown: Record = {}
        amax = float(layer.amax[tensor][at].max()) if calls else None
        if amax is None or not math.isfinite(amax):
            noise = None if amax is None else math.nan
            unknown = dict.fromkeys(_FIGURES, noise)
        elif (tensor, recipe) in layer.variance and self.loss:
            variance = layer.variance[tensor, recipe][at].sum()
            noise = math.sqrt(variance * self._tokens) / abs(self.loss)
            noise = noise if math.isfinite(self.loss) else math.nan
        head: Record = {"layer": name, "tensor": tensor, "recipe": recipe_label(recipe)}
        if layer.experts:
            head["expert"] = _worst_expert(layer, tensor, recipe) if expert is None else expert
        head |= {"active": recipe == layer.recipes[0], "calls": calls, "amax": amax}
        return [
            {**head, "matmul": matmul, **stats.figures(at), **unknown}
            | {"loss_noise": noise if matmul == "forward" else None}
            for matmul, stats in layer.casts[tensor, recipe].items()
        ]

    def _under(self, name: str, recipe: Recipe) -> list[Record]:
        return [_worse(self._by_matmul(name, tensor, recipe)) for tensor in LINEAR_TENSORS]

    def _view(self, recipe: Recipe | None = None) -> dict[str, list[Record]]:
        """Every layer's records under `recipe`, or else under its own."""
        return {n: self._under(n, recipe or layer.recipes[0]) for n, layer in self._layers.items()}

    def _views(self) -> dict[str, dict[str, list[Record]]]:
        """The view under the model's own recipes, and that under each compared one."""
        own = {layer.recipes[0] for layer in self._layers.values()}
        views = {recipe_label(*own) if len(own) == 1 else "per layer": self._view()}
        return views | {recipe_label(recipe): self._view(recipe) for recipe in self._compared}

    def _ranked(self) -> list[str]:
        """The layers, from the one that is furthest past the default limits."""
        own, first = self._view(), self._first_non_finite and self._first_non_finite[0]
        limits = Limits(own.values())
        return sorted(own, key=lambda name: (name != first, -limits.excess(own[name])))

    def _culprit(self) -> str:
        if self._first_non_finite is None:
            return "the loss"
        name, tensor = self._first_non_finite
        layer = self._layers[name]
        expert = f"expert {_worst_expert(layer, tensor, layer.recipes[0])} in "
        return f"the {tensor} of {expert if layer.experts else ''}{name!r}"


def _worst_expert(layer: LayerStats, tensor: str, recipe: Recipe) -> int | None:
    """By the default limits. None if no expert loses anything."""
    casts, limits = layer.casts[tensor, recipe].values(), Limits([])
    excess = np.max([limits.of_cast(tensor, c.snrs(), c.shares(c.flushed)) for c in casts], 0)
    excess[~np.isfinite(layer.amax[tensor])] = np.inf
    return int(excess.argmax()) if excess.any() else None


def _as_glob(name: str) -> str:
    return name if name == "*" else glob.escape(name)


def _worse(casts: list[Record]) -> Record:
    """One record for a tensor, with the worse figures of its casts."""
    record = {key: value for key, value in casts[0].items() if key != "matmul"}
    for key in (*_FIGURES, "loss_noise"):
        known = [cast[key] for cast in casts if cast[key] is not None]
        record[key] = (min if key == "snr" else max)(known, default=None)
    return record


def recipe_label(recipe: Recipe) -> str:
    return name_of(recipe) or repr(recipe)
