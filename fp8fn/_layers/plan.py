"""A recipe on one target: the kernels of its three matmuls."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8fn._recipe import MATMULS, Blocks, Recipe, from_constants, resolve
from fp8fn.kernels import ops
from fp8fn.kernels.blocks import TENSOR
from fp8fn.kernels.cast.fusible import is_traced
from fp8fn.kernels.cast.specs import OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.gemm import matmul
from fp8fn.kernels.gemm.matmul import Matmul
from fp8fn.kernels.targets import TRITON_GEMM, Target, target_of, tiles_hold

RecipeConstants = tuple[Any, ...]  # what `to_constants` gives


@dataclass(frozen=True)
class Plan:
    """The three matmuls: X by W, G by the transpose of W, and the transposes of G and X."""

    recipe: Recipe
    target: Target
    forward: Matmul
    grad_input: Matmul
    grad_weight: Matmul

    @functools.cached_property
    def operands(self) -> list[OperandSpec | None]:
        products = (self.forward, self.grad_input, self.grad_weight)
        return [spec for product in products for spec in (product.a, product.b)]


def plan_for(recipe: RecipeConstants, x: Tensor) -> Plan:
    """The plan on the device of `x`."""
    # While the compiler traces, the constants may be symbols, which have no hash.
    return (_plan.__wrapped__ if is_traced(x) else _plan)(recipe, target_of(x.device))


@functools.cache
def _plan(recipe: RecipeConstants, target: Target) -> Plan:
    return make_plan(from_constants(recipe), target)


@functools.cache
def make_plan(recipe: Recipe, target: Target, *, delayed_grad: bool = False) -> Plan:
    """Choose the kernels for `recipe` on `target`. With `delayed_grad`, G alone has a state."""
    x = (recipe.input_dtype, recipe.power_of_two)
    weight = (recipe.weight_dtype, recipe.power_of_two)
    grad = (recipe.grad_dtype, recipe.power_of_two or delayed_grad)

    def choose(pair: Blocks | None, *sides: tuple[torch.dtype, bool], **options: bool) -> Matmul:
        if pair is None:
            return Matmul()
        a, b = (
            Cast(dtype, block or TENSOR, power_of_two)
            for (dtype, power_of_two), block in zip(sides, pair, strict=True)
        )
        return matmul.choose(target, a, b, **options)

    return Plan(
        recipe,
        target,
        choose(recipe.forward, x, weight),
        choose(recipe.grad_input, grad, weight, fast_accum=False),
        choose(recipe.grad_weight, grad, x, fast_accum=False, store_b=True),
    )


def observe(
    recipe: Recipe, amaxes: Sequence[Sequence[Tensor | None]], wanted: Sequence[Sequence[Any]]
) -> list[Any]:
    """For each layer, those `wanted` of the observations of X, W and G, all in one launch."""
    if not recipe.delayed:
        return [(None, None, None)] * len(amaxes)
    dtypes = recipe.input_dtype, recipe.weight_dtype, recipe.grad_dtype
    asked = {
        (i, j): amax
        for i, layer in enumerate(amaxes)
        for j, amax in enumerate(layer)
        if wanted[i][j] and amax is not None
    }
    counts = ops.observe_each(list(asked.values()), [dtypes[j] for _, j in asked])
    seen = dict(zip(asked, counts, strict=True))
    return [tuple(seen.get((i, j)) for j in range(len(dtypes))) for i in range(len(amaxes))]


def describe_kernels(recipe: str | Recipe, device: torch.device | str) -> str:
    """One line that says which kernels `recipe` gets on `device`.

    >>> describe_kernels("rowwise", "cpu")
    'cpu: FP8 values multiplied in fp32'
    """
    plan = make_plan(resolve(recipe), target_of(torch.device(device)))
    users: dict[str, list[str]] = {}
    for name in MATMULS:
        users.setdefault(_describe(getattr(plan, name), plan.target), []).append(name)
    parts = [
        kernels if len(users) == 1 else f"{kernels} ({', '.join(names)})"
        for kernels, names in users.items()
    ]
    return f"{plan.target.name}: {'; '.join(parts)}"


def _describe(chosen: Matmul, target: Target) -> str:
    if chosen.a is None or chosen.b is None:
        return "high precision"
    if chosen.gemm is None:
        return f"FP8 values multiplied in {'bf16' if chosen.in_bf16 else 'fp32'}"
    fused = [target.triton and tiles_hold(spec.cast.block) for spec in (chosen.a, chosen.b)]
    casts = "Triton" if all(fused) else "Triton and torch" if any(fused) else "torch"
    if chosen.gemm == TRITON_GEMM:
        return f"{casts} casts and a Triton FP8 GEMM"
    return f"{casts} casts and the vendor's FP8 GEMM with {chosen.gemm} scales"
