"""The arithmetic of one hop of ring attention: one rank's queries against one rank's keys.

Each direction is one operator. So a compiled graph has a node for each hop, whatever the masks
are, and no guard on how a length falls into tiles.

`where` is [length, ranks, the queries' rank, the keys' rank], and `band` holds the fields of a
`Band`. The ids are those of a `Mask`, but `key_ids` has every rank's, stacked.

`under_way` holds the buffers of transfers that the hop is to hide, and is never read. It makes a
compiled graph start them before the hop and wait for them after it. Left to itself, Inductor sends
and waits all the way round the ring first, and so holds every rank's keys at once.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn.kernels.attention import tile as attention
from fp8fn.kernels.attention import varlen
from fp8fn.kernels.attention.mask import Mask
from fp8fn.kernels.attention.tile import Kernel, Logits, Scores
from fp8fn.kernels.attention.zigzag import Band, Shard
from fp8fn.kernels.formats import wide
from fp8fn.kernels.ops import operator

# Queries in a tile that has a mask. Fewer waste less on hidden scores, but a GPU needs many to
# fill its multiprocessors.
_CPU_ROWS, _GPU_ROWS = 256, 1024
_PLAIN_ASPECT = 4  # keys for each query, at most, in a tile whose scores are stored


def _fake_attend(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    out = q.new_empty((*q.shape[:3], v.shape[3]), dtype=wide(q.dtype))
    return out, out.new_empty((*q.shape[:3], 1))


@operator(_fake_attend)
def attend(
    q: Tensor, k: Tensor, v: Tensor, query_ids: Tensor | None, key_ids: Tensor | None,
    where: list[int], band: list[int], scale: float | None, cap: float | None,
    out: Tensor | None, lse: Tensor | None, under_way: list[Tensor],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and the log-sum-exp over these keys and the earlier hops', in fp32 or wider."""
    mask, logits = _mask(query_ids, key_ids, where, band), logits_of(q, scale, cap)
    target = attention.target_for(q)
    if varlen.is_best(target, q, v, logits, masked=not mask.is_plain):
        results = _fake_attend(q, k, v)
        varlen.forward_(target, mask, logits, q, k, v, *results, out, lse)
        return results
    out = _accumulator(out, q, (*q.shape[:3], v.shape[3]), 0)
    lse = _accumulator(lse, q, (*q.shape[:3], 1), -math.inf)
    forward_by_tiles_(mask, logits, q, k, v, out, lse)
    return out, lse


def _fake_attend_backward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dq = q.new_empty(q.shape, dtype=wide(q.dtype))
    return dq, dq.new_empty(k.numel() + v.numel())


