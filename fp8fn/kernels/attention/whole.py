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
from fp8fn.kernels.attention.tile import Kernel, Scores
from fp8fn.kernels.attention.zigzag import Band, Shard
from fp8fn.kernels.formats import wide
from fp8fn.kernels.ops import operator


def _fake_attend(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), q.new_empty((*q.shape[:3], 1), dtype=wide(q.dtype))


@operator(_fake_attend)
def attend_whole(
    q: Tensor, k: Tensor, v: Tensor, query_ids: Tensor | None, key_ids: Tensor | None,
    band: list[int], scale: float | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the log-sum-exp as [batch, heads, tokens, 1] in fp32 or wider."""
    mask, scale = _mask(q, query_ids, key_ids, band), hop.scale_of(q, scale)
    target = tile.target_for(q)
    if varlen.is_best(target, q, masked=mask.query_ids is not None):
        out, lse = _fake_attend(q)
        varlen.forward_(target, mask, scale, q, k, v, out, lse)
        return out, lse
    if fused := _one_tile(mask, scale, q):
        out, lse = tile.forward(*fused, q, k, v)
    else:
        out = torch.zeros_like(q, dtype=wide(q.dtype))
        lse = out.new_full((*q.shape[:3], 1), -math.inf)
        hop.forward_by_tiles_(mask, scale, q, k, v, out, lse)
    return _like(q, out), lse.contiguous()


def _fake_attend_backward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


@operator(_fake_attend_backward)
def attend_whole_backward(
    q: Tensor, k: Tensor, v: Tensor, query_ids: Tensor | None, key_ids: Tensor | None,
    band: list[int], scale: float | None, out: Tensor, lse: Tensor, grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of q, k and v."""
    mask, scale = _mask(q, query_ids, key_ids, band), hop.scale_of(q, scale)
    target, lse = tile.target_for(q), lse.contiguous()
    if varlen.is_best(target, q, masked=mask.query_ids is not None):
        dq, dk, dv = _fake_attend_backward(q, k, v)
        varlen.backward_(target, mask, scale, q, k, v, out, lse, grad, dq, dk, dv)
        return dq, dk, dv
    if fused := _one_tile(mask, scale, q):
        dq, dk, dv = tile.backward(*fused, q, k, v, out, lse, grad)
    else:
        dq, dk, dv = (torch.zeros_like(x, dtype=wide(x.dtype)) for x in (q, k, v))
        hop.backward_by_tiles_(mask, scale, q, k, v, out, lse, grad, dq, dk, dv)
    return _like(q, dq), _like(k, dk), _like(v, dv)


def _mask(q: Tensor, query_ids: Tensor | None, key_ids: Tensor | None, band: list[int]) -> Mask:
    shard = Shard(q.shape[2], 1, 0)
    if query_ids is not None and key_ids is not None and query_ids.is_cpu and query_ids.numel():
        first = query_ids[:, :1]  # a CPU need not wait to learn that no sequence is packed
        if ((query_ids == first) & (key_ids == first) & (first >= 0)).all():
            query_ids = key_ids = None
    return Mask(shard, shard, Band(*band), query_ids, key_ids)


def _one_tile(mask: Mask, scale: float, q: Tensor) -> tuple[Kernel, Scores] | None:
    """The kernel of torch's that takes the whole sequence at once, if there is one."""
    if mask.query_ids is not None or q.numel() == 0:
        return None
    kernel = tile.choose(tile.target_for(q), q.dtype, q.shape[3], masked=False)
    if kernel.name == "plain" or not (mask.is_plain or kernel.name == "flash"):
        return None
    window = None if mask.is_plain else mask.band
    return kernel, Scores(scale, causal=mask.band.after == 0, window=window)


def _like(operand: Tensor, result: Tensor) -> Tensor:
    """`result` with the dtype and the strides that the compiler was promised."""
    promised = torch.empty_like(operand, device="meta")
    if (result.dtype, result.stride()) == (promised.dtype, promised.stride()):
        return result
    return torch.empty_like(operand).copy_(result)
