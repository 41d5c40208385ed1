"""The mean of a function's results over microbatches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from fp8fn._floats import floats
from fp8fn.kernels.formats import wide
from fp8fn.kernels.sums import weighted_sum
from fp8fn.optim._where import Tree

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

    if len(microbatches) == 1 and not isinstance(each[0], Tensor) and each[0] != 0:
        result = f(microbatches[0])
        floats("accumulate", {"result": result}, observations=True)
        return result
    sums = None  # with memory of their own from the start, since `f` may reuse that of its results
    for index, (microbatch, weight) in enumerate(zip(microbatches, each, strict=True)):
        sums = _add(sums, f(microbatch), weight, total if index == len(each) - 1 else None)
    return sums  # type: ignore[return-value]


def _add(sums: Any, result: Any, weight: float | Tensor, divisor: float | Tensor | None) -> Any:
    """sums + weight * result: in fp32 or wider, or over `divisor` in the dtypes of `result`."""
    trees = {"result": result} if sums is None else {"result": result, "earlier results": sums}
    rows, rebuild = floats("accumulate", trees, observations=True)
    added, donate = [], sums is not None
    for leaf, *earlier in rows:
        over, dtype = (1, wide(leaf.dtype)) if divisor is None else (divisor, leaf.dtype)
        weights = [*[1] * len(earlier), weight]
        added.append(weighted_sum([*earlier, leaf], weights, over, dtype, donate=donate))
    return rebuild(added)
