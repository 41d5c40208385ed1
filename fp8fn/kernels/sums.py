"""Sums over gradients that read each of them once: of their squares, and of microbatches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8fn.kernels import eager
from fp8fn.kernels.eager import Pass, Scalar
from fp8fn.kernels.formats import wide


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Over all the elements of at least one tensor, in fp32 or wider."""
    device = tensors[0].device
    how, sums, fused = eager.choose(device), [], []
    for x in tensors:
        if not eager.takes(how, device, (x,), detached=False):
            sums.append(_squares(x))
        elif how is Pass.TILES:
            sums += [_squares(tile) for (tile,) in eager.tiles(x)]
        else:
            fused.append(x)
    if fused:
        from fp8fn.kernels.triton import sums as triton_sums  # only a GPU needs Triton

        sums.append(triton_sums.sum_of_squares(fused))
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum()


def euclidean_norm(tensors: Sequence[Tensor]) -> Tensor:
    return sum_of_squares(tensors).sqrt()


def _squares(x: Tensor) -> Tensor:
    return x.to(wide(x.dtype)).square().sum()


def weighted_sum(
    terms: Sequence[Tensor],
    weights: Sequence[Scalar],
    divisor: Scalar,
    dtype: torch.dtype,
    *,
    donate: bool = False,
) -> Tensor:
    """The sum of one or two weighted terms over `divisor`, computed in fp32 or wider.

    A term of weight 0 is left out, even if it is NaN. With `donate`, the result may take the
    memory of the first.
    """
    first = terms[0]
    how = eager.choose(first.device, (*weights, divisor))
    if not eager.takes(how, first.device, terms, detached=False) or not first.numel():
        return weighted_sum_reference(terms, weights, divisor).to(dtype)
    if how is Pass.TILES and not first.is_contiguous():
        return weighted_sum_reference(terms, weights, divisor).to(dtype)
    out = first if donate and first.dtype == dtype else torch.empty_like(first, dtype=dtype)
    if how is Pass.TRITON:
        from fp8fn.kernels.triton import sums as triton_sums

        triton_sums.weighted_sum(terms, weights, divisor, out)
        return out
    weights, divisor = [float(weight) for weight in weights], float(divisor)
    for result, *tiles in eager.tiles(out, *terms):
        result.copy_(weighted_sum_reference(tiles, weights, divisor))
    return out


def weighted_sum_reference(
    terms: Sequence[Tensor], weights: Sequence[Scalar], divisor: Scalar
) -> Tensor:
    """`weighted_sum` in plain torch, before it is rounded."""
    weighed = [_weigh(x.to(wide(x.dtype)), w) for x, w in zip(terms, weights, strict=True)]
    total = weighed[0] if len(weighed) == 1 else weighed[0] + weighed[1]
    return total if not isinstance(divisor, Tensor) and divisor == 1 else total / divisor


def _weigh(x: Tensor, weight: Scalar) -> Tensor:
    if isinstance(weight, Tensor):
        return torch.where(weight == 0, 0, x * weight)
    return x if weight == 1 else x * weight if weight else torch.zeros_like(x)
