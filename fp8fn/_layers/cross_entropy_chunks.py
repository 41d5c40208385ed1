"""The loop over chunks of tokens behind `linear_cross_entropy`.

It is one operator, or a compiler would fuse the sums over chunks and so keep every chunk's terms.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fp8fn._layers.plan import Plan, make_plan, observe
from fp8fn._layers.route import Route
from fp8fn._recipe import from_text, quantizes
from fp8fn.kernels import ops, scales
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.formats import wide
from fp8fn.kernels.softmax_gradient import Labels, softmax_gradient
from fp8fn.kernels.targets import Target, target_of

# By default a chunk is an eighth of the tokens, up to a number that keeps a GPU's matmuls busy.
# Where bf16 logits become their own gradient, twice as many take less memory than that.
_CHUNKS, _CHUNKS_IN_PLACE, _MOST_TOKENS = 8, 4, 2048


def _for_gradient(dtype: torch.dtype) -> torch.dtype:
    """fp16 would underflow here, before the caller's loss scale is known."""
    return torch.float32 if dtype == torch.float16 else dtype


def _empty(x: Tensor, weight: Tensor, dtype: torch.dtype, needed: list[bool]) -> list[Any]:
    """The loss, and each of the six gradients or None."""
    kinds = [
        (x.shape, _for_gradient(x.dtype)),
        (weight.shape, wide(dtype)),
        (weight.shape[:1], wide(dtype)),
        *[((scales.BINS,), torch.float32)] * 3,
    ]
    grads = [
        x.new_empty(shape, dtype=kind) if wanted else None
        for (shape, kind), wanted in zip(kinds, needed, strict=True)
    ]
    return [x.new_empty((), dtype=wide(dtype)), *grads]


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    *_, dtype, _, _, needed = rest
    return [result for result in _empty(x, weight, dtype, needed) if result is not None]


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
    plan = _plan(recipe, target_of(x.device))
    for_x, for_weight, _, *for_bins = needed
    results = _empty(x, weight, dtype, needed)
    total, grad_x, grad_weight, grad_bias, *observations = results
    losses, labels = total.new_empty(len(x)), labels.contiguous()
    route = Route(plan, _for_gradient(x.dtype), _for_gradient(dtype), dtype)
    fp8_grad_x = for_x and plan.grad_input.a is not None
    fp8_grad_weight = for_weight and plan.grad_weight.a is not None

    # Converted once, and not in each matmul.
    bias = None if bias is None else bias.to(dtype)
    if plan.forward.b is None:
        weight = weight.to(dtype).to(wide(dtype) if x.is_cpu else dtype)
        x = x.to(dtype)
    later = plan.grad_input.b if for_x else None
    cast_weight, cast_weight_t, weight_amax = prepare(weight, plan.forward.b, later, weight_bins)
    seen = observe(plan.recipe, [(None, weight_amax, None)], [for_bins])
    weight_t = (lambda: cast_weight_t or Operand(weight.mT)) if fp8_grad_x else None

    def add_chunk(tokens: slice) -> None:
        rows, first = x[tokens], tokens.start == 0
        later = plan.grad_weight.b if for_weight else None
        cast_x, x_t, x_amax = prepare(rows, plan.forward.a, later, x_bins)
        y = route.output(cast_x or Operand(rows), cast_weight or Operand(weight))
        targets = Labels(labels[tokens], ignore_index, count)
        grad = softmax_gradient(
            y, bias, targets, losses[tokens], route.weight_dtype if any(needed) else None
        )
        del y
        if grad is None:
            return
        # An FP8 GEMM has no beta in torch, so its result is added in a pass of its own.
        of_x, of_weight, grad_amax = route.gradients(grad, weight_t, x_t, grad_bins)
        _store(grad_x[tokens] if fp8_grad_x else None, of_x, overwrite=True)
        _store(grad_weight, of_weight, overwrite=first)
        if for_x and not fp8_grad_x:
            _multiply_into(grad_x[tokens], grad, weight, plan.target, overwrite=True)
        if for_weight and not fp8_grad_weight:
            _multiply_into(grad_weight, grad.mT, rows, plan.target, overwrite=first)
        if grad_bias is not None:
            _store(grad_bias, grad.sum(0, dtype=grad_bias.dtype), overwrite=first)
        seen.extend(observe(plan.recipe, [(x_amax, None, grad_amax)], [for_bins]))

    chunk = chunk or _default_chunk(len(x), plan, dtype)
    for start in range(0, len(x), chunk):
        add_chunk(slice(start, start + chunk))
    torch.sum(losses, 0, out=total)
    for unwritten in () if len(x) else (grad_weight, grad_bias):
        _store(unwritten, total, overwrite=True)  # the sum of no losses is zero
    for out, column in zip(observations, zip(*seen, strict=True), strict=True):
        if out is not None:
            each = [counts for counts in column if counts is not None]
            torch.sum(torch.stack(each) if each else out.new_empty(0, len(out)), 0, out=out)
    return [result for result in results if result is not None]


@functools.cache
def _plan(recipe: str, target: Target) -> Plan:
    return make_plan(from_text(recipe), target)


def _default_chunk(tokens: int, plan: Plan, dtype: torch.dtype) -> int:
    in_place = plan.target.plain_triton and dtype == torch.bfloat16 and not quantizes(plan.recipe)
    chunks = _CHUNKS_IN_PLACE if in_place else _CHUNKS
    return min(max(math.ceil(tokens / chunks), 1), _MOST_TOKENS)


def _store(out: Tensor | None, term: Tensor | None, *, overwrite: bool) -> None:
    if out is not None and term is not None:
        (out.copy_ if overwrite else out.add_)(term)


def _multiply_into(out: Tensor, a: Tensor, b: Tensor, target: Target, *, overwrite: bool) -> None:
    """out = a @ b, or out += a @ b, inside the GEMM wherever that can give the dtype of `out`."""
    dtype = wide(a.dtype) if a.is_cpu else a.dtype  # see `ops.matmul`
    a, b = a.to(dtype), b.to(dtype)
    widens = dtype == torch.bfloat16 and out.dtype == torch.float32 and target.sm >= 80
    options: dict[str, Any] = {"out_dtype": out.dtype} if widens else {}
    if dtype != out.dtype and not widens:
        product = torch.mm(a, b, out=a.new_empty(out.shape))  # out= escapes autocast
        _store(out, product, overwrite=overwrite)
    elif overwrite:
        torch.mm(a, b, **options, out=out)
    else:
        torch.addmm(out, a, b, **options, out=out)
