"""Attention over a sequence that is sharded across ranks."""

from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._checks import check_same_device, check_source
from fp8fn._internals import in_graph
from fp8fn._layers.attention import (
    attend,
    band_of,
    check_documents,
    check_options,
    checked_scale,
    operands,
)
from fp8fn._state import ScaleState, bins_of
from fp8fn.parallel._comm.linear_maps import linear_map
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._ring.ring import Ring, attend_in_ring
from fp8fn.parallel._ring.sequence import as_axis, check_shard

_WHERE = "ring_attention"


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    axis: DeviceMesh | Axis,
    state: dict[str, ScaleState] | None = None,
    *,
    length: int,
    causal: bool = True,
    documents: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    fp8: bool = False,
) -> Tensor:
    """This rank's shard of `scaled_dot_product_attention` over a sequence of `length` tokens.

    `q`, `k` and `v` are [batch, heads, local sequence, head_dim], sharded along `axis` by
    `shard_sequence`. `k` and `v` may have fewer heads, each serving a group of `q`'s.

    `documents` is [batch, local sequence] of ids. A query sees only keys with its own id, and
    negative ids are padding. With `window=w` it sees itself and the w - 1 keys before it, and
    unless `causal` also the w - 1 after it. Padding gets an output and gradients of zero.

    With `fp8`, `k` and `v` are rounded to e4m3 once and travel as bytes. Each head of each token
    has a power-of-two scale, unless `state` holds a `ScaleState` for "key" and one for "value".

    Backward: the ring in reverse, straight through the rounding. The gradient of `state` is an
    observation, the same on all ranks.
    """
    axis = as_axis(_WHERE, axis)
    q, k, v = operands(_WHERE, q, k, v, "local sequence")
    check_shard(_WHERE, "q", q, 2, length, axis)
    advice = " Use shard_sequence(documents, axis, fill=-1)."
    check_documents(_WHERE, documents, q, "local sequence", advice)
    check_options(_WHERE, window, scale, causal=causal, fp8=fp8)
    if fp8:
        check_source(_WHERE, "k", k)
    bins = _bins(state, fp8)
    if axis.size == 1 and not fp8:
        return attend(_WHERE, q, k, v, documents, documents, causal, window, scale).contiguous()
    return _attend(q, k, v, documents, bins, axis, length, causal, window, scale, fp8)


@in_graph
def _attend(
    q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, bins: tuple[Tensor, ...],
    axis: Axis, length: int, causal: bool, window: int | None, scale: float | None,
    fp8: bool,
) -> Tensor:  # fmt: skip
    states = dict(zip(("state['key']", "state['value']"), bins, strict=False))
    check_same_device(_WHERE, q=q, k=k, v=v, documents=documents, **states)
    band, scale = band_of(length, causal, window), checked_scale(_WHERE, scale)
    ring = Ring(axis, length, band, scale, fp8, (2, *k.shape))
    # The identity turns a missing gradient into zeros: other ranks wait for this one's backward.
    return linear_map(attend_in_ring(ring, q, k, v, documents, bins), lambda out: out)


def _bins(state: Any, fp8: bool) -> tuple[Tensor, ...]:
    """The bins of the keys' state and of the values', or nothing.

    Not a list: Dynamo makes that an `immutable_list`, which is a leaf to optree.
    """
    if state is None or (isinstance(state, dict) and not state):
        return ()
    if not fp8:
        raise ValueError(f"{_WHERE}: a state holds scales for FP8, so pass fp8=True or no state.")
    if not isinstance(state, dict) or sorted(state) != ["key", "value"]:
        found = f"one with {list(state)}" if isinstance(state, dict) else type(state).__name__
        raise ValueError(
            f"{_WHERE}: state must be a dict with an init_scale_state() for 'key' and one for "
            f"'value', not {found}."
        )
    return tuple([bins_of(_WHERE, f"state[{name!r}]", state[name]) for name in ("key", "value")])
