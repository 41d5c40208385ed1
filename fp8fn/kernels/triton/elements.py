"""What the kernels that go over tensors of any shape, element by element, have in common."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.eager import Scalar
from fp8fn.kernels.triton.launch import Candidate, Launch
from fp8fn.kernels.triton.tiles import Value as Value

TILE = Candidate(1, 2048, 8)  # eight elements a thread, which is 16 bytes of bf16


@triton.jit
def indices(size: Value, TILE_COLS: tl.constexpr) -> Value:
    """This program's elements, and which of them exist."""
    index = tl.program_id(0).to(tl.int64) * TILE_COLS + tl.arange(0, TILE_COLS)
    return index, index < size


@triton.jit
def locate(operand: Value, index: Value, shape: Value) -> Value:
    """The addresses of elements. An operand is a pointer, with its strides unless it is flat."""
    if len(operand) == 1:
        offset = index
    else:
        offset = tl.zeros_like(index)
        for dim in tl.static_range(len(shape) - 1, 0, -1):
            offset += index % shape[dim] * operand[dim + 1]
            index = index // shape[dim]
        offset += index * operand[1]
    return operand[0] + offset


@triton.jit
def read(number: Value, IS_POINTER: tl.constexpr) -> Value:
    """The value behind the two arguments that `scalar` gave."""
    if IS_POINTER:
        number = tl.load(number)
    return tl.cast(number, tl.float32)


def scalar(x: Scalar, device: torch.device) -> tuple[Any, Any]:
    """A scalar as two arguments. One that is on the device stays there, so nothing waits."""
    there = isinstance(x, Tensor) and x.device == device
    return x if there else float(x), tl.constexpr(there)


def operands(
    tensors: Sequence[Tensor], *, row_major: bool = False
) -> tuple[list[tuple[Any, ...]], tuple[int, ...]]:
    """The operands and the shape that `locate` takes, for tensors of one shape.

    Unless they must be `row_major`, indices may count the elements in their order in memory.
    """
    first = tensors[0]
    if all(x.is_contiguous() for x in tensors) or (
        not row_major and all(x.stride() == first.stride() for x in tensors) and is_dense(first)
    ):
        return [(x,) for x in tensors], (0,)
    return [(x,) if x.is_contiguous() else (x, *x.stride()) for x in tensors], tuple(first.shape)


def is_dense(x: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order."""
    return x.is_contiguous() or (
        x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()
    )


def over(x: Tensor, name: str, kernel: Any, args: tuple[Any, ...]) -> Launch:
    """A launch over the elements of `x`. It has one candidate, so tuning never repeats it."""
    return Launch(name, kernel, args, (1, x.numel()), (TILE,))
