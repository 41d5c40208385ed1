"""Attention over a sequence that one rank holds whole: a ring's only hop, with nothing to merge.

Results have the dtype and the layout of their operands, and a fused kernel writes them directly.
`band` holds the fields of a `Band`, and the ids are those of a `Mask`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fp8fn.kernels.attention import hop, tile, varlen
from fp8fn.kernels.attention.mask import Mask
from fp8fn.kernels.attention.tile import Kernel, Logits, Scores
from fp8fn.kernels.attention.zigzag import Band, Shard
from fp8fn.kernels.formats import wide
from fp8fn.kernels.ops import operator


def _fake_attend(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_output(q, v), q.new_empty((*q.shape[:3], 1), dtype=wide(q.dtype))


@operator(_fake_attend)
def attend_whole(
    q: Tensor, k: Tensor, v: Tensor, query_ids: Tensor | None, key_ids: Tensor | None,
    band: list[int], scale: float | None, cap: float | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the log-sum-exp as [batch, heads, tokens, 1] in fp32 or wider."""
    mask, logits = _mask(q, query_ids, key_ids, band), hop.logits_of(q, scale, cap)
    target = tile.target_for(q)
    if varlen.is_best(target, q, v, logits, masked=mask.query_ids is not None):
        out, lse = _fake_attend(q, k, v)
        varlen.forward_(target, mask, logits, q, k, v, out, lse)
        return out, lse
    if fused := _one_tile(mask, logits, q, v):
        out, lse = tile.forward(*fused, q, k, v)
    else:
        out = _empty_output(q, v, dtype=wide(q.dtype)).zero_()
        lse = out.new_full((*q.shape[:3], 1), -math.inf)
        hop.forward_by_tiles_(mask, logits, q, k, v, out, lse)
    return _like(_empty_output(q, v, device="meta"), out), lse.contiguous()


def _empty_output(q: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Laid out as q is. With a head_dim of its own, it has tokens before heads, as models want."""
    if q.shape[3] == v.shape[3]:
        return torch.empty_like(q, **options)
    batch, heads, tokens, _ = q.shape
    return q.new_empty((batch, tokens, heads, v.shape[3]), **options).transpose(1, 2)


def _fake_attend_backward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


@operator(_fake_attend_backward)
def attend_whole_backward(
    q: Tensor, k: Tensor, v: Tensor, query_ids: Tensor | None, key_ids: Tensor | None,
    band: list[int], scale: float | None, cap: float | None, out: Tensor, lse: Tensor, grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of q, k and v."""
    mask, logits = _mask(q, query_ids, key_ids, band), hop.logits_of(q, scale, cap)
    target, lse = tile.target_for(q), lse.contiguous()
    if varlen.is_best(target, q, v, logits, masked=mask.query_ids is not None):
        dq, dk, dv = _fake_attend_backward(q, k, v)
        varlen.backward_(target, mask, logits, q, k, v, out, lse, grad, dq, dk, dv)
        return dq, dk, dv
    if fused := _one_tile(mask, logits, q, v):
        dq, dk, dv = tile.backward(*fused, q, k, v, out, lse, grad)
    else:
        dq, dk, dv = (torch.zeros_like(x, dtype=wide(x.dtype)) for x in (q, k, v))
        hop.backward_by_tiles_(mask, logits, q, k, v, out, lse, grad, dq, dk, dv)
    return _like(q, dq), _like(k, dk), _like(v, dv)


def _mask(q: Tensor, query_ids: Tensor | None, key_ids: Tensor | None, band: list[int]) -> Mask:
    shard = Shard(q.shape[2], 1, 0)
    if query_ids is not None and key_ids is not None and query_ids.is_cpu and query_ids.numel():
        first = query_ids[:, :1]  # a CPU need not wait to learn that no sequence is packed
        if ((query_ids == first) & (key_ids == first) & (first >= 0)).all():
            query_ids = key_ids = None
    return Mask(shard, shard, Band(*band), query_ids, key_ids)


def _one_tile(mask: Mask, logits: Logits, q: Tensor, v: Tensor) -> tuple[Kernel, Scores] | None:
    """The kernel of torch's that takes the whole sequence at once, if there is one."""
    if mask.query_ids is not None or logits.cap is not None or q.numel() == 0 or v.numel() == 0:
        return None
    kernel = tile.choose(tile.target_for(q), q.dtype, tile.widest(q, v), masked=False)
    if kernel.name == "plain" or not (mask.is_plain or kernel.name == "flash"):
        return None
    window = None if mask.is_plain else mask.band
    return kernel, Scores(logits.scale, causal=mask.band.after == 0, window=window)


def _like(operand: Tensor, result: Tensor) -> Tensor:
    """`result` with the dtype and the strides that the compiler was promised."""
    promised = torch.empty_like(operand, device="meta")
    if (result.dtype, result.stride()) == (promised.dtype, promised.stride()):
        return result
    return torch.empty_like(operand, device=result.device).copy_(result)
