"""Variable-length flash attention: the launches of the kernels in `triton/attention.py`.

Tensors are [batch, heads, tokens, head_dim] with any strides, and the log-sum-exp is contiguous.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn.kernels.attention.mask import Mask
from fp8fn.kernels.attention.tile import Logits, choose, widest
from fp8fn.kernels.targets import Target

_MAX_HEAD_DIM = 256
_LARGE_SHARED_MEMORY = (80, 90, 100, 103)  # 163 KiB or more for a block, where others have 99


class Tiling(NamedTuple):
    """A program's own tokens, and the others in each step of its loop."""

    rows: int
    step: int
    backward_step: int
    warps: int
    stages: int


def is_best(target: Target, q: Tensor, v: Tensor, logits: Logits, *, masked: bool) -> bool:
    """Whether these kernels can run, and torch's flash attention cannot."""
    fits = q.itemsize == 2 and q.numel() and v.numel() and widest(q, v) <= _MAX_HEAD_DIM
    if not (target.plain_triton and fits):
        return False
    return choose(target, q.dtype, widest(q, v), masked, logits.cap is not None).name != "flash"


def tiling(target: Target, head_dim: int) -> Tiling:
    """Tiles that fit the registers and the shared memory. They have not been timed."""
    large = target.sm in _LARGE_SHARED_MEMORY
    if head_dim > 128:
        return Tiling(64, 32, 16, 8, 2) if large else Tiling(32, 32, 16, 8, 2)
    return Tiling(128, 64, 32, 8, 3) if large else Tiling(64, 64, 32, 4, 2)


def forward_(
    target: Target, mask: Mask, logits: Logits, q: Tensor, k: Tensor, v: Tensor,
    out: Tensor, lse: Tensor, earlier_out: Tensor | None = None, earlier_lse: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill `out` and `lse` with the results over these keys and those of the earlier results."""
    tiles = tiling(target, widest(q, v))
    spans, _ = _spans(mask, q, tiles, of_keys=False)
    args = (*map(_strided, (q, k, v, out)), lse, _strided(earlier_out), earlier_lse, spans)
    reads = [x for x in (q, k, v, earlier_out) if x is not None]
    sizes, flops = _sizes(q, v, tiles.step), _pair_flops(mask, q) * (q.shape[3] + v.shape[3])
    _launch("forward", (*args, *logits, *_where(mask)), sizes, q, tiles, reads, [out, lse], flops)


def backward_(
    target: Target, mask: Mask, logits: Logits, q: Tensor, k: Tensor, v: Tensor,
    out: Tensor, lse: Tensor, grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor,
    earlier_dq: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill `dq`, `dk` and `dv` with these keys' terms, the first added to `earlier_dq`."""
    tiles, delta = tiling(target, widest(q, v)), torch.empty_like(lse)
    of_queries, of_keys = _spans(mask, q, tiles, of_keys=True)
    sizes, flops = _sizes(q, v, tiles.backward_step), _pair_flops(mask, q)
    with_keys, with_values = flops * q.shape[3], flops * v.shape[3]
    reads, where = [q, k, v, grad, lse], (*logits, *_where(mask))
    # Each of the two kernels computes the logits and their gradient.
    args: tuple[Any, ...]
    args = (*map(_strided, (q, k, v, out, grad)), lse, delta, _strided(dq), _strided(earlier_dq))
    more = [out] if earlier_dq is None else [out, earlier_dq]
    args = (*args, of_queries, *where)
    flops = 2 * with_keys + with_values
    _launch("query_gradients", args, sizes, q, tiles, reads + more, [dq, delta], flops)
    args = (*map(_strided, (q, k, v, grad)), lse, delta, *map(_strided, (dk, dv)), of_keys, *where)
    flops = 2 * with_keys + 2 * with_values
    _launch("key_gradients", args, sizes, k, tiles, [*reads, delta], [dk, dv], flops)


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


def _pair_flops(mask: Mask, q: Tensor) -> int:
    """A matmul's for each of head_dim, for a trace. Meta tensors hide what the documents save."""
    return 2 * q.shape[0] * q.shape[1] * mask.pairs() if q.is_meta else 0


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


def _sizes(q: Tensor, v: Tensor, step: int) -> tuple[int, ...]:
    """The kernels' HEADS, GROUP, HEAD_DIM, WIDTH, V_DIM, V_WIDTH and STEP. A width has padding."""
    width, v_width = (max(1 << (x.shape[3] - 1).bit_length(), 16) for x in (q, v))
    return q.shape[1], q.shape[1] // v.shape[1], q.shape[3], width, v.shape[3], v_width, step
