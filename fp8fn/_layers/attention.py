"""Attention on one device, and the checks that it shares with the ring."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn._checks import check_same_device
from fp8fn._internals import in_graph
from fp8fn.kernels.attention import tile
from fp8fn.kernels.attention.sinks import sinks_gradient, with_sinks
from fp8fn.kernels.attention.whole import attend_whole, attend_whole_backward
from fp8fn.kernels.attention.zigzag import Band

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ID_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    documents: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` over packed, padded or windowed sequences, without a mask.

    `q`, `k` and `v` are [batch, heads, sequence, head_dim]. `k` and `v` may have fewer heads, each
    serving a group of `q`'s. `v` may have a head_dim of its own, which is the result's.

    `documents` is [batch, sequence] of ids. A query sees only keys with its own id, and negative
    ids are padding, which gets an output and gradients of zero. With `window=w` a query sees itself
    and the w - 1 keys before it, and unless `causal` also the w - 1 after it.

    With `softcap=c`, each scaled logit x becomes c tanh(x / c), as in Gemma 2. `sinks` is [heads of
    q]: for each head one more logit, neither scaled nor capped, whose value is zero, as in gpt-oss.

    >>> q, v = torch.zeros(1, 1, 4, 1), torch.tensor([2.0, 4.0, 8.0, 9.0]).view(1, 1, 4, 1)
    >>> attention(q, q, v, documents=torch.tensor([[0, 0, 1, -1]])).flatten()
    tensor([2., 3., 8., 0.])
    """
    q, k, v = operands("attention", q, k, v, "sequence")
    check_documents("attention", documents, q, "sequence")
    check_options("attention", window, scale, softcap, causal=causal)
    check_sinks("attention", sinks, q)
    return attend("attention", q, k, v, documents, documents, causal, window, scale, softcap, sinks)


@in_graph
def attend(
    where: str, q: Tensor, k: Tensor, v: Tensor, query_ids: Tensor | None, key_ids: Tensor | None,
    causal: bool, window: int | None, scale: float | None, softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`attention` of checked arguments. With ids apart, a token can see and yet be unseen."""
    check_same_device(where, q=q, k=k, v=v, documents=query_ids, sinks=sinks)
    scale, softcap = positive(where, "scale", scale), positive(where, "softcap", softcap)
    length, is_plain = q.shape[2], query_ids is None and softcap is None and sinks is None
    if is_plain and (window is None or window >= length) and _is_fused(q, k, v):
        grouped = bool(q.shape[1] != k.shape[1])
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped
        )
    band = band_of(length, causal, window)
    return _attention(
        ([band.before, band.after], scale, softcap), sinks, q, k, v, query_ids, key_ids
    )


def _is_fused(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether torch will take cuDNN or flash attention, rather than store the scores."""
    on_gpu = q.is_cuda and torch.cuda.is_initialized()  # a fake tensor may have no GPU to ask
    if (
        not on_gpu
        or q.numel() == 0
        or k.shape != v.shape
        or any(x.stride(3) != 1 for x in (q, k, v))
    ):
        return False
    return tile.choose(tile.target_for(q), q.dtype, q.shape[3], masked=False).name == "flash"


def _forward(static: Any, wanted: Any, sinks: Tensor | None, *inputs: Any) -> Any:
    out, lse = (x.detach() for x in attend_whole(*inputs, *static))
    if sinks is not None:
        out, lse = with_sinks(out, lse, sinks)
    return out, {"inputs": inputs, "sinks": sinks, "out": out, "lse": lse}


def _backward(
    static: Any, wanted: Any, grad: Tensor, inputs: Any, sinks: Any, out: Tensor, lse: Tensor
) -> Any:
    grad_sinks = sinks_gradient(out, lse, sinks, grad) if wanted[0] else None
    grads = attend_whole_backward(*inputs, *static, out, lse, grad)  # type: ignore[call-arg]
    return grad_sinks, *(x.detach() for x in grads), None, None


_attention = custom_vjp(_forward, _backward)


def band_of(length: int, causal: bool, window: int | None) -> Band:
    before = length if window is None else min(window - 1, length)
    return Band(before, 0 if causal else before)


def positive(where: str, name: str, number: float | None) -> float | None:
    """A scale or a cap, as a float. Kernels scale the -inf of hidden scores."""
    number = None if number is None else float(number)
    if number is not None and not 0 < number < math.inf:
        raise ValueError(f"{where}: {name} must be positive and finite, not {number}.")
    return number


def operands(where: str, q: Any, k: Any, v: Any, tokens: str) -> tuple[Tensor, Tensor, Tensor]:
    """Checked, and as autocast would hand them to SDPA. Errors call their third dim `tokens`."""
    q, k, v = _operand(where, "q", q), _operand(where, "k", k), _operand(where, "v", v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"{where}: q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}."
        )
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], *q.shape[2:]) == (k.shape[0], *k.shape[2:])
    ):
        raise ValueError(
            f"{where}: q, k and v must be [batch, heads, {tokens}, head_dim]. Only q may "
            "differ in its heads, and only v in its head_dim. "
            f"Got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    if q.shape[3] == 0 != v.shape[3]:
        raise ValueError(f"{where}: q and k have a head_dim of 0, so there are no logits.")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"{where}: the {q.shape[1]} heads of q cannot be shared evenly among the "
            f"{k.shape[1]} of k and v. Heads are dim 1, and tokens dim 2."
        )
    return q, k, v


