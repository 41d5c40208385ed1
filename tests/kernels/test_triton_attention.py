"""The Triton kernels of attention, in fp16: the interpreter has no right `dot` for bf16."""

import contextlib
import itertools
import math
from unittest import mock

import pytest
import torch

from fp8fn._layers.attention import attend
from fp8fn.kernels import targets
from fp8fn.kernels.attention import hop, tile, varlen
from fp8fn.parallel._ring.message import decode_message
from tests.attention import (
    TOLERANCE,
    assert_alone_like_dense,
    dense,
    operands,
    positions,
    with_grads,
)
from tests.support import assert_same

pytestmark = [
    pytest.mark.usefixtures("interpreter"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/layers runs them on the GPU"),
]

LENGTH = 45
DOCUMENTS = torch.tensor(
    [[-1] * 3 + [0] * 18 + [1, 2, 3] + [4] * 21, [7] * 5 + [-1] * 27 + [2**32 + 7] * 6 + [7] * 7]
)


@contextlib.contextmanager
def triton_route():
    with (
        mock.patch.object(tile, "target_for", return_value=targets.nvidia(90)),
        mock.patch.object(varlen, "tiling", return_value=varlen.Tiling(16, 16, 16, 4, 1)),
        mock.patch.object(hop, "_tiles", side_effect=AssertionError),
    ):
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    ("causal", "window"), [(True, None), (False, None), (True, 7), (False, 35)]
)
def test_documents_in_any_order(causal, window):
    tensors = operands(LENGTH, head_dim=12, dtype=torch.float16)
    tensors[0] = tensors[0].transpose(1, 2).contiguous().transpose(1, 2)
    tensors[2] = tensors[2].mT.contiguous().mT
    with triton_route():
        assert_alone_like_dense(tensors, causal=causal, window=window, documents=DOCUMENTS)


@pytest.mark.slow
@pytest.mark.parametrize(("head_dim", "v_dim", "softcap"), [(20, 8, 1.5), (8, 20, 1e6)])
def test_a_cap_sinks_and_values_of_another_size(head_dim, v_dim, softcap):
    tensors = operands(LENGTH, 1, 2, 1, head_dim, torch.float16, v_dim)
    with triton_route():
        assert_alone_like_dense(
            tensors, documents=DOCUMENTS[:1], softcap=softcap, sinks=torch.tensor([-1.0, 2.0])
        )


@pytest.mark.slow
def test_queries_with_ids_of_their_own():
    tensors, key_ids = operands(LENGTH, 2, 2, 1, dtype=torch.float16), -(DOCUMENTS < 0).int()

    def f(q, k, v):
        return attend("test", q, k, v, torch.zeros_like(key_ids), key_ids, True, 20, 0.2)

    expected = with_grads(f, *(x.double() for x in tensors))
    with triton_route():
        actual = with_grads(f, *tensors)
    assert_same([x.double() for x in actual], list(expected), TOLERANCE[torch.float16])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("causal", "window", "documents", "cap"),
    [(True, None, DOCUMENTS[1:], None), (False, 20, DOCUMENTS[:1], 2.0), (True, 13, None, None)],
)
def test_hops_add_up_to_the_whole_and_read_no_padding(causal, window, documents, cap):
    ranks, tensors = 2, operands(LENGTH, 1, 2, 1, dtype=torch.float16, v_dim=20 if cap else 8)
    before = LENGTH if window is None else window - 1
    band, at = [before, 0 if causal else before], [positions(LENGTH, ranks, r) for r in (0, 1)]

    def shares(x, fill, dim=2):
        x = torch.cat([x, torch.full_like(x.narrow(dim, 0, 3), fill)], dim)
        return torch.stack([x.index_select(dim, index) for index in at])

    q, k, v, grad = (shares(x, math.nan) for x in tensors)
    ids = None if documents is None else shares(documents, 7, 1)
    outs, lses, dqs, dkvs = [None] * 2, [None] * 2, [None] * 2, [0, 0]
    own = [None] * 2 if ids is None else ids
    hops = [
        (r, s, (q[r], k[s], v[s], own[r], ids, [LENGTH, ranks, r, s], band, None, cap))
        for r, s in itertools.product(range(ranks), repeat=2)
    ]
    with triton_route():
        for r, _, args in hops:
            outs[r], lses[r] = hop.attend(*args, outs[r], lses[r], [])
        for r, s, args in hops:
            dqs[r], dkv = hop.attend_backward(*args, outs[r].half(), lses[r], grad[r], dqs[r], [])
            dkvs[s] += dkv
    masks = {"causal": causal, "window": window, "documents": documents, "softcap": cap}
    expected = with_grads(lambda *qkv: dense(*qkv, **masks), *(x.double() for x in tensors))
    dks, dvs = zip(*(hop.apart(x, k.shape[1:], v.shape[1:]) for x in dkvs), strict=True)
    actual = [torch.stack(parts) for parts in (outs, dqs, dks, dvs)]
    assert_same(
        [x.double() for x in actual], [shares(x, 0) for x in expected], TOLERANCE[torch.float16]
    )


def test_a_tile_visits_only_the_span_of_its_documents():
    q, k, v, grad = operands(64, 1, 1, 1, dtype=torch.float16)
    documents = torch.arange(64)[None] // 32
    for x in q, k, v, grad:  # whoever visits these multiplies them, if only by zero
        x[:, :, :32] = math.nan
    with triton_route():
        results = with_grads(
            lambda *qkv: attend("test", *qkv, documents, documents, False, None, None),
            *(q, k, v, grad),
        )
    assert all(x[:, :, 32:].isfinite().all() and x[:, :, :32].isnan().all() for x in results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("dims", "scales"), [((256, 256), 256), ((256, 256), 2), ((24, 24), 256), ((24, 7), 256)]
)
def test_a_message_decodes_as_the_reference_does_for_every_byte(dtype, dims, scales):
    exponents = torch.arange(256) if scales > 2 else [120, 130]
    data = torch.arange(128 * sum(dims)) % 256
    message = torch.cat([data, torch.as_tensor(exponents)]).to(torch.uint8)
    expected = decode_message(message, 128, *dims, dtype)
    with targets.assume(targets.nvidia(80)):
        actual = decode_message(message, 128, *dims, dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
