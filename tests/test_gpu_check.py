"""scripts/gpu-check: its verdicts, and how it treats stages that fail or hang."""

import argparse
import json
import runpy
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

PATH = Path(__file__).parents[1] / "scripts/gpu-check"
script = SimpleNamespace(**runpy.run_path(str(PATH)))
FALLING = [10.0, 8.0, 6.0, 5.0]


@pytest.mark.parametrize(
    ("losses", "reference", "verdict"),
    [
        ([10.0, 9.0, 7.0, 5.1], FALLING, "ok: loss 10.000 to 5.100, +2.00%"),
        ([10.0, 8.0, 6.0, 5.2], FALLING, "FAILED: loss"),
        ([10.0, 8.0, 6.0, 4.0], FALLING, "FAILED: loss"),
        ([10.0, None, 6.0, 5.0], FALLING, "FAILED: 1 of 4 steps were not finite"),
        (FALLING, FALLING[:2], "not judged"),
        ([0.0] * 4, [0.0] * 4, "not judged"),
    ],
)
def test_loss_is_judged_against_none(losses, reference, verdict):
    assert script.judge(losses, reference).startswith(verdict)


@pytest.mark.slow
def test_stages_that_fail_or_hang_do_not_stop_the_rest(tmp_path):
    hang = "import time; print('begun'); time.sleep(60)"
    codes = [hang, "raise SystemExit(3)", "pass", hang, "pass"]
    jobs = [script.Job(str(i), ["-c", code], tmp_path / str(i)) for i, code in enumerate(codes)]
    began = time.monotonic()
    assert len(list(filter(None, script.run(jobs, 2, began + 3)))) == 5
    assert time.monotonic() - began < 30
    assert [job.status.split(":")[0] for job in jobs] == [
        *("stopped", "FAILED with status 3", "ok", "stopped", "not run")
    ]
    assert jobs[0].output == "begun\n"


def test_runs_are_judged_even_if_they_end_before_their_reference(tmp_path, monkeypatch):
    def run(jobs, *_):
        for job in reversed(jobs):
            last = 6.0 if job.name == "train rowwise packed compiled" else 5.0
            rows = [{"loss": loss, "skipped": False} for loss in (*FALLING[:3], last)]
            (tmp_path / job.name).mkdir()
            lines = "".join(f"{json.dumps(row)}\n" for row in rows)
            (tmp_path / job.name / "metrics.jsonl").write_text(lines)
            job.status = "ok"
            yield job

    monkeypatch.setitem(script.check.__globals__, "run", run)
    options = argparse.Namespace(recipe=["rowwise", "delayed"], small=False, jobs=None)
    report = script.Report(tmp_path / "out")
    script.check(options, tmp_path, {"gib": 80, "computes": True}, report, 0)
    lines = (tmp_path / "out/report.md").read_text().splitlines()
    assert len(lines) == 2 + 3 + 8
    assert [line for line in lines if ": ok" not in line] == [
        "- train rowwise packed compiled (0 s): FAILED: loss 10.000 to 6.000, +20.00% against none"
    ]


@pytest.mark.slow
def test_missing_packages_are_named(tmp_path):
    command = [sys.executable, "-I", "-S", PATH, "--out", tmp_path]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 2
    assert "optree, einops" in (tmp_path / "report.md").read_text()
