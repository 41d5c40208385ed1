"""The mean of a function's results over microbatches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from fp8fn._tree import align
from fp8fn.kernels.formats import wide
from fp8fn.kernels.sums import weighted_sum
from fp8fn.optim._trees import Tree, floats

Batch = TypeVar("Batch")


def accumulate(
    f: Callable[[Batch], Tree],
    microbatches: Iterable[Batch],
    *,
    weights: Sequence[float] | Tensor | None = None,
) -> Tree:
    """The mean of `f(microbatch)`, leaf by leaf, with one microbatch's activations at a time.

    `f` usually returns a loss, gradients and observations. Sums are kept in fp32 or wider. If
    microbatches differ in size, give their sizes as `weights`; one of weight 0 is left out.
    One microbatch's result is returned as it is, and each further one takes one pass.

    >>> import torch
    >>> from fp8fn import value_and_grad
    >>> w, grad_fn = torch.tensor(2.0), value_and_grad(lambda w, x: (w * x).mean())
    >>> accumulate(lambda x: grad_fn(w, x), torch.arange(4.0).chunk(2))
    (tensor(3.), tensor(1.5000))
    """
    microbatches = list(microbatches)
    if not microbatches or (weights is not None and len(weights) != len(microbatches)):
        raise ValueError(
            f"accumulate: needs at least one microbatch, and one weight for each. Got "
            f"{len(microbatches)} microbatches and {'no' if weights is None else len(weights)} "
            "weights."
        )
    each = [1] * len(microbatches) if weights is None else list(weights)
    total = sum(each)
    total = total + (total == 0)

    sums = f(microbatches[0])
    if len(microbatches) == 1:
        rows, rebuild = align("accumulate", {"result": sums})
        leaves, _ = floats("accumulate", "the result", [leaf for (leaf,) in rows])
        if not isinstance(each[0], Tensor) and each[0] != 0:
            return sums
        return rebuild([weighted_sum([leaf], each, total, leaf.dtype) for leaf in leaves])
    for index in range(1, len(microbatches)):
        pair = (each[0] if index == 1 else 1, each[index])
        divisor = total if index == len(microbatches) - 1 else None
        sums = _add(sums, f(microbatches[index]), pair, divisor, donate=index > 1)
    return sums


def _add(
    sums: Any,
    result: Any,
    weights: Sequence[float | Tensor],
    divisor: float | Tensor | None,
    *,
    donate: bool,
) -> Any:
    """The weighted sum in fp32 or wider. The last one has a `divisor`, and the result's dtypes."""
    rows, rebuild = align("accumulate", {"result": result, "earlier results": sums})
    floats("accumulate", "the result", [leaf for leaf, _ in rows])
    added = []
    for leaf, earlier in rows:
        over, dtype = (1, wide(leaf.dtype)) if divisor is None else (divisor, leaf.dtype)
        added.append(weighted_sum([earlier, leaf], weights, over, dtype, donate=donate))
    return rebuild(added)
