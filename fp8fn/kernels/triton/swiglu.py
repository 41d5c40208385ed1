"""SwiGLU's backward from its residuals, written out in high precision for adapters to read."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.triton import program, sources
from fp8fn.kernels.triton.launch import Candidate, Launch
from fp8fn.kernels.triton.program import Blueprint, Step
from fp8fn.kernels.triton.tiles import Value

_TILE = Candidate(32, 128, 8)  # one run of scales wide, and 16 bytes of FP8 for each thread


@triton.jit
def _write(
    PRODUCT: tl.constexpr, GRADS: tl.constexpr, of_product: Value, of_grads: Value, results: Value,
    rows: Value, cols: Value, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """PRODUCT and GRADS are prologues, or None. The compiler merges the loads that they share."""
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(cols, TILE_COLS)
    top, left = tile // across * TILE_ROWS, tile % across * TILE_COLS
    r, c = (top + tl.arange(0, TILE_ROWS))[:, None], (left + tl.arange(0, TILE_COLS))[None, :]
    inside = (r < rows) & (c < cols)
    place = top, left, rows, cols, inside
    values: Value = ()
    if PRODUCT is not None:
        values += (PRODUCT(of_product, r, c, place)[0],)
    if GRADS is not None:
        values += GRADS(of_grads, r, c, place)
    for i in tl.static_range(tl.constexpr(results.__len__())):
        tl.store(results[i] + r * cols + c, values[i].to(results[i].dtype.element_ty), inside)


def values(
    gated: Sequence[Tensor], grad: Tensor | None, product: bool, dtype: torch.dtype
) -> list[Tensor]:
    """`ops.swiglu_values`."""
    tensors = [*gated] if grad is None else [*gated, grad]
    inputs = [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]
    return program.run(_plan, (len(gated), product, dtype), inputs)


def _plan(static: Any, inputs: list[Tensor], device: torch.device) -> Blueprint:
    (count, product, dtype), shape = static, inputs[0].shape
    grads = len(inputs) > count
    prologues = (
        sources.make("swiglu_in_fp32", inputs[:count], device) if product else None,
        sources.make("swiglu_grads", inputs, device) if grads else None,
    )
    results = [inputs[0].new_empty(shape, dtype=dtype) for _ in range(product + 2 * grads)]
    loads = [one and one.load for one in prologues]
    parts = [one and one.parts[0] for one in prologues]
    call = Launch("swiglu_values", _write, (*loads, *parts, tuple(results), *shape), shape, [_TILE])
    return Blueprint(results, [Step(call, inputs, results)])
