"""Choosing an optimizer, and the parameters that decay, by name."""

import math
import pickle

import optree
import pytest
import torch

from fp8fn import checkpoint, optim
from fp8fn.parallel import P, shard, shard_map, unshard
from tests.ranks import every_rank
from tests.support import assert_same


def tree():
    block = {"up.weight": torch.randn(6, 4), "up.bias": torch.randn(6), "absent": None}
    return {"embed.weight": torch.randn(5, 4), "layers": [block], "head[0]": torch.randn(3, 4)}


def mixed(**options):
    rest = optim.adamw(0.1, weight_decay=1.0, decay="embed")
    return optim.partition(
        {
            "*": rest,
            "layers.*.weight": optim.muon(0.2, **options),
            ("head[0]", "*.bias"): optim.adamw(0.3),
        }
    )


def test_each_parameter_is_updated_as_by_its_own_torch_optimizer():
    params, optimizer = tree(), pickle.loads(pickle.dumps(mixed()))
    theirs, opt_state = optree.tree_map(torch.clone, params), optimizer.init(params)
    block = theirs["layers"][0]
    references = [
        torch.optim.AdamW([theirs["embed.weight"]], 0.1, weight_decay=1.0),
        torch.optim.AdamW([theirs["head[0]"], block["up.bias"]], 0.3),
    ]
    matrix, muon = params["layers"][0]["up.weight"], optim.muon(0.2)
    muon_state = muon.init(matrix)
    for _ in range(3):
        grads = tree()
        params, opt_state = optimizer.update(params, dict(reversed(grads.items())), opt_state)
        optree.tree_map(lambda param, grad: setattr(param, "grad", grad), theirs, grads)
        for reference in references:
            reference.step()
        matrix, muon_state = muon.update(matrix, block["up.weight"].grad, muon_state)
    block["up.weight"] = matrix
    assert_same(params, theirs, 1e-6)
    assert list(opt_state) == ["*", "layers.*.weight", "head[0]"]


@pytest.mark.parametrize(
    ("decay", "decayed"), [("*.weight", 2), (["layers", "head*"], 3), ((), 0), (None, 4)]
)
def test_globs_choose_what_decays(decay, decayed):
    optimizer, params = optim.adamw(0.5, weight_decay=1.0, decay=decay), tree()
    new, _ = optimizer.update(
        params, optree.tree_map(torch.zeros_like, params), optimizer.init(params)
    )
    ratios = sorted(
        float((a / b).mean()) for a, b in zip(*map(optree.tree_leaves, (new, params)), strict=True)
    )
    assert ratios == [0.5] * decayed + [1] * (4 - decayed)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_skip_and_donate_reach_every_optimizer(compiled):
    optimizer, params, grads = mixed(), tree(), tree()
    update = torch.compile(
        optimizer.update, backend="aot_eager", fullgraph=True, disable=not compiled
    )
    opt_state, memory = optimizer.init(params), [x.data_ptr() for x in optree.tree_leaves(params)]
    expected = optimizer.update(params, grads, opt_state)
    for skip, given in [(False, grads), (True, optree.tree_map(lambda g: g * math.nan, grads))]:
        params, opt_state = update(params, given, opt_state, skip=torch.tensor(skip), donate=True)
        assert_same((params, opt_state), expected, 1e-6)
    assert [x.data_ptr() for x in optree.tree_leaves(params)] == memory


def test_memory_that_two_optimizers_share_is_refused_before_either_writes():
    optimizer, params = mixed(), tree()
    params["head[0]"] = params["embed.weight"][:3]
    before = optree.tree_map(torch.clone, params)
    with pytest.raises(ValueError, match="would write to memory"):
        optimizer.update(params, tree(), optimizer.init(params), donate=True)
    assert_same(params, before)


def test_the_last_of_equal_globs_wins_unless_it_takes_the_rest():
    optimizer = optim.partition({glob: optim.adamw() for glob in ("a*", "*b", "*")})
    opt_state = optimizer.init({"ab": torch.ones(1)})
    assert [key for key, own in opt_state.items() if optree.tree_leaves(own["mean"])] == ["*b"]


def test_takes_an_optimizer_of_ones_own():
    sgd = optim.Optimizer(lambda _: (), lambda p, g, s: (optree.tree_map(torch.sub, p, g), s))
    optimizer, params = optim.partition({"*": sgd, "embed": optim.adamw(0.0)}), tree()
    new, _ = optimizer.update(params, params, optimizer.init(params))
    assert_same(
        new, optree.tree_map(torch.zeros_like, params) | {"embed.weight": params["embed.weight"]}
    )
    with pytest.raises(NotImplementedError, match="how its state is sharded"):
        optimizer.specs(P())


def test_misuse_is_named():
    adamw = optim.adamw()
    with pytest.raises(ValueError, match=r"no glob matches 'layers.0.up.bias', 'head\[0\]'"):
        optim.partition({"*.weight": adamw}).init(tree())
    with pytest.raises(
        ValueError, match=r"'embd.weight' matches no parameter.* are 'embed.weight'"
    ):
        optim.partition({"*": adamw, "embd.weight": adamw}).init(tree())
    with pytest.raises(ValueError, match="adamw: the glob 'norm' matches no parameter"):
        optim.adamw(decay="norm").init(tree())
    with pytest.raises(ValueError, match="globs of its own"):
        optim.partition({"*": adamw, ("a", "*"): adamw})
    with pytest.raises(TypeError, match="a dict from globs to optimizers"):
        optim.partition({"*": optim.adamw})
    with pytest.raises(TypeError, match="decay takes globs"):
        optim.adamw(decay=True)


@every_rank({"dp": 2})
def test_specs_serve_shard_map_and_checkpoints(mesh, tmp_path):
    whole, whole_grads, specs = tree(), tree(), P("dp")
    optimizer, alone = mixed(specs=specs, mesh=mesh), mixed()
    params, grads = shard((whole, whole_grads), specs, mesh)
    both = specs, optimizer.specs(specs)
    update = shard_map(optimizer.update, mesh, (specs, *both), both, check=True)
    now = update(params, grads, optimizer.init(params))
    expected = alone.update(whole, whole_grads, alone.init(whole))
    assert_same(unshard(now, both, mesh), expected, 1e-6)
    checkpoint.save(tmp_path / "saved", now, both, mesh)
    assert_same(checkpoint.load(tmp_path / "saved", expected), expected, 1e-6)
