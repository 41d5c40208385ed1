"""Varied model types on every axis. benchmarks/families.py runs all that transformers has."""

import pytest
import torch

from benchmarks import families, families_table
from benchmarks.tiny_models import build
from tests.ranks import every_rank

QUICK = ["phi3", "gpt2"]
OTHERS = [
    *("gpt_neox", "falcon", "opt", "olmo2", "granite", "gemma2", "gemma3"),
    *("gpt_oss", "deepseek_v3", "llama4_text"),
]


@pytest.mark.parametrize("name", QUICK + [pytest.param(x, marks=pytest.mark.slow) for x in OTHERS])
@every_rank({"dp": 2}, {"tp": 2}, {"cp": 2}, {"pp": 2})
def test_loss_and_raw_gradients_are_those_of_the_plain_module(mesh, name):
    outcome, note = families.compare(build(name, num_hidden_layers=2), mesh)
    assert outcome == "runs", note


def test_a_wrong_gradient_or_loss_is_found():
    grads = {"small": torch.full((4,), 0.01), "large": torch.ones(4)}
    theirs = torch.tensor(2.0), grads
    assert families.difference(theirs, theirs)[0] == 0
    for ours, where in [
        ((theirs[0], grads | {"small": grads["small"] * 1.01}), "small"),
        ((theirs[0], grads | {"large": grads["large"] * torch.nan}), "large"),
        ((theirs[0] * 1.001, grads), "the loss"),
    ]:
        error, found = families.difference(ours, theirs)
        assert (error > families.TOLERANCE, found) == (True, where)


def test_the_table_counts_each_outcome():
    rows = [
        {"type": "a", "ordinary": True, "tp": ["runs", "tp does not shard the tokens"]},
        {"type": "b", "ordinary": True, "tp": ["wrong", "x: off"]},
        {"type": "c", "ordinary": False, "tp": ["refused", "parallelize: no, because why. So."]},
        {"type": "d"},
    ]
    text = families_table.tables(rows, ["tp"])
    for line in "| `tp` | 1 | 1 | 1 | 0 | 1 (50%) |", "| a | yes T |", "| c† | no (2) |", "2. Why.":
        assert line in text.splitlines()
