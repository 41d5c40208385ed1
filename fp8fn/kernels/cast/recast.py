"""Casting a matrix that exists only in FP8 into other blocks."""

import torch

from fp8fn.kernels import ops
from fp8fn.kernels.blocks import Block
from fp8fn.kernels.cast.prepare import by_triton, prepare, prepare_by_triton
from fp8fn.kernels.cast.specs import Operand, OperandSpec
from fp8fn.kernels.targets import STANDARD


def recast(
    operand: Operand, block: Block, spec: OperandSpec | None, *, transposed: bool
) -> Operand:
    """What `prepare` makes of the values of `operand`, or of their transpose, for `spec`."""
    data, grid = operand.data, operand.grid(block)
    straight, mirrored = (None, spec) if transposed else (spec, None)
    if data.dtype in STANDARD and by_triton(data, spec):
        source = "decoded {} {}".format(*block)
        (casts,) = prepare_by_triton((data, grid), straight, mirrored, [None], source=source)
    else:
        values = ops.decode(data, grid, list(block), torch.float32)
        if spec is None:
            return Operand(values.mT if transposed else values)
        casts = prepare(values, straight, mirrored)
    result = casts[1] if transposed else casts[0]
    assert result is not None
    return result


def transpose(operand: Operand, made_for: OperandSpec, spec: OperandSpec) -> Operand:
    """The transpose of an FP8 operand. If its blocks do not serve `spec`, it is cast again."""
    block = made_for.cast.block
    if spec.cast.block != block[::-1]:
        return recast(operand, block, spec, transposed=True)
    return Operand(operand.data.mT, operand.grid(block).mT)
