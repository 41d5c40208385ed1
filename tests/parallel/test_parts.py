"""Specs that shard a dim part by part."""

import pytest
import torch

import fp8fn
from fp8fn import checkpoint, optim
from fp8fn.parallel import P, shard, to_dtensor, unshard
from tests.ranks import every_rank

SIZES = (24, 12, 12)


def by_hand(x, dim, axis):
    chunks = [part.chunk(axis.size(), dim)[axis.get_local_rank()] for part in x.split(SIZES, dim)]
    return torch.cat(chunks, dim)


@every_rank({"tp": 2}, {"tp": 3})
@pytest.mark.parametrize("dim", [0, 1])
def test_a_shard_holds_a_chunk_of_each_part_and_gradients_keep_their_order(mesh, dim):
    spec = P(*[None] * dim, "tp", parts={dim: SIZES})
    whole, grad = torch.randn(2, 48, 48)
    own = shard(whole, spec, mesh)
    assert torch.equal(own, by_hand(whole, dim, mesh))
    assert torch.equal(unshard(own, spec, mesh), whole)

    def through_fp8(x):
        q = shard(fp8fn.quantize(x, block=(2, 2)), spec, mesh)
        assert not any(q.carrier.stride())
        return fp8fn.dequantize(unshard(q, spec, mesh))

    result, pull_back = torch.func.vjp(through_fp8, whole)
    assert torch.equal(result, fp8fn.dequantize(fp8fn.quantize(whole, block=(2, 2))))
    assert torch.equal(pull_back(grad)[0], grad)
    own_grad = torch.func.grad(lambda x: (unshard(x, spec, mesh) * grad).sum())(own)
    assert torch.equal(own_grad, by_hand(grad, dim, mesh))


@every_rank({"dp": 1, "tp": 2}, {"dp": 2, "tp": 2})
def test_checkpoints_hold_the_original_order(mesh, tmp_path):
    whole = {"w": torch.randn(48, 6), "t": torch.randn(6, 48), "b": torch.randn(48)}
    whole["q"] = fp8fn.quantize(whole["w"], block=(1, -1))
    rows, columns = P("tp", "dp", parts={0: SIZES}), P("dp", "tp", parts={1: SIZES})
    specs = {"w": rows, "t": columns, "b": P("tp", parts={0: SIZES}), "q": rows}
    own = shard(whole, specs, mesh)
    checkpoint.save(tmp_path / "parts", own, specs, mesh)
    checkpoint.save(tmp_path / "plain", shard(whole, P("tp"), mesh), P("tp"), mesh)

    def values(tree):
        return tree | {"q": fp8fn.dequantize(tree["q"])}

    found = checkpoint.load(tmp_path / "parts", whole)
    torch.testing.assert_close(values(found), values(whole), rtol=0, atol=0)
    for name in "parts", "plain":
        found = checkpoint.load(tmp_path / name, own, specs, mesh)
        torch.testing.assert_close(values(found), values(own), rtol=0, atol=0)


@every_rank({"tp": 2})
def test_muon_steps_parts_as_it_steps_the_whole(mesh):
    params, grads = {"w": torch.zeros(48, 8)}, {"w": torch.randn(48, 8)}
    specs, alone = {"w": P("tp", parts={0: SIZES})}, optim.muon(1.0)
    optimizer = optim.muon(1.0, specs=specs, mesh=mesh)
    own, own_grads = shard((params, grads), (specs, specs), mesh)
    found, _ = optimizer.update(own, own_grads, optimizer.init(own))
    expected, _ = alone.update(params, grads, alone.init(params))
    torch.testing.assert_close(unshard(found, specs, mesh), expected, rtol=0, atol=0.03)  # bf16


@every_rank({"tp": 2})
def test_what_parts_cannot_describe_is_refused(mesh):
    spec = P("tp", parts={0: SIZES})
    assert spec == P("tp", None, parts={0: (2, 1, 1)}) != P("tp") == P("tp", parts={0: (7,)})
    with pytest.raises(ValueError, match="12 entries do not make such parts"):
        shard(torch.zeros(12), spec, mesh)
    with pytest.raises(ValueError, match="shards of 6 would split the blocks of 4"):
        shard(fp8fn.quantize(torch.ones(48, 4), block=(4, 4)), spec, mesh)
    with pytest.raises(ValueError, match="part by part"):
        to_dtensor(torch.zeros(24), spec, mesh)
    with pytest.raises(ValueError, match="exactly one axis"):
        P(None, "tp", parts={0: SIZES})
    with pytest.raises(ValueError, match="positive integers"):
        P("tp", parts={0: (1, 0)})
