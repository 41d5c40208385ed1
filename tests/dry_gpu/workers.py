"""Tests that run on the dry GPU. Those for one card share a process."""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import pytest
import torch

from tests.dry_gpu import environment

_pools = {}


def on_dry_gpu(test):
    """Run `test` where "cuda" is the dry GPU: an H100, or the card that its argument `sm` names.

    Its arguments are pickled, so of pytest's fixtures only those like `tmp_path` will do.
    """

    @functools.wraps(test)
    def remote(**arguments):
        sm = arguments.get("sm", 90)
        try:
            _pool(sm).submit(_call, test.__module__, test.__name__, arguments).result()
        except BrokenProcessPool:
            del _pools[sm]
            raise

    reason = "the dry GPU needs Triton and a build of torch for CUDA 13"
    skip = pytest.mark.skipif(not environment.is_available(), reason=reason)
    one_worker = pytest.mark.xdist_group("dry-gpu")  # so that each card is started once
    return pytest.mark.slow(one_worker(skip(remote)))


def _pool(sm):
    if sm not in _pools:
        with mock.patch.dict(os.environ, environment.variables(sm)):
            _pools[sm] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            _pools[sm].submit(int).result()  # starts the process
    return _pools[sm]


def _call(module, name, arguments):
    torch.compiler.reset()
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
