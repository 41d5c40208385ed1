"""The loop over chunks of tokens behind `linear_cross_entropy`.

It is one operator, or a compiler would fuse the sums over chunks and so keep every chunk's terms.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn._layers.plan import make_plan
from fp8fn._recipe import from_text
from fp8fn.kernels import ops, scales
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.formats import wide
from fp8fn.kernels.targets import target_of

# By default a chunk is an eighth of the tokens, up to a number that keeps a GPU's matmuls busy.
_CHUNKS, _MOST_TOKENS = 8, 2048


def _for_gradient(dtype: torch.dtype) -> torch.dtype:
    """fp16 would underflow here, before the caller's loss scale is known."""
    return torch.float32 if dtype == torch.float16 else dtype


def _zeros(x: Tensor, weight: Tensor, dtype: torch.dtype, needed: list[bool]) -> list[Any]:
    """The loss, and each of the six gradients or None."""
    kinds = [
        (x.shape, _for_gradient(x.dtype)),
        (weight.shape, wide(dtype)),
        (weight.shape[:1], wide(dtype)),
        *[((scales.BINS,), torch.float32)] * 3,
    ]
    grads = [
        x.new_zeros(shape, dtype=kind) if need else None
        for (shape, kind), need in zip(kinds, needed, strict=True)
    ]
    return [x.new_zeros((), dtype=wide(dtype)), *grads]


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    *_, dtype, _, _, needed = rest
    return [result for result in _zeros(x, weight, dtype, needed) if result is not None]


@ops.operator(_fake)
def cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_bins: Tensor | None,
    weight_bins: Tensor | None,
    grad_bins: Tensor | None,
    labels: Tensor,
    count: Tensor,
    recipe: str,
    dtype: torch.dtype,
    ignore_index: int,
    chunk: int,
    needed: list[bool],
) -> list[Tensor]:
    """The loss, and those that are `needed` of the gradients of the first six arguments."""
    plan = make_plan(from_text(recipe), target_of(x.device))
    need_x, need_weight, _, _, _, observe_grad = needed
    results = _zeros(x, weight, dtype, needed)
    total, grad_x, grad_weight, grad_bias, seen_x, seen_weight, seen_grad = results
    share = count.clamp_min(1).to(total.dtype).reciprocal()
    dtypes = (_for_gradient(x.dtype), _for_gradient(dtype))

    if plan.forward.b is None:  # converted once, and not in each matmul
        weight = weight.to(dtype).to(wide(dtype) if x.is_cpu else dtype)
    later = plan.grad_input.b if need_x else None
    cast_weight, cast_weight_t, amax = prepare(weight, plan.forward.b, later, weight_bins)
    _observe(seen_weight, amax, plan.recipe.weight_dtype)
    weight_t = (lambda: cast_weight_t or Operand(weight.mT)) if need_x else None

    def add_chunk(tokens: slice) -> None:
        rows = x[tokens].to(dtype) if plan.forward.a is None else x[tokens]
        later = plan.grad_weight.b if need_weight else None
        cast_x, cast_x_t, amax = prepare(rows, plan.forward.a, later, x_bins)
        y = plan.output(cast_x or Operand(rows), cast_weight or Operand(weight), dtype)
        y = y if bias is None else y.add_(bias.to(dtype))
        y = y.log_softmax(-1, dtype=total.dtype)
        total.add_(F.nll_loss(y, labels[tokens], ignore_index=ignore_index, reduction="sum"))
        if not any(needed):
            return
        y = _gradient_(y, labels[tokens], ignore_index, share).to(dtypes[1])
        x_t = (cast_x_t or Operand(rows.mT)) if need_weight else None
        of_x, of_weight, seen = plan.gradients(y, weight_t, x_t, dtypes, grad_bins, observe_grad)
        if need_x:
            grad_x[tokens] = of_x
        if need_weight:
            grad_weight.add_(of_weight)
        if grad_bias is not None:
            grad_bias.add_(y.sum(0, dtype=grad_bias.dtype))
        if observe_grad:
            seen_grad.add_(seen)
        _observe(seen_x, amax, plan.recipe.input_dtype)

    chunk = chunk or min(max(math.ceil(len(x) / _CHUNKS), 1), _MOST_TOKENS)
    for start in range(0, len(x), chunk):
        add_chunk(slice(start, start + chunk))
    total.mul_(share)
    return [result for result in results if result is not None]


def _gradient_(log_chances: Tensor, labels: Tensor, ignore_index: int, share: Tensor) -> Tensor:
    """The gradient of the logits, written over their log-softmax."""
    counted = (labels != ignore_index).unsqueeze(1)
    chances = log_chances.exp_()
    chances.scatter_add_(1, labels.unsqueeze(1) * counted, -counted.to(chances.dtype))
    return chances.mul_(counted * share)


def _observe(counts: Tensor | None, amax: Tensor | None, dtype: torch.dtype) -> None:
    if counts is not None and amax is not None:
        counts += ops.observe(amax, dtype)
