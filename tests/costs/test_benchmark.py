"""The benchmark on a CPU. Its times are made up here, so that its verdicts are known."""

import contextlib
import functools
import importlib.util
import math
import sys
from types import SimpleNamespace

import pytest
import torch

from fp8fn import costs
from fp8fn.costs import _benchmark, _rivals, _steps, _timing, _workloads
from tests.cli.commands import assert_refused
from tests.cli.commands import fp8fn as command

CPU = torch.device("cpu")
RIVAL = _rivals.rivals(CPU)[0]  # torchao, or plain torch without it


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(_timing, "WARM_UP", 0)
    monkeypatch.setattr(_timing, "ROUNDS", 1)
    monkeypatch.setattr(_workloads, "SMALL", _workloads.Sizes(32, 32, 64, 2, 1))


def rows(lines):
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {(row[0], row[1]): row[2:] for row in cells if row}


@pytest.mark.slow
def test_command_times_every_contender():
    result = command("benchmark")
    assert result.exit_code == 0, result.output
    assert f"torch {importlib.metadata.version('torch')}" in result.output
    found = rows(result.output.splitlines())
    linears = "linear 32x32x32", "linear 32x64x32"
    for label in ("step", "32x32", "32x64", "block", "experts", *linears):
        for recipe in ("delayed", "tensorwise", "rowwise", "blockwise"):
            milliseconds, _, verdict = found[label, f"fp8fn {recipe}"]
            assert math.isfinite(float(milliseconds))
            assert verdict.endswith("not judged")
    assert found["block", f"{RIVAL.name} tensorwise"][2] == ""


@pytest.mark.slow
def test_plain_torch_stands_in_for_torchao_and_compiles_as_one_graph(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: n != "torchao" and find(n, *a))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    session = _benchmark._Session(CPU, ["delayed", "tensorwise"], True, math.inf)
    found = rows(session.layers("x", _workloads.linear_problem(32, 16, 48, CPU), {}))
    names = ["fp32", "fp8fn delayed", "fp8fn tensorwise", "plain torch tensorwise"]
    assert {name: row[2] for (_, name), row in found.items()} == dict.fromkeys(names, "")


def test_targets_are_judged_on_an_h100(monkeypatch):
    monkeypatch.setattr(_benchmark._Session, "hardware", "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(_benchmark, "_compiled", lambda layer, _: layer)
    monkeypatch.setattr(torch, "compile", lambda f, **_: f)
    monkeypatch.setattr(_benchmark, "measure", lambda runs, _: [1.6] + [1.0] * (len(runs) - 1))
    found = rows(costs.benchmark(["delayed", "blockwise"], compile=True))
    assert found["linear 32x32x64", "fp8fn delayed"] == ["1000.000", "1.60", "1.70: not met"]
    assert found["linear 32x32x64", "fp8fn blockwise"][2] == "1.55: met"
    assert found["block", "fp8fn delayed"][2] == "1.45: met"
    assert found["experts", "fp8fn delayed"][2] == "1.40: met"
    assert found["step", "fp8fn delayed"][2] == "1.35: met"
    # One read of 4 bytes and two writes of 1, against a copy's 8.
    assert found["32x32", "fp8fn delayed"][1:] == [f"{6 / 8 * 1.6:.2f}", "0.85: met"]


def test_wrong_numbers_get_no_time(monkeypatch):
    def wrong(problem, _):
        return problem.layer(_workloads.linear_problem(32, 32, 32, CPU).module)

    problem = _workloads.linear_problem(32, 32, 32, CPU)
    session = _benchmark._Session(CPU, ["rowwise"], False, math.inf)
    monkeypatch.setattr(_rivals, RIVAL.build.__name__, wrong)
    *_, last = session.layers("x", problem, {})
    assert f"{RIVAL.name} rowwise | | | failed: ArithmeticError" in last
    monkeypatch.setattr(_workloads, "in_fp8", wrong)
    with pytest.raises(ArithmeticError, match="fp8fn rowwise differs from the baseline"):
        list(session.layers("x", problem, {}))


def test_what_time_leaves_out_is_named():
    assert rows(costs.benchmark("mxfp8", minutes=1e-9))["block", "all"][2] == "not run: out of time"


def test_a_deadline_cuts_the_least_important(monkeypatch):
    lines = costs.benchmark(["rowwise", "delayed"])
    first = next(line for line in lines if "fp8fn rowwise" in line)
    monkeypatch.setattr(_benchmark._Session, "is_late", True)
    found = rows([first, *lines])
    assert float(found["step", "fp8fn rowwise"][0]) > 0
    for late in (("step", "fp8fn delayed"), ("block", "all"), ("32x32", "all")):
        assert found[late][2] == "not run: out of time"


def test_both_steps_do_the_same_work():
    task = _steps.task(_workloads.SMALL, CPU)
    theirs, ours = _steps.in_torch(task, False), _steps.in_fp8(task, "none", False)
    for _ in range(2):
        torch.testing.assert_close(ours(), theirs())


def test_delayed_contender_has_a_warm_state():
    layer = _workloads.in_fp8(_workloads.linear_problem(32, 16, 48, CPU), "delayed")
    assert [bool(bins.any()) for bins in layer.leaves[1:]] == [True] * 3


def test_command_refuses_mistakes():
    assert_refused(command("benchmark", "--recipe", "none"), "is the baseline")
    assert_refused(command("benchmark", "--minutes", 0), "must be positive")
    assert_refused(command("benchmark", "--part", "loss"), "not one of the parts step, block")


def test_transformer_engine_is_called_under_its_recipe(monkeypatch):
    """Against a stand-in with its documented signatures, since the real one needs a GPU."""
    active = []

    @contextlib.contextmanager
    def autocast(enabled, recipe):
        active.append(recipe)
        yield

    class Block(torch.nn.Linear):
        def __init__(self, hidden_size, ffn_hidden_size, num_attention_heads, **options):
            super().__init__(hidden_size, hidden_size, bias=options["bias"])

        def forward(self, x, *, rotary_pos_emb):
            assert rotary_pos_emb.shape == (32, 16)
            return super().forward(x)

    def rotary(dim):
        return lambda max_seq_len: torch.zeros(max_seq_len, dim)

    engine = SimpleNamespace(
        autocast=autocast,
        Linear=lambda k, n, bias, params_dtype, device: torch.nn.Linear(k, n, bias),
        TransformerLayer=Block,
        attention=SimpleNamespace(RotaryPositionEmbedding=rotary),
    )
    recipes = SimpleNamespace(Float8BlockScaling=lambda: "blocks")
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", engine)
    monkeypatch.setitem(sys.modules, "transformer_engine.common.recipe", recipes)
    linear = _workloads.linear_problem(32, 16, 48, CPU)
    for problem in (linear, _workloads.block_problem(_workloads.SMALL, CPU)):
        y, grad_x, _ = _rivals._engine(problem, "blockwise")()
        assert (y.shape, grad_x.shape) == (problem.grad.shape, problem.x.shape)
    assert active == ["blocks", "blocks"]
