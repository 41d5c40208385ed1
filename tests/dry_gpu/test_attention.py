"""Launches, host syncs and memory of attention, through the real CUDA host code."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fp8fn
from fp8fn.kernels.attention import hop
from fp8fn.parallel._ring.message import decode_message
from tests.dry_gpu.counters import counting
from tests.dry_gpu.workers import on_dry_gpu
from tests.model.families import tiny

LENGTH = 8192


def llama_operands():
    """q, k and v as slices of one projection, and a cotangent, with tokens before heads."""
    x = torch.empty(1, LENGTH, 48, 128, device="cuda", dtype=torch.bfloat16)
    qkv = [part.transpose(1, 2).requires_grad_() for part in x.split([32, 8, 8], 2)]
    return qkv, torch.empty_like(qkv[0])


@torch.autograd.set_multithreading_enabled(False)  # or the device thread frees results late
def measure(f):
    """The counts of a call that is not the first, with its "peak" in bytes."""
    f()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    with counting() as counts:
        f()
    assert counts["sync"] == counts["to_host"] == counts["to_device"] == counts["misaligned"] == 0
    return counts | {"peak": torch.cuda.memory_stats()["requested_bytes.all.peak"] - before}


def measure_step(f, *args, **options):
    qkv, grad = llama_operands()
    return measure(lambda: torch.autograd.grad(f(*qkv, *args, **options), qkv, grad))


@pytest.mark.parametrize("sm", [80, 90])
@on_dry_gpu
def test_no_mask_costs_more_launches_or_memory_than_sdpa(sm):
    sdpa = measure_step(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    documents = torch.empty(1, LENGTH, dtype=torch.int32, device="cuda")
    for masks in {}, {"window": 1024}, {"documents": documents}:
        counts = measure_step(fp8fn.attention, **masks)
        assert counts["launches"] <= sdpa["launches"]
        assert counts["peak"] <= sdpa["peak"]
        assert counts["triton"] == (5 if "documents" in masks else 0)


@on_dry_gpu
def test_compiled_it_launches_no_more_than_compiled_sdpa():
    documents = torch.empty(1, LENGTH, dtype=torch.int32, device="cuda")
    torchs = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    sdpa = measure_step(torch.compile(lambda *qkv: torchs(*qkv)))
    compiled = torch.compile(fp8fn.attention, fullgraph=True)
    for masks in {}, {"window": 1024}, {"documents": documents}:
        assert measure_step(compiled, **masks)["launches"] <= sdpa["launches"]


@on_dry_gpu
def test_a_cap_sinks_and_narrow_values_take_memory_in_proportion_to_the_length():
    def peak(length, **options):
        shapes = (1, 8, length, 192), (1, 8, length, 192), (1, 8, length, 128), (8,)
        leaves = [torch.empty(s, device="cuda", dtype=torch.bfloat16) for s in shapes]
        q, k, v, sinks = (x.requires_grad_() for x in leaves)
        attend = partial(fp8fn.attention, q, k, v, sinks=sinks, **options)
        counts = measure(lambda: torch.autograd.grad(attend(), leaves, v))
        assert counts["triton"] == (3 if options else 0)
        return counts["peak"]

    for options in {}, {"softcap": 50.0}:
        assert peak(4 * LENGTH, **options) <= 4.01 * peak(LENGTH, **options)


@on_dry_gpu
def test_a_masked_hop_decodes_and_merges_in_single_kernels():
    (q, k, _), grad = llama_operands()
    q, k = q.detach(), k.detach()
    message = q.new_empty(2 * k.numel() * 129 // 128, dtype=torch.uint8)
    decoding = measure(lambda: decode_message(message, 8 * LENGTH, 128, 128, q.dtype))
    assert (decoding["launches"], decoding["peak"]) == (1, 2 * k.nbytes)
    where = [4 * LENGTH, 4, 1, 2]
    out, lse = torch.empty_like(q, dtype=torch.float32), q.new_empty(1, 32, LENGTH, 1).float()
    for documents, spans in (q.new_empty((4, 1, LENGTH), dtype=torch.int64), 1), (None, 0):
        args = q, k, k, documents[1] if spans else None, documents, where, [LENGTH, 0], None, None
        forward = measure(partial(hop.attend, *args, out, lse, []))
        backward = measure(partial(hop.attend_backward, *args, q, lse, grad, out, []))
        assert (forward["launches"], backward["launches"]) == (1 + spans, 2 + spans)


@on_dry_gpu
def test_a_transformers_model_never_waits_and_holds_no_square_mask():
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    model = fp8fn.transform(tiny(**sizes).to("cuda", torch.bfloat16), "none")
    params, tokens = model.init()[0], torch.empty(1, LENGTH, dtype=torch.int64, device="cuda")

    def step(**inputs):
        run = fp8fn.value_and_grad(lambda p: model.apply(p, {}, tokens, **inputs).logits.sum())
        return measure(lambda: run(params))

    plain = step(use_cache=False)
    for inputs in {"position_ids": tokens}, {"attention_mask": tokens}:
        counts = step(use_cache=False, **inputs)
        assert counts["peak"] <= plain["peak"]
        assert counts["launches"] <= plain["launches"] + 4
