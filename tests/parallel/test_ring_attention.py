import itertools
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.func import grad, vmap

import fp8fn
from fp8fn.kernels.attention import hop
from fp8fn.parallel import P, psum, ring_attention, shard_map, shard_sequence, unshard_sequence
from fp8fn.parallel._comm.mesh import ALONE, axis_of
from tests.attention import (
    TOLERANCE,
    assert_like_dense,
    assert_matches,
    dense,
    mine,
    operands,
    ring_results,
    with_grads,
)
from tests.ranks import Traffic, every_rank
from tests.support import Watch, assert_same, peak_bytes


def random_documents(rng, batch, length):
    """Packed rows with padding on either side, and now and then ids in no order."""
    if rng.random() < 0.2:
        return torch.randint(-2, 3, (batch, length))
    ids = (torch.rand(batch, length) < rng.choice([0, 0.05, 0.3])).cumsum(1)
    for row in ids:
        row[: rng.choice([0, rng.randint(0, length)])] = -1
        row[rng.choice([length, rng.randint(0, length)]) :] = -1
    return ids


@pytest.mark.slow
@every_rank({"cp": 1}, {"cp": 2}, {"cp": 3}, {"cp": 4})
def test_matches_dense_attention_for_random_lengths_and_masks(mesh):
    rng = random.Random(mesh.size())
    for _ in range(80):
        length, batch, kv_heads = rng.randint(1, rng.choice([9, 70])), *rng.choices([1, 2], k=2)
        options = {
            "causal": rng.random() < 0.6,
            "window": rng.choice([None, None, rng.randint(1, 6), rng.randint(1, length + 2)]),
            "documents": rng.choice([None, random_documents(rng, batch, length)]),
            "scale": rng.choice([None, 0.7, 1]),
            "softcap": rng.choice([None, None, 1.5]),
        }
        heads, v_dim = kv_heads * rng.randint(1, 3), rng.choice([None, rng.randint(1, 9)])
        options["sinks"] = rng.choice([None, torch.randn(heads, dtype=torch.float64)])
        tensors = operands(length, batch, heads, kv_heads, rng.randint(1, 9), v_dim=v_dim)
        with mock.patch.object(hop, "_CPU_ROWS", rng.choice([3, 8, 256])):
            assert_like_dense(mesh, tensors, **options)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@every_rank({"cp": 2})
def test_sinks_get_the_whole_gradient_in_and_outside_shard_map(mesh, compiled):
    tensors = (*operands(7, v_dim=3)[:3], torch.randn(4, dtype=torch.float64))
    expected = grad(lambda *x: dense(*x[:3], softcap=2.0, sinks=x[3]).sin().sum(), (0, 1, 2, 3))

    def loss(q, k, v, sinks):
        shards = [shard_sequence(x, mesh, dim=2) for x in (q, k, v)]
        out = ring_attention(*shards, mesh, length=7, softcap=2.0, sinks=sinks)
        return unshard_sequence(out, mesh, 7, dim=2).sin().sum()

    for f in loss, shard_map(fp8fn.remat(loss), mesh, (P(),) * 4, P()):
        run = grad(f, (0, 1, 2, 3))
        run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
        assert_same(run(*tensors), expected(*tensors), 1e-12)


@pytest.mark.parametrize("length", [88, 176, 173])
@every_rank({"cp": 4})
def test_qwen3_layout_where_a_shard_is_no_multiple_of_32(mesh, length):
    q, k, v, cotangent = operands(length, 2, 16, 8, 128, torch.float32)
    assert_like_dense(mesh, [F.rms_norm(q, [128]), F.rms_norm(k, [128]), v, cotangent])


@every_rank({"cp": 2}, {"cp": 3})
def test_lengths_off_the_split(mesh):
    for length, causal in itertools.product((0, 1, 2, 6, 7), (True, False)):
        assert_like_dense(mesh, operands(length), causal=causal)
    assert_like_dense(mesh, operands(5, batch=0))


