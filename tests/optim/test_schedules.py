"""The schedules, against those of transformers."""

import pytest
import torch

from fp8fn import optim

CASES = {
    "cosine": (optim.warmup_cosine, (), {}),
    "linear": (optim.warmup_linear, (), {}),
    "warmup_stable_decay": (
        optim.warmup_stable_decay,
        (6,),
        {"num_decay_steps": 6, "decay_type": "linear"},
    ),
}


@pytest.mark.parametrize("warmup", [0, 5])
@pytest.mark.parametrize("name", CASES)
def test_rates_are_those_of_transformers(name, warmup):
    import transformers

    make, more, options = CASES[name]
    sgd = torch.optim.SGD([torch.ones(1)], 1.0)
    (theirs,) = transformers.get_scheduler(name, sgd, warmup, 20, options).lr_lambdas
    ours = [float(make(3e-4, warmup, 20, *more)(torch.tensor(step))) for step in range(21)]
    assert ours == pytest.approx([3e-4 * theirs(step) for step in range(21)], rel=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_one_graph_serves_every_step_and_the_rate_stays_at_the_end(name):
    make, more, _ = CASES[name]
    schedule = make(2.0, 4, 20, *more, end=0.5)
    compiled = torch.compile(schedule, backend="eager", fullgraph=True)
    with torch.compiler.config.patch(recompile_limit=1):
        rates = [float(compiled(torch.tensor(step))) for step in (0, 1, 4, 20, 10**9)]
    assert rates == [0, 0.5, 2, 0.5, 0.5] == [float(schedule(n)) for n in (0, 1, 4, 20, 10**9)]


def test_misuse_is_named():
    with pytest.raises(ValueError, match="warmup is a number of steps, not a share"):
        optim.warmup_cosine(1e-3, 0.1, 100)
    with pytest.raises(ValueError, match="8 steps of warm-up and 3 of decay do not fit in 10"):
        optim.warmup_stable_decay(1e-3, 8, 10, 3)
    with pytest.raises(ValueError, match="peak must be finite"):
        optim.warmup_linear(-1, 1, 2)
