"""Variable-length flash attention: the launches of the kernels in `triton/attention.py`.

Tensors are [batch, heads, tokens, head_dim] with any strides, and the log-sum-exp is contiguous.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn.kernels.attention.mask import Mask
from fp8fn.kernels.attention.tile import choose
from fp8fn.kernels.targets import Target
from fp8fn.kernels.tracing import traced_launch

_MAX_HEAD_DIM = 256
_LARGE_SHARED_MEMORY = (80, 90, 100, 103)  # 163 KiB or more for a block, where others have 99


class Tiling(NamedTuple):
    """A program's own tokens, the others in each step of its loop, and `head_dim` with padding."""

    rows: int
    cols: int
    backward_cols: int
    width: int
    warps: int
    stages: int


def is_best(target: Target, q: Tensor, *, masked: bool) -> bool:
    """Whether these kernels can run, and torch's would need a dense mask or repeated keys."""
    if not (target.plain_triton and q.itemsize == 2 and q.numel() and q.shape[3] <= _MAX_HEAD_DIM):
        return False
    return choose(target, q.dtype, q.shape[3], masked).name != "flash"


def tiling(target: Target, head_dim: int) -> Tiling:
    """Tiles that fit the registers and the shared memory. They have not been timed."""
    width, large = max(1 << (head_dim - 1).bit_length(), 16), target.sm in _LARGE_SHARED_MEMORY
    if width > 128:
        return Tiling(64, 32, 16, width, 8, 2) if large else Tiling(32, 32, 16, width, 8, 2)
    return Tiling(128, 64, 32, width, 8, 3) if large else Tiling(64, 64, 32, width, 4, 2)


def forward_(
    target: Target, mask: Mask, scale: float, q: Tensor, k: Tensor, v: Tensor,
    out: Tensor, lse: Tensor, earlier_out: Tensor | None = None, earlier_lse: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill `out` and `lse` with the results over these keys and those of the earlier results."""
    tiles = tiling(target, q.shape[3])
    if q.is_meta:
        reads = [x for x in (q, k, v, earlier_out) if x is not None]
        traced_launch("attention", reads, [out, lse], 2 * _matmul_flops(mask, q))
        return
    from fp8fn.kernels.triton import attention as kernels  # only a GPU needs Triton

    where, (found, _) = _where(mask), _span_buffers(mask, q, tiles, sides=1)
    with torch.cuda.device_of(q):
        if found is not None:
            kernels.spans[(found.numel() // 2,)](found, None, *where, tiles.rows)
        kernels.forward[_grid(q, tiles)](
            *map(_strided, (q, k, v, out)), lse, _strided(earlier_out), earlier_lse, found, scale,
            *where, **_constants(q, k, tiles, tiles.cols),
        )  # fmt: skip


def backward_(
    target: Target, mask: Mask, scale: float, q: Tensor, k: Tensor, v: Tensor,
    out: Tensor, lse: Tensor, grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor,
    earlier_dq: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill `dq`, `dk` and `dv` with these keys' terms, the first added to `earlier_dq`."""
    tiles, delta = tiling(target, q.shape[3]), torch.empty_like(lse)
    if q.is_meta:  # each of the two kernels computes the logits and their gradient
        flops, reads = _matmul_flops(mask, q), [q, k, v, grad, lse]
        earlier = [] if earlier_dq is None else [earlier_dq]
        traced_launch("attention dq", [*reads, out, *earlier], [dq, delta], 3 * flops)
        traced_launch("attention dk dv", [*reads, delta], [dk, dv], 4 * flops)
        return
    from fp8fn.kernels.triton import attention as kernels

    where, (of_queries, of_keys) = _where(mask), _span_buffers(mask, q, tiles, sides=2)
    operands, constants = [*map(_strided, (q, k, v))], _constants(q, k, tiles, tiles.backward_cols)
    with torch.cuda.device_of(q):
        if of_queries is not None:
            kernels.spans[(of_queries.numel() // 2,)](of_queries, of_keys, *where, tiles.rows)
        kernels.query_gradients[_grid(q, tiles)](
            *operands, _strided(out), _strided(grad), lse, delta, _strided(dq),
            _strided(earlier_dq), of_queries, scale, *where, **constants,
        )  # fmt: skip
        kernels.key_gradients[_grid(k, tiles)](
            *operands, _strided(grad), lse, delta, _strided(dk), _strided(dv), of_keys, scale,
            *where, **constants,
        )  # fmt: skip


def _matmul_flops(mask: Mask, q: Tensor) -> int:
    """At most: meta tensors do not say how much the documents save."""
    return 2 * q.shape[0] * q.shape[1] * mask.pairs() * q.shape[3]


def _strided(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (x, *x.stride())


def _where(mask: Mask) -> tuple[Any, ...]:
    ids = (None if x is None else x.contiguous() for x in (mask.query_ids, mask.key_ids))
    share, band = mask.queries, mask.band
    sizes = share.size, share.length, share.chunk
    return *ids, *sizes, *share.starts, *mask.keys.starts, band.before, band.after


def _span_buffers(mask: Mask, q: Tensor, tiles: Tiling, *, sides: int) -> list[Tensor | None]:
    """Room for the spans of the queries' tiles, and with two `sides` for the keys' as well."""
    shape, wanted = (q.shape[0], -(-q.shape[2] // tiles.rows), 2), mask.query_ids is not None
    return [q.new_empty(shape, dtype=torch.int32) if wanted and i < sides else None for i in (0, 1)]


def _grid(x: Tensor, tiles: Tiling) -> tuple[int]:
    return (x.shape[0] * x.shape[1] * -(-x.shape[2] // tiles.rows),)


def _constants(q: Tensor, k: Tensor, tiles: Tiling, cols: int) -> dict[str, int]:
    return {
        "HEADS": q.shape[1],
        "GROUP": q.shape[1] // k.shape[1],
        "HEAD_DIM": q.shape[3],
        "WIDTH": tiles.width,
        "ROWS": tiles.rows,
        "COLS": cols,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }
