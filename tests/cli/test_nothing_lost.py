"""Runs that diverge, folders that were changed by hand, and ranks that fail."""

import json
import math
import os
import re
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from fp8fn.cli import runs, step
from fp8fn.cli.health import Health
from fp8fn.cli.metrics import Log
from tests.cli.commands import assert_refused, curve, fp8fn, metrics, tiny_run, train, train_on
from tests.ranks import on_ranks
from tests.support import tiny_llama

RUN = Path("run")


@pytest.fixture
def flags(tmp_path):
    return [*tiny_run(tmp_path, tiny_llama(num_hidden_layers=1)), "--recipe", "none", "--lr", 0.01]


@pytest.mark.slow
def test_run_that_diverges_stops_soon_and_goes_on_from_its_last_good_checkpoint(flags):
    train_on(1, *flags, "--steps", 4, "--save-every", 1, "--keep", 2, "--out", RUN)
    good = curve(RUN)
    result = train("--out", RUN, "--resume", "--steps", 40, "--lr", 1e30)
    assert_refused(result, "training diverged.*To go on after step 4")
    assert len(metrics(RUN)) <= 11
    assert runs.saved_steps(RUN) == [4, 3]
    train_on(1, "--out", RUN, "--resume", "--steps", 6, "--lr", 0.01)
    assert runs.saved_steps(RUN) == [6, 5]
    assert curve(RUN)[: len(good)] == good
    assert not any(row["skipped"] for row in metrics(RUN))


@pytest.mark.slow
@pytest.mark.parametrize("lr", [100, 1e12])
def test_checkpoint_that_does_not_train_on_displaces_none(flags, lr):
    train_on(1, *flags, "--save-every", 1, "--keep", 1, "--out", RUN)
    result = train("--out", RUN, "--resume", "--steps", 6, "--lr", lr)
    assert "Older checkpoints are kept" in result.output
    assert 3 in runs.saved_steps(RUN)


@pytest.mark.slow
def test_run_whose_loss_stays_high_says_so(flags):
    assert "diverged" not in train_on(1, *flags, "--steps", 6, "--out", RUN)
    output = train_on(1, "--out", RUN, "--resume", "--steps", 13, "--lr", 10)
    assert "may have diverged: no step after 7 was sound" in output


def test_noise_is_sound_but_a_creeping_loss_and_a_dead_model_are_not():
    health = Health()
    for loss in [2.0, 1.5, 2.6, 1.8] * 5:
        assert health.is_sound(loss, 1.0)
        health.add(loss, 1.0)
    assert not health.is_sound(2.0, 0.0)
    assert not health.is_sound(math.nan, 1.0)
    assert (health.jump(3.0), health.jump(20.0)) == (None, 20.0)
    for n in range(200):
        health.add(2 + n / 50, 1.0)
    assert not health.is_sound(6.0, 1.0)


