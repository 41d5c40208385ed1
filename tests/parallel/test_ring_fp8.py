import math
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.func import grad

import fp8fn
from fp8fn.parallel import P, psum, ring_attention, shard_map, shard_sequence, unshard_sequence
from tests import oracle
from tests.attention import (
    TOLERANCE,
    assert_matches,
    dense,
    mine,
    operands,
    ring_results,
    with_grads,
)
from tests.ranks import Traffic, every_rank
from tests.support import assert_same, scale_of

EACH_TOKEN, WHOLE = (1, 1, 1, -1), (-1, -1, -1, -1)


def new_state():
    return {"key": fp8fn.init_scale_state(), "value": fp8fn.init_scale_state()}


def expected_for(tensors, block, **masks):
    q, k, v, cotangent = tensors
    k, v = (oracle.round_trip(x, oracle.E4M3, block, True) for x in (k, v))
    return with_grads(lambda *qkv: dense(*qkv, **masks), q.double(), k, v, cotangent)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@every_rank({"cp": 1}, {"cp": 3})
def test_is_attention_to_keys_and_values_that_were_rounded_once(mesh, dtype):
    capped = {"softcap": 2.0, "sinks": torch.arange(4.0)}
    for length, masks in (
        (0, {}),
        (2, {}),
        (23, {"window": 9}),
        (23, {"causal": False}),
        (9, capped),
    ):
        tensors = operands(length, dtype=dtype, v_dim=5 if masks is capped else None)
        tensors[2] *= torch.logspace(-2, 2, length).unsqueeze(-1)
        for state, block in (None, EACH_TOKEN), (new_state(), WHOLE):
            results = ring_results(mesh, tensors, fp8=True, state=state, **masks)
            assert_matches(mesh, results, expected_for(tensors, block, **masks), TOLERANCE[dtype])


@every_rank({"cp": 2})
def test_is_near_full_precision(mesh):
    tensors = operands(40, head_dim=64, dtype=torch.float32)
    expected = with_grads(dense, *(x.double() for x in tensors))
    assert_matches(mesh, ring_results(mesh, tensors, fp8=True), expected, 2**-4)


@every_rank({"cp": 2})
def test_padding_does_not_decide_the_scale(mesh):
    tensors, documents = operands(9, dtype=torch.float32), torch.tensor([[-1] * 3 + [0] * 6] * 2)
    tensors[1][:, :, :3] = 0
    expected = expected_for(tensors, WHOLE, documents=documents)
    tensors[1][:, :, :3] = 1e9
    results = ring_results(mesh, tensors, fp8=True, state=new_state(), documents=documents)
    assert_matches(mesh, results, expected, TOLERANCE[torch.float32])


@every_rank({"cp": 3})
def test_state_observes_the_whole_sequence_and_then_gives_the_scale(mesh):
    q, k, v = operands(12, dtype=torch.float32)[:3]

    def step(state, v):
        def attend(state):
            qkv = (mine(x, mesh) for x in (q, k, v))
            out = ring_attention(*qkv, mesh, state, length=12, fp8=True)
            return out.sum(), out

        observed, out = grad(attend, has_aux=True)(state)
        return fp8fn.update_state(state, observed), out

    k[0, 0, 0, 0], v[0, 0, 5, 0] = 7, 448  # on ranks 0 and 2
    state, _ = step(new_state(), v)
    assert (scale_of(state["key"]), scale_of(state["value"])) == (2**-6, 1)
    grown, out = step(state, torch.full_like(v, 800))
    torch.testing.assert_close(out, torch.full_like(out, 448))
    assert scale_of(grown["value"]) == 2
    v[0, 0, 5, 0] = math.inf
    kept, out = step(state, v)
    assert_same(kept["value"], state["value"])
    assert out[0, 0, -1, 0].isnan()


@pytest.mark.parametrize("delayed", [False, True])
@every_rank({"cp": 2})
def test_takes_at_most_53_percent_of_the_bytes_of_bf16(mesh, delayed):
    qkv = [mine(x, mesh) for x in operands(32, head_dim=32, dtype=torch.bfloat16)[:3]]
    with Traffic() as wide:
        ring_attention(*qkv, mesh, length=32)
    with Traffic() as narrow:
        ring_attention(*qkv, mesh, new_state() if delayed else None, length=32, fp8=True)
    assert [dtype for dtype, _ in narrow.of("all_to_all")] == [torch.uint8]
    assert wide.of("all") == [(torch.bfloat16, qkv[1].nbytes + qkv[2].nbytes)]
    assert sum(size for _, size in narrow.of("all")) <= 0.53 * wide.of("all")[0][1]


@pytest.mark.slow
@every_rank({"cp": 2})
def test_inductor_makes_one_graph_with_a_hop_behind_each_transfer(mesh):
    qkv = operands(11, dtype=torch.float32)[:3]
    documents = torch.tensor([[0] * 4 + [1] * 7, [-1] * 2 + [0] * 9])

    def body(q, k, v, state, documents):
        q, k, v = (shard_sequence(x, mesh, dim=2) for x in (q, k, v))
        documents = shard_sequence(documents, mesh, fill=-1)
        masked = ring_attention(q, k, v, mesh, state, length=11, documents=documents, fp8=True)
        local = fp8fn.remat(lambda *qkv: ring_attention(*qkv, mesh, length=11, window=4))(q, k, v)
        return unshard_sequence(masked, mesh, 11, dim=2).square().sum() + psum(local.sum(), mesh)

    run = grad(shard_map(body, mesh, P(), P()), (0, 1, 2, 3))
    compiled = torch.compile(run, fullgraph=True)
    (*actual, observed), (code,) = run_and_get_code(compiled, *qkv, new_state(), documents)
    *expected, expected_observed = run(*qkv, new_state(), documents)
    assert_same(actual, expected, TOLERANCE[torch.float32])
    assert_same(observed, expected_observed)
    calls = re.finditer(r"(\w+) = torch\.ops\.\w+\.all_to_all_single.*", code)
    transfers = [call for call in calls if "[1, 1], [1, 1]" not in call[0]]  # that is a scatter
    assert len(transfers) == 3 + 4  # `local` runs forward twice
    for start in transfers:
        meanwhile, waits, _ = code[start.end() :].partition(f"wait_tensor.default({start[1]})")
        assert waits
        assert "= torch.ops.fp8fn.attend" in meanwhile


@pytest.mark.slow
@every_rank({"cp": 3})
def test_autograd_outside_a_compiled_call_sends_nothing_early(mesh):
    tensors = operands(11, dtype=torch.float32)
    *qkv, cotangent = (mine(x, mesh).requires_grad_() for x in tensors)
    attend = torch.compile(ring_attention, fullgraph=True, backend="aot_eager")
    attend(*qkv, mesh, length=11, fp8=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = attend(*qkv, mesh, length=11, fp8=True)
    assert [event.name for event in profile.events()].count("c10d::alltoall_base_") == 2
    results = out, *torch.autograd.grad(out, qkv, cotangent)
    assert_matches(mesh, results, expected_for(tensors, EACH_TOKEN), TOLERANCE[torch.float32])


@pytest.mark.slow
def test_compiled_call_observes_what_an_eager_one_does():
    mesh, (q, k, v, _) = fp8fn.parallel.make_mesh(cp=1), operands(6, dtype=torch.float32)
    run = grad(lambda state: ring_attention(q, k, v, mesh, state, length=6, fp8=True).sum())
    observed = torch.compile(run, fullgraph=True, backend="aot_eager")(new_state())
    assert [float(state.bins.sum()) for state in observed.values()] == [1, 1]
    assert_same(observed, run(new_state()))
