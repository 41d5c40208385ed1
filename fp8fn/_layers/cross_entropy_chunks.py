"""The loop over chunks of tokens behind `linear_cross_entropy`.

It is one operator, or a compiler would fuse the sums over chunks and so keep every chunk's terms.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._layers.plan import Plan, make_plan, observe
from fp8fn._layers.route import Route
from fp8fn._recipe import from_text, quantizes
from fp8fn.kernels import ops, scales
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.formats import wide
from fp8fn.kernels.softmax_gradient import Capping, Labels, Shard, softmax_gradient
from fp8fn.kernels.targets import Target, target_of

# By default a chunk is an eighth of the tokens, up to a number that keeps a GPU's matmuls busy.
# Where bf16 logits become their own gradient, twice as many take less memory than that.
_CHUNKS, _CHUNKS_IN_PLACE, _MOST_TOKENS = 8, 4, 2048


def _for_gradient(dtype: torch.dtype) -> torch.dtype:
    """fp16 would underflow here, before the caller's loss scale is known."""
    return torch.float32 if dtype == torch.float16 else dtype


class Settings(NamedTuple):
    """The constants of one loop. A `chunk` of 0 is the default.

    Attributes:
        recipe: as text.
        dtype: that of the logits.
        needed: which gradients to compute, of x, the weight, the bias and the three states.
    """

    recipe: str
    dtype: torch.dtype
    needed: Sequence[bool]
    ignore_index: int
    chunk: int
    logit_scale: float
    softcap: float | None


def _empty(x: Tensor, weight: Tensor, dtype: torch.dtype, needed: Sequence[bool]) -> list[Any]:
    """The losses, and each of the six gradients or None."""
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
    return [x.new_empty(x.shape[:1], dtype=wide(dtype)), *grads]


def fake(x: Tensor, weight: Tensor, others: Any, *rest: Any) -> list[Tensor]:
    """The results of an operator whose arguments start as those of `cross_entropy` do."""
    _, dtype, needed, *_ = rest
    return [result for result in _empty(x, weight, dtype, needed) if result is not None]


@ops.operator(fake)
def cross_entropy(
    x: Tensor,
    weight: Tensor,
    others: Sequence[Tensor | None],
    recipe: str,
    dtype: torch.dtype,
    needed: list[bool],
    ignore_index: int,
    chunk: int,
    logit_scale: float,
    softcap: float | None,
) -> list[Tensor]:
    """`over_chunks` on one device."""
    settings = Settings(recipe, dtype, needed, ignore_index, chunk, logit_scale, softcap)
    return over_chunks(x, weight, others, settings)


def over_chunks(
    x: Tensor,
    weight: Tensor,
    others: Sequence[Any],
    settings: Settings,
    make_route: Callable[..., Route] = Route,
    shard: Shard | None = None,
) -> list[Tensor]:
    """Each token's share of the loss, and those that are needed of the gradients of their sum.

    `others` are the bias, the three states' bins, the labels, their divisor and their weights. With
    `shard`, the weight has only some of the classes, and the gradient of `x` is their term.
    """
    bias, x_bins, weight_bins, grad_bins, labels, divisor, weights = others
    recipe, dtype, needed, ignore_index, chunk, logit_scale, softcap = settings
    plan, capping = _plan(recipe, target_of(x.device)), Capping(logit_scale, softcap)
    for_x, for_weight, _, *for_bins = needed
    results = _empty(x, weight, dtype, needed)
    losses, grad_x, grad_weight, grad_bias, *observations = results
    labels, weights = labels.contiguous(), None if weights is None else weights.contiguous()
    route = make_route(plan, _for_gradient(x.dtype), _for_gradient(dtype), dtype)
    fp8_grad_x = for_x and plan.grad_input.a is not None
    fp8_grad_weight = for_weight and plan.grad_weight.a is not None

    # Converted once, and not in each matmul.
    bias = None if bias is None else bias.to(dtype)
    if plan.forward.b is None:
        weight = weight.to(dtype).to(wide(dtype) if x.is_cpu else dtype)
        x = x.to(dtype)
    later = plan.grad_input.b if for_x else None
    whole_amax = route.whole_amax("weight", plan.forward.b, later)
    cast_weight, cast_weight_t, weight_amax = prepare(
        weight, plan.forward.b, later, weight_bins, whole_amax=whole_amax
    )
    seen = observe(plan.recipe, [(None, weight_amax, None)], [for_bins])
    weight_t = (lambda: cast_weight_t or Operand(weight.mT)) if fp8_grad_x else None

    def add_chunk(tokens: slice) -> None:
        rows, first = x[tokens], tokens.start == 0
        later = plan.grad_weight.b if for_weight else None
        cast_x, x_t, x_amax = prepare(rows, plan.forward.a, later, x_bins)
        y = route.output(cast_x or Operand(rows), cast_weight or Operand(weight))
        each = None if weights is None else weights[tokens]
        targets = Labels(labels[tokens], ignore_index, divisor, each)
        grad_dtype = route.weight_dtype if any(needed) else None
        grad = softmax_gradient(y, bias, targets, losses[tokens], grad_dtype, capping, shard)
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
    for unwritten in () if len(x) else (grad_weight, grad_bias):
        _store(unwritten, losses.sum(), overwrite=True)  # the sum of no losses is zero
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
