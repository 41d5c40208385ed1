"""Attention of one tile of queries to one of keys, with the same results from every kernel.

Tensors are [batch, heads, tokens, head_dim]. Keys and values may have fewer heads, and values a
head_dim of their own. The kernels differ in what they accept and in the log-sum-exp that they
return, and nothing outside this file knows how.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fp8fn._internals import fused_attention, prefers_cudnn, windowed_attention
from fp8fn.kernels.attention.zigzag import Band
from fp8fn.kernels.formats import wide
from fp8fn.kernels.targets import CPU, Target, target_of

_HEAD_DIM_MULTIPLE = 8  # both GPU kernels load 16 bytes at a time
_BIAS_ROW_MULTIPLE = 16
_FLASH_MAX_HEAD_DIM = 192  # beyond it, some GPUs have too little shared memory for the backward


@dataclass(frozen=True)
class Kernel:
    """A way to attend: "cpu", "flash", "efficient", or "plain", which stores its scores.

    It takes tensors of `dtype`, and pads its log-sum-exp to a multiple of `lse_multiple` queries.
    "flash" gives way to cuDNN where `scaled_dot_product_attention` would.
    """

    name: str
    dtype: torch.dtype
    lse_multiple: int = 1


class Logits(NamedTuple):
    """A logit is x, a query times a key times `scale`. With a `cap`, it is cap tanh(x / cap)."""

    scale: float
    cap: float | None = None


@dataclass(frozen=True)
class Scores:
    """How queries meet keys.

    `visible` is bool [batch or 1, 1, queries, keys]. Instead, a square tile may be `causal`, and
    for "flash" it may have a `window`. Only "plain" takes a `cap`.
    """

    scale: float
    visible: Tensor | None = None
    causal: bool = False
    window: Band | None = None
    cap: float | None = None


def target_for(x: Tensor) -> Target:
    """Whatever target is assumed, torch's GPU kernels cannot take a CPU's tensors."""
    return CPU if x.is_cpu else target_of(x.device)


def widest(q: Tensor, v: Tensor) -> int:
    """The head_dim to which torch's kernels have all their operands padded."""
    return max(q.shape[3], v.shape[3])


def choose(
    target: Target, dtype: torch.dtype, head_dim: int, masked: bool, capped: bool = False
) -> Kernel:
    """The fastest kernel that `target` has for such a tile."""
    if capped:
        return Kernel("plain", wide(dtype))
    if target.name == "cpu":  # without bf16 instructions, 16-bit floats are 100 times slower
        return Kernel("cpu", wide(dtype))
    if dtype == torch.float64 or not target.name.startswith(("sm", "gfx")):
        return Kernel("plain", wide(dtype))
    if target.name.startswith("gfx"):
        return Kernel("efficient", dtype)
    if int(target.name.removeprefix("sm")) < 80:  # neither flash attention nor bf16
        return Kernel("efficient", dtype if dtype == torch.float16 else torch.float32, 32)
    if masked or dtype == torch.float32 or head_dim > _FLASH_MAX_HEAD_DIM:
        return Kernel("efficient", dtype, 32)
    return Kernel("flash", dtype)


