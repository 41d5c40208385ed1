"""The three matmuls of a layer with a stack of weights, and how they come by their operands."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._autodiff.custom_vjp import without_gradient
from fp8fn._internals import in_graph
from fp8fn._layers.plan import Plan, plan_for
from fp8fn._layers.weights import Stored, Weight
from fp8fn._recipe import Recipe
from fp8fn.kernels import scales
from fp8fn.kernels.cast.specs import Casts, Operand, OperandSpec
from fp8fn.kernels.grouped import matmul
from fp8fn.kernels.grouped.cast import Matrices, prepare
from fp8fn.kernels.grouped.groups import Groups
from fp8fn.kernels.grouped.matmul import GroupedMatmul
from fp8fn.kernels.targets import CPU, TRITON_GEMM

Fetch = Callable[[], tuple[Operand, Tensor | None]]  # waits for an operand, and its amaxes

_OF_TOKENS = ((0, 0), (1, 0), (2, 0), (2, 1))  # the matmuls and sides whose operand is X or G


class GroupedPlan(NamedTuple):
    """As `Plan`. With `padded`, kernels do all groups at once, and their rows are padded."""

    recipe: Recipe
    padded: bool
    forward: GroupedMatmul
    grad_input: GroupedMatmul
    grad_weight: GroupedMatmul


@functools.cache
def grouped_plan(plan: Plan, bf16: bool, recast: bool = False, idle: bool = False) -> GroupedPlan:
    """The grouped kernels for the casts of `plan`. An `idle` layer has no weight, and needs none.

    With `recast`, X and G have been in FP8 under powers of two. They get such scales again, which
    round nothing a second time.
    """
    products = plan.forward, plan.grad_input, plan.grad_weight
    pairs: list[Any] = [one.a and one.b and [one.a.cast, one.b.cast] for one in products]
    for i, side in _OF_TOKENS if recast else ():
        if pairs[i]:
            pairs[i][side] = dataclasses.replace(pairs[i][side], power_of_two=True)
    casts = [cast for pair in pairs for cast in pair or ()]
    padded = not idle and matmul.has_kernels(plan.target, casts)
    if not (padded or idle or plan.target == CPU):
        warnings.warn(
            f"fp8fn: {plan.target.name} has no grouped FP8 matmul for {plan.recipe!r}. The same "
            "values are multiplied group by group instead, which waits for the device.",
            stacklevel=2,
        )
    choose = functools.partial(matmul.choose, plan.target if padded else None, bf16=bf16)
    chosen = choose(pairs[0]), choose(pairs[1]), choose(pairs[2], store_b=True)
    return GroupedPlan(plan.recipe, padded, *chosen)


def route_for(
    weight: Weight, x: Tensor, dtype: torch.dtype, recast: bool = False
) -> "GroupedRoute":
    """The route of a call on `x` whose result has `dtype`. Call it where `Weight.bind` may be."""
    source: Any = weight.source
    is_whole = source is None or isinstance(source, Stored)
    idle = is_whole and bool(weight.values.shape[0] == 0)
    plan = grouped_plan(plan_for(weight.recipe, x), dtype == torch.bfloat16, recast, idle)
    route = GroupedRoute(plan, dtype)
    return route if is_whole else source.route(route)


@dataclass(frozen=True)
class GroupedRoute:
    """Y = X W.mT for each group, and its gradients. X is a stack too where there are no `groups`.

    A subclass gathers the weights over a mesh.
    """

    plan: GroupedPlan
    dtype: torch.dtype

    def weight(self, weight: Weight, earlier: Tensor | None = None) -> Fetch:
        """W for forward or, once the gradient `earlier` exists, W.mT for backward."""
        straight, transposed, amax = weight.casts
        if weight.source is None and (precast := straight if earlier is None else transposed):
            return lambda: (precast, amax)
        return lambda: self.operand(matrices_of(weight), weight.bins[1], earlier)

    def operand(
        self, stack: Matrices, bins: Tensor | None, earlier: Tensor | None
    ) -> tuple[Operand, Tensor | None]:
        """What `weight` waits for, from the whole stack. FP8 data is read as it is if it fits."""
        spec = self.weight_spec(earlier)
        stack, bins = stack if earlier is None else stack.mT, bins if stack.scale is None else None
        if spec is None:
            return stack.values(self.dtype), None
        fits = (stack.data.dtype, stack.block) == (spec.cast.dtype, spec.cast.block)
        if fits and not (self.plan.padded and stack.data.stride(2) != 1):
            return Operand(stack.data, stack.scale), None
        operand, _, amax = prepare(stack, None, spec, None, bins, earlier)
        assert operand is not None
        return operand, amax

    def weight_spec(self, earlier: Tensor | None) -> OperandSpec | None:
        return self.plan.forward.b if earlier is None else self.plan.grad_input.b

    def reduce_grad(self, grad_weight: Tensor) -> Callable[[], Tensor]:
        """The gradient of `Weight.values`, from the products G.mT X."""
        return lambda: grad_weight

    def forward(
        self, x: Matrices, groups: Groups | None, weight: Weight, fetch: Fetch, keep: bool
    ) -> tuple[Tensor, "Saved"]:
        """The result. With `keep`, X.mT is saved for the weight's gradient."""
        specs = self.plan.forward.a, self.plan.grad_weight.b
        straight, transposed, amax = self._cast(x, groups, specs, (True, keep), weight.bins[0])
        operand, weight_amax = fetch()
        y = self.plan.forward(straight, operand, groups, self.dtype, fast=True)
        return y, Saved(transposed, amax, weight_amax)

    def input_t(self, x: Matrices, groups: Groups | None) -> Operand:
        """X.mT for a `Saved` that lacks it, with scales from the data."""
        return self._cast(x, groups, (None, self.plan.grad_weight.b), (False, True), None)[1]

    def cast_grad(
        self, grad: Matrices, groups: Groups | None, weight: Weight, for_x: bool, wanted: Weight
    ) -> Casts:
        specs = self.plan.grad_input.a, self.plan.grad_weight.a
        uses = for_x or (any(wanted.bins) and not wanted.values), bool(wanted.values)
        return self._cast(grad, groups, specs, uses, weight.bins[2])

    def grad_input(
        self, grad: Casts, groups: Groups | None, fetch: Fetch, dtype: torch.dtype
    ) -> Tensor:
        assert grad.straight is not None
        return self.plan.grad_input(grad.straight, fetch()[0], groups, dtype)

    def grad_weight(
        self, grad: Casts, saved: "Saved", groups: Groups | None, weight: Weight, wanted: Weight
    ) -> Callable[[], Weight]:
        """A function that waits for the weight's gradient, and gives the observations with it."""
        seen = _observe(self.plan.recipe, (*saved[1:], grad.amax), groups, wanted.bins)
        if not wanted.values:
            return lambda: Weight(None, seen)  # type: ignore[arg-type]
        assert grad.transposed is not None
        assert saved.input_t is not None
        product, values = self.plan.grad_weight, weight.values
        if values.stride(1) == 1:  # the gradient gets the layout of its weight
            result = product.swapped(saved.input_t, grad.transposed, groups, values.dtype).mT
        else:
            result = product(grad.transposed, saved.input_t, groups, values.dtype)
        wait = self.reduce_grad(result)
        return lambda: Weight(wait(), seen)

    def grad_bias(self, grad: Tensor, groups: Groups, dtype: torch.dtype) -> Tensor:
        """The sum of each group's rows: a matmul, which unlike atomic adds is deterministic."""
        ones = Operand(grad.new_ones((1, grad.shape[0])))
        product = GroupedMatmul(None, None, TRITON_GEMM if self.plan.padded else None)
        return product(ones, Operand(grad.mT), groups, dtype).squeeze(1)

    def _cast(
        self,
        x: Matrices,
        groups: Groups | None,
        specs: Sequence[OperandSpec | None],
        uses: Sequence[bool],
        bins: Tensor | None,
    ) -> Any:
        """The `Casts` that are used. An operand without a spec stays in high precision."""
        wanted = [spec if used else None for spec, used in zip(specs, uses, strict=True)]
        straight, transposed, amax = prepare(x, groups, wanted[0], wanted[1], bins)
        if (uses[0] and not straight) or (uses[1] and not transposed):
            values = x.values(self.dtype, self.plan.padded).data
            straight = straight or (Operand(values) if uses[0] else None)
            transposed = transposed or (Operand(values.mT) if uses[1] else None)
        return Casts(straight, transposed, amax)


