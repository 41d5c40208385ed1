"""`attention` against its definition."""

import functools
import itertools
import random
from unittest import mock

import pytest
import torch
from torch.func import grad, vmap

import fp8fn
from fp8fn.kernels import targets
from fp8fn.kernels.attention import hop, tile
from tests.attention import TOLERANCE, assert_alone_like_dense, dense, operands, with_grads
from tests.support import assert_same

DOCUMENTS = torch.tensor([[0, 0, 0, 1, 1, -1, -1, 1, 0, 0, 2], [-1] * 3 + [5] * 8])
MASKS = [{}, {"window": 4}, {"documents": DOCUMENTS}, {"documents": DOCUMENTS, "window": 4}]


def test_matches_dense_attention_for_random_lengths_and_masks():
    rng = random.Random(0)
    for _ in range(60):
        length, batch, kv_heads = rng.randint(1, 40), *rng.choices([1, 2], k=2)
        packed = (torch.rand(batch, length) < rng.choice([0, 0.2])).cumsum(1) - rng.randint(0, 1)
        options = {
            "causal": rng.random() < 0.6,
            "window": rng.choice([None, rng.randint(1, length + 2)]),
            "documents": rng.choice([None, packed, torch.randint(-1, 3, (batch, length))]),
            "scale": rng.choice([None, 0.7]),
            "softcap": rng.choice([None, 1.5]),
        }
        heads, v_dim = kv_heads * rng.randint(1, 3), rng.choice([None, rng.randint(1, 9)])
        options["sinks"] = rng.choice([None, torch.randn(heads, dtype=torch.float64)])
        tensors = operands(length, batch, heads, kv_heads, rng.randint(1, 9), v_dim=v_dim)
        with mock.patch.object(hop, "_CPU_ROWS", rng.choice([3, 256])):
            assert_alone_like_dense(tensors, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "head_dim"),
    [(torch.float32, 8), (torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float16, 24)],
)
def test_long_sequences_on_the_device(device, dtype, head_dim):
    tensors = operands(700, 1, 2, 1, head_dim, dtype)
    documents = torch.bucketize(torch.arange(700), torch.tensor([9, 300, 301, 310]))[None] % 4 - 1

    def on_device(f):
        return lambda *qkv: f(*(x.to(device) for x in qkv)).cpu()

    for masks in {}, {"window": 200}, {"documents": documents}:
        given = {name: x.to(device) if name == "documents" else x for name, x in masks.items()}
        attend = on_device(lambda *qkv, given=given: fp8fn.attention(*qkv, **given))
        assert_alone_like_dense(tensors, lambda _, attend=attend: attend, **masks)


@pytest.mark.parametrize("masks", MASKS, ids=lambda masks: " ".join(masks))
def test_any_strides_remat_and_nothing_to_attend_to(masks):
    tensors = operands(11)
    for dims in (1, 2), (2, 3):
        strided = [x.transpose(*dims).contiguous().transpose(*dims) for x in tensors]
        assert_alone_like_dense(strided, **masks)
    assert_alone_like_dense(tensors, fp8fn.remat, **masks)
    for length, batch in (0, 2), (11, 0):
        ids = {"documents": DOCUMENTS[:batch, :length]} if "documents" in masks else {}
        assert_alone_like_dense(operands(length, batch), **masks | ids)


def test_vmap_gives_each_example_its_documents():
    q, k, v, _ = operands(11)

    def loss(q, k, v, documents):
        return fp8fn.attention(q[None], k[None], v[None], documents=documents[None]).sin().sum()

    expected = grad(lambda *qkv: dense(*qkv, documents=DOCUMENTS).sin().sum(), (0, 1, 2))(q, k, v)
    assert_same(vmap(grad(loss, (0, 1, 2)))(q, k, v, DOCUMENTS), expected, 1e-12)


@pytest.mark.slow
def test_sinks_get_their_gradient_under_vmap_and_compiled():
    q, k, v, _ = operands(11, v_dim=5)
    sinks = torch.tensor([[0.5, -1, 30, -torch.inf], [-800, 0, 1, 800]], dtype=torch.float64)

    def gradients(attend, sinks):
        def loss(q, k, v, sinks):
            return attend(q, k, v, documents=DOCUMENTS, softcap=2.0, sinks=sinks).sin().sum()

        return grad(loss, (0, 1, 2, 3))(q, k, v, sinks)

    expected = vmap(lambda sinks: gradients(dense, sinks))(sinks)
    mapped = vmap(lambda sinks: gradients(fp8fn.attention, sinks))
    assert_same(mapped(sinks), expected, 1e-12)
    assert_same(torch.compile(mapped, fullgraph=True, backend="aot_eager")(sinks), expected, 1e-12)


