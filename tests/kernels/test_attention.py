"""The GPU routes of attention, without a GPU: on meta tensors, and with stand-ins for values."""

import contextlib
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
from tests.ranks import every_rank
from tests.support import Watch

FLASH, EFFICIENT = "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"
CUDNN, WINDOWED = "_scaled_dot_product_cudnn_attention", "_flash_attention_forward"
H100, V100 = targets.nvidia(90, triton=False), targets.nvidia(70)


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
    assert ran == kernels


@every_rank({"cp": 3})
def test_the_ring_takes_cudnn_where_torch_would(mesh):
    with stand_ins(H100) as ran, mock.patch.object(attention, "prefers_cudnn", return_value=True):
        for causal in True, False:
            assert_like_dense(mesh, operands(41, head_dim=12, dtype=torch.bfloat16), causal=causal)
    assert ran == {CUDNN}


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
            for head_dim in 12, 16:
                tensors = operands(41, head_dim=head_dim, dtype=dtype)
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
        hop.attend(q, torch.stack([k, v]), documents, [1024, 1, 0, 0], [1024, 0], *[None] * 3, [])
    assert [call.args[3].shape[2] for call in forward.call_args_list] == [256] * 4


def test_a_row_that_sees_nothing_has_zeros_and_a_log_sum_exp_of_minus_infinity(device):
    q, k, v = (x.to(device) for x in operands(3, dtype=torch.float32)[:3])
    visible = torch.ones(1, 1, 3, 3, dtype=torch.bool, device=device).tril(-1)
    kernel = attention.choose(targets.target_of(q.device), q.dtype, 8, masked=True)
    out, lse = attention.forward(kernel, attention.Scores(1.0, visible), q, k, v)
    assert not out[:, :, 0].any()
    assert (lse[:, :, 0] == -math.inf).all()
    assert lse[:, :, 1:].isfinite().all()
