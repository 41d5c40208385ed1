"""AdamW in one launch for the step's coefficients, and one for each parameter."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.adamw import Leaf, Settings, Updated
from fp8fn.kernels.triton import compact, elements, launch, program
from fp8fn.kernels.triton.elements import Value, indices, locate, read
from fp8fn.kernels.triton.launch import Candidate, Launch

# The places of the coefficients.
_STEP_SIZE, _CORRECTION, _SHRINK, _FACTOR, _SKIP, _RATE, _BIAS1, _BIAS2 = map(
    tl.constexpr, range(8)
)


@triton.jit
def _debias(log_beta: Value, step: Value) -> Value:
    """1 - beta^step. An argument is fp32, which is too coarse for beta but not for its log."""
    return (1 - tl.exp(tl.cast(log_beta, tl.float64) * step.to(tl.float64))).to(tl.float32)


@triton.jit
def coefficients_kernel(
    step: Value, new_step: Value, out: Value, log_beta1: Value, log_beta2: Value,
    weight_decay: Value, lr: Value, LR: tl.constexpr, factor: Value, FACTOR: tl.constexpr,
    skip: Value, SKIP: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    done, rate, skipped = tl.load(step), read(lr, LR), read(skip, SKIP)
    bias1, bias2 = _debias(log_beta1, done + 1), _debias(log_beta2, done + 1)
    tl.store(out + _STEP_SIZE, tl.div_rn(rate, bias1))
    tl.store(out + _CORRECTION, tl.sqrt_rn(bias2))
    tl.store(out + _RATE, rate)
    tl.store(out + _BIAS1, bias1)
    tl.store(out + _BIAS2, bias2)
    tl.store(out + _SHRINK, 1 - rate * weight_decay)
    tl.store(out + _FACTOR, read(factor, FACTOR))
    tl.store(out + _SKIP, skipped)
    tl.store(new_step, tl.where(skipped != 0, done, done + 1))


@triton.jit
def adamw_kernel(
    param_at: Value, grad_at: Value, mean_at: Value, square_at: Value, new_param_at: Value,
    new_mean_at: Value, new_square_at: Value, shape: Value, size: Value, coefficients: Value,
    step_at: Value, beta1: Value, rest1: Value, beta2: Value, rest2: Value, eps: Value,
    DECAYS: tl.constexpr, COMPACT: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The results may be in the memory of the old values. `rest1` is 1 - beta1."""
    index, mask = indices(size, TILE_COLS)
    old_param = tl.load(locate(param_at, index, shape), mask)
    old_mean = tl.load(locate(mean_at, index, shape), mask)
    old_square = tl.load(locate(square_at, index, shape), mask)
    grad = tl.load(locate(grad_at, index, shape), mask).to(tl.float32)

    grad *= tl.load(coefficients + _FACTOR)
    shrink = tl.load(coefficients + _SHRINK) if DECAYS else 1.0
    if COMPACT:  # whose moments are held after their bias correction
        param, mean, square = compact.decode(old_param, old_mean, old_square)
        mean += (grad - mean) * tl.div_rn(rest1, tl.load(coefficients + _BIAS1))
        square += (grad * grad - square) * tl.div_rn(rest2, tl.load(coefficients + _BIAS2))
        param = param * shrink - tl.load(coefficients + _RATE) * mean / (tl.sqrt(square) + eps)
        step = tl.load(step_at)
        param, mean, square = compact.encode(param, mean, square, index, step, old_param.dtype)
    else:
        mean = old_mean * beta1 + grad * rest1
        square = old_square * beta2 + grad * rest2 * grad
        root = tl.div_rn(tl.sqrt_rn(square), tl.load(coefficients + _CORRECTION))
        param = old_param.to(tl.float32) * shrink
        param -= tl.div_rn(tl.load(coefficients + _STEP_SIZE) * mean, root + eps)

    skip = tl.load(coefficients + _SKIP) != 0
    param = tl.where(skip, old_param, param.to(old_param.dtype))
    tl.store(locate(new_param_at, index, shape), param, mask)
    tl.store(locate(new_mean_at, index, shape), tl.where(skip, old_mean, mean), mask)
    tl.store(locate(new_square_at, index, shape), tl.where(skip, old_square, square), mask)


def begin(settings: Settings) -> tuple[Callable[[Leaf, Updated], None], Tensor]:
    """A function that writes a leaf's update to given tensors, and the new count of steps."""
    step, lr, (beta1, beta2), eps, weight_decay, factor, skip, donate = settings
    new_step = step.detach() if donate else torch.empty_like(step)
    coefficients = step.new_empty(8, dtype=torch.float32)
    logs = [math.log(max(beta, 1e-30)) for beta in (beta1, beta2)]
    scalars = (lr, 1.0 if factor is None else factor, 0.0 if skip is None else skip)
    given = [arg for x in scalars for arg in elements.scalar(x, step.device)]
    args = (step, new_step, coefficients, *logs, float(weight_decay), *given)
    launch.run(
        Launch("adamw_coefficients", coefficients_kernel, args, (1, 1), (Candidate(1, 1, 1),)),
        [step, *(x for x in given if isinstance(x, Tensor))],
        [coefficients, new_step],
    )
    if donate:
        torch.autograd.graph.increment_version(new_step)
    numbers = tuple(float(x) for x in (beta1, 1 - beta1, beta2, 1 - beta2, eps))

    def write(leaf: Leaf, out: Updated) -> None:
        program.run(
            _plan,
            (numbers, leaf.decays, leaf.is_compact),
            [*leaf[:4], *out, coefficients, new_step],
        )

    return write, new_step


def _plan(static: Any, inputs: list[Tensor], device: torch.device) -> program.Blueprint:
    (numbers, decays, is_compact), (*tensors, coefficients, step) = static, inputs
    operands, shape = elements.operands(tensors, row_major=is_compact)
    old, new, flags = tensors[:4], tensors[4:], map(tl.constexpr, (decays, is_compact))
    args = (*operands, shape, new[0].numel(), coefficients, step, *numbers, *flags)
    call = elements.over(new[0], "adamw", adamw_kernel, args)
    return program.Blueprint([], [program.Step(call, [*old, coefficients], new)])
