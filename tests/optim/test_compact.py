"""adamw(compact=True), against torch's AdamW in fp32."""

import math

import optree
import pytest
import torch

import fp8fn
from fp8fn import checkpoint, optim
from fp8fn.kernels import compact, eager
from fp8fn.parallel import P, shard, unshard
from tests.optim.support import awkward, decoded, reference_update
from tests.ranks import every_rank
from tests.support import assert_same, error, peak_bytes


def run(param, grads, lr=1e-3, **options):
    """The parameter and both debiased moments after these gradients, and torch's own in fp32."""
    optimizer = optim.adamw(lr, compact=True, **options)
    opt_state = optimizer.init(param)
    theirs = decoded(param, opt_state)[0].clone()
    reference = torch.optim.AdamW([theirs], lr, **options)
    for theirs.grad in grads:
        param, opt_state = optimizer.update(param, theirs.grad, opt_state)
        reference.step()
    moments, (beta1, beta2) = reference.state[theirs], reference.defaults["betas"]
    mean = moments["exp_avg"] / (1 - beta1 ** len(grads))
    square = moments["exp_avg_sq"] / (1 - beta2 ** len(grads))
    return decoded(param, opt_state), (theirs, mean, square)


@pytest.mark.parametrize("shape", [(), (1,), (7, 3), (2, 0), (3, 5, 67)])
def test_any_shape_takes_five_bytes_an_element(shape):
    param = torch.randn(shape).bfloat16()
    opt_state = optim.adamw(compact=True).init(param)
    assert param.nbytes + opt_state["mean"].nbytes + opt_state["square"].nbytes == 5 * param.numel()


def test_stored_codes_keep_their_meaning():
    """Checkpoints hold these integers, so this test must never change."""
    param = torch.tensor([1.0, -3.0, 1.0, 0.0], dtype=torch.bfloat16)
    mean = torch.tensor([64, -96, 127, 0], dtype=torch.int8)
    square = torch.tensor([0x7F01, 0x8107 - 2**16, 0x7D0F, 0x0008], dtype=torch.int16)
    values = [[1 + 2**-11, -3 - 7 * 2**-10, 1 - 2**-12, 0], [0.5, -3, 31.75, 0], [1, 4, 0.25, 0]]
    assert [x.tolist() for x in compact.decode(param, mean, square)] == values


def test_small_updates_add_up_where_plain_adamw_warns_that_it_loses_them():
    ones, grads = torch.ones(64, dtype=torch.bfloat16), [torch.ones(64)] * 200
    (ours, _, _), _ = run(ones, grads)
    assert ours.bfloat16().tolist() == pytest.approx([0.798] * 64, abs=4e-3)
    assert float(ours.mean()) == pytest.approx(0.798, abs=1e-3)
    with pytest.warns(UserWarning, match=r"bfloat16 parameters lose .* adamw\(compact=True\)"):
        optim.adamw().init(ones)


