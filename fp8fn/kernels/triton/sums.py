"""The sum of the squares of many tensors, and the weighted sum of two."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8fn.kernels.eager import Scalar
from fp8fn.kernels.triton import elements, launch
from fp8fn.kernels.triton.elements import Value, indices, locate, read
from fp8fn.kernels.triton.launch import Candidate, Launch

_GROUP = 16  # tensors in one launch
_PROGRAMS = 1024  # about eight for each multiprocessor of an H100
_TILE = Candidate(1, 4096, 8)


@triton.jit
def squares_kernel(
    tensors: Value, sizes: Value, out: Value, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr
) -> None:
    """Each program sums its tiles of every tensor. No atomics, so each run gives the same bits."""
    first = tl.program_id(0).to(tl.int64) * TILE_COLS
    stride = tl.num_programs(0).to(tl.int64) * TILE_COLS
    sums = tl.zeros((TILE_COLS,), tl.float32)
    for i in tl.static_range(len(tensors)):
        for start in range(first, sizes[i], stride):
            index = tl.multiple_of(start, TILE_COLS) + tl.arange(0, TILE_COLS)
            x = tl.load(tensors[i] + index, index < sizes[i], 0.0).to(tl.float32)
            sums += x * x
    tl.store(out + tl.program_id(0), tl.sum(sums))


@triton.jit
def _term(operand: Value, weight: Value, index: Value, mask: Value, shape: Value) -> Value:
    x = tl.load(locate(operand, index, shape), mask).to(tl.float32)
    return tl.where(weight == 0, 0.0, x * weight)


@triton.jit
def weighted_sum_kernel(
    out: Value, x: Value, y: Value, shape: Value, size: Value, a: Value, A: tl.constexpr,
    b: Value, B: tl.constexpr, divisor: Value, DIVISOR: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """out = (a x + b y) / divisor. `y` may be None, and `out` may be `x`."""
    index, mask = indices(size, TILE_COLS)
    total = _term(x, read(a, A), index, mask, shape)
    if y is not None:
        total += _term(y, read(b, B), index, mask, shape)
    total = tl.div_rn(total, read(divisor, DIVISOR))
    tl.store(locate(out, index, shape), total.to(out[0].dtype.element_ty), mask)


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """See `kernels.sums`."""
    # Triton compiles a kernel for each pattern of dtypes and alignments, so like goes with like.
    kinds: dict[tuple[torch.dtype, bool, bool], list[Tensor]] = {}
    for x in tensors:
        x = x if elements.is_dense(x) else x.contiguous()
        kind = (x.dtype, x.numel() % 16 == 0, int(x.storage_offset()) % 16 == 0)
        kinds.setdefault(kind, []).append(x)
    # A trace gets one launch of each kind, since `estimate` needs costs that are linear in depth.
    most = len(tensors) if tensors[0].is_meta else _GROUP
    groups = [xs[i : i + most] for xs in kinds.values() for i in range(0, len(xs), most)]
    largest = max(x.numel() for x in tensors)
    programs = min(max(-(-largest // _TILE.cols), 1), _PROGRAMS)
    width = -(-programs // 4) * 4  # every row starts on 16 bytes
    sums = tensors[0].new_empty((len(groups), width), dtype=torch.float32)
    for group, out in zip(groups, sums, strict=True):
        padding = _GROUP - len(group)
        sizes = (*(x.numel() for x in group), *[0] * padding)
        args = ((*group, *[group[0]] * padding), sizes, out)
        launch.run(Launch("squares", squares_kernel, args, (width, 1), (_TILE,)), group, [out])
    return sums.sum()


def weighted_sum(
    terms: Sequence[Tensor], weights: Sequence[Scalar], divisor: Scalar, out: Tensor
) -> None:
    """See `kernels.sums`."""
    (result, x, *y), shape = elements.operands([out, *terms])
    scalars = (weights[0], weights[-1], divisor)
    given = [arg for scalar in scalars for arg in elements.scalar(scalar, out.device)]
    args = (result, x, y[0] if y else None, shape, out.numel(), *given)
    reads = [*terms, *(arg for arg in given if isinstance(arg, Tensor))]
    launch.run(elements.over(out, "weighted_sum", weighted_sum_kernel, args), reads, [out])