@pytest.mark.slow
def test_gradient_norm_that_jumps_is_reported(flags):
    output = train_on(1, *flags, "--steps", 5, "--out", RUN)
    assert "jumped" not in output
    rows = [row | {"grad_norm": row["grad_norm"] / 100} for row in metrics(RUN)]
    (RUN / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    output = train_on(1, "--out", RUN, "--resume", "--steps", 6)
    assert f"Step 6: the gradient norm jumped to {metrics(RUN)[-1]['grad_norm']:.4g}" in output


ONE, TWO, THREE = (b'{"step": %d, "loss": 1.0, "grad_norm": 2.0}' % n for n in (1, 2, 3))


@pytest.mark.parametrize(
    ("kept", "rest"),
    [
        (ONE + b"\n" + TWO, b""),
        (b"\xef\xbb\xbf" + ONE + b"\r\n\r\n" + TWO + b"\r\n", THREE + b"\r\n"),
        (ONE + b"\n# a note \xe9\n[]\n" + TWO + b"\n", THREE + b'\n{"step": 4, "lo'),
    ],
)
def test_edited_metrics_lose_no_line(kept, rest, tmp_path):
    (path := tmp_path / "metrics.jsonl").write_bytes(kept + rest)
    with path.open("a+b", buffering=0) as file, Log(tmp_path, file) as log:
        assert log.rewind(2) == [(1.0, 2.0)] * 2
        log.write(3, {"loss": 0.5})
    assert path.read_bytes().splitlines() == [*kept.splitlines(), b'{"step": 3, "loss": 0.5}']
    moved = b"".join(p.read_bytes() for p in tmp_path.glob("metrics-superseded.jsonl"))
    assert moved.splitlines() == rest.splitlines()


@pytest.mark.slow
def test_run_without_its_checkpoints_loses_nothing(flags, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}

    train_on(1, *flags, "--out", RUN)
    (RUN / "checkpoints").rename("moved")
    before = contents()
    for _ in range(2):
        assert_refused(train(*flags, "--out", RUN, "--resume"), "checkpoints are no longer in")
        assert contents() == before
        (RUN / "checkpoints").mkdir(exist_ok=True)

    (RUN / "checkpoints/step-00000003").mkdir()  # as if its one save had been cut short
    config = tmp_path / "model/config.json"
    config.write_text(config.read_text().replace("silu", "relu"))
    assert "starts afresh" in train_on(1, "--out", RUN, "--resume")
    for name in ("metrics.jsonl", "model/config.json"):
        assert before[RUN / name] != contents()[RUN / name]
        assert before[RUN / name] in contents().values()


@pytest.mark.slow
def test_what_keeps_a_run_from_resuming_is_named(flags):
    train_on(1, *flags, "--out", RUN)
    resume = ["--out", RUN, "--resume"]
    assert_refused(train(*resume, "--eval-data", "data.jsonl"), "--eval-data cannot be added")
    assert_refused(train(*resume, "--no-pack"), "--pack was True")
    shutil.rmtree(RUN / "model")
    assert_refused(train(*resume), "model is missing")


def test_folder_of_a_later_release_is_refused_by_every_command():
    shutil.copytree(Path(__file__).with_name("run-version-1"), RUN)
    (RUN / "run.json").write_text('{"version": 3}')
    for args in (["train", "--resume", "--out"], ["inspect", "--model"], ["export", "--"]):
        extra = ["out"] if "export" in args else []
        assert_refused(fp8fn(*args, RUN, *extra), "has version 3.*Upgrade")


@pytest.mark.slow
def test_out_of_memory_gets_one_line(flags, monkeypatch):
    monkeypatch.setattr(step.Step, "__call__", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert_refused(train(*flags), "out of memory.*--batch-size")


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(
    ("second", "message"),
    [
        (["--lr", 0.5], "--lr is 0.01 on rank 0 and 0.5 on rank 1"),
        (["--tp", 2], "--dp is 2 on rank 0 and 1 on rank 1"),
        (["--data", "data.jsonl"], "the tokens of --data is"),
        (["--out", "elsewhere"], "rank 1 does not see .* all nodes share"),
    ],
)
def test_ranks_that_differ_are_refused_before_the_first_step(flags, second, message, tmp_path):
    def run():
        os.chdir(tmp_path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fp8fn.cli.train._SHARING_SECONDS", 0.1)
            assert_refused(train(*flags, "--out", RUN, *second * dist.get_rank()), message)

    on_ranks(2, run)
    assert not any(path.stat().st_size for path in tmp_path.glob("*/metrics.jsonl"))


@pytest.mark.slow
@pytest.mark.ranks
def test_torchrun_restarts_a_job_whose_rank_was_stopped(flags, tmp_path):
    """The other rank gives up with a message. Once that one is killed, both start again."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", _free_port(), "--max-restarts", 1]
    flags += ["--out", RUN, "--resume", "--steps", 40, "--save-every", 2, "--timeout", 8]
    command, log = [*torchrun, "-m", "fp8fn", "train", *flags], tmp_path / "log"

    def wait_for(text):
        while text not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.01)

    with log.open("w") as file:
        process = psutil.Popen(list(map(str, command)), stdout=file, stderr=file)
    try:
        wait_for("Saved")
        stopped = next(p for p in process.children() if p.environ().get("RANK") == "1")
        stopped.send_signal(signal.SIGSTOP)
        wait_for("error: another rank did not answer within --timeout")
        stopped.kill()
        assert process.wait() == 0, log.read_text()
    finally:
        for one in [*process.children(), process] if process.is_running() else ():
            one.kill()
    assert re.search(r"Resuming after step \d", log.read_text())
    assert [row["step"] for row in metrics(RUN)] == list(range(1, 41))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
