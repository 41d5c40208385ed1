import os

import pytest
import torch

# Triton reads this when a kernel is defined. With a GPU, the same tests launch real kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for commands: threads that share cores spin

from tests import ranks  # only now, since it imports Triton
from tests.interpreter import candidate as candidate
from tests.interpreter import interpreter as interpreter


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    for item in items:
        if item.get_closest_marker("ranks"):  # one worker takes them, so ranks are started once
            item.add_marker(pytest.mark.xdist_group("ranks"))


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    if torch.distributed.is_initialized():  # by a mesh of one rank, or a fake one
        torch.distributed.destroy_process_group()


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True, scope="session")
def _stop_the_ranks():
    yield
    ranks.stop()
