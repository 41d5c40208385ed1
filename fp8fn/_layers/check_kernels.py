"""Running the kernels that a recipe gets on a device against their references in plain torch."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8fn._layers.grouped.check import grouped_errors
from fp8fn._layers.plan import Plan, make_plan
from fp8fn._layers.rms_norm import rms_norm
from fp8fn._quantized import dequantize, quantize
from fp8fn._recipe import MATMULS, Recipe, resolve
from fp8fn.kernels import blocks, ops, scales
from fp8fn.kernels.cast import fused, reference
from fp8fn.kernels.cast.fused import Normed
from fp8fn.kernels.cast.prepare import by_triton, prepare, prepare_by_triton
from fp8fn.kernels.cast.recast import recast
from fp8fn.kernels.cast.specs import Casts, Join, Operand, OperandSpec
from fp8fn.kernels.check_step import check_step_kernels, relative_error
from fp8fn.kernels.targets import TILE, Target, target_of

# M, K and N. Triton compiles other kernels for multiples of 16, and for whole tiles.
_RAGGED, _ALIGNED, _WHOLE = (133, 170, 75), (144, 272, 160), (128, 256, 384)


class KernelCheck(NamedTuple):
    """One kernel against its reference, which `twin` names.

    `error` is relative, in norm, and the worst of several runs. It is infinite if the two disagree
    about which values are finite.
    """

    kernel: str
    twin: str
    error: float
    ok: bool


class _Reference(NamedTuple):
    name: str
    tolerance: float


_CAST = _Reference("the cast in plain torch", 0.0)
_OBSERVE = _Reference("the observation in plain torch", 0.0)
_NORM = _Reference("RMSNorm and the cast in plain torch", 0.0)
# The reciprocal root's last bit moves the odd value to its neighbour in bf16.
_EAGER_NORM = _Reference("RMSNorm in plain torch", 2**-8)
# An exponential that differs in its last bit moves the odd value to its neighbour in FP8.
_SWIGLU = _Reference("SwiGLU and the cast in plain torch", 1e-2)
# A GEMM rounds to bf16, and tensor cores sum with fewer bits than fp32 has.
_PRODUCT = _Reference("the same FP8 values multiplied in fp64", 2**-7)
# Between the experts' two layers, a last bit moves the odd value to its neighbour in FP8.
_GROUPED = _Reference("the CPU's loop over groups", 2**-6)

_Errors = Iterator[tuple[str, _Reference, float]]


def check_kernels(recipe: str | Recipe, device: torch.device | str) -> list[KernelCheck]:
    """Run each kernel that `recipe` gets on `device`, and compare it with its CPU reference.

    That is the casts, the fused RMSNorm and SwiGLU, and the matmuls, and on a GPU experts,
    attention, the loss and the optimizer. The shapes are ragged, the tensors bf16 and fp32, and the
    casts meet non-finite values too. On a GPU, the first call compiles the kernels.

    >>> all(check.ok for check in check_kernels("rowwise", "cpu"))
    True
    """
    device = torch.device(device)
    if device.type == "meta":
        raise ValueError("check_kernels: meta tensors have no values. Use 'cpu' or a GPU.")
    plan = make_plan(resolve(recipe), target_of(device))
    worst: dict[tuple[str, _Reference], float] = {}
    with torch.no_grad(), torch.device("cpu"):
        for shape, dtype, context in _rounds(plan.target):
            with context:
                for kernel, against, error in _errors(plan, shape, dtype, device):
                    worst[kernel, against] = max(error, worst.get((kernel, against), 0.0))
        if plan.target.triton and device.type == "cuda":
            worst |= {
                (name, _GROUPED): error for name, error in grouped_errors(plan.recipe, device)
            }
    checks = [
        KernelCheck(kernel, against.name, error, error <= against.tolerance)
        for (kernel, against), error in worst.items()
    ]
    return checks + [KernelCheck(*row) for row in check_step_kernels(device)]


def _rounds(
    target: Target,
) -> list[tuple[tuple[int, ...], torch.dtype, contextlib.AbstractContextManager[None]]]:
    rounds = [(_RAGGED, torch.bfloat16, 0), (_ALIGNED, torch.float32, 0)]
    if not target.triton:
        return [(shape, dtype, contextlib.nullcontext()) for shape, dtype, _ in rounds]
    from fp8fn.kernels.triton.launch import using_candidate  # only a GPU needs Triton

    rounds += [(_WHOLE, torch.bfloat16, candidate) for candidate in (0, 1)]
    return [(shape, dtype, using_candidate(candidate)) for shape, dtype, candidate in rounds]


def _errors(
    plan: Plan, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> _Errors:
    generator = torch.Generator().manual_seed(0)

    def matrix(rows: int, cols: int, spread: float = 1.0) -> Tensor:
        """Rows and columns differ in size, so a scale that is read from the wrong place shows."""
        sizes = [(rows, cols), (rows, 1), (1, cols)]
        values, down, across = (torch.randn(size, generator=generator) for size in sizes)
        return (values * (spread * (down + across)).exp()).to(dtype)

    m, k, n = shape
    x, weight, grad = matrix(m, k), matrix(n, k), matrix(m, n)
    yield from _products(plan, x, weight, grad, device)
    yield from _joined(plan, weight, grad, device)
    gate, up, of_hidden, gain = (matrix(rows, k, 0.25) for rows in (m, m, m, 1))
    if device.type == "cuda":
        yield from _eager_norm(x, gain[0], of_hidden, device)
    # An empty state, and a warm one that is small enough for some values to saturate.
    states = [torch.zeros(scales.BINS), scales.observe(torch.tensor(8.0), plan.recipe.input_dtype)]
    for overflow in (False, True):
        if overflow:
            for tensor in (x, weight, grad, gate):
                tensor[1, 2], tensor[-1, -1] = math.inf, math.nan
        for bins in states if plan.recipe.delayed else [None]:
            yield from _casts(plan, x, weight, grad, bins, device)
            yield from _norm(plan, x, gain[0], bins, device)
            yield from _swiglu(plan, gate, up, of_hidden, bins, device)


def _products(plan: Plan, x: Tensor, weight: Tensor, grad: Tensor, device: torch.device) -> _Errors:
    pairs = [(x, weight), (grad, weight.mT), (grad.mT, x.mT)]
    for name, pair in zip(MATMULS, pairs, strict=True):
        product = getattr(plan, name)
        if product.a is None:
            continue
        a, b = (
            prepare(matrix.to(device), spec, None)[0] or Operand(matrix)
            for matrix, spec in zip(pair, (product.a, product.b), strict=True)
        )
        result = product(a, b, x.dtype, fast_accum=name == "forward")
        expected = _values(a, product.a).double() @ _values(b, product.b).double().mT
        yield f"{name} matmul", _PRODUCT, relative_error(result, expected)


def _eager_norm(x: Tensor, gain: Tensor, grad: Tensor, device: torch.device) -> _Errors:
    """A GPU has torch's fused kernels for it, and a CPU plain operations."""
    results = []
    for where in (device, x.device):
        leaves = [t.to(where).detach().requires_grad_() for t in (x, gain)]
        with torch.enable_grad():
            y = rms_norm(leaves[0], leaves[1], 1e-6, True)
        results.append((y.detach(), *torch.autograd.grad(y, leaves, grad.to(where))))
    yield "RMSNorm and its gradients", _EAGER_NORM, max(map(relative_error, *results))