def _operand(where: str, name: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype not in _DTYPES:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(
            f"{where}: {name} must be a tensor of floats with 16 bits or more, not {found}. "
            "ring_attention(fp8=True) quantizes keys and values for you."
        )
    kind = x.device.type
    if x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def check_documents(where: str, documents: Any, q: Tensor, tokens: str, advice: str = "") -> None:
    if documents is None:
        return
    if not isinstance(documents, Tensor) or documents.dtype not in _ID_DTYPES:
        found = documents.dtype if isinstance(documents, Tensor) else type(documents).__name__
        raise TypeError(
            f"{where}: documents must be a tensor of signed integers, not {found}. For a mask "
            "that is true at real tokens, pass torch.where(mask, 0, -1)."
        )
    expected = [q.shape[0], q.shape[2]]
    if list(documents.shape) != expected:
        raise ValueError(
            f"{where}: documents must be [batch, {tokens}], here {expected}, not "
            f"{list(documents.shape)}.{advice}"
        )


def check_sinks(where: str, sinks: Any, q: Tensor) -> None:
    if sinks is None:
        return
    if not isinstance(sinks, Tensor) or sinks.dtype not in _DTYPES:
        found = sinks.dtype if isinstance(sinks, Tensor) else type(sinks).__name__
        raise TypeError(f"{where}: sinks must be a tensor of floats, not {found}.")
    if sinks.shape != q.shape[1:2]:
        raise ValueError(
            f"{where}: sinks must have one logit for each head of q, so [{q.shape[1]}], not "
            f"{list(sinks.shape)}."
        )


def check_options(where: str, window: Any, scale: Any, softcap: Any, **flags: Any) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{where}: {name} must be True or False, not {flag!r}.")
    is_integer = isinstance(window, (int, torch.SymInt)) and not isinstance(window, bool)
    if window is not None and not (is_integer and window > 0):
        raise ValueError(f"{where}: window must be None or a positive integer, not {window!r}.")
    if scale is not None and not isinstance(scale, (int, float, torch.SymFloat)):
        raise TypeError(
            f"{where}: scale must be None or a number, not {type(scale).__name__}. "
            "To learn a scale, multiply q by it."
        )
    is_number = isinstance(softcap, (int, float, torch.SymFloat)) and not isinstance(softcap, bool)
    if softcap is not None and not is_number:
        raise TypeError(f"{where}: softcap must be None or a number, not {type(softcap).__name__}.")