def test_a_cap_stores_the_scores_of_one_tile_whatever_the_length():
    with mock.patch.object(tile, "backward", wraps=tile.backward) as backward:
        attend = functools.partial(fp8fn.attention, softcap=3.0)
        with_grads(attend, *operands(1500, 1, 1, 1, 2, torch.float32))
    tiles = [(call.args[2].shape[2], call.args[3].shape[2]) for call in backward.call_args_list]
    assert [max(sizes) for sizes in zip(*tiles, strict=True)] == [256, 1024]


@pytest.mark.parametrize("masks", MASKS, ids=lambda masks: " ".join(masks))
def test_autocast_rounds_the_operands(masks):
    tensors = operands(11, dtype=torch.float32)
    expected = fp8fn.attention(*(x.bfloat16() for x in tensors[:3]), **masks)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(fp8fn.attention(*tensors[:3], **masks), expected)


@pytest.mark.parametrize("masks", MASKS, ids=lambda masks: " ".join(masks))
def test_keeps_its_operands_its_output_and_the_log_sum_exp(masks):
    qkv, saved = [x.requires_grad_() for x in operands(11, dtype=torch.bfloat16)[:3]], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = fp8fn.attention(*qkv, **masks)
    known = {x.data_ptr() for x in (*qkv, out, DOCUMENTS)}
    assert [x.shape for x in saved if x.numel() and x.data_ptr() not in known] == [(2, 4, 11, 1)]


@pytest.mark.parametrize("target", [targets.CPU, targets.nvidia(80), targets.amd("gfx942")])
def test_meta_tensors(target):
    tensors = [x.to("meta") for x in operands(11, dtype=torch.bfloat16)]
    for documents, window in itertools.product((None, DOCUMENTS.to("meta")), (None, 4)):
        masks = {"documents": documents, "window": window}
        with targets.assume(target):
            results = with_grads(lambda *x, masks=masks: fp8fn.attention(*x, **masks), *tensors)
        expected = [(x.shape, x.dtype) for x in (tensors[0], *tensors[:3])]
        assert [(x.shape, x.dtype) for x in results] == expected


@pytest.mark.slow
def test_new_lengths_and_packings_compile_no_new_graph():
    def loss(attend, q, k, v, documents):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return (attend(q, k, v, documents=documents) * attend(q, k, v, window=5)).sum()

    gradients = grad(loss, (1, 2, 3))
    run = torch.compile(gradients, fullgraph=True, dynamic=True)
    for length in 17, 18, 35:
        qkv = [x.transpose(1, 2).contiguous() for x in operands(length, batch=3)[:3]]
        documents = torch.randint(-1, 3, (3, length))
        with torch.compiler.set_stance("default" if length == 17 else "fail_on_recompile"):
            actual = run(fp8fn.attention, *qkv, documents)
        assert_same(actual, gradients(dense, *qkv, documents), TOLERANCE[torch.float64])


def test_bad_input_is_refused_with_its_cause():
    q, k, v, _ = operands(11)
    for change, message in [
        ({"q": q[:, :3]}, "3 heads of q.*2 of k"),
        ({"k": k[..., :4]}, r"\[batch, heads, sequence, head_dim\]"),
        ({"k": k.float()}, "one dtype"),
        ({"documents": DOCUMENTS.to("meta")}, "documents is on meta"),
        ({"documents": DOCUMENTS > 0}, "signed integers"),
        ({"documents": DOCUMENTS[:1]}, r"here \[2, 11\], not \[1, 11\].$"),
        ({"window": 0}, "window must be"),
        ({"window": True}, "window must be"),
        ({"scale": -1.0}, "positive and finite"),
        ({"softcap": 0}, "softcap must be positive and finite"),
        ({"softcap": torch.ones(())}, "softcap must be None or a number"),
        ({"sinks": torch.ones(2)}, r"each head of q, so \[4\], not \[2\]"),
        ({"sinks": [0.0] * 4}, "sinks must be a tensor of floats"),
        ({"sinks": torch.ones(4, device="meta")}, "sinks is on meta"),
        ({"causal": None}, "True or False"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^attention: .*{message}"):
            fp8fn.attention(**{"q": q, "k": k, "v": v} | change)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad(lambda k: grad(lambda k: fp8fn.attention(q, k, v, window=3).sum())(k).sum())(k)
