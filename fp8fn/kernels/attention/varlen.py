"""Variable-length flash attention: the launches of the kernels in `triton/attention.py`.

Tensors are [batch, heads, tokens, head_dim] with any strides, and the log-sum-exp is contiguous.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn.kernels.attention.mask import Mask
from fp8fn.kernels.attention.tile import choose
from fp8fn.kernels.targets import Target

_MAX_HEAD_DIM = 256
_LARGE_SHARED_MEMORY = (80, 90, 100, 103)  # 163 KiB or more for a block, where others have 99


class Tiling(NamedTuple):
    """A program's own tokens, the others in each step of its loop, and `head_dim` with padding."""

    rows: int
    step: int
    backward_step: int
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
    spans, _ = _spans(mask, q, tiles, of_keys=False)
    args = (*map(_strided, (q, k, v, out)), lse, _strided(earlier_out), earlier_lse, spans, scale)
    reads = [x for x in (q, k, v, earlier_out) if x is not None]
    sizes, flops = _sizes(q, k, tiles, tiles.step), _matmul_flops(mask, q)
    _launch("forward", (*args, *_where(mask)), sizes, q, tiles, reads, [out, lse], 2 * flops)


def backward_(
    target: Target, mask: Mask, scale: float, q: Tensor, k: Tensor, v: Tensor,
    out: Tensor, lse: Tensor, grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor,
    earlier_dq: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill `dq`, `dk` and `dv` with these keys' terms, the first added to `earlier_dq`."""
    tiles, delta = tiling(target, q.shape[3]), torch.empty_like(lse)
    of_queries, of_keys = _spans(mask, q, tiles, of_keys=True)
    sizes, flops = _sizes(q, k, tiles, tiles.backward_step), _matmul_flops(mask, q)
    reads, where = [q, k, v, grad, lse], (scale, *_where(mask))
    # Each of the two kernels computes the logits and their gradient.
    args: tuple[Any, ...]
    args = (*map(_strided, (q, k, v, out, grad)), lse, delta, _strided(dq), _strided(earlier_dq))
    more = [out] if earlier_dq is None else [out, earlier_dq]
    args = (*args, of_queries, *where)
    _launch("query_gradients", args, sizes, q, tiles, reads + more, [dq, delta], 3 * flops)
    args = (*map(_strided, (q, k, v, grad)), lse, delta, *map(_strided, (dk, dv)), of_keys, *where)
    _launch("key_gradients", args, sizes, k, tiles, [*reads, delta], [dk, dv], 4 * flops)


def _launch(
    name: str, args: tuple[Any, ...], constants: tuple[int, ...], own: Tensor, tiles: Tiling,
    reads: list[Tensor], writes: list[Tensor], flops: int = 0,
) -> None:  # fmt: skip
    """A program for each head of `own` and each tile of its tokens. Tuning would change sums."""
    from fp8fn.kernels.triton import attention, launch  # only a GPU needs Triton

    (batch, heads, tokens, _), kernel = own.shape, getattr(attention, name)
    tile = launch.Candidate(tiles.rows, 1, tiles.warps, tiles.stages)
    args, shape = (*args, *constants), (tokens, batch * heads)
    launch.run(
        launch.Launch(f"attention {name}", kernel, args, shape, [tile]), reads, writes, flops
    )


def _matmul_flops(mask: Mask, q: Tensor) -> int:
    """For a trace, and at most: meta tensors do not say how much the documents save."""
    return 2 * q.shape[0] * q.shape[1] * mask.pairs() * q.shape[3] if q.is_meta else 0


def _strided(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (x, *x.stride())


def _where(mask: Mask) -> tuple[Any, ...]:
    ids = (None if x is None else x.contiguous() for x in (mask.query_ids, mask.key_ids))
    shard, band = mask.queries, mask.band
    sizes = shard.size, shard.length, shard.chunk
    return *ids, *sizes, *shard.starts, *mask.keys.starts, band.before, band.after


def _spans(mask: Mask, q: Tensor, tiles: Tiling, *, of_keys: bool) -> tuple[Any, Any]:
    """The spans of the queries' tiles, and if asked of the keys'. Without ids there are none."""
    if mask.query_ids is None:
        return None, None
    shape = (q.shape[0], -(-q.shape[2] // tiles.rows), 2)
    queries = q.new_empty(shape, dtype=torch.int32)
    keys = torch.empty_like(queries) if of_keys else None
    _launch("spans", (queries, keys, *_where(mask)), (), q[:, :1], tiles, [], [queries])
    return queries, keys


def _sizes(q: Tensor, k: Tensor, tiles: Tiling, step: int) -> tuple[int, ...]:
    """The kernels' HEADS, GROUP, HEAD_DIM, WIDTH and STEP."""
    return q.shape[1], q.shape[1] // k.shape[1], q.shape[3], tiles.width, step