def test_updates_far_below_the_correction_are_kept_on_average():
    start = torch.full((4096,), 1.5, dtype=torch.bfloat16)
    (ours, _, _), (theirs, _, _) = run(start, [torch.ones(4096)] * 100, lr=1e-5, weight_decay=0)
    assert float((ours - start).mean()) == pytest.approx(float((theirs - start).mean()), rel=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_follows_adamw_at_any_size_of_gradients(dtype, size):
    start, rows = (0.02 * torch.randn(32, 64)).to(dtype), torch.logspace(0, -4, 32)[:, None]
    drift = torch.randn(32, 64)
    grads = [size * rows * (0.3 * drift + torch.randn(32, 64)) for _ in range(60)]
    ours, theirs = run(start, grads, eps=1e-8 * size)
    assert error(ours[0] - start, theirs[0] - start) < 0.05
    assert error(ours[1] / rows, theirs[1] / rows) < 0.08
    assert error(ours[2] / rows**2, theirs[2] / rows**2) < 0.12


def test_averages_do_not_stall():
    grads = [torch.ones(256)] + [torch.zeros(256)] * 1000
    (_, mean, square), (_, _, expected) = run(torch.ones(256), grads)
    assert float(square.mean().log()) == pytest.approx(float(expected.mean().log()), rel=0.03)
    assert float(mean.abs().max()) == 0


@pytest.mark.parametrize("small", [1e-4, 1e-21, 1e-25])
def test_second_moment_never_underflows_alone(small):
    optimizer = optim.adamw(1e-3, eps=1e-30, weight_decay=0, compact=True)
    param = torch.zeros(256, dtype=torch.bfloat16)
    opt_state, sizes = optimizer.init(param), torch.tensor([1, small]).repeat(128)
    for step in range(12):
        grad = torch.randn(256) * sizes * (sizes == 1 if step % 2 else 1)
        before, (param, opt_state) = param, optimizer.update(param, grad, opt_state)
        _, mean, square = decoded(param, opt_state)
        assert not mean[square == 0].any()
        assert small < 1e-4 or (param - before).abs().max() < 2e-3


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
def test_matmul_sees_a_small_move_of_bf16_weights_at_its_true_size(recipe):
    weight, signs = (0.15 * torch.randn(512, 512)).bfloat16(), torch.randn(512, 512).sign()
    optimizer = optim.adamw(1e-5, weight_decay=0, compact=True)
    moved, _ = optimizer.update(weight, -signs, optimizer.init(weight))
    before, after = (
        fp8fn.linear(torch.eye(512), w.float(), recipe=recipe).mT for w in (weight, moved)
    )
    assert 0.7 < float(((after - before) * signs).mean()) / 1e-5 < 1.4


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tiles_give_what_the_reference_does_in_any_layout(dtype, donate, monkeypatch):
    monkeypatch.setattr(eager, "_TILE", 500)
    optimizer, (params, grads) = optim.adamw(0.1, compact=True), awkward(dtype)
    opt_state = reference_update(optimizer, params, grads, optimizer.init(params))[1]
    expected = reference_update(optimizer, params, grads, opt_state, grad_factor=0.3)
    ours = optimizer.update(params, grads, opt_state, grad_factor=0.3, donate=donate)
    assert_same(ours, expected, 1e-3)


@pytest.mark.slow
def test_compiled_update_is_the_eager_one():
    optimizer = optim.adamw(optim.warmup_cosine(0.1, 0, 9), decay="w", compact=True)
    params, grads = ({"w": torch.randn(40, 50).bfloat16()} for _ in range(2))
    old = optimizer.update(params, grads, optimizer.init(params))
    expected = optimizer.update(old[0], grads, old[1])
    update = torch.compile(optimizer.update, fullgraph=True)
    assert_same(
        update(old[0], grads, old[1], skip=torch.tensor(False), donate=True), expected, 1e-3
    )


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_gradient_that_is_not_finite_shows_unless_it_is_skipped(value):
    optimizer, param = optim.adamw(compact=True), torch.randn(4, 4).bfloat16()
    old, grad = optimizer.update(param, param, optimizer.init(param)), torch.full((4, 4), value)
    before = optree.tree_map(torch.clone, old)
    assert optimizer.update(old[0], grad, old[1])[0].isnan().all()
    assert_same(
        optimizer.update(old[0], grad, old[1], skip=torch.tensor(True), donate=True), before
    )


def test_pruned_weights_stay_finite():
    optimizer, param = optim.adamw(0.0, compact=True), torch.randn(16, 16).bfloat16()
    assert not optimizer.update(param * 0, param, optimizer.init(param))[0].any()


def test_donated_update_makes_no_copy(monkeypatch):
    monkeypatch.setattr(eager, "tile_size", lambda: 1000)
    optimizer, (param, grad) = optim.adamw(compact=True), torch.randn(2, 2**17).bfloat16()
    opt_state = optimizer.init(param)
    assert (
        peak_bytes(lambda: optimizer.update(param, grad, opt_state, donate=True)) < param.nbytes / 4
    )


def test_misuse_is_named():
    plain, small, param = optim.adamw(), optim.adamw(compact=True), torch.ones(2)
    for optimizer, other in ((plain, small), (small, plain)):
        with pytest.raises(TypeError, match="not the state of an optimizer with compact="):
            optimizer.update(param, param, other.init(param))
    with pytest.raises(TypeError, match=r"takes bfloat16 or float32, not torch\.float16"):
        small.init(param.half())


@every_rank({"dp": 2}, {"dp": 3})
def test_replicas_agree_and_a_checkpoint_resumes_on_any_mesh(mesh, tmp_path):
    optimizer, specs = optim.adamw(0.01, compact=True), {"w": P("dp"), "b": P()}
    whole, grads = (
        {"w": torch.randn(7, 5).bfloat16(), "b": torch.randn(3, 9).bfloat16()} for _ in range(2)
    )
    params, grads = shard((whole, grads), (specs, specs), mesh)
    torch.manual_seed(mesh.get_rank())
    now, both = (
        optimizer.update(params, grads, optimizer.init(params)),
        (specs, optimizer.specs(specs)),
    )
    checkpoint.save(tmp_path / "saved", now, both, mesh)
    loaded = checkpoint.load(tmp_path / "saved", (params, optimizer.init(params)), both, mesh)
    later = optimizer.update(now[0], grads, now[1])
    assert_same(optimizer.update(loaded[0], grads, loaded[1]), later)
    alone = checkpoint.load(tmp_path / "saved", (whole, optimizer.init(whole)))
    assert_same(alone, unshard(now, both, mesh))
    for x in (later[0]["b"], later[1]["mean"]["b"], later[1]["square"]["b"]):
        assert (unshard(x[None], P("dp"), mesh) == x).all()
