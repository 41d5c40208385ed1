"""A recipe on one target: the kernels of its three matmuls, and the backward that they share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8fn._layers.route import LOCAL, GradCasts, Route
from fp8fn._recipe import MATMULS, Blocks, Recipe, resolve
from fp8fn.kernels import ops
from fp8fn.kernels.blocks import TENSOR
from fp8fn.kernels.cast.specs import Operand, OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.gemm import matmul
from fp8fn.kernels.gemm.matmul import Matmul
from fp8fn.kernels.targets import TRITON_GEMM, Target, target_of, tiles_hold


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

    def output(self, x: Operand, weight: Operand, dtype: torch.dtype) -> Tensor:
        """The forward matmul."""
        matmul.warn_if_emulated(self.target, self.forward)
        return self.forward(x, weight, dtype, fast_accum=True)

    def gradients(
        self,
        grad: Tensor,
        weight_t: Callable[[], Operand] | None,
        input_t: Operand | None,
        dtypes: tuple[torch.dtype, torch.dtype],
        bins: Tensor | None,
        observe: bool,
        route: Route = LOCAL,
        cast: GradCasts | None = None,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of X and W in `dtypes`, and if asked the observation of `grad`.

        X's gradient is computed only if `weight_t` is given, and W's only if `input_t` is. With
        `cast`, which is what `route.grad` would give, `grad` is not read.
        """
        straight, transposed, amax = cast or route.grad(
            grad, self.grad_input if weight_t else None, self.grad_weight if input_t else None, bins
        )
        grad_input = grad_weight = observed = None
        # In this order, W can arrive during the first matmul and its gradient leave in the second.
        if input_t:
            matmul.warn_if_emulated(self.target, self.grad_weight)
            grad_weight = route.grad_weight(self.grad_weight(transposed, input_t, dtypes[1]))
        if weight_t:
            matmul.warn_if_emulated(self.target, self.grad_input)
            grad_input = self.grad_input(straight, weight_t(), dtypes[0])
        if observe:
            if amax is None:  # no matmul needed `grad`
                amax = largest(grad)
            observed = ops.observe(amax, self.recipe.grad_dtype)
        return grad_input, grad_weight() if grad_weight else None, observed


def largest(x: Tensor) -> Tensor:
    """The amax of a tensor that may be empty."""
    return torch.cat([x.flatten(), x.new_zeros(1)]).abs().amax().float()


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
    fused = [target.triton and tiles_hold(need.cast.block) for need in (chosen.a, chosen.b)]
    casts = "Triton" if all(fused) else "Triton and torch" if any(fused) else "torch"
    if chosen.gemm == TRITON_GEMM:
        return f"{casts} casts and a Triton FP8 GEMM"
    return f"{casts} casts and the vendor's FP8 GEMM with {chosen.gemm} scales"
