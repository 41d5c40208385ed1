"""Stand-ins for torch's GPU attention operators that run on a CPU and enforce the GPU's rules."""

import contextlib
import math
from unittest import mock

import torch
import torch.nn.functional as F

from fp8fn.kernels.attention import tile as attention

FLASH, EFFICIENT = "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"
CUDNN, WINDOWED = "_scaled_dot_product_cudnn_attention", "_flash_attention_forward"


def check_rules(name, q, k, v, bias, causal, *results, lse=None, multiple=1):
    """What the real kernels require, which their meta versions do not check."""
    for x in q, k, v, *results:
        assert x.dtype == q.dtype
        assert x.shape[-1] % 8 == 0
        assert x.stride(-1) == 1
        assert all(n % 8 == 0 for n in (*x.stride()[:-1], x.storage_offset()))
        assert name != EFFICIENT or x.transpose(1, 2).is_contiguous()
    assert q.dtype in (torch.float16, torch.bfloat16, *[torch.float32] * (name == EFFICIENT))
    assert name != EFFICIENT or q.shape[1] == k.shape[1]
    assert not causal or q.shape[2] == k.shape[2]  # or the two kernels put the diagonal apart
    if bias is not None:
        assert (bias.dtype, bias.shape) == (q.dtype, (*q.shape[:3], k.shape[2]))
        assert bias.stride(-1) == 1
        assert all(n % 8 == 0 for n in (*bias.stride()[:-1], bias.storage_offset()))
    if lse is not None:
        assert lse.shape == (*q.shape[:2], math.ceil(q.shape[2] / multiple) * multiple)
        assert lse.dtype == torch.float32
        assert lse.is_contiguous()


def _logits(q, k, bias, causal, scale):
    logits = q.double() @ _repeated(k, q).mT * scale + (0 if bias is None else bias)
    hidden = torch.ones(logits.shape[-2:], dtype=torch.bool).triu(1) & causal
    return logits.masked_fill(hidden, -math.inf)


def _band(q, left, right):
    """Flash attention's window, as a term of the logits."""
    assert min(left, right) >= 0  # or it would mean no limit
    return torch.ones(q.shape[2], q.shape[2]).tril(right).triu(-left).log()


def _repeated(x, q):
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _forward(name, multiple, q, k, v, bias, causal, scale, band=0):
    """It pads with inf, as the real kernel does, and gives NaN for a row that is all hidden."""
    check_rules(name, q, k, v, bias, causal)
    logits = _logits(q, k, bias, causal, scale) + band
    lse = logits.logsumexp(-1).float().nan_to_num(neginf=math.nan)
    out = logits.softmax(-1) @ _repeated(v, q)
    return out.to(q.dtype), F.pad(lse, (0, -q.shape[2] % multiple), value=math.inf)


def _backward(name, multiple, grad, q, k, v, bias, out, lse, causal, scale, band=0):
    check_rules(name, q, k, v, bias, causal, grad, out, lse=lse, multiple=multiple)
    weights = (_logits(q, k, bias, causal, scale) + band - lse[:, :, : q.shape[2], None]).exp()
    grad = grad.double()
    dlogits = weights * (grad @ _repeated(v, q).mT - (grad * out).sum(-1, keepdim=True)) * scale
    dk, dv = dlogits.mT @ q.double(), weights.mT @ grad
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))
    return [x.to(q.dtype) for x in (dlogits @ _repeated(k, q), dk, dv)]


@contextlib.contextmanager
def stand_ins(target):
    """Give the GPU operators CPU kernels, and yield the names of those that run."""
    multiple, ran, unused = 1 if target.name.startswith("gfx") else 32, set(), torch.empty(0)

    def flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale):
        ran.add(FLASH)
        return *_forward(FLASH, 1, q, k, v, None, causal, scale), None, None, 0, 0, *[unused] * 3

    def flash_backward(grad, q, k, v, out, lse, _, __, rows, keys, dropout, causal, *seeds, scale):
        assert (rows, keys, dropout) == (q.shape[2], k.shape[2], 0)
        return tuple(_backward(FLASH, 1, grad, q, k, v, None, out, lse, causal, scale))

    def efficient(q, k, v, bias, wants_lse, dropout=0.0, causal=False, *, scale):
        ran.add(EFFICIENT)
        assert (wants_lse, dropout) == (True, 0)
        return *_forward(EFFICIENT, multiple, q, k, v, bias, causal, scale), unused, unused

    def efficient_backward(grad, q, k, v, bias, out, lse, _, __, p, wanted, causal=False, *, scale):
        assert (p, wanted) == (0, [True, True, True, False])
        return *_backward(EFFICIENT, multiple, grad, q, k, v, bias, out, lse, causal, scale), None

    def windowed(q, k, v, *rest, scale, window_size_left, window_size_right):
        ran.add(WINDOWED)
        assert rest[:5] == (None, None, q.shape[1], k.shape[1], 0)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        band = _band(q, window_size_left, window_size_right)
        out, lse = _forward(FLASH, 1, q, k, v, None, rest[5], scale, band)
        return out.transpose(1, 2), lse, *[unused] * 3

    def windowed_backward(*args, scale, window_size_left, window_size_right):
        grad, q, k, v, out = (x.transpose(1, 2) for x in args[:5])
        assert args[6:11] == (None, None, q.shape[2], k.shape[2], 0)
        band = _band(q, window_size_left, window_size_right)
        grads = _backward(FLASH, 1, grad, q, k, v, None, out, args[5], args[11], scale, band)
        return tuple(x.transpose(1, 2) for x in grads)

    def cudnn(q, k, v, bias, wants_lse, dropout=0.0, causal=False, debug=False, *, scale):
        ran.add(CUDNN)
        assert (bias, wants_lse, dropout) == (None, True, 0)
        out, lse = _forward(CUDNN, 1, q, k, v, None, causal, scale)
        return out, lse.unsqueeze(-1), None, None, 0, 0, *[unused] * 3

    def cudnn_backward(grad, q, k, v, out, lse, _, __, *rest, scale):
        assert rest[:6] == (None, None, None, q.shape[2], k.shape[2], 0)
        assert lse.shape == (*q.shape[:3], 1)
        assert grad.stride() == out.stride()
        return tuple(_backward(CUDNN, 1, grad, q, k, v, None, out, lse[..., 0], rest[6], scale))

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(attention, "target_for", return_value=target),
    ):
        library.impl(WINDOWED, windowed, "CPU")
        library.impl("_flash_attention_backward", windowed_backward, "CPU")
        library.impl(CUDNN, cudnn, "CPU")
        library.impl(f"{CUDNN}_backward", cudnn_backward, "CPU")
        library.impl(FLASH, flash, "CPU")
        library.impl(f"{FLASH}_backward", flash_backward, "CPU")
        library.impl(EFFICIENT, efficient, "CPU")
        library.impl(f"{EFFICIENT}_backward", efficient_backward, "CPU")
        yield ran
