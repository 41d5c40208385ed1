import os
import signal
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fp8fn
from fp8fn.checkpoint import _files, from_seed, load, save
from fp8fn.parallel import P, RankError, launch, make_mesh, shard
from tests.checkpoint.trees import assert_identical, listing, on_meta
from tests.ranks import every_rank, mesh_of, on_ranks

SHAPES = {"rows": (7, 5), "columns": (3, 7), "both": (5, 3, 7), "few": (1, 4), "none": (0, 5)}


def whole():
    tree = {name: torch.arange(torch.Size(s).numel()).view(s) + 0.5 for name, s in SHAPES.items()}
    return tree | {
        "replica": torch.arange(3),
        "wide": tree["rows"].to(torch.complex128),
        "q": fp8fn.quantize(tree["rows"], block=(1, -1)),
        "state": fp8fn.ScaleState(torch.arange(256.0), 300, 0),
        "step": 3,
    }


def specs_on(mesh):
    axes = mesh.mesh_dim_names
    first, last = axes[0], axes[-1]
    return dict.fromkeys(whole(), P()) | {
        "rows": P(axes[::-1]),
        "columns": P(None, last),
        "both": P(last, None, first if first != last else None),
        "few": P(first),
        "none": P(None, first),
        "wide": P(None, first),
        "q": P(last),
    }


def save_shards(sizes, path):
    mesh = mesh_of(**sizes)
    tree = shard(whole(), specs_on(mesh), mesh)
    save(path, dict(reversed(tree.items())) if mesh.get_rank() else tree, specs_on(mesh), mesh)


def load_pieces(sizes, path):
    mesh = mesh_of(**sizes)
    expected = shard(whole(), specs_on(mesh), mesh)
    for like in (expected, on_meta(expected), on_meta(whole())):
        assert_identical(load(path, like, specs_on(mesh), mesh), expected)


def run(f, sizes, *args):
    on_ranks(torch.Size(sizes.values()).numel(), f, sizes, *args)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("saved_on", [None, {"dp": 2}, {"dp": 2, "tp": 2}], ids=str)
def test_loads_on_any_mesh_and_stores_each_element_once(tmp_path, saved_on):
    run(save_shards, saved_on, tmp_path) if saved_on else save(tmp_path, whole())
    assert_identical(load(tmp_path, on_meta(whole())), whole())
    for sizes in ({"dp": 2}, {"dp": 3}, {"dp": 2, "tp": 2}):
        run(load_pieces, sizes, tmp_path)
    files = [load_file(file) for file in sorted(tmp_path.rglob("*.safetensors"))]
    for name in (*SHAPES, "replica", "wide"):
        assert sum(file[name].nbytes for file in files if name in file) == whole()[name].nbytes
    if saved_on == {"dp": 2}:
        assert_identical(tuple(file["rows"] for file in files), whole()["rows"].chunk(2))


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_distributed_checkpoint_reads_the_shards(tmp_path):
    import torch.distributed.checkpoint as dcp

    run(save_shards, {"dp": 2, "tp": 2}, tmp_path)
    expected = {name: whole()[name] for name in (*SHAPES, "replica")} | {
        "q/data": whole()["q"].data
    }
    tensors = {name: torch.zeros_like(x) for name, x in expected.items()}
    reader = dcp.HuggingFaceStorageReader(str(next(tmp_path.glob("pieces-*"))))
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    assert_identical(tensors, expected)


@every_rank({"dp": 2})
def test_ranks_that_disagree_all_raise(mesh, tmp_path):
    rank = mesh.get_rank()
    uneven = fp8fn.quantize(torch.ones(3, 4), block=(4, 4))
    for tree, specs, message in (
        ({"x": 1} if rank else {"x": 1, "y": 2}, None, "disagree about 'y'"),
        ({"x": rank}, None, "disagree about 'x'"),
        ({"x": torch.ones(2, 2 + rank)}, P("dp"), "disagree about 'x'"),
        ({"x": torch.ones(2, 2)}, P("dp") if rank else P(), "disagree about 'x'"),
        ({"x": torch.ones(1 + rank)}, P("dp"), "torch.chunk"),
        ({"x": torch.ones(2) + rank}, None, r"copies of tree\['x'\], but the copies differ"),
        ({"x": torch.ones(2, device="meta" if rank else "cpu")}, None, "meta device"),
        ({"x": uneven}, P("dp"), "would split the blocks"),
    ):
        with pytest.raises(ValueError, match=message):
            save(tmp_path / "a", tree, specs, mesh)
    with pytest.raises(FileNotFoundError, match="rank 1 cannot see"):
        save(tmp_path / str(rank), torch.ones(2), P("dp"), mesh)