@every_rank({"cp": 2})
def test_masks_reach_across_ranks_and_over_the_jump_in_positions(mesh):
    packed, left_padded = [0, 0, 0, 1, 1, 1, 1, 1], [-1, -1, -1, 0, 0, 0, 0, 0]
    documents = torch.tensor([packed, left_padded, [5] * 8], dtype=torch.int16)
    for options in itertools.product((True, False), (None, documents), (None, 2)):
        masks = dict(zip(("causal", "documents", "window"), options, strict=True))
        assert_like_dense(mesh, operands(8, batch=3), **masks)


@pytest.mark.slow
@every_rank({"cp": 2})
def test_shards_of_many_tiles(mesh):
    tensors = operands(1301, 1, 2, 1)
    documents = torch.bucketize(torch.arange(1301), torch.tensor([40, 700, 710]))[None] - 1
    for masks in {}, {"documents": documents}, {"window": 500}:
        assert_like_dense(mesh, tensors, **masks)


@every_rank({"cp": 2})
def test_empty_blocks_weigh_nothing_and_empty_rows_give_zeros(mesh):
    documents = torch.tensor([[0, 0, 1, 1, 1, 1, 0, 0], [0, 1, 2, 3, 0, 1, 2, 3], [-1] * 8])
    q, k, v, cotangent = operands(8, batch=3)
    q[..., 0], k[..., 0] = 400, -250  # a weight of exp(0) for an empty block would swamp these
    results = ring_results(mesh, [q, k, v, cotangent], documents=documents, scale=1)
    expected = with_grads(lambda *qkv: dense(*qkv, 1, documents=documents), q, k, v, cotangent)
    assert_matches(mesh, results, expected, 1e5 * TOLERANCE[torch.float64])
    assert not any(x[2].any() for x in results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@every_rank({"cp": 1}, {"cp": 3})
def test_narrow_dtypes_send_gradients_in_fp32(mesh, dtype):
    with Traffic() as traffic:
        assert_like_dense(mesh, operands(50, dtype=dtype))
    transfers = mesh.size() - 1
    expected = [dtype] * transfers + [dtype, torch.float32] * transfers
    assert [sent for sent, _ in traffic.of("all")] == expected
    assert_like_dense(mesh, operands(50, dtype=dtype), window=7)


@every_rank({"cp": 2})
def test_views_of_any_strides(mesh):
    tensors = operands(11)
    for dims in (1, 2), (2, 3):

        def strided(f, dims=dims):
            return lambda *qkv: f(*(x.transpose(*dims).contiguous().transpose(*dims) for x in qkv))

        assert_like_dense(mesh, tensors, strided)
    q, k, v, _ = tensors
    k = k[:1].expand_as(k)
    actual = grad(lambda q: ring_attention(q, mine(k, mesh), mine(v, mesh), mesh, length=11).sum())
    assert_same(actual(mine(q, mesh)), mine(grad(lambda q: dense(q, k, v).sum())(q), mesh), 1e-12)


@every_rank({"cp": 2})
def test_autocast_rounds_the_operands_as_it_does_for_torch(mesh):
    q, k, v, cotangent = operands(20, dtype=torch.float32)
    expected = ring_results(mesh, [x.bfloat16() for x in (q, k, v, cotangent)], window=5)
    with torch.autocast("cpu", torch.bfloat16):
        actual = ring_results(mesh, [q, k, v.bfloat16(), cotangent], window=5)
        assert_like_dense(mesh, operands(20))
    assert [x.dtype for x in actual] == [v.bfloat16().dtype, q.dtype, k.dtype, torch.bfloat16]
    assert_same([x.bfloat16() for x in actual], list(expected))


def test_cuda_autocast_decides_the_dtype_of_cuda_tensors():
    with FakeTensorMode(), mock.patch("torch.is_autocast_enabled", lambda kind: kind == "cuda"):
        q = torch.empty(1, 2, 6, 8, device="cuda")
        out = ring_attention(q, q, q.bfloat16(), ALONE, length=6)
    assert (out.dtype, out.device.type) == (torch.get_autocast_dtype("cuda"), "cuda")


@pytest.mark.parametrize("window", [None, 30])
@pytest.mark.parametrize("length", [6, 80])
@every_rank({"cp": 2})
def test_a_nan_reaches_the_queries_that_see_it(mesh, length, window):
    for which, position in itertools.product(range(3), (0, 2)):
        tensors = operands(length, dtype=torch.float32)
        tensors[which][0, 0, position, 0] = math.nan
        out, *_ = ring_results(mesh, tensors, window=window)
        seen = torch.zeros(length, dtype=torch.bool)
        seen[position : position + (1 if which == 0 else window or length)] = True
        assert out[0, 0, :, 0].isnan()[mine(seen, mesh, 0)].all(), which
        assert out[1].isfinite().all()


@every_rank({"cp": 3})
def test_each_transfer_starts_before_the_arithmetic_that_hides_it(mesh):
    with Watch() as watch:
        ring_results(mesh, operands(12))
    letters = {"all_to_all_single": "S", "wait_tensor": "w", "attend": "f", "attend_backward": "b"}
    order = "".join(letters.get(name.partition("::")[2], "") for name, _ in watch.calls)
    assert order == "SfwSfwf" + "SbSwSbwSwbw"


@every_rank({"cp": 3})
def test_each_transfer_holds_one_shard_of_the_keys_and_values(mesh):
    _, k, v, _ = tensors = operands(12)
    with Traffic() as traffic:
        ring_results(mesh, tensors)
    assert {size for _, size in traffic.of("all")} == {(k.nbytes + v.nbytes) // 3}


@every_rank({"cp": 2})
def test_a_rank_whose_output_gets_no_gradient_still_serves_the_others(mesh):
    class OnFirstRank(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum())
        backward = staticmethod(lambda ctx, g: None if mesh.get_rank() else g.expand(shape))

    q, k, v, _ = operands(8)
    qkv = [mine(x, mesh).requires_grad_() for x in (q, k, v)]
    shape = qkv[0].shape
    OnFirstRank.apply(ring_attention(*qkv, mesh, length=8)).backward()
    expected = grad(lambda k: dense(q, k, v)[:, :, [0, 1, 6, 7]].sum())(k)
    assert_same(qkv[1].grad, mine(expected, mesh), 1e-12)


@pytest.mark.parametrize(("window", "transfers"), [(1, 0), (2, 2), (6, 2), (7, 3), (None, 3)])
@every_rank({"cp": 4})
def test_a_window_skips_needless_hops(mesh, window, transfers):
    with Traffic() as traffic:
        assert_like_dense(mesh, operands(40), window=window)
    assert len(traffic.of("all")) == 3 * transfers


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
@every_rank({"cp": 2})
def test_memory_grows_linearly_with_the_shard(mesh, masked):
    def peak(length):
        tensors = operands(length, 1, 1, 1, 4, torch.float32)
        documents = torch.zeros(1, length, dtype=torch.int64)
        masks = {"documents": documents, "window": length - 9} if masked else {}
        return peak_bytes(lambda: ring_results(mesh, tensors, **masks))

    assert peak(8192) <= 2.1 * peak(4096)


@every_rank({"cp": 3})
def test_remat_vmap_and_plain_autograd(mesh):
    tensors = operands(13)
    expected = assert_like_dense(mesh, tensors, window=5)
    assert_same(ring_results(mesh, tensors, fp8fn.remat, window=5), expected)

    def each_row(f):
        return lambda *qkv: vmap(f)(*(x.unsqueeze(1) for x in qkv)).squeeze(1)

    assert_like_dense(mesh, tensors, each_row, window=5)
    *qkv, cotangent = (mine(x, mesh).requires_grad_() for x in tensors)
    out = ring_attention(*qkv, mesh, length=13, window=5)
    assert_same((out, *torch.autograd.grad(out, qkv, cotangent)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@every_rank({"dp": 2, "cp": 2})
def test_on_one_axis_of_a_mesh_in_shard_map(mesh, backend):
    x, weight = torch.randn(4, 11, 6, dtype=torch.float64), torch.randn(6, 24, dtype=torch.float64)
    documents, cp = torch.randint(-1, 2, (4, 11)), mesh["cp"]

    def heads(x, weight):
        return (x @ weight).unflatten(-1, (6, 4)).transpose(1, 2).split([4, 1, 1], 1)

    def body(weight, x, documents):
        x, documents = shard_sequence(x, cp), shard_sequence(documents, cp, fill=-1)
        attend = fp8fn.remat(lambda *qkv: ring_attention(*qkv, cp, length=11, documents=documents))
        return psum(attend(*heads(x, weight)).sin().sum(), mesh)

    def whole(weight, x):
        return dense(*heads(x, weight), documents=documents).sin().sum()

    run = fp8fn.value_and_grad(shard_map(body, mesh, (P(), P("dp"), P("dp")), P()), (0, 1))
    run = torch.compile(run, fullgraph=True, backend=backend) if backend else run
    loss, (dweight, dx) = fp8fn.value_and_grad(whole, (0, 1))(weight, x)
    x, documents, dx = fp8fn.shard((x, documents, dx), P("dp"), mesh)
    assert_same(run(weight, x, documents), (loss, (dweight, dx)), 1e-12)


@pytest.mark.slow
@every_rank({"cp": 2})
def test_new_lengths_compile_no_new_graph(mesh):
    axis = axis_of("test", mesh)

    def loss(*qkv):
        length, shards = qkv[0].shape[2], (shard_sequence(x, axis, dim=2) for x in qkv)
        out = ring_attention(*shards, axis, length=length, scale=0.3)
        return unshard_sequence(out, axis, length, dim=2).sin().sum()

    run = torch.compile(grad(loss, (0, 1, 2)), fullgraph=True, dynamic=True, backend="aot_eager")
    for length in 17, 18, 35, 36:
        qkv = operands(length, batch=3)[:3]
        with torch.compiler.set_stance("default" if length == 17 else "fail_on_recompile"):
            actual = run(*qkv)
        expected = grad(lambda *qkv: dense(*qkv, 0.3).sin().sum(), (0, 1, 2))(*qkv)
        assert_same(actual, expected, 1e-12)


@every_rank({"cp": 1})
def test_bad_input_is_refused_with_its_cause(mesh):
    q, k, v, _ = operands(6, dtype=torch.float32)
    ids, state = torch.zeros(2, 6, dtype=torch.int64), fp8fn.init_scale_state()
    for change, message in [
        ({"length": 7}, "of 7 tokens.*but q has 6"),
        ({"length": 6.0}, "length must be an integer"),
        ({"q": q[:, :3]}, "3 heads of q.*2 of k"),
        ({"sinks": torch.ones(2)}, "each head of q"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"k": k[..., :4]}, r"only v in its head_dim.*\[2, 2, 6, 4\]"),
        ({"q": q[0]}, "must be .batch, heads"),
        ({"k": k.double()}, "one dtype"),
        ({"k": fp8fn.quantize(k)}, "not Quantized"),
        ({"k": k.to("meta")}, "k is on meta"),
        ({"documents": ids.bool()}, "signed integers, not torch.bool"),
        ({"documents": ids[:1]}, r"here \[2, 6\], not \[1, 6\]"),
        ({"window": 0}, "window must be"),
        ({"window": (2, 2)}, "window must be"),
        ({"scale": 0.0}, "positive and finite"),
        ({"scale": torch.ones(())}, "multiply q by it"),
        ({"causal": None}, "True or False"),
        ({"dropout_p": 0.1}, "dropout_p"),
        ({"state": {"key": state, "value": state}}, "pass fp8=True"),
        ({"state": state, "fp8": True}, "must be a dict"),
        ({"state": {"key": state, "value": None}, "fp8": True}, r"state\['value'\]"),
        ({"q": q.double(), "k": k.double(), "v": v.double(), "fp8": True}, "FP8 is made from"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ring_attention(**{"q": q, "k": k, "v": v, "axis": mesh, "length": 6} | change)
    first = grad(lambda k: ring_attention(q, k, v, mesh, length=6).sum())
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad(lambda k: first(k).sum())(k)
