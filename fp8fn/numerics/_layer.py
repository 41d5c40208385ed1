"""The statistics of one layer, which are taken as its tensors pass and keep none of them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fp8fn._recipe import Recipe
from fp8fn._state import LINEAR_TENSORS
from fp8fn.kernels.formats import Cast
from fp8fn.numerics._casts import CastStats, Stack, casts_of, largest, on_host, squares

_EXACT_ROWS = 1 / 32  # a language model has a token or two with huge values in each sequence
_BATCH = 2**19  # elements; small experts are measured together, since a cast has many operations


class Sketch:
    """The squares of an error in experts' outputs [B, M, N], in a small part of the memory.

    The rows with the most error are exact. Each expert's others are approximated with rank one.
    """

    def __init__(self, error: Tensor) -> None:
        squared, self._factors = squares(error, largest(error))
        totals = squared.sum(2, keepdim=True)
        self._index = totals.topk(math.ceil(totals.shape[1] * _EXACT_ROWS), dim=1).indices
        self._exact = squared.take_along_dim(self._index, 1)
        self._totals = totals.scatter(1, self._index, 0).mT
        counted = self._totals > torch.finfo(torch.float32).tiny
        weights = torch.where(counted, 1 / self._totals, 0) / counted.sum(2, True).clamp_min(1)
        self._profile = weights @ squared

    def variance(self, grad_squared: Tensor, factors: Any) -> Any:
        """What each expert adds to the loss's variance, to first order, for independent errors."""
        exact = (grad_squared.take_along_dim(self._index, 1) * self._exact).sum((1, 2))
        others = (self._totals @ grad_squared * self._profile).sum((1, 2))
        return on_host(exact + others) * factors * self._factors


Key = tuple[str, Recipe]  # one of a layer's three tensors, and a recipe
# For each batch of experts that had rows. A sketch is None where forward rounds nothing.
Residuals = list[tuple[list[int], dict[Key, Sketch | None]]]


class LayerStats:
    """A layer's three tensors under each of `recipes`, of which the first is the layer's own.

    `stored` is the cast that made a `Quantized` weight. A matmul that can read it casts no further.
    A `narrow` weight has 16 bits, so most small updates leave it where it is.
    A grouped layer has a number of `experts`. Each statistic is an array with an entry for each.
    """

    def __init__(
        self,
        recipes: Sequence[Recipe],
        *,
        frozen: bool = False,
        narrow: bool = False,
        stored: Cast | None = None,
        experts: int | None = None,
    ) -> None:
        self.follows_updates, self.experts = not frozen and not narrow, experts
        self._stateless = () if stored is None else ("weight",)
        self.recipes = tuple(dict.fromkeys(recipes))
        self.calls = {tensor: np.zeros(experts or 1, int) for tensor in LINEAR_TENSORS}
        self.amax = {tensor: np.zeros(experts or 1) for tensor in LINEAR_TENSORS}
        self.casts: dict[Key, dict[str, CastStats]] = {}  # by the matmul that reads each
        self.variance: dict[Key, Any] = {}  # of the loss, from the rounding in forward
        for tensor in LINEAR_TENSORS:
            for recipe in self.recipes:
                casts = casts_of(recipe, tensor)
                if frozen:
                    casts.pop("grad_weight", None)
                if stored is not None and tensor == "weight":
                    casts |= {m: stored for m in casts if self._reads(m, casts[m], stored)}
                # Directions that give the same values are measured once.
                shared = {cast: CastStats(cast, experts or 1) for cast in casts.values()}
                self.casts[tensor, recipe] = {m: shared[cast] for m, cast in casts.items()}

    def _reads(self, matmul: str, cast: Cast | None, stored: Cast) -> bool:
        """Whether a matmul that wants `cast` reads the weight as it is stored."""
        if cast is not None and self.experts:
            return (cast.dtype, cast.block) == (stored.dtype, stored.block)
        return cast is not None and (matmul == "forward" or stored == stored.transposed)

    def add(self, tensor: str, stack: Stack, state: Any = None) -> dict[Key, Tensor | None]:
        """Measure every cast. Returns for each recipe the error of the forward one, if any."""
        at, amax = stack.experts, self.amax[tensor]
        self.calls[tensor][at] += 1
        amax[at] = np.maximum(amax[at], on_host(stack.amax))
        errors = {}
        for recipe in self.recipes:
            casts = self.casts[tensor, recipe]
            delayed = recipe.delayed and tensor not in self._stateless
            bins = state[tensor].bins.detach() if state and delayed else None
            made = {stats: stats.add(stack, bins) for stats in set(casts.values())}
            errors[tensor, recipe] = made[casts["forward"]] if "forward" in casts else None
        return errors

    def forward(self, x: Tensor, weight: Tensor, sizes: list[int], state: Any) -> Residuals:
        """Measure the input and the weight, and sketch what their rounding does to the output.

        `sizes` has the rows of each expert. Of one without any, only the weight is measured.
        """
        residuals: Residuals = []
        groups = x.reshape(-1, x.shape[-1]).split(sizes)
        weights = weight.unbind() if self.experts else [weight]
        for experts in _batches(sizes, *weight.shape[-2:]):
            matrices = _stacked(weights, experts)
            if not sizes[experts[0]]:
                self.add("weight", matrices, state)
                continue
            rows, sketches = _stacked(groups, experts), dict[Key, Sketch | None]()
            for key, error in self.add("input", rows, state).items():
                sketches[key] = None if error is None else Sketch(error @ matrices.values.mT)
            for key, error in self.add("weight", matrices, state).items():
                sketches[key] = None if error is None else Sketch(rows.values @ error.mT)
            residuals.append((experts, sketches))
        return residuals

    def backward(self, grad: Tensor, residuals: Residuals, sizes: list[int], state: Any) -> None:
        """Measure the output gradient, and with it what forward's rounding did to the loss."""
        groups = grad.reshape(-1, grad.shape[-1]).split(sizes)
        for experts, sketches in residuals:
            self.add("grad_output", stack := _stacked(groups, experts), state)
            squared = squares(stack.values, stack.amax)
            for key, sketch in sketches.items():
                variance = self.variance.setdefault(key, np.zeros(len(sizes)))
                variance[experts] += sketch.variance(*squared) if sketch else 0.0


def _batches(sizes: list[int], n: int, k: int) -> Iterator[list[int]]:
    """Experts with like numbers of rows, and apart from those the ones with none."""
    order = sorted(range(len(sizes)), key=lambda expert: -sizes[expert])
    busy = sum(map(bool, sizes))
    for rest in (order[:busy], order[busy:]):
        while rest:
            count = max(_BATCH // max(sizes[rest[0]] * max(n, k), n * k), 1)
            yield rest[:count]
            rest = rest[count:]


def _stacked(matrices: Sequence[Tensor], experts: list[int]) -> Stack:
    """Short matrices are padded with zeros, which change no scale and no figure."""
    own = [matrices[expert] for expert in experts]
    return Stack(pad_sequence(own, batch_first=True) if own[1:] else own[0][None], experts)
