"""Attention over a sequence that is sharded across ranks."""

from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.enclosing import mapped_axes
from fp8fn._checks import check_same_device, check_source
from fp8fn._internals import in_graph
from fp8fn._layers.attention import (
    attend,
    band_of,
    check_documents,
    check_options,
    check_sinks,
    operands,
    positive,
)
from fp8fn._state import ScaleState, bins_of
from fp8fn.parallel._comm.linear_maps import linear_map, reduce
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
    softcap: float | None = None,
    sinks: Tensor | None = None,
    fp8: bool = False,
) -> Tensor:
    """This rank's shard of `scaled_dot_product_attention` over a sequence of `length` tokens.

    `q`, `k` and `v` are [batch, heads, local sequence, head_dim], sharded along `axis` by
    `shard_sequence`. `k` and `v` may have fewer heads, each serving a group of `q`'s, and `v` a
    head_dim of its own. `softcap` and `sinks` are as in `attention`, and the same on all ranks.

    `documents` is [batch, local sequence] of ids. A query sees only keys with its own id, and
    negative ids are padding. With `window=w` it sees itself and the w - 1 keys before it, and
    unless `causal` also the w - 1 after it. Padding gets an output and gradients of zero.

    With `fp8`, `k` and `v` are rounded to e4m3 once and travel as bytes. Each head of each token
    has a power-of-two scale, unless `state` holds a `ScaleState` for "key" and one for "value".

    Backward: the ring in reverse, straight through the rounding. The gradient of `state` is an
    observation, the same on all ranks. So is that of `sinks` the whole one, except in the body of
    `shard_map`, where it is this rank's term.
    """
    axis = as_axis(_WHERE, axis)
    q, k, v = operands(_WHERE, q, k, v, "local sequence")
    check_shard(_WHERE, "q", q, 2, length, axis)
    advice = " Use shard_sequence(documents, axis, fill=-1)."
    check_documents(_WHERE, documents, q, "local sequence", advice)
    check_options(_WHERE, window, scale, softcap, causal=causal, fp8=fp8)
    check_sinks(_WHERE, sinks, q)
    if fp8:
        check_source(_WHERE, "k", k)
    bins = _bins(state, fp8)
    options = causal, window, scale, softcap
    if axis.size == 1 and not fp8:
        return attend(_WHERE, q, k, v, documents, documents, *options, sinks).contiguous()
    if sinks is not None and axis.size > 1 and axis.name not in mapped_axes():
        sinks = _replicated(sinks, axis)
    return attend_sharded(q, k, v, documents, documents, *options, sinks, bins, axis, length, fp8)


@in_graph
def _replicated(x: Tensor, axis: Axis) -> Tensor:
    """`x`. Backward: the sum over the ranks."""
    return linear_map(x, lambda x: x, lambda grad: reduce(grad, axis))


@in_graph
def attend_sharded(
    q: Tensor, k: Tensor, v: Tensor, query_ids: Tensor | None, key_ids: Tensor | None,
    causal: bool, window: int | None, scale: float | None, softcap: float | None,
    sinks: Tensor | None, bins: tuple[Tensor, ...], axis: Axis, length: int, fp8: bool,
) -> Tensor:  # fmt: skip
    """`ring_attention` of checked arguments, as in the body of `shard_map`."""
    states = dict(zip(("state['key']", "state['value']"), bins, strict=False))
    check_same_device(_WHERE, q=q, k=k, v=v, documents=query_ids, sinks=sinks, **states)
    logits = positive(_WHERE, "scale", scale), positive(_WHERE, "softcap", softcap)
    ring = Ring(axis, length, band_of(length, causal, window), *logits, fp8, k.shape, v.shape)
    out = attend_in_ring(ring, q, k, v, sinks, (query_ids, key_ids), bins)
    # The identity turns a missing gradient into zeros: other ranks wait for this one's backward.
    return linear_map(out, lambda out: out)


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
