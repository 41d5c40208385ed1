"""Attention over a sequence that is sharded across ranks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._checks import check_same_device, check_source
from fp8fn._internals import in_graph
from fp8fn._state import ScaleState, bins_of
from fp8fn.kernels.attention.zigzag import Band
from fp8fn.parallel._comm.mesh import Axis, AxisConstants, axis_of
from fp8fn.parallel._ring.ring import Ring, RingAttention
from fp8fn.parallel._ring.sequence import check_share, is_count

_WHERE = "ring_attention"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ID_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    axis: DeviceMesh,
    state: dict[str, ScaleState] | None = None,
    *,
    length: int,
    causal: bool = True,
    documents: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    fp8: bool = False,
) -> Tensor:
    """This rank's share of `scaled_dot_product_attention` over a sequence of `length` tokens.

    `q`, `k` and `v` are [batch, heads, local sequence, head_dim], cut along `axis` as
    `shard_sequence` cuts them. `k` and `v` may have fewer heads, each serving a group of `q`'s.

    `documents` is [batch, local sequence] of ids. A query sees only keys with its own id, and
    negative ids are padding. With `window=w` it sees itself and the w - 1 keys before it, and
    unless `causal` also the w - 1 after it. Padding gets an output and gradients of zero.

    With `fp8`, `k` and `v` are rounded to e4m3 once and travel as bytes. Each head of each token
    has a power-of-two scale, unless `state` holds a `ScaleState` for "key" and one for "value".

    Backward: the ring in reverse, straight through the rounding. The gradient of `state` is an
    observation, the same on all ranks.
    """
    return ring_attention_over(
        q, k, v, axis_of(_WHERE, axis), state,
        length=length, causal=causal, documents=documents, window=window, scale=scale, fp8=fp8,
    )  # fmt: skip


def ring_attention_over(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    axis: AxisConstants,
    state: dict[str, ScaleState] | None = None,
    *,
    length: int,
    causal: bool = True,
    documents: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    fp8: bool = False,
) -> Tensor:
    """`ring_attention`, for an axis that is given as constants."""
    q, k, v = _operand("q", q), _operand("k", k), _operand("v", v)
    _check_operands(q, k, v)
    check_share(_WHERE, "q", q, 2, length, axis)
    _check_documents(documents, q)
    _check_options(causal, window, scale, fp8)
    if fp8:
        check_source(_WHERE, "k", k)
    bins = _bins(state, fp8)
    return _attend(q, k, v, documents, bins, axis, length, causal, window, scale, fp8)


@in_graph
def _attend(
    q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, bins: list[Tensor],
    axis: AxisConstants, length: int, causal: bool, window: int | None, scale: float | None,
    fp8: bool,
) -> Tensor:  # fmt: skip
    states = dict(zip(("state['key']", "state['value']"), bins, strict=False))
    check_same_device(_WHERE, q=q, k=k, v=v, documents=documents, **states)
    scale = None if scale is None else float(scale)
    if scale is not None and not 0 < scale < math.inf:  # kernels scale the -inf of hidden scores
        raise ValueError(f"{_WHERE}: scale must be positive and finite, not {scale}.")
    before = length if window is None else min(window - 1, length)
    band = Band(before, 0 if causal else before)
    ring = Ring(Axis(*axis), length, band, scale, fp8, (2, *k.shape))
    return RingAttention.apply(ring, q, k, v, documents, *bins)[0]


def _operand(name: str, x: Any) -> Tensor:
    """`x` as autocast would hand it to `scaled_dot_product_attention`."""
    if not isinstance(x, Tensor) or x.dtype not in _DTYPES:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(
            f"{_WHERE}: {name} must be a tensor of floats with 16 bits or more, not {found}. "
            "With fp8=True, keys and values are quantized for you."
        )
    kind = x.device.type
    if x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"{_WHERE}: q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}."
        )
    if not (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and (q.shape[0], *q.shape[2:]) == (k.shape[0], *k.shape[2:])
    ):
        raise ValueError(
            f"{_WHERE}: q, k and v must be [batch, heads, local sequence, head_dim], and only q "
            f"may differ, in its heads. Got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"{_WHERE}: the {q.shape[1]} heads of q cannot be shared evenly among the "
            f"{k.shape[1]} of k and v. Heads are dim 1, and tokens dim 2."
        )


def _check_documents(documents: Any, q: Tensor) -> None:
    if documents is None:
        return
    if not isinstance(documents, Tensor) or documents.dtype not in _ID_DTYPES:
        found = documents.dtype if isinstance(documents, Tensor) else type(documents).__name__
        raise TypeError(
            f"{_WHERE}: documents must be a tensor of signed integers, not {found}. For a mask "
            "that is true at real tokens, pass torch.where(mask, 0, -1)."
        )
    expected = [q.shape[0], q.shape[2]]
    if list(documents.shape) != expected:
        raise ValueError(
            f"{_WHERE}: documents must be [batch, local sequence], here {expected}, not "
            f"{list(documents.shape)}. Use shard_sequence(documents, axis, fill=-1)."
        )


def _check_options(causal: Any, window: Any, scale: Any, fp8: Any) -> None:
    for name, flag in ("causal", causal), ("fp8", fp8):
        if not isinstance(flag, bool):
            raise TypeError(f"{_WHERE}: {name} must be True or False, not {flag!r}.")
    if window is not None and not (is_count(window) and window > 0):
        raise ValueError(f"{_WHERE}: window must be None or a positive integer, not {window!r}.")
    if scale is not None and not isinstance(scale, (int, float, torch.SymFloat)):
        raise TypeError(
            f"{_WHERE}: scale must be None or a number, not {type(scale).__name__}. "
            "To learn a scale, multiply q by it."
        )


def _bins(state: Any, fp8: bool) -> list[Tensor]:
    """The bins of the keys' state and of the values', or nothing."""
    if state is None or (isinstance(state, dict) and not state):
        return []
    if not fp8:
        raise ValueError(f"{_WHERE}: a state holds scales for FP8, so pass fp8=True or no state.")
    if not isinstance(state, dict) or sorted(state) != ["key", "value"]:
        found = f"one with {list(state)}" if isinstance(state, dict) else type(state).__name__
        raise ValueError(
            f"{_WHERE}: state must be a dict with an init_scale_state() for 'key' and one for "
            f"'value', not {found}."
        )
    return [bins_of(_WHERE, f"state[{name!r}]", state[name]) for name in ("key", "value")]
