"""The statistics of one layer, which are taken as its tensors pass and keep none of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._recipe import Recipe
from fp8fn._state import LINEAR_TENSORS
from fp8fn.kernels.formats import Cast
from fp8fn.numerics._casts import CastStats, Matrix, casts_of, largest, squares

_EXACT_ROWS = 1 / 32  # a language model has a token or two with huge values in each sequence


class Sketch:
    """The squares of an error in a layer's output [M, N], in a small part of the memory.

    The rows with the most error are exact. The others are approximated with rank one.
    """

    def __init__(self, error: Tensor) -> None:
        squared, self._factor = squares(error, largest(error))
        totals = squared.sum(1)
        self._index = totals.topk(math.ceil(len(totals) * _EXACT_ROWS)).indices
        self._exact, self._totals = squared[self._index], totals.index_fill(0, self._index, 0)
        counted = self._totals > torch.finfo(torch.float32).tiny
        weights = torch.where(counted, 1 / self._totals, 0) / counted.sum().clamp_min(1)
        self._profile = weights @ squared

    def variance(self, grad_squared: Tensor, factor: float) -> float:
        """The variance of the loss, to first order, if the errors are independent."""
        exact = (grad_squared[self._index] * self._exact).sum()
        return float(exact + self._totals @ grad_squared @ self._profile) * factor * self._factor


Key = tuple[str, Recipe]  # one of a layer's three tensors, and a recipe
Residuals = dict[Key, Sketch | None]  # None where forward rounds nothing


class LayerStats:
    """A layer's three tensors under each of `recipes`, of which the first is the layer's own.

    `stored` is the cast that made a `Quantized` weight. A matmul that can read it casts no further.
    A `narrow` weight has 16 bits, so most small updates leave it where it is.
    """

    def __init__(
        self,
        recipes: Sequence[Recipe],
        *,
        frozen: bool = False,
        narrow: bool = False,
        stored: Cast | None = None,
    ) -> None:
        self.follows_updates = not frozen and not narrow
        self._stateless = () if stored is None else ("weight",)
        self.recipes = tuple(dict.fromkeys(recipes))
        self.calls = dict.fromkeys(LINEAR_TENSORS, 0)
        self.amax = dict.fromkeys(LINEAR_TENSORS, 0.0)
        self.casts: dict[Key, dict[str, CastStats]] = {}  # by the matmul that reads each
        self.variance: dict[Key, float] = {}  # of the loss, from the rounding in forward
        for tensor in LINEAR_TENSORS:
            for recipe in self.recipes:
                casts = casts_of(recipe, tensor)
                if frozen:
                    casts.pop("grad_weight", None)
                if stored is not None and tensor == "weight":
                    square = stored == stored.transposed
                    readers = ("forward", "grad_input") if square else ("forward",)
                    casts |= {matmul: stored for matmul in readers if casts[matmul]}
                # Directions that give the same values are measured once.
                shared = {cast: CastStats(cast) for cast in casts.values()}
                self.casts[tensor, recipe] = {m: shared[cast] for m, cast in casts.items()}

    def add(self, tensor: str, matrix: Matrix, state: Any = None) -> dict[Key, Tensor | None]:
        """Measure every cast. Returns for each recipe the error of the forward one, if any."""
        self.calls[tensor] += 1
        if math.isnan(matrix.amax) or matrix.amax > self.amax[tensor]:
            self.amax[tensor] = matrix.amax
        errors = {}
        for recipe in self.recipes:
            casts = self.casts[tensor, recipe]
            delayed = recipe.delayed and tensor not in self._stateless
            bins = state[tensor].bins.detach() if state and delayed else None
            made = {stats: stats.add(matrix, bins) for stats in set(casts.values())}
            errors[tensor, recipe] = made[casts["forward"]] if "forward" in casts else None
        return errors

    def forward(self, x: Tensor, weight: Tensor, state: Any) -> Residuals:
        """Measure the input and the weight, and sketch what their rounding does to the output."""
        rows, matrix = Matrix(x), Matrix(weight)
        residuals: Residuals = {}
        for key, error in self.add("input", rows, state).items():
            residuals[key] = None if error is None else Sketch(error @ matrix.values.mT)
        for key, error in self.add("weight", matrix, state).items():
            residuals[key] = None if error is None else Sketch(rows.values @ error.mT)
        return residuals

    def backward(self, grad: Tensor, residuals: Residuals, state: Any) -> None:
        """Measure the output gradient, and with it what forward's rounding did to the loss."""
        self.add("grad_output", matrix := Matrix(grad), state)
        squared = squares(matrix.values, matrix.amax)
        for key, sketch in residuals.items():
            variance = sketch.variance(*squared) if sketch else 0.0
            self.variance[key] = self.variance.get(key, 0.0) + variance
