"""Weights that reach a layer in FP8: stored that way, or cast once for many microbatches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fp8fn._autodiff.functions import without_gradient
from fp8fn._internals import in_graph
from fp8fn._layers.parts import Bins, Layer
from fp8fn._layers.plan import Plan, make_plan
from fp8fn._layers.route import LOCAL, Made, Needs, Ready, Route
from fp8fn._quantized import Quantized, extents
from fp8fn._recipe import from_constants
from fp8fn.kernels import blocks
from fp8fn.kernels.cast.fusible import is_traced
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.recast import recast
from fp8fn.kernels.cast.specs import Operand, OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.gemm import matmul
from fp8fn.kernels.gemm.matmul import Matmul
from fp8fn.kernels.ops import after
from fp8fn.kernels.targets import Target, target_of

# A layer as tensors and plain constants: its weight or the carrier of a `Quantized` one, its bins,
# what is `Ready`, its recipe, and for a `Quantized` weight what `format_of` gives.
Described = tuple[Tensor, Bins, Sequence[Tensor | None], tuple[Any, ...], Sequence[int]]


def plan_for(recipe: tuple[Any, ...], x: Tensor) -> Plan:
    """The plan on the device of `x`, for a recipe that is given as constants."""
    # While the compiler traces, the constants may be symbols, which have no hash.
    return (_plan.__wrapped__ if is_traced(x) else _plan)(recipe, target_of(x.device))


@functools.cache
def _plan(recipe: tuple[Any, ...], target: Target) -> Plan:
    return make_plan(from_constants(recipe), target)


def format_of(weight: Quantized) -> tuple[int, ...]:
    """Its block and whether its scales are powers of two, as numbers that could be a shape."""
    return *(extent + 1 for extent in extents(weight)), int(weight.power_of_two)


def read_format(format: Sequence[int]) -> tuple[blocks.Block, bool]:
    rows, columns, power_of_two = map(int, format)
    return (rows - 1, columns - 1), bool(power_of_two)


def local_layer(described: Described) -> Layer:
    """A layer whose weight is whole. Call it from a function that is marked `in_graph`."""
    weight, bins, given, recipe, format = described
    plan, ready = plan_for(recipe, weight), Ready(*given)
    if ready.data is None:
        return Layer(plan, LOCAL, weight, bins, ready)
    if not format:
        return Layer(plan, _Precast(), weight, bins, ready)
    assert ready.scale is not None
    stored = Cast(ready.data.dtype, *read_format(format))
    scale = ready.scale.detach().reshape(blocks.grid(weight.shape, stored.block))
    ready = Ready(ready.data.detach(), scale)
    return Layer(_adapted(plan, stored), _Stored(stored), weight, bins, ready)


@functools.cache
def _adapted(plan: Plan, stored: Cast) -> Plan:
    """`plan`, with the weight read as it is stored wherever a kernel as good can do that."""

    def adapt(chosen: Matmul, cast: Cast, fast_accum: bool) -> Matmul:
        if chosen.a is None:
            return chosen
        direct = matmul.choose(plan.target, chosen.a.cast, cast, fast_accum=fast_accum)
        slower = (chosen.gemm and not direct.gemm) or (chosen.in_bf16 and not direct.in_bf16)
        return chosen if slower else direct

    square = stored.block == stored.transposed.block
    return dataclasses.replace(
        plan,
        forward=adapt(plan.forward, stored, True),
        grad_input=adapt(plan.grad_input, stored, False) if square else plan.grad_input,
    )


@dataclass(frozen=True)
class _Stored(Route):
    """The weight exists only in FP8. A matmul that needs other blocks casts its values again."""

    cast: Cast

    def weight(self, weight: Tensor, needs: Needs, bins: Tensor | None, ready: Ready) -> Made:
        stored, need = self.keep(weight, ready), needs[0]
        if need is not None and need.cast == self.cast:
            return stored, None
        return recast(stored, self.cast.block, need, transposed=False), None

    def keep(self, weight: Tensor, ready: Ready) -> Operand:
        assert ready.data is not None
        return Operand(ready.data, ready.scale)

    def weight_t(
        self, kept: Operand, need: OperandSpec | None, bins: Tensor | None, amax: Any, grad: Tensor
    ) -> Callable[[], Operand]:
        data, scale = kept
        assert scale is not None
        if need is not None and need.cast == self.cast.transposed:
            return lambda: Operand(data.mT, scale.mT)
        return lambda: recast(
            Operand(data, after(scale, grad)), self.cast.block, need, transposed=True
        )


class _Precast(Route):
    """`cast_weight` has made both operands."""

    def weight(self, weight: Tensor, needs: Needs, bins: Tensor | None, ready: Ready) -> Made:
        assert ready.data is not None
        return Operand(ready.data, ready.scale), None if ready.amax is None else ready.amax.clone()

    def keep(self, weight: Tensor, ready: Ready) -> Operand:
        assert ready.data_t is not None
        return Operand(ready.data_t, ready.scale_t)

    def weight_t(
        self, kept: Operand, need: OperandSpec | None, bins: Tensor | None, amax: Any, grad: Tensor
    ) -> Callable[[], Operand]:
        return lambda: kept


@in_graph
def cast_weight(
    weight: Tensor, bins: Tensor | None, recipe: tuple[Any, ...]
) -> tuple[Tensor | None, ...]:
    """The first five fields of `Ready`, from one pass over the weight where the recipe allows."""

    def run(weight: Tensor, bins: Tensor | None) -> Sequence[Tensor | None]:
        plan = plan_for(recipe, weight)
        straight, transposed, amax = prepare(weight, plan.forward.b, plan.grad_input.b, bins)
        operands = (*(straight or Operand(weight)), *(transposed or Operand(weight.mT)), amax)
        return [None if x is None else x.detach() for x in operands]

    return without_gradient(run, weight, bins)