@operator(_fake_attend_backward)
def attend_backward(
    q: Tensor, k: Tensor, v: Tensor, query_ids: Tensor | None, key_ids: Tensor | None,
    where: list[int], band: list[int], scale: float | None, cap: float | None,
    out: Tensor, lse: Tensor, grad: Tensor, dq: Tensor | None, under_way: list[Tensor],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`dq` plus this hop's term of it, and its terms of the gradients of k and v, `joined`."""
    mask, logits = _mask(query_ids, key_ids, where, band), logits_of(q, scale, cap)
    target = attention.target_for(q)
    if varlen.is_best(target, q, v, logits, masked=not mask.is_plain):
        (total, dkv), lse = _fake_attend_backward(q, k, v), lse.contiguous()
        dk, dv = apart(dkv, k.shape, v.shape)
        varlen.backward_(target, mask, logits, q, k, v, out, lse, grad, total, dk, dv, dq)
        return total, dkv
    dq, dkv = _accumulator(dq, q, q.shape, 0), _accumulator(None, q, (k.numel() + v.numel(),), 0)
    backward_by_tiles_(mask, logits, q, k, v, out, lse, grad, dq, *apart(dkv, k.shape, v.shape))
    return dq, dkv


def joined(k: Tensor, v: Tensor) -> Tensor:
    """The elements of the keys and then of the values, as one vector to send."""
    if k.shape == v.shape:  # one copy, whatever their strides
        return torch.stack([k, v]).flatten()
    return torch.cat([k.flatten(), v.flatten()])


def apart(kv: Tensor, k_shape: Sequence[int], v_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Views that undo `joined`."""
    count = math.prod(k_shape)
    return kv[:count].view(k_shape), kv[count:].view(v_shape)


def logits_of(q: Tensor, scale: float | None, cap: float | None) -> Logits:
    return Logits(max(q.shape[-1], 1) ** -0.5 if scale is None else scale, cap)


def _mask(
    query_ids: Tensor | None, key_ids: Tensor | None, where: list[int], band: list[int]
) -> Mask:
    length, ranks, rank, source = where
    shards = Shard(length, ranks, rank), Shard(length, ranks, source)
    return Mask(*shards, Band(*band), query_ids, None if key_ids is None else key_ids[source])


def forward_by_tiles_(
    mask: Mask, logits: Logits, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> None:
    """Merge these keys into `out` and `lse`, with one call of torch's kernels for each tile."""
    with _no_autocast(q.device):
        for kernel, scores, rows, keys in _tiles(mask, logits, q, v):
            part = attention.forward(kernel, scores, q[:, :, rows], k[:, :, keys], v[:, :, keys])
            _merge_(out[:, :, rows], lse[:, :, rows], *part)


def backward_by_tiles_(
    mask: Mask, logits: Logits, q: Tensor, k: Tensor, v: Tensor,
    out: Tensor, lse: Tensor, grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor,
) -> None:  # fmt: skip
    """Add these keys' terms to `dq`, `dk` and `dv`, likewise."""
    with _no_autocast(q.device):
        for kernel, scores, rows, keys in _tiles(mask, logits, q, v):
            operands = q[:, :, rows], k[:, :, keys], v[:, :, keys]
            results = (x[:, :, rows] for x in (out, lse, grad))
            terms = attention.backward(kernel, scores, *operands, *results)
            totals = dq[:, :, rows], dk[:, :, keys], dv[:, :, keys]
            for total, term in zip(totals, terms, strict=True):
                total.add_(term)


def _accumulator(so_far: Tensor | None, q: Tensor, shape: tuple[int, ...], start: float) -> Tensor:
    if so_far is None:
        return q.new_full(shape, start, dtype=wide(q.dtype))
    return so_far.clone(memory_format=torch.contiguous_format)


def _merge_(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Make `out` and `lse` the results over their own keys and the others."""
    weight = torch.sigmoid(other_lse - lse).masked_fill_(other_lse == -math.inf, 0)
    out.lerp_(other_out.to(out.dtype), weight)
    lse.copy_(torch.logaddexp(lse, other_lse))


def _no_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if not torch.amp.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def _tiles(
    mask: Mask, logits: Logits, q: Tensor, v: Tensor
) -> Iterator[tuple[Kernel, Scores, slice, slice]]:
    """The kernel, the mask, the queries and the keys of each tile in which something is visible."""
    if q.numel() == 0 or v.numel() == 0:
        return
    (mine, theirs, band, query_ids, key_ids), target = mask, attention.target_for(q)
    width, capped = attention.widest(q, v), logits.cap is not None
    unmasked, masked = (attention.choose(target, q.dtype, width, m, capped) for m in (False, True))
    rows, stores_scores = _CPU_ROWS if target.name == "cpu" else _GPU_ROWS, masked.name == "plain"
    for tile in band.tiles(mine, theirs, rows, small=query_ids is not None or stores_scores):
        queries, span = tile.queries, tile.keys
        ids = None if query_ids is None else query_ids[:, None, queries, None]
        # A GPU would have to stop for the answer.
        if ids is not None and key_ids is not None and target.name == "cpu" and not q.is_meta:
            span = _trim(span, key_ids, ids)
        step = _PLAIN_ASPECT * rows if stores_scores else theirs.size
        for start in range(span.start, span.stop, step):
            keys, visible = slice(start, min(start + step, span.stop)), None
            if ids is not None and key_ids is not None:
                visible = (ids == key_ids[:, None, None, keys]) & (ids >= 0)
            if tile.banded:
                positions = mine.positions(q.device)[queries], theirs.positions(q.device)[keys]
                near = band.visible(*positions)
                visible = near[None, None] if visible is None else visible & near
            kernel = unmasked if visible is None else masked
            yield kernel, Scores(logits.scale, visible, tile.causal, cap=logits.cap), queries, keys


def _trim(keys: slice, key_ids: Tensor, query_ids: Tensor) -> slice:
    """`keys` without the ones at either end whose documents none of the queries is in."""
    wanted = [
        torch.isin(theirs[keys], ours[ours >= 0])
        for theirs, ours in zip(key_ids, query_ids, strict=True)
    ]
    found = torch.stack(wanted).any(0).nonzero() + keys.start
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 0)
