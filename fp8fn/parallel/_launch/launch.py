"""Running a function on local ranks, each a process of its own."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fp8fn.parallel._comm.mesh import loopback_settings
from fp8fn.parallel._launch.pickling import dumps

R = TypeVar("R")

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 0.5  # for the rank that caused a failure to report it


class RankError(RuntimeError):
    """A rank raised or died. `rank` is its number, and `__cause__` its exception if it had one."""

    def __init__(self, message: str, rank: int = 0) -> None:
        super().__init__(message)
        self.rank = rank


def launch(f: Callable[..., R], world_size: int, *args: Any) -> list[R]:
    """Each rank's result of `f(*args)`, run in `world_size` new processes on this machine.

    `f` calls `make_mesh`, and may be defined in a script or a notebook cell. The ranks share the
    cores, and listen on loopback only. If one raises or dies, all are stopped, and a `RankError`
    gives the cause.
    """
    if not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"launch: world_size must be a positive integer, not {world_size!r}.")
    with tempfile.TemporaryDirectory(prefix="fp8fn-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps(sys.path) + dumps((f, args)))
        ranks = []
        for rank in range(world_size):
            ranks.append(_start(folder, rank, world_size))
            stack.callback(_stop, ranks[-1])
        while not all(process.poll() == 0 for process in ranks):
            if any(process.poll() for process in ranks) or any(folder.glob("*.error")):
                break
            time.sleep(_POLL_SECONDS)
            if any(p.poll() == 0 and not _result(folder, r).exists() for r, p in enumerate(ranks)):
                break
        if not all(_result(folder, rank).exists() for rank in range(world_size)):
            time.sleep(_GRACE_SECONDS)
            raise _cause(folder, ranks)
        return [pickle.loads(_result(folder, rank).read_bytes()) for rank in range(world_size)]


def _result(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.result"


def _start(folder: Path, rank: int, world_size: int) -> subprocess.Popen[bytes]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    environment = {
        "OMP_NUM_THREADS": str(max(1, (cores or 1) // world_size)),
        **os.environ,
        **loopback_settings(),
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size)),
    }
    # A session of its own lets `_stop` reach the rank's children too.
    return subprocess.Popen(
        [sys.executable, "-P", "-u", Path(__file__).with_name("rank.py"), folder],
        env=environment,
        stdin=subprocess.PIPE,
        start_new_session=True,
    )


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process, contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _cause(folder: Path, ranks: list[subprocess.Popen[bytes]]) -> RankError:
    """The first failure. The others are ranks that lost a peer."""
    for rank, process in enumerate(ranks):
        code = process.poll()
        if code is not None and not any(folder.glob(f"{rank}.[er]*")):
            how = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
            return RankError(f"launch: rank {rank} died {how}.", rank)
    _, rank, trace, pickled = min(pickle.loads(p.read_bytes()) for p in folder.glob("*.error"))
    done = [r for r in range(len(ranks)) if _result(folder, r).exists()]
    when = f", after the ranks {done} had returned" if done else ""
    error = RankError(f"launch: rank {rank} failed{when}.\n\n{trace}", rank)
    with contextlib.suppress(Exception):  # not every exception can be rebuilt
        error.__cause__ = pickle.loads(pickled)
    return error
