"""`torch.einsum` of two operands, as one matmul for each entry of their batch dims."""

import math
import string
from collections.abc import Mapping

import torch
from torch import Tensor

from fp8fn._checks import check_same_device, check_source
from fp8fn._layers.grouped.linear import stacked_linear
from fp8fn._layers.linear import apply_linear
from fp8fn._layers.route import autocast_dtype
from fp8fn._layers.weights import Bins, Weight, linear_bins
from fp8fn._recipe import Recipe, quantizes, resolve
from fp8fn._state import ScaleState


def einsum(
    equation: str,
    a: Tensor,
    b: Tensor,
    *,
    recipe: str | Recipe = "rowwise",
    state: Mapping[str, ScaleState] | None = None,
) -> Tensor:
    """`torch.einsum(equation, a, b)` in FP8, with `a` as the input and `b` as the weight.

    The dims that both operands and the result have are batch dims. Each of their entries is one
    `linear` with scales of its own, and all are one grouped matmul. A dim that only one operand has
    and the result lacks is summed first, in high precision.

    A delayed recipe needs `state`, from `init_linear_state`. With `experts=` the size of the batch,
    each entry has its own.

    >>> einsum("bmk,bkn->bmn", torch.ones(2, 1, 8), torch.ones(2, 8, 3))[1]
    tensor([[8., 8., 8.]])
    """
    recipe = resolve(recipe)
    for name, x in ("a", a), ("b", b):
        if quantizes(recipe) or not isinstance(x, Tensor):
            check_source("einsum", name, x)
    left, right, out = _parse(equation, a.ndim, b.ndim)
    sizes = _sizes(equation, left + right, [*a.shape, *b.shape])
    batch = [c for c in out if c in left and c in right]
    rows, cols = [c for c in out if c not in right], [c for c in out if c not in left]
    depth = [c for c in sizes if c in left and c in right and c not in out]
    count = math.prod([sizes[c] for c in batch])
    bins = _bins(recipe, state, count if batch else None)
    check_same_device("einsum", a=a, b=b, state=bins[0])
    if not quantizes(recipe):
        return torch.einsum(equation, a, b if autocast_dtype(a) else b.to(a.dtype))

    def matrices(x: Tensor, letters: str, own: list[str]) -> Tensor:
        parts = [batch, own, depth] if batch else [own, depth]
        order = [c for part in parts for c in part]
        x = _arranged(x, letters, order)
        shape = [math.prod([sizes[c] for c in part]) for part in parts]
        return x.expand([sizes[c] for c in order]).reshape(shape)

    x, weight = matrices(a, left, rows), Weight.fresh(matrices(b, right, cols), recipe, bins)
    y, order = stacked_linear(x, weight) if batch else apply_linear(x, weight), batch + rows + cols
    return y.view([sizes[c] for c in order]).permute([order.index(c) for c in out])


def _arranged(x: Tensor, letters: str, order: list[str]) -> Tensor:
    """`torch.einsum` of one operand, which under autocast would round it."""
    dims = list(letters)
    for letter in letters:
        while dims.count(letter) > 1:
            first = dims.index(letter)
            second = dims.index(letter, first + 1)
            if x.shape[first] != x.shape[second]:
                raise ValueError(f"einsum: the dims {letter!r} of one operand differ in size.")
            x = x.diagonal(0, first, second)
            dims = [c for i, c in enumerate(dims) if i not in (first, second)] + [letter]
    summed = [i for i, c in enumerate(dims) if c not in order]
    x, dims = x.sum(summed, dtype=x.dtype) if summed else x, [c for c in dims if c in order]
    return x.permute([dims.index(c) for c in order])


def _parse(equation: str, *ndims: int) -> list[str]:
    """The letters of both operands and of the result, with unused ones in place of an ellipsis."""
    inputs, arrow, out = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    named = [term.replace("...", "", 1) for term in (*terms, out)]
    if len(terms) != 2 or not all(c in string.ascii_letters for c in "".join(named)):
        raise ValueError(f"einsum: needs two operands, as in 'bmk,bnk->bmn', not {equation!r}.")
    spare = [ndim - len(letters) for ndim, letters in zip(ndims, named, strict=False)]
    if any(n < 0 or (n > 0 and "..." not in term) for n, term in zip(spare, terms, strict=True)):
        raise ValueError(f"einsum: {equation!r} does not fit operands of {ndims} dims.")
    used = named[0] + named[1]
    if any(c not in used or out.count(c) > 1 for c in named[2]):
        raise ValueError(f"einsum: the result of {equation!r} repeats a letter, or has a new one.")
    dots = "".join([c for c in string.ascii_letters if c not in used][: max(spare)])
    out = out if arrow else "..." + "".join(sorted([c for c in used if used.count(c) == 1]))
    lengths = zip([*terms, out], [*spare, len(dots)], strict=True)
    return [term.replace("...", dots[len(dots) - n :]) for term, n in lengths]


def _sizes(equation: str, letters: str, shape: list[int]) -> dict[str, int]:
    """Each letter's size. A size of 1 is broadcast."""
    sizes: dict[str, int] = {}
    for letter, size in zip(letters, shape, strict=True):
        known = sizes.get(letter, 1)
        if size != known and size != 1 and known != 1:
            raise ValueError(f"einsum: in {equation!r}, one dim has the sizes {known} and {size}.")
        sizes[letter] = size if known == 1 else known
    return sizes


def _bins(recipe: Recipe, state: Mapping[str, ScaleState] | None, count: int | None) -> Bins:
    first = state.get("input") if isinstance(state, Mapping) else None
    if count is None or not isinstance(first, ScaleState) or first.bins.ndim == 2:
        return linear_bins("einsum", "state", recipe, state, count)
    x, weight, grad = (
        None if bins is None else bins.expand(count, -1)
        for bins in linear_bins("einsum", "state", recipe, state)
    )
    return x, weight, grad