class Saved(NamedTuple):
    """The residuals of one layer: X.mT, and under a delayed recipe the amaxes of X and W."""

    input_t: Operand | None
    input_amax: Tensor | None
    weight_amax: Tensor | None


@in_graph
def cast_stack(weight: Weight) -> Casts:
    """`cast_weight` for a stack."""

    def run(values: Tensor, bins: Tensor | None) -> Casts:
        plan = route_for(weight, values, values.dtype).plan
        return prepare(Matrices(values), None, plan.forward.b, plan.grad_input.b, bins)

    return without_gradient(run, weight.values, weight.bins[1])


def matrices_of(weight: Weight) -> Matrices:
    """The stack that this rank holds."""
    storage = getattr(weight.source, "storage", weight.source)
    if not isinstance(storage, Stored):
        return Matrices(weight.values)
    (data, grid, _), cast = storage.read(weight)
    return Matrices(data, grid, cast.block[1:])


def _observe(
    recipe: Recipe, amaxes: Sequence[Tensor | None], groups: Groups | None, wanted: Sequence[Any]
) -> Any:
    """The observations of X, W and G. A group without rows observes nothing, even of its weight."""
    dtypes = recipe.input_dtype, recipe.weight_dtype, recipe.grad_dtype
    seen: list[Tensor | None] = []
    for amax, dtype, asked in zip(amaxes, dtypes, wanted, strict=True):
        if amax is not None and groups is not None:
            amax = amax.where(groups.sizes > 0, 0)
        seen.append(scales.observe(amax[:, None], dtype) if asked and amax is not None else None)
    return tuple(seen)
