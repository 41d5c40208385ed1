import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from fp8fn import remat, value_and_grad
from fp8fn.parallel import P, make_mesh, shard_map
from tests.support import assert_same


def in_threads(f, inputs):
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(f, inputs))


def test_threads_recompute_at_once_with_their_own_variables_and_generators():
    barrier = threading.Barrier(2, timeout=60)

    def gradient(seed, wrap):
        generator = torch.Generator().manual_seed(seed)

        def loss(x):
            for k in (seed, seed + 1):
                x = wrap(lambda x: (x * k * torch.rand(4, generator=generator)).sin())(x)  # noqa: B023
            return x.sum()

        return value_and_grad(loss)(torch.ones(4))

    def in_step(f):
        return remat(lambda x: (barrier.wait(), f(x), barrier.wait())[1])

    expected = [gradient(seed, lambda f: f) for seed in (1, 2)]
    assert_same(in_threads(lambda seed: gradient(seed, in_step), (1, 2)), expected)


def test_threads_share_a_module():
    module, inputs = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(8, 4)
    module[1].register_forward_hook(lambda *_: time.sleep(0.002))  # lets the other threads in
    params, reference = list(module.parameters()), copy.deepcopy(module)
    actual = in_threads(lambda x: torch.autograd.grad(remat(module)(x).sum(), params), inputs)
    expected = [torch.autograd.grad(reference(x).sum(), [*reference.parameters()]) for x in inputs]
    assert_same(actual, expected)
    assert list(map(id, module.parameters())) == list(map(id, params))


def test_threads_are_in_shard_map_at_once():
    mesh, barrier = make_mesh(dp=1), threading.Barrier(2, timeout=60)

    def body(x):
        barrier.wait()
        return x.sin().sum()

    inputs = list(torch.randn(2, 3))
    actual = in_threads(value_and_grad(shard_map(remat(body), mesh, P("dp"), P())), inputs)
    assert_same(actual, [(x.sin().sum(), x.cos()) for x in inputs])
