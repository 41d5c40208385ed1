"""Sequence-parallel layers that multiply while they send, against those that do not."""

import pytest
import torch

import fp8fn
from fp8fn.parallel import P, column_linear, parallelize, row_linear, shard, shard_map
from tests.losses import pulled_back
from tests.parallel.models import batch, language_model, loss_and_grads
from tests.ranks import Traffic, every_rank
from tests.support import ALL_RECIPES, assert_same, state_for

TOKENS, FEATURES = P(None, "tp"), P(None, None, "tp")
LETTERS = {
    "_c10d_functional::all_to_all_single": "S",
    "_c10d_functional::wait_tensor": "w",
    **dict.fromkeys(["fp8fn::matmul", "aten::mm", "aten::addmm"], "m"),
}


def layer(mesh, style, recipe, overlap, length=7, dtype=torch.float32):
    """A function of this rank's x, weight and state, and those. Tokens are uneven."""
    torch.manual_seed(0)
    x = torch.randn(2, length, 40) * torch.linspace(1, 9, length)[:, None]
    options = {"recipe": recipe, "sequence_parallel": True, "overlap": overlap}
    f, specs, result = row_linear, (FEATURES, P(None, "tp"), P()), TOKENS
    if style == "column":
        f, specs, result = column_linear, (TOKENS, P("tp"), P()), FEATURES
        options["size"] = length
    args = shard((x.to(dtype), torch.randn(34, 40), state_for(recipe)), specs, mesh)
    return shard_map(lambda x, w, s: f(x, w, mesh, state=s, **options), mesh, specs, result), args


@pytest.mark.parametrize("style", ["column", "row"])
@every_rank({"tp": 2}, {"tp": 3})
def test_results_are_those_without_overlap(mesh, style):
    tiles = fp8fn.Recipe(forward=((1, 4),) * 2, grad_input=((2, 2),) * 2, grad_weight=None)
    cases = [(recipe, 7, torch.float32) for recipe in (*ALL_RECIPES, "rowwise_exact", tiles)]
    for recipe, *sizes in [*cases, ("rowwise", 1, torch.bfloat16)]:  # one token leaves a rank none
        both = [layer(mesh, style, recipe, overlap, *sizes) for overlap in (True, False)]
        assert_same(*[pulled_back(f, *args) for f, args in both], 1e-6)


def order_of(f, *args):
    """Its sends, waits and matmuls as letters. The profiler sees into compiled code too."""
    with torch.profiler.profile() as profile:
        f(*args)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return "".join(LETTERS[e.name] for e in events if e.name in LETTERS and not is_inside(e))


def is_inside(event):
    parent = event.cpu_parent
    return parent is not None and (parent.name in LETTERS or is_inside(parent))


def step_of(mesh):
    """Both layers and all their gradients."""
    options = {"recipe": "mxfp8", "sequence_parallel": True, "overlap": True}
    specs = TOKENS, P("tp"), P(None, "tp")

    def body(x, up, down):
        hidden = column_linear(x, up, mesh, size=7, **options)
        return row_linear(hidden, down, mesh, **options).square().sum()[None]

    args = shard((torch.randn(2, 7, 32), torch.randn(24, 32), torch.randn(32, 24)), specs, mesh)
    mapped = shard_map(body, mesh, specs, P("tp"))
    return fp8fn.value_and_grad(lambda *args: mapped(*args).sum(), (0, 1, 2)), args


def rings(ranks):
    """The order of a gather with its matmuls, and of a scatter with its."""
    return "Smw" * (ranks - 1) + "m", "mS" * (ranks - 1) + "m" + "w" * (ranks - 1)


@every_rank({"tp": 2}, {"tp": 3})
def test_a_matmul_lies_between_each_send_and_its_wait(mesh):
    (step, args), (gather, scatter) = step_of(mesh), rings(mesh.size())
    assert order_of(step, *args) == gather + scatter + gather + "m" + "m" + scatter


@pytest.mark.slow
@every_rank({"tp": 2})
def test_a_compiled_step_has_that_order_and_those_results(mesh):
    """Inductor, which would reorder it, has a test on the dry GPU."""
    step, args = step_of(mesh)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same(compiled(*args), step(*args), 1e-6)
    assert order_of(compiled, *args) == order_of(step, *args)


@pytest.mark.parametrize(("recipe", "remat"), [("none", ()), ("delayed", "model.layers.*")])
@every_rank({"tp": 2}, {"dp": 2, "tp": 2})
@pytest.mark.slow
def test_a_model_sends_each_shared_input_once(mesh, recipe, remat):
    module, data = language_model(layers=1, heads=(6, 1), attention_bias=True), batch(size=2)
    results, sends = [], []
    for overlap in (True, False):
        model = parallelize(module, mesh, recipe, remat=remat, overlap=overlap)
        with Traffic() as traffic:
            results.append(loss_and_grads(model, *data))
        sends.append(len(traffic.of("all_to_all")))
    assert_same(*results, 1e-4)
    # On a CPU, scatters are sends anyway. Now the gathers are too: attention's, the MLP's and the
    # head's in forward, and those of the two row layers in backward.
    assert sends[0] - sends[1] == 3 + 2 + 2 * bool(remat)


@every_rank({"tp": 2})
def test_overlap_needs_sequence_parallelism(mesh):
    with pytest.raises(ValueError, match="needs sequence_parallel=True"):
        row_linear(torch.ones(2, 4), torch.ones(4, 4), mesh, overlap=True)
    with pytest.raises(ValueError, match="no 'split'"):
        parallelize(torch.nn.Linear(4, 4), mesh, plan={"": "column"}, overlap=True)
