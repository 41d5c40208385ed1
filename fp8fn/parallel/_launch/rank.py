"""The program of one rank that `launch` started. It runs by path, before fp8fn can be imported."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

_LINGER_SECONDS = 10


def main(folder: Path, rank: int) -> None:
    threading.Thread(target=_die_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        report, kind = _run(folder, rank), "result"
    except BaseException as error:
        failure, pickled = (time.time(), rank, traceback.format_exc()), b""
        with contextlib.suppress(Exception):
            pickled = sys.modules["cloudpickle"].dumps(error)
        report, kind = pickle.dumps((*failure, pickled)), "error"
    (folder / f"{rank}.partial").write_bytes(report)
    (folder / f"{rank}.partial").rename(folder / f"{rank}.{kind}")
    # Another rank may still be receiving from this one. If it waits for more, leaving tells it.
    ranks, deadline = int(os.environ["WORLD_SIZE"]), time.monotonic() + _LINGER_SECONDS
    while len(list(folder.glob("*.result"))) < ranks and time.monotonic() < deadline:
        time.sleep(0.02)
    os._exit(0)


def _run(folder: Path, rank: int) -> bytes:
    with (folder / "job").open("rb") as job:
        sys.path[:] = pickle.load(job)

        import torch.distributed as dist

        from fp8fn.parallel._comm.mesh import join
        from fp8fn.parallel._launch.pickling import dumps

        world_size = int(os.environ["WORLD_SIZE"])
        store = dist.FileStore(str(folder / "store"), world_size)
        join(store=store, rank=rank, world_size=world_size)
        f, args = pickle.load(job)
    return dumps(f(*args))


def _die_with_parent(pipe: int) -> None:
    """The pipe closes when the parent ends, however that happens."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
