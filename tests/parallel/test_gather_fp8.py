import itertools
import math

import pytest
import torch
from torch.func import grad

import fp8fn
from fp8fn.parallel import P, all_gather_fp8, psum, shard, shard_map
from tests.ranks import Traffic, every_rank
from tests.support import assert_same

BLOCKS = [None, (1, -1), (-1, 1), (1, 32), (32, 1), (128, 128), (4,), (3, 5)]


def assert_like_whole(mesh, x, dim, state=None, gather=all_gather_fp8, **options):
    mine = shard(x, P(*[None] * dim, "dp"), mesh)
    result = gather(mine, mesh, state, dim=dim, size=x.shape[dim], **options)
    assert_same(result, fp8fn.quantize(x, state, **options))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(16, 16), (2, 16), (300, 70), (192, 96), (0, 8), (4, 7, 40)])
@every_rank({"dp": 1}, {"dp": 2}, {"dp": 3})
def test_has_the_bytes_and_scales_of_quantizing_the_whole(mesh, shape):
    x = torch.randn(shape) * torch.randn(shape).mul(3).exp()
    x[len(x) // 2 :] *= 100
    for block, dim, power_of_two in itertools.product(BLOCKS, (0, 1), (False, True)):
        assert_like_whole(mesh, x, dim, block=block, power_of_two=power_of_two)
    assert_like_whole(mesh, x.bfloat16(), 0, dtype=torch.float8_e5m2, block=(8, -1))
    assert_like_whole(mesh, x.half().mT, 1, block=(-1, 8))


@pytest.mark.parametrize("value", [0.0, 1e-40, 3.4e38, math.inf, math.nan])
@every_rank({"dp": 2})
def test_extreme_values_on_either_rank(mesh, value):
    for row, block, power_of_two in itertools.product((0, 3), BLOCKS[:3], (False, True)):
        x = torch.zeros(4, 4)
        x[row, 1] = value
        assert_like_whole(mesh, x, 0, block=block, power_of_two=power_of_two)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
@every_rank({"dp": 3})
def test_delayed_state_and_gradients_match_one_process(mesh, compiled):
    x = torch.randn(5, 16)

    def whole(weight, state):
        return fp8fn.dequantize(fp8fn.quantize(weight, state)).mm(x.T).sin().sum()

    def body(weight, state, x):
        q = fp8fn.all_gather_fp8(weight, mesh["dp"], state, size=4)
        return psum(fp8fn.dequantize(q).mm(x.T).sin().sum(), mesh)

    run = grad(shard_map(body, mesh, (P("dp"), P(), P("dp")), P(), check=True), (0, 1))
    run, state = (
        torch.compile(run, fullgraph=True, backend="aot_eager", disable=not compiled),
        fp8fn.init_scale_state(),
    )
    for magnitude in (1, 8, 2):
        weight = torch.randn(4, 16) * magnitude
        assert_like_whole(mesh, weight, 0, state)
        mine, observed = run(shard(weight, P("dp"), mesh), state, shard(x, P("dp"), mesh))
        expected, expected_observed = grad(whole, (0, 1))(weight, state)
        assert_same(mine, shard(expected, P("dp"), mesh), 1e-4)
        state, before = fp8fn.update_state(state, observed), state
        assert_same(state, fp8fn.update_state(before, expected_observed))


@pytest.mark.slow
@every_rank({"dp": 2})
def test_compiled_where_a_piece_cuts_a_block(mesh):
    gather = torch.compile(all_gather_fp8, fullgraph=True)
    for block, power_of_two in [((4, 4), True), ((1, -1), True), ((-1, 1), False)]:
        x = torch.randn(11, 9)
        assert_like_whole(mesh, x, 0, gather=gather, block=block, power_of_two=power_of_two)


@every_rank({"dp": 2})
def test_sends_one_byte_an_element_plus_scales(mesh):
    for block, scale_bytes in [(None, 1), ((1, -1), 128), ((-1, 1), 64), ((1, 32), 256)]:
        with Traffic() as traffic:
            all_gather_fp8(torch.randn(128, 64), mesh, size=256, block=block, power_of_two=True)
        assert {dtype for dtype, _ in traffic.of("all")} == {torch.uint8}
        assert sum(size for _, size in traffic.of("all")) == 128 * 64 + scale_bytes
