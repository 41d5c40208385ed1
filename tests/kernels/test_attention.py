"""The GPU routes of attention, without a GPU: on meta tensors, and with stand-ins for values."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fp8fn
from fp8fn.kernels import targets
from fp8fn.kernels.attention import hop
from fp8fn.kernels.attention import tile as attention
from fp8fn.parallel import ring_attention
from tests.attention import assert_alone_like_dense, assert_like_dense, operands
from tests.kernels.attention_rules import CUDNN, EFFICIENT, FLASH, WINDOWED, check_rules, stand_ins
from tests.ranks import every_rank
from tests.support import Watch

H100, V100 = targets.nvidia(90, triton=False), targets.nvidia(70)


@pytest.mark.parametrize("length", [88, 176, 173])
@every_rank({"cp": 4})
def test_a_padded_log_sum_exp_merges_on_the_qwen3_layout(mesh, length):
    q, k, v, cotangent = operands(length, 2, 16, 8, 128, torch.float32)
    with stand_ins(H100) as ran:
        assert_like_dense(mesh, [F.rms_norm(q, [128]), F.rms_norm(k, [128]), v, cotangent])
    assert ran == {EFFICIENT}


@pytest.mark.parametrize(
    ("target", "dtype", "kernels"),
    [
        (H100, torch.bfloat16, {FLASH, EFFICIENT}),
        (H100, torch.float32, {EFFICIENT}),
        (H100, torch.float64, set()),
        (V100, torch.bfloat16, {EFFICIENT}),
        (targets.amd("gfx942"), torch.float16, {EFFICIENT}),
        (targets.Target("mps"), torch.float32, set()),
    ],
)
@every_rank({"cp": 3})
def test_each_route_matches_dense_attention(mesh, target, dtype, kernels):
    documents = torch.tensor([[0] * 9 + [1] * 32, [-1] * 15 + [0] * 26])
    with stand_ins(target) as ran, mock.patch.object(hop, "_GPU_ROWS", 5):
        for masks in {}, {"causal": False}, {"window": 9}, {"documents": documents}:
            assert_like_dense(mesh, operands(41, head_dim=12, dtype=dtype), **masks)
        for options in {"sinks": torch.arange(4.0)}, {"softcap": 2.0}:
            assert_like_dense(mesh, operands(41, head_dim=12, dtype=dtype, v_dim=5), **options)
    assert ran == kernels


@every_rank({"cp": 3})
def test_the_ring_takes_cudnn_where_torch_would(mesh):
    with stand_ins(H100) as ran, mock.patch.object(attention, "prefers_cudnn", return_value=True):
        for causal in True, False:
            assert_like_dense(mesh, operands(41, head_dim=12, dtype=torch.bfloat16), causal=causal)
    assert ran == {CUDNN}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "kernels"),
    [
        (H100, torch.bfloat16, {FLASH, WINDOWED, EFFICIENT}),
        (H100, torch.float32, {EFFICIENT}),
        (H100, torch.float64, set()),
        (V100, torch.bfloat16, {EFFICIENT}),
    ],
)
@pytest.mark.parametrize("causal", [True, False])
def test_each_route_of_one_rank_matches_dense_attention(target, dtype, kernels, causal):
    documents = torch.tensor([[0] * 9 + [1] * 30 + [0] * 2, [-1] * 15 + [0] * 26])
    with stand_ins(target) as ran, mock.patch.object(hop, "_GPU_ROWS", 5):
        for masks in {}, {"window": 1}, {"window": 9}, {"window": 40}, {"documents": documents}:
            for head_dim, v_dim in (12, 12), (16, 16), (24, 8), (8, 12):
                tensors = operands(41, head_dim=head_dim, dtype=dtype, v_dim=v_dim)
                assert_alone_like_dense(tensors, causal=causal, **masks)
    assert ran == kernels


@pytest.mark.parametrize(
    ("dtype", "masked", "name"),
    [
        (torch.bfloat16, False, FLASH),
        (torch.bfloat16, True, EFFICIENT),
        (torch.float32, False, EFFICIENT),
    ],
)
@every_rank({"cp": 4})
def test_the_cuda_route_on_meta_tensors(mesh, dtype, masked, name):
    qkv = [torch.empty(2, n, 22, 128, dtype=dtype, device="meta") for n in (16, 8, 8)]
    masks = {"documents": torch.empty(2, 22, dtype=torch.int64, device="meta"), "window": 30}
    state = {key: fp8fn.init_scale_state(device="meta") for key in ("key", "value")}

    def loss(q, k, v, state):
        options = masks if masked else {}
        return ring_attention(q, k, v, mesh, state, length=88, fp8=True, **options).sum()

    with targets.assume(H100), Watch() as watch:
        *grads, _ = torch.func.grad(loss, (0, 1, 2, 3))(*qkv, state)
    assert [(x.shape, x.dtype) for x in grads] == [(x.shape, x.dtype) for x in qkv]
    calls = watch.arguments(f"aten::{name}_backward")
    assert len(calls) == len(watch.arguments(f"aten::{name}")) >= 4
    for grad, q, k, v, *rest in calls:
        bias, out, lse, *_ = [None] * (name == FLASH) + rest
        multiple = 1 if name == FLASH else 32
        check_rules(name, q, k, v, bias, False, grad, out, lse=lse, multiple=multiple)


def test_a_cpu_skips_the_keys_of_other_documents():
    q, k, v, _ = operands(1024, batch=1)
    documents = torch.arange(1024)[None, None] // 256
    with mock.patch.object(attention, "forward", wraps=attention.forward) as forward:
        hop.attend(q, k, v, documents[0], documents, [1024, 1, 0, 0], [1024, 0], *[None] * 4, [])
    assert [call.args[3].shape[2] for call in forward.call_args_list] == [256] * 4


def test_a_row_that_sees_nothing_has_zeros_and_a_log_sum_exp_of_minus_infinity(device):
    q, k, v = (x.to(device) for x in operands(3, dtype=torch.float32)[:3])
    visible = torch.ones(1, 1, 3, 3, dtype=torch.bool, device=device).tril(-1)
    kernel = attention.choose(targets.target_of(q.device), q.dtype, 8, masked=True)
    out, lse = attention.forward(kernel, attention.Scores(1.0, visible), q, k, v)
    assert not out[:, :, 0].any()
    assert (lse[:, :, 0] == -math.inf).all()
    assert lse[:, :, 1:].isfinite().all()
