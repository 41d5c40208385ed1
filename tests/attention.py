"""Attention and the zigzag from their definitions, and the comparison of the ring with them."""

import math

import torch

import fp8fn
from fp8fn.parallel import ring_attention
from tests.support import error

# Of the relative error against fp64: a few roundings in 16 bits, and many in the wider types.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def mask(length, causal=True, documents=None, window=None):
    """[batch or 1, 1, query, key], true where the query sees the key."""
    back = torch.arange(length)[:, None] - torch.arange(length)
    visible = torch.ones(1, length, length, dtype=torch.bool)
    if causal:
        visible = visible & (back >= 0)
    if window is not None:
        visible = visible & (back.abs() < window)
    if documents is not None:
        visible = (
            visible & (documents[:, :, None] == documents[:, None]) & (documents[:, None] >= 0)
        )
    return visible[:, None]


def dense(q, k, v, scale=None, softcap=None, sinks=None, **masks):
    """In fp64, with zeros for a query that sees nothing."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = q.double() @ k.mT * (scale or 1 / math.sqrt(q.shape[-1]))
    visible = mask(q.shape[2], **masks)
    blind = ~visible.any(-1, keepdim=True)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.masked_fill(~visible & ~blind, -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    return (logits.softmax(-1)[..., : q.shape[2]] * ~blind) @ v


def positions(length, ranks, rank):
    if ranks == 1:
        return torch.arange(length)
    chunks = torch.arange(math.ceil(length / (2 * ranks)) * 2 * ranks).tensor_split(2 * ranks)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def mine(x, axis, dim=2, fill=0):
    """This rank's share of `x`."""
    at = positions(x.shape[dim], axis.size(), axis.get_local_rank())
    filler = x.new_full((*x.shape[:dim], 1, *x.shape[dim + 1 :]), fill)
    return torch.cat([x, filler], dim).index_select(dim, at.clamp_max(x.shape[dim]))


def operands(length, batch=2, heads=4, kv_heads=2, head_dim=8, dtype=torch.float64, v_dim=None):
    """q, k, v and a cotangent."""
    v_dim = v_dim or head_dim
    sizes = (heads, head_dim), (kv_heads, head_dim), (kv_heads, v_dim), (heads, v_dim)
    return [torch.randn(batch, n, length, d, dtype=torch.float64).to(dtype) for n, d in sizes]


def with_grads(f, q, k, v, cotangent):
    out, pullback = torch.func.vjp(f, q, k, v)
    return out, *pullback(cotangent.to(out.dtype))


def ring_results(axis, tensors, wrap=None, documents=None, **options):
    """This rank's output, dq, dk and dv. The padding holds NaN, which nothing may read."""
    length = tensors[0].shape[2]
    if documents is not None:
        documents = mine(documents, axis, 1)

    def f(q, k, v):
        return ring_attention(q, k, v, axis, length=length, documents=documents, **options)

    return with_grads(wrap(f) if wrap else f, *(mine(x, axis, fill=math.nan) for x in tensors))


def assert_matches(axis, results, expected, tolerance, context=None):
    """Errors are measured against the whole tensor, since a share may hold next to nothing."""
    for name, actual, whole in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
        difference = (actual.double() - mine(whole, axis)).norm()
        assert actual.shape == mine(whole, axis).shape
        assert difference <= tolerance * max(whole.norm(), 1), (
            name,
            error(actual, mine(whole, axis)),
            context,
        )


def assert_like_dense(axis, tensors, wrap=None, **options):
    results, dtype = ring_results(axis, tensors, wrap, **options), tensors[0].dtype
    assert all(x.dtype == dtype for x in results)
    expected = with_grads(lambda *qkv: dense(*qkv, **options), *(x.double() for x in tensors))
    assert_matches(axis, results, expected, TOLERANCE[dtype], (tensors[0].shape, options))
    return results


def assert_alone_like_dense(tensors, wrap=lambda f: f, **options):
    """`fp8fn.attention` and its gradients, against the definition."""
    results = with_grads(wrap(lambda *qkv: fp8fn.attention(*qkv, **options)), *tensors)
    expected = with_grads(lambda *qkv: dense(*qkv, **options), *(x.double() for x in tensors))
    for name, actual, whole in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
        assert (actual.shape, actual.dtype) == (whole.shape, tensors[0].dtype)
        bound = TOLERANCE[actual.dtype] * max(whole.norm(), 1)
        assert (actual.double() - whole).norm() <= bound, (name, error(actual, whole), options)