def _casts(
    plan: Plan, x: Tensor, weight: Tensor, grad: Tensor, bins: Tensor | None, device: torch.device
) -> _Errors:
    uses = [
        ("input", x, plan.forward.a, plan.grad_weight.b),
        ("weight", weight, plan.forward.b, None),
        ("transposed weight", weight, None, plan.grad_input.b),
        ("gradient", grad, plan.grad_input.a, plan.grad_weight.a),
    ]
    for name, matrix, straight, transposed in uses:
        if straight or transposed:
            casts = prepare(matrix.to(device), straight, transposed, _to(bins, device))
            yield f"{name} cast", _CAST, _cast_error(casts, matrix, straight, transposed, bins)
            if bins is not None and (amax := casts[2]) is not None:
                dtype = plan.recipe.grad_dtype if matrix is grad else plan.recipe.input_dtype
                expected = scales.observe(amax.cpu().reshape(()), dtype)
                yield "observation", _OBSERVE, relative_error(ops.observe(amax, dtype), expected)
    if (spec := plan.grad_input.b) and bins is None:
        stored = quantize(weight.float(), block=(1, -1))
        there = Operand(stored.data.to(device), stored.scale.to(device))
        casts = Casts(None, recast(there, (1, -1), spec, transposed=True))
        yield (
            "FP8 weight cast again",
            _CAST,
            _cast_error(casts, dequantize(stored), None, spec, None),
        )