@every_rank({"dp": 2})
def test_like_must_be_all_shards_or_all_full(mesh, tmp_path):
    save(tmp_path, [torch.ones(2), torch.ones(2)], P("dp"), mesh)
    with pytest.raises(ValueError, match=r"'1' has shape \[4\].*shard is \[2\]"):
        load(tmp_path, [torch.ones(2), torch.ones(4)], P("dp"), mesh)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(("failing", "step"), [(0, "write"), (1, "write"), (0, "commit")])
def test_full_disk_on_one_rank_raises_on_all(tmp_path, failing, step):
    def attempt(sizes):
        target = "os.replace" if step == "commit" else "fp8fn.checkpoint._files.save_file"
        real = os.replace if step == "commit" else _files.save_file
        effect = OSError("disk full") if mesh_of(**sizes).get_rank() == failing else real
        with mock.patch(target, side_effect=effect), pytest.raises(OSError, match="disk full"):
            save(tmp_path, torch.ones(2), P("dp"), mesh_of(**sizes))

    save(tmp_path, whole())
    run(attempt, {"dp": 2})
    assert_identical(load(tmp_path, whole()), whole())


@pytest.mark.slow
@pytest.mark.ranks
def test_damage_that_one_rank_reads_raises_on_all(tmp_path):
    run(lambda sizes: save(tmp_path, torch.ones(2), P("dp"), mesh_of(**sizes)), {"dp": 2})
    file = next(tmp_path.rglob("rank-00001-*"))
    file.write_bytes(file.read_bytes()[:-1] + b"\0")

    def attempt(sizes):
        with pytest.raises(OSError, match=file.name):
            load(tmp_path, torch.ones(2), P("dp"), mesh_of(**sizes))

    run(attempt, {"dp": 2})


@pytest.mark.slow
@pytest.mark.ranks
def test_dead_rank_leaves_the_last_checkpoint(tmp_path):
    def die_in_a_save():
        mesh = make_mesh(dp=2)
        if mesh.get_rank() == 1:
            _files.publish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        save(tmp_path, torch.ones(2), P("dp"), mesh)

    save(tmp_path, whole())
    before = listing(tmp_path)
    with pytest.raises(RankError, match="rank 1 died"):
        launch(die_in_a_save, 2)
    assert before.items() <= listing(tmp_path).items()
    assert_identical(load(tmp_path, whole()), whole())


def train(path, first, last):
    """Delayed scaling, dropout and a tied head, from a module on the meta device."""
    with torch.device("meta"):
        layers = nn.Embedding(8, 16), nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 8, bias=False)
    module = nn.Sequential(*layers)
    module[3].weight = module[0].weight
    model, optimizer = fp8fn.transform(module, "delayed"), fp8fn.optim.adamw(0.01)
    if first:
        params, state = model.init()
        like = params, state, optimizer.init(params), torch.get_rng_state()
        params, state, opt_state, rng = load(path, like)
        torch.set_rng_state(rng)
    else:
        torch.manual_seed(1)
        params, state = from_seed(module, 0)[0], model.init_state(device="cpu")
        opt_state = optimizer.init(params)

    def loss(params, state, tokens):
        return nn.functional.cross_entropy(model.apply(params, state, tokens), tokens.roll(1))

    for _ in range(first, last):
        grads, observed = torch.func.grad(loss, (0, 1))(params, state, torch.randint(8, (12,)))
        params, opt_state = optimizer.update(params, grads, opt_state)
        state = fp8fn.update_state(state, observed)
    save(path, (params, state, opt_state, torch.get_rng_state()))
    return params, state, opt_state


@pytest.mark.slow
@pytest.mark.ranks
def test_resuming_in_another_process_is_bitwise_equal(tmp_path):
    def resume():
        return train(tmp_path / "broken", 3, 6) if torch.distributed.get_rank() == 0 else None

    train(tmp_path / "broken", 0, 3)
    assert_identical(on_ranks(2, resume)[0], train(tmp_path / "unbroken", 0, 6))
