"""Kill `fp8fn train` at random moments, resume it each time, and compare with an unbroken run.

    python benchmarks/kills.py

The ranks are forked from this process, which saves importing torch for each of them.
"""

import argparse
import contextlib
import io
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

import fp8fn
from fp8fn.cli import models
from fp8fn.cli.app import app
from fp8fn.parallel._comm.mesh import join, loopback_settings

FLAGS = ["--recipe", "delayed", "--batch-size", "2", "--seq-len", "16", "--save-every", "1"]


def start(out: Path, ranks: int, flags: list[str]) -> list[int]:
    """The ids of the processes."""
    store, pids = out.with_name(f"store-{time.time_ns()}"), []
    for rank in range(ranks):
        if pid := os.fork():
            pids.append(pid)
            continue
        try:
            os.environ.update(loopback_settings(), WORLD_SIZE=str(ranks))
            sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
            join(store=torch.distributed.FileStore(str(store), ranks), rank=rank, world_size=ranks)
            app(["train", *FLAGS, *flags, "--out", str(out), "--resume"], standalone_mode=False)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    return pids


def lines(out: Path) -> list[bytes]:
    path = out / "metrics.jsonl"
    return path.read_bytes().splitlines() if path.exists() else []


def kill_soon(out: Path, pids: list[int]) -> bool:
    """Kill the ranks within about two steps of a new one. Returns whether a save was cut short."""
    before = lines(out)
    while lines(out)[-1:] in ([], before[-1:]) or len(lines(out)) < len(before):
        assert os.waitpid(pids[0], os.WNOHANG) == (0, 0), "the run ended by itself"
        time.sleep(0.002)
    time.sleep(random.uniform(0, 0.4))
    for pid in random.sample(pids, len(pids)):
        os.kill(pid, signal.SIGKILL)
    for pid in pids:
        os.waitpid(pid, 0)
    return any(not fp8fn.checkpoint.is_complete(path) for path in out.glob("checkpoints/*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    models.BYTES_IN_SAMPLE = 1
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        app(["train", *FLAGS, "--steps", "1", "--out", folder], standalone_mode=False)  # imports
    print(
        "| Ranks | Kills | Inside a save | Steps | Bit for bit |\n|--:|--:|--:|--:|---|", flush=True
    )
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            broken, whole = Path(folder, "broken"), Path(folder, "whole")
            endless = ["--keep", "2", "--steps", "100000"]
            inside = sum(
                kill_soon(broken, start(broken, ranks, endless)) for _ in range(args.kills)
            )
            steps = len(lines(broken)) + 2
            for out in (broken, whole):
                for pid in start(out, ranks, ["--steps", str(steps), "--save-every", str(steps)]):
                    os.waitpid(pid, 0)
            curves = [
                [
                    (row["step"], row["loss"], row["grad_norm"])
                    for row in map(json.loads, lines(out))
                ]
                for out in (broken, whole)
            ]
            same = curves[0] == curves[1] and len(curves[0]) == steps
            print(f"| {ranks} | {args.kills} | {inside} | {steps} | {same} |", flush=True)


if __name__ == "__main__":
    main()