def _joined(plan: Plan, weight: Tensor, grad: Tensor, device: torch.device) -> _Errors:
    """The casts of two layers that share their GEMMs, against those of one that has all rows."""
    sizes, to_input, to_weight = [TILE, len(weight) - TILE], plan.grad_input, plan.grad_weight
    if sizes[1] <= 0 or sizes[1] % TILE:
        return
    uses = [
        (weight, 0, plan.forward.b if plan.forward.can_join("n", sizes) else None, None),
        (weight, 0, None, to_input.b if to_input.can_join("k", sizes) else None),
        (
            grad,
            1,
            to_input.a if to_input.can_join("k", sizes) else None,
            to_weight.a if to_weight.can_join("m", sizes) else None,
        ),
    ]
    for matrix, dim, straight, transposed in uses:
        if by_triton(matrix, straight, transposed):
            parts, join = matrix.to(device).split(sizes, dim), Join(dim, True, True)
            casts = prepare_by_triton(parts, straight, transposed, [None, None], join=join)[0]
            yield "joined casts", _CAST, _cast_error(casts, matrix, straight, transposed, None)


def _norm(
    plan: Plan, x: Tensor, gain: Tensor, bins: Tensor | None, device: torch.device
) -> _Errors:
    tensors = (x, gain, x.float().square().mean(-1, keepdim=True).rsqrt())
    x_there, gain_there, rstd_there = (tensor.to(device) for tensor in tensors)
    there, values = Normed(x_there, gain_there, rstd_there, True), Normed(*tensors, True).values()
    for name, *specs in [("", plan.forward.a, None), (", transposed", None, plan.grad_weight.b)]:
        straight, transposed = specs
        if straight or transposed:
            casts = fused.prepare_rms_norm(there, straight, transposed, _to(bins, device))
            yield f"RMSNorm{name}", _NORM, _cast_error(casts, values, straight, transposed, bins)


def _swiglu(
    plan: Plan, gate: Tensor, up: Tensor, grad: Tensor, bins: Tensor | None, device: torch.device
) -> _Errors:
    spec, later, keep = plan.forward.a, plan.grad_weight.b, fused.residual_spec(plan.target)
    if spec is None:
        return
    state, grad_there = _to(bins, device), grad.to(device)
    hidden, amax, gated = fused.prepare_swiglu(gate.to(device), up.to(device), spec, state, keep)
    error = _cast_error(Casts(hidden, None, amax), fused.swiglu(gate, up), spec, None, bins)
    yield "SwiGLU", _SWIGLU, error
    for kept, matrix in ((gated.gate, gate), (gated.up, up)):
        yield (
            "SwiGLU's kept inputs",
            _CAST,
            _cast_error(Casts(kept), matrix, keep, None, None),
        )
    specs = plan.grad_input.a, plan.grad_weight.a
    if later is None or None in specs:
        return
    gate, up = _values(gated.gate, keep), _values(gated.up, keep)
    again = Casts(None, fused.prepare_swiglu_t(gated, later, state, grad_there))
    yield (
        "SwiGLU, transposed",
        _SWIGLU,
        _cast_error(again, fused.swiglu(gate, up), None, later, bins),
    )
    both = fused.prepare_swiglu_grads(grad_there, gated, *specs, (state, state))
    for casts, values in zip(both, fused.swiglu_grads(grad, gate, up), strict=True):
        yield "SwiGLU's gradients", _SWIGLU, _cast_error(casts, values, *specs, bins)
    written = fused.swiglu_values(gated, grad_there, True, grad.dtype, grad_there, spec)
    expected = fused.swiglu(gate, up), *fused.swiglu_grads(grad, gate, up)
    for ours, values in zip(written, expected, strict=True):
        yield "SwiGLU's gradients", _SWIGLU, relative_error(ours, values.to(grad.dtype))


def _cast_error(
    casts: Casts,
    x: Tensor,
    straight: OperandSpec | None,
    transposed: OperandSpec | None,
    bins: Tensor | None,
) -> float:
    errors = [] if casts[2] is None else [relative_error(casts[2], x.abs().amax().view(1, 1))]
    for operand, matrix, spec in zip(casts[:2], (x, x.mT), (straight, transposed), strict=True):
        if spec is not None:
            assert operand is not None
            expected = Operand(*reference.cast(matrix, spec.cast, bins)[:2])
            errors.append(relative_error(_values(operand, spec), _values(expected, spec)))
    return max(errors)


def _values(operand: Operand, spec: OperandSpec) -> Tensor:
    """data * scale on the CPU, by none of the kernels that are being checked."""
    data, block = operand.data.cpu().float(), spec.cast.block
    if operand.scale is None:
        return data
    grid = operand._replace(scale=operand.scale.cpu()).grid(block)
    return blocks.untile(blocks.tile(data, block) * blocks.over_tiles(grid), data.shape)


def _to(bins: Tensor | None, device: torch.device) -> Tensor | None:
    return None if bins is None else bins.to(device)
