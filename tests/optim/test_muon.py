"""Muon, against torch.optim.Muon."""

import math
import pickle
from unittest import mock

import optree
import pytest
import torch

from fp8fn import checkpoint, optim
from fp8fn.kernels import newton_schulz
from fp8fn.parallel import P, shard, unshard
from tests.optim.support import ROUNDING
from tests.ranks import every_rank
from tests.support import assert_same, error


def matrices():
    return {"wide": torch.randn(8, 20), "tall": torch.randn(33, 7), "row": torch.randn(1, 5)}


def moves(new, old):
    return optree.tree_map(torch.sub, new, old)


@pytest.mark.parametrize("has_bf16", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "weight_decay": 2.0, "adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.1)},
    ],
)
def test_matches_torch(options, has_bf16, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_CPU_HAS_BF16", has_bf16)
    params = start = matrices()
    theirs, optimizer = optree.tree_map(torch.clone, params), optim.muon(0.02, **options)
    reference = torch.optim.Muon(theirs.values(), 0.02, **options)
    opt_state = optimizer.init(params)
    for _ in range(4):
        grads = matrices()
        params, opt_state = optimizer.update(params, grads, opt_state, grad_factor=0.5)
        for name, param in theirs.items():
            param.grad = grads[name] * 0.5
        reference.step()
    assert_same(moves(params, start), moves(theirs, start), 1e-4 if has_bf16 else ROUNDING)
    momenta = {name: reference.state[param]["momentum_buffer"] for name, param in theirs.items()}
    assert_same(opt_state["momentum"], momenta, 1e-6)


def test_each_matrix_of_a_stack_is_updated_by_itself():
    optimizer = optim.muon(0.1, adjust_lr_fn="spectral_unclamped")
    stack, grads = (
        torch.randn(3, 6, 10),
        torch.randn(3, 6, 10) * torch.tensor([1e-3, 0, 50]).view(3, 1, 1),
    )
    apart, _ = optimizer.update(list(stack), list(grads), optimizer.init(list(stack)))
    together, _ = optimizer.update(stack, grads, optimizer.init(stack))
    assert error(together - stack, torch.stack(apart) - stack) < ROUNDING
    assert_same(together[1], stack[1] * 0.99, 1e-6)
    largest = torch.linalg.matrix_norm(stack[2] * 0.99 - together[2], 2)
    assert 0.7 < largest / (0.1 * math.sqrt(0.6)) < 1.25


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_skip_donate_schedule_and_decay(compiled):
    optimizer = pickle.loads(pickle.dumps(optim.muon(optim.warmup_linear(0.1, 0, 4), decay="w*")))
    update = torch.compile(
        optimizer.update, backend="aot_eager", fullgraph=True, disable=not compiled
    )
    params, grads = matrices(), matrices() | {"row": torch.zeros(1, 5)}
    opt_state, row = optimizer.init(params), params["row"].clone()
    expected, memory = optimizer.update(params, grads, opt_state), params["tall"].data_ptr()
    for skip, given in [(False, grads), (True, optree.tree_map(lambda g: g * math.nan, grads))]:
        params, opt_state = update(params, given, opt_state, skip=torch.tensor(skip), donate=True)
        assert_same((params, opt_state), expected, 1e-6)
    assert params["tall"].data_ptr() == memory
    assert_same(params["row"], row)


def test_misuse_is_named():
    optimizer, params = optim.muon(), matrices()
    with pytest.raises(ValueError, match=r"but got 'norm.weight'.* partition"):
        optimizer.init({"norm": {"weight": torch.ones(3)}})
    with pytest.raises(ValueError, match="both specs and mesh"):
        optim.muon(specs=P())
    with pytest.raises(ValueError, match="adjust_lr_fn is one of"):
        optim.muon(adjust_lr_fn="rms")
    with pytest.raises(TypeError, match=r"update\(params, grads, opt_state\)"):
        optimizer.update(params, params, optim.adamw().init(params))
    with pytest.raises(ValueError, match="would write to memory"):
        optimizer.update(params, params, optimizer.init(params), donate=True)
    with pytest.warns(UserWarning, match="muon: torch.bfloat16 parameters lose"):
        optimizer.init(params["row"].bfloat16())


def sharded_case(mesh):
    """Parameters, gradients and specs: uneven, empty, nested, replicated and stacked."""
    first, last = mesh.mesh_dim_names[0], mesh.mesh_dim_names[-1]
    other = None if first == last else last
    cases = {f"like {n}": ((9, 14), P(first, other)) for n in range(5)} | {
        "columns": ((11, 5), P(other, first)),
        "nested": ((7, 6), P(tuple(mesh.mesh_dim_names))),
        "one row": ((1, 6), P(last)),
        "replicated": ((4, 6), P()),
        "by expert": ((3, 8, 5), P(first, other)),
        "inside experts": ((3, 8, 5), P(None, None, last)),
    }
    params, grads = (
        {name: torch.randn(shape) for name, (shape, _) in cases.items()} for _ in range(2)
    )
    return params, grads, {name: spec for name, (_, spec) in cases.items()}


@every_rank({"dp": 2}, {"dp": 3}, {"dp": 2, "tp": 2})
def test_shards_get_the_update_of_whole_matrices_each_from_one_rank(mesh, tmp_path):
    whole, whole_grads, specs = sharded_case(mesh)
    alone, optimizer = optim.muon(0.1), optim.muon(0.1, specs=specs | {"frozen": P()}, mesh=mesh)
    params, grads = shard((whole, whole_grads), (specs, specs), mesh)
    params = dict(sorted(params.items(), reverse=mesh.get_rank() == 1))
    counted, orthogonalize = torch.zeros(()), newton_schulz.NewtonSchulz.orthogonalize
    with mock.patch.object(
        newton_schulz.NewtonSchulz,
        "orthogonalize",
        lambda self, x: (counted.add_(len(x)), orthogonalize(self, x))[1],
    ):
        now = optimizer.update(params, grads, optimizer.init(params))
    torch.distributed.all_reduce(counted)
    assert counted == 9 + 2 * 3
    expected, both = (
        alone.update(whole, whole_grads, alone.init(whole)),
        (specs, optimizer.specs(specs)),
    )
    assert_same(moves(unshard(now[0], specs, mesh), whole), moves(expected[0], whole), ROUNDING)
    checkpoint.save(tmp_path / "saved", now, both, mesh)
    assert_same(checkpoint.load(tmp_path / "saved", expected)[1], expected[1], 1e-6)
    with pytest.raises(ValueError, match="For shards, make the optimizer with their specs"):
        alone.update(params, grads, now[1])


@pytest.mark.slow
@every_rank({"dp": 2})
def test_shards_compile_as_one_graph_inside_a_partition(mesh):
    whole, whole_grads, specs = sharded_case(mesh)
    params, grads = shard((whole, whole_grads), (specs, specs), mesh)
    optimizer = optim.partition(
        {"*": optim.muon(0.1, specs=specs, mesh=mesh), "one*": optim.adamw()}
    )
    opt_state = optimizer.init(params)
    expected = optimizer.update(params, grads, opt_state)
    update = torch.compile(optimizer.update, backend="aot_eager", fullgraph=True)
    assert_same(update(params, grads, opt_state, donate=True), expected, 1e-6)
