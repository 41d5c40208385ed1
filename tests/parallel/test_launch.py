import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from fp8fn import quantize
from fp8fn.parallel import RankError, launch, make_mesh, psum
from tests.ranks import every_rank
from tests.support import assert_same


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.slow
@pytest.mark.ranks
def test_script_without_a_main_guard_gets_results_and_takes_its_ranks_with_it(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, signal, time, torch
from fp8fn.parallel import launch, make_mesh, psum
offset = 10
def f(k):
    mesh = make_mesh(dp=2)
    mine = torch.ops.aten.mul(torch.tensor(k), mesh.get_rank())
    return psum(mine, mesh) + offset + mesh.get_rank()
print(*map(int, launch(f, 2, 3)), flush=True)
def orphan():
    print(os.getpid())
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(1000)
launch(orphan, 1)
""")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    # This returns only once the orphan has closed its end of the pipe.
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, env=environment
    )
    assert done.stdout.split()[:2] == [b"13", b"14"]
    assert (done.returncode, len(done.stdout.split())) == (-signal.SIGKILL, 3)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: {}["lost"], "rank 1 failed.*KeyError: 'lost'"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 died by SIGKILL"),
    ],
    ids=["raises", "dies"],
)
def test_failure_of_one_rank_stops_all_and_gives_the_cause(fail, message, tmp_path):
    def f():
        mesh = make_mesh(dp=2)
        (tmp_path / str(os.getpid())).touch()
        psum(torch.ones(1), mesh)
        if mesh.get_rank() == 1:
            fail()
        try:
            psum(torch.ones(1), mesh)
        finally:
            time.sleep(1000)

    with pytest.raises(RankError, match=f"(?s){message}") as caught:
        launch(f, 2)
    assert caught.value.rank == 1
    assert isinstance(caught.value.__cause__, KeyError) == ("KeyError" in message)
    assert [is_running(path.name) for path in tmp_path.iterdir()] == [False, False]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@every_rank({"dp": 2})
def test_ranks_listen_on_loopback_only(mesh):
    mine = {fd.readlink().name for fd in Path("/proc/self/fd").iterdir() if fd.exists()}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    listening = {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in mine}
    assert listening
    assert listening <= {"0100007F", "00000000000000000000000001000000"}


@pytest.mark.slow
@pytest.mark.ranks
def test_fp8_goes_to_the_ranks_and_comes_back():
    q = quantize(torch.randn(3, 4), block=(1, -1))
    assert_same(launch(lambda q: (q.mT, q.data[1:]), 1, q), [(q.mT, q.data[1:])])


@every_rank({"dp": 2}, {"dp": 2, "tp": 2})
def test_gloo_groups_have_one_worker_so_that_none_race(mesh):
    for group in torch.distributed.group.WORLD, *mesh.get_all_groups():
        backend = group._get_backend(torch.device("cpu"))
        assert isinstance(backend, torch.distributed.distributed_c10d.ProcessGroupGloo)
        assert backend.options._threads == 1