def forward(
    kernel: Kernel, scores: Scores, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """The output in the kernel's dtype, and the log-sum-exp, [batch, heads, queries, 1].

    A query that sees no key gets zeros, and a log-sum-exp of -inf.
    """
    queries, value_dim = q.shape[2], v.shape[3]
    q, k, v = _operands(kernel, q, k, v)
    bias, causal, scale = _bias(kernel, scores, q), scores.causal, scores.scale
    if kernel.name == "plain":
        logits = _logits(q, k, scores)
        logits = logits if bias is None else logits.add_(bias)
        out, lse = logits.softmax(-1) @ v, logits.logsumexp(-1)
    elif kernel.name == "cpu":
        out, lse = fused_attention("cpu")(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
        # With few keys, this kernel takes a row of NaN logits for a hidden one, and returns zeros.
        of_keys = (k * 0).sum((2, 3)).repeat_interleave(q.shape[1] // k.shape[1], 1)
        lse = lse + (q * 0).sum(-1) + of_keys.unsqueeze(-1)
    elif scores.window is not None:
        out, lse, *_ = windowed_attention()(
            *_tokens_first(q, k, v), None, None, queries, queries, 0.0, causal, False, scale=scale,
            window_size_left=scores.window.before, window_size_right=scores.window.after,
        )  # fmt: skip
        out = out.transpose(1, 2)
    elif kernel.name == "flash" and prefers_cudnn(q, k, v, causal):
        out, lse, *_ = fused_attention("cudnn")(q, k, v, None, True, 0.0, causal, scale=scale)
        lse = lse.flatten(2)
    elif kernel.name == "flash":
        out, lse, *_ = fused_attention("flash")(q, k, v, 0.0, causal, scale=scale)
    else:
        out, lse, *_ = fused_attention("efficient")(q, k, v, bias, True, 0.0, causal, scale=scale)
    out, lse = out[..., :value_dim], lse[:, :, :queries, None]
    if scores.visible is None:
        return out, lse
    blind = ~scores.visible.any(-1, keepdim=True)  # kernels give such a row 0, inf or NaN
    return out.masked_fill(blind, 0), lse.masked_fill(blind, -math.inf)


def backward(
    kernel: Kernel, scores: Scores, q: Tensor, k: Tensor, v: Tensor,
    out: Tensor, lse: Tensor, grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """This tile's terms of the gradients of q, k and v.

    `out` and `lse` are the queries' results over all keys, not only this tile's.
    """
    (queries, head_dim), kv_heads, value_dim = q.shape[2:], k.shape[1], v.shape[3]
    q, k, v = _operands(kernel, q, k, v)
    out, grad = _operand(kernel, out, v.shape[3]), _operand(kernel, grad, v.shape[3])
    bias, causal, scale = _bias(kernel, scores, q), scores.causal, scores.scale
    lse = lse.squeeze(-1)
    if bias is not None:  # where every logit is hidden, any finite lse gives probabilities of zero
        lse = lse.masked_fill(lse == -math.inf, 0)
    if missing := -queries % kernel.lse_multiple:
        lse = F.pad(lse, (0, missing), value=math.inf)
    lse = lse.contiguous()
    grads: tuple[Tensor, ...]
    if kernel.name == "plain":
        logits = _logits(q, k, scores)
        probabilities = ((logits if bias is None else logits + bias) - lse.unsqueeze(-1)).exp_()
        grad_logits = probabilities * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
        if scores.cap is not None:
            grad_logits *= 1 - (logits / scores.cap).square()
        grads = grad_logits @ k, grad_logits.mT @ q, probabilities.mT @ grad
    elif kernel.name == "cpu":
        grads = fused_attention("cpu", backward=True)(
            grad, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale
        )
    elif scores.window is not None:
        seed = q.new_empty(2, dtype=torch.uint64)  # read only for dropout
        grads = windowed_attention(backward=True)(
            *_tokens_first(grad, q, k, v, out), lse, None, None, queries, queries, 0.0, causal,
            seed, seed, scale=scale,
            window_size_left=scores.window.before, window_size_right=scores.window.after,
        )  # fmt: skip
        grads = _tokens_first(*grads)
    elif kernel.name == "flash" and prefers_cudnn(q, k, v, causal):
        # cuDNN's plan is cached by the strides of q, k and v, so the others must follow from them.
        out, grad = (torch.empty_like(q).copy_(x) for x in (out, grad))
        seed = q.new_empty((), dtype=torch.int64)
        grads = fused_attention("cudnn", backward=True)(
            grad, q, k, v, out, lse.unsqueeze(-1), seed, seed, None, None, None,
            queries, k.shape[2], 0.0, causal, scale=scale,
        )  # fmt: skip
    elif kernel.name == "flash":
        seed = q.new_empty(2, dtype=torch.uint64)
        grads = fused_attention("flash", backward=True)(
            grad, q, k, v, out, lse, None, None, queries, k.shape[2], 0.0, causal, seed, seed,
            scale=scale,
        )  # fmt: skip
    else:
        seed, wanted = torch.empty((), dtype=torch.int64), [True, True, True, False]
        grads = fused_attention("efficient", backward=True)(
            grad, q, k, v, bias, out, lse, seed, seed, 0.0, wanted, causal, scale=scale
        )
    dq, dk, dv = grads[0][..., :head_dim], grads[1][..., :head_dim], grads[2][..., :value_dim]
    if dk.shape[1] != kv_heads:
        grouped = (rearrange(x, "b (h group) s d -> b h group s d", h=kv_heads) for x in (dk, dv))
        dk, dv = (x.sum(2, dtype=wide(x.dtype)) for x in grouped)
    return dq, dk, dv


def _operands(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]
    if group > 1 and kernel.name in ("efficient", "plain"):
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    width = widest(q, v)
    return _operand(kernel, q, width), _operand(kernel, k, width), _operand(kernel, v, width)


def _operand(kernel: Kernel, x: Tensor, width: int) -> Tensor:
    x = x.to(kernel.dtype)
    if kernel.name not in ("cpu", "plain"):
        width += -width % _HEAD_DIM_MULTIPLE
    if kernel.name != "plain" and x.shape[-1] < width:
        x = F.pad(x, (0, width - x.shape[-1]))
    if kernel.name in ("cpu", "plain"):
        return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)
    *outer, inner = x.stride()
    aligned = all(n > 0 and n % _HEAD_DIM_MULTIPLE == 0 for n in outer) and inner == 1
    # The efficient backward assumes of `out` that tokens come before heads, without a check.
    in_order = kernel.name == "flash" or x.transpose(1, 2).is_contiguous()
    if aligned and in_order and x.storage_offset() % _HEAD_DIM_MULTIPLE == 0:
        return x
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def _tokens_first(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.transpose(1, 2) for x in tensors)


def _bias(kernel: Kernel, scores: Scores, q: Tensor) -> Tensor | None:
    """The mask as a term of the logits."""
    assert not (scores.causal and kernel.name == "plain"), "its tiles are small, and masked"
    if scores.visible is None:
        return None
    assert kernel.name != "flash"
    *rows, keys = scores.visible.shape
    slack = -keys % _BIAS_ROW_MULTIPLE if kernel.name == "efficient" else 0
    bias = q.new_full((*rows, keys + slack), -math.inf)[..., :keys].masked_fill_(scores.visible, 0)
    return bias.expand(*q.shape[:3], keys) if kernel.name == "efficient" else bias


def _logits(q: Tensor, k: Tensor, scores: Scores) -> Tensor:
    if scores.cap is None:
        return (q @ k.mT).mul_(scores.scale)
    return (q @ k.mT).mul_(scores.scale / scores.cap).tanh_().mul_(scores.cap)
