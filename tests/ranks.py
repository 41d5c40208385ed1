"""Ranks that tests share, because starting a process takes seconds."""

import faulthandler
import functools
import math
import pickle
import tempfile
import threading
import traceback
from multiprocessing.connection import Client, Listener, wait

import cloudpickle
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp8fn.parallel import RankError, launch, make_mesh

TIMEOUT = 600  # against a deadlock

_pools = {}


@functools.cache
def mesh_of(**sizes):
    return make_mesh(**sizes)


def on_ranks(world_size, f, *args):
    """Each rank's result of `f(*args)`. An exception on any rank fails the test.

    A test that calls this is marked `ranks`.
    """
    if world_size not in _pools:
        _pools[world_size] = _start(world_size)
    pipes, results, failures = _pools[world_size], {}, []
    try:
        for pipe in pipes:
            pipe.send_bytes(cloudpickle.dumps((f, args)))
        while len(results) < world_size:
            ready = wait(
                [pipe for pipe in pipes if pipe not in results], 5 if failures else TIMEOUT
            )
            if not ready:
                break
            failure, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
            failures += [f"rank {pipes.index(ready[0])}: {failure}"] if failure else []
    finally:
        if len(results) < world_size:
            stop(world_size)  # the others may be waiting in a collective
    if failures or len(results) < world_size:
        pytest.fail(failures[0] if failures else "the ranks hang", pytrace=False)
    return [results[pipe] for pipe in pipes]


def every_rank(*meshes):
    """Make a test run on the ranks of each mesh, given as a dict of sizes, as `test(mesh, ...)`.

    The quick tests start two ranks and no others, so a mesh of any other size is marked slow.
    """

    def case(mesh):
        marks = [] if math.prod(mesh.values()) == 2 else [pytest.mark.slow]
        return pytest.param(mesh, marks=marks, id="-".join(f"{k}{mesh[k]}" for k in mesh))

    def decorate(test):
        @pytest.mark.ranks
        @pytest.mark.parametrize("mesh", [case(mesh) for mesh in meshes])
        @functools.wraps(test)
        def run(mesh, **options):
            on_ranks(math.prod(mesh.values()), lambda: test(mesh_of(**mesh), **options))

        return run

    return decorate


def stop(world_size=None):
    for size in list(_pools) if world_size is None else [world_size]:
        for pipe in _pools.pop(size):
            pipe.close()


def _start(world_size):
    def run():
        with pytest.raises(RankError):  # which is how a pool ends
            launch(_serve, world_size, listener.address)

    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
        threading.Thread(target=run, daemon=True).start()
        pipes = [listener.accept() for _ in range(world_size)]
    return sorted(pipes, key=lambda pipe: pipe.recv())


def _serve(address):
    faulthandler.enable()
    pipe = Client(address)
    pipe.send(torch.distributed.get_rank())
    while True:
        job = pipe.recv_bytes()
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            f, args = pickle.loads(job)
            pipe.send_bytes(cloudpickle.dumps((None, f(*args))))
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((traceback.format_exc(), None)))


class Traffic(TorchDispatchMode):
    """Records each collective as (name, dtype, bytes that this rank puts in), and each matmul."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        namespace, _, name = op.name().partition("::")
        if (namespace == "_c10d_functional" and name != "wait_tensor") or name == "matmul":
            self.events.append((name, args[0].dtype, args[0].nbytes))
        return op(*args, **(kwargs or {}))

    def of(self, prefix):
        return [(dtype, size) for name, dtype, size in self.events if name.startswith(prefix)]
