"""Each token's rows of a grouped matrix, weighed and summed. Its reference is `groups.sum_rows`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.triton import launch
from fp8fn.kernels.triton.launch import Candidate, Launch
from fp8fn.kernels.triton.tiles import Value, widen

_TILE = Candidate(8, 256, 8)  # eight elements a thread, which is 16 bytes of bf16


@triton.jit
def sum_rows_kernel(
    x: Value, places: Value, weights: Value, out: Value, rows: Value, cols: Value, K: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(cols, TILE_COLS)
    r = (tile // across * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    c = (tile % across * TILE_COLS + tl.arange(0, TILE_COLS))[None, :]
    inside, total = (r < rows) & (c < cols), tl.zeros((TILE_ROWS, TILE_COLS), tl.float32)
    for j in range(K):
        place = tl.load(places + r * K + j, mask=r < rows, other=0).to(tl.int64)
        term = widen(tl.load(x + place * cols + c, mask=inside & (place >= 0), other=0.0))
        if weights is not None:
            term *= widen(tl.load(weights + r * K + j, mask=r < rows, other=0.0))
        total += term
    tl.store(out + r * cols + c, total.to(out.dtype.element_ty), mask=inside)


def sum_rows(x: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = x.new_empty((len(places), x.shape[1]), dtype=dtype)
    x, places = x.contiguous(), places.contiguous()
    weights = None if weights is None else weights.contiguous()
    args = x, places, weights, out, *out.shape, tl.constexpr(places.shape[1])
    reads = [x[: places.numel()], places, *([] if weights is None else [weights])]  # no padding
    launch.run(Launch("sum_rows", sum_rows_kernel, args, out.shape, [_TILE]), reads, [out])
    return out
