import functools
import gc
import os
import tempfile

import pytest
import torch

# Triton reads this when a kernel is defined. With a GPU, the same tests launch real kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for commands: threads that share cores spin
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process starts a pool of others
# Ranks and commands inherit it.
os.environ["FP8FN_CACHE"] = (_token_cache := tempfile.TemporaryDirectory()).name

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("network") and (error := _hub_error()):
        pytest.skip(f"needs the Hugging Face hub: {error}")


@functools.cache
def _hub_error():
    """Why the hub does not answer, or None. Any answer counts, so a refusal fails the test."""
    import huggingface_hub

    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=10)
    except Exception as error:  # its class depends on the HTTP library, which varies by version
        return repr(error)
    return None


def pytest_collection_finish():
    gc.freeze()  # so that a full collection does not walk through torch and transformers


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
