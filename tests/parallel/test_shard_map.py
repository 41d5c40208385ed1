import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.func import grad

import fp8fn
from fp8fn import parallel as par
from fp8fn.parallel import P, shard, shard_map, unshard
from tests.ranks import Traffic, every_rank
from tests.support import assert_same


def backward(f):
    def run(tree, *rest):
        leaves = {name: x.detach().requires_grad_() for name, x in tree.items()}
        f(leaves, *rest).backward()
        return {name: x.grad for name, x in leaves.items()}

    return run


def compiled(f):
    return torch.compile(f, fullgraph=True, backend="aot_eager")


WAYS = {
    "grad": grad,
    "backward": backward,
    "compiled grad": lambda f: compiled(grad(f)),
    "backward of compiled": lambda f: backward(compiled(f)),
}


@pytest.mark.parametrize("way", WAYS)
@every_rank({"dp": 2, "tp": 2})
def test_gradient_is_the_single_process_one_with_a_regulariser(mesh, way):
    dp, tp = mesh["dp"], mesh["tp"]
    shapes = {"w": (5, 4), "v": (5,), "bias": (), "unused": (2,)}
    params = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    specs = {"w": P("tp", "dp"), "v": P("tp"), "bias": P(), "unused": P()}
    x = torch.randn(7, 4, dtype=torch.float64)

    def whole(p, x):
        return ((x @ p["w"].T).tanh() @ p["v"] + p["bias"]).square().sum() + p["bias"] ** 2

    def body(p, x):
        hidden = (x @ par.all_gather(p["w"], dp, dim=1, size=4).T).tanh()
        y = par.psum(hidden @ p["v"], tp) + p["bias"]
        return par.psum(y.square().sum(), dp) + p["bias"] ** 2

    loss = shard_map(body, mesh, (specs, P("dp")), P(), check=True)
    shards = shard(params, specs, mesh)
    if mesh.get_rank() % 2:  # dicts built in opposite orders
        shards = dict(reversed(shards.items()))
    grads = WAYS[way](loss)(shards, shard(x, P("dp"), mesh))
    assert_same(unshard(grads, specs, mesh), grad(whole)(params, x), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec", [P(), P(None, "tp"), P(("dp", "tp")), P(("tp", "dp")), P("tp", "dp")]
)
@every_rank({"dp": 2, "tp": 2})
def test_shard_and_unshard_are_inverses_and_differentiate_as_one_process(mesh, spec):
    x = torch.randn(5, 3)
    assert_same(unshard(shard({"a": [x, None]}, spec, mesh), spec, mesh), {"a": [x, None]})

    def f(x):
        sines = shard_map(torch.sin, mesh, spec, spec)(shard(x, spec, mesh))
        return unshard(sines, spec, mesh, like=x).square().sum()

    def inside(x):
        return unshard(shard(x, spec, mesh).sin(), spec, mesh).square().sum()

    for run in (grad(f), compiled(grad(f)), grad(shard_map(fp8fn.remat(inside), mesh, P(), P()))):
        assert_same(run(x), 2 * x.sin() * x.cos(), 1e-6)


@every_rank({"dp": 2, "tp": 2})
def test_shards_are_those_of_dtensor(mesh):
    x = torch.randn(5, 3)
    for spec, placements in [
        (P(("dp", "tp"), None), [Shard(0), Shard(0)]),
        (P("tp", "dp"), [Shard(1), Shard(0)]),
        (P(None, "tp"), [Replicate(), Shard(1)]),
    ]:
        mine, theirs = shard({"x": x}, spec, mesh), distribute_tensor(x, mesh, placements)
        assert_same(par.to_dtensor(mine, spec, mesh)["x"].full_tensor(), x)
        shards, specs = par.from_dtensor({"x": theirs})
        assert_same(shards, mine)
        assert specs == {"x": spec}
    with pytest.raises(ValueError, match="order of the mesh's axes"):
        par.to_dtensor(x, P(("tp", "dp")), mesh)


@every_rank({"dp": 3})
def test_quantized_leaves_are_sharded_between_blocks(mesh):
    x = torch.randn(11, 6)
    for block in (None, (1, -1), (-1, 1), (2, 4)):
        q = fp8fn.quantize(x, block=block)
        mine = shard(q, P("dp"), mesh)
        assert_same(fp8fn.dequantize(mine), shard(fp8fn.dequantize(q), P("dp"), mesh))
        assert_same(whole := unshard(mine, P("dp"), mesh), q)
        assert whole.carrier.stride() == mine.carrier.stride() == (0, 0)
    with pytest.raises(ValueError, match="shards of 4 would split the blocks of 3"):
        shard(fp8fn.quantize(x, block=(3, 1)), P("dp"), mesh)


@every_rank({"dp": 2})
def test_replicated_gradients_share_a_collective_even_if_one_rank_used_none(mesh):
    def body(weights):
        return sum(w.sum() for w in weights)[None] if mesh.get_rank() else weights[0][:1] * 0

    with Traffic() as traffic:
        grads = grad(lambda w: shard_map(body, mesh, P(), P("dp"))(w).sum())([torch.ones(3)] * 9)
    assert_same(grads, [torch.ones(3)] * 9)
    assert traffic.of("all_reduce") == [(torch.float32, 9 * 12)]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
@every_rank({"dp": 2, "tp": 2})
def test_checking_mode_raises_on_every_rank(mesh, wrap):
    odd = mesh.get_rank() == 3

    def run(f, *args, out=None):
        return wrap(shard_map(f, mesh, P("dp"), out, check=True))(*args)

    with pytest.raises(ValueError, match=r"result\['y'\] is declared replicated along \('tp',\)"):
        run(lambda x: {"y": x + odd}, torch.ones(2), out=P("dp"))
    with pytest.raises(ValueError, match=r"args\[0\] is declared replicated"):
        run(lambda x: par.psum(x, mesh), torch.ones(2) + odd)
    with pytest.raises(ValueError, match="disagree on the structure"):
        run(lambda d: par.psum(sum(d.values()), mesh), {"b" if odd else "a": torch.ones(2)})


@pytest.mark.slow
@pytest.mark.parametrize("way", [*WAYS, "graph break"])
@every_rank({"dp": 2})
def test_differentiated_closure_is_refused(mesh, way):
    def loss(params, closed):
        outside = closed(params["b"] * 2)

        def body(w):
            y = w * outside
            if way == "graph break":
                torch._dynamo.graph_break()
            return par.psum(y.sum(), mesh)

        return shard_map(body, mesh, P(), P())(params["w"]) + params["b"].sum()

    run = WAYS[way](loss) if way in WAYS else backward(torch.compile(loss, backend="aot_eager"))
    params = {"w": torch.ones(2), "b": torch.ones(2)}
    assert run(params, lambda x: x.detach())["w"].tolist() == [4, 4]
    with pytest.raises(Exception, match="closes over a tensor that is differentiated"):
        run(params, lambda x: x.sin())


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (P("tp"), r"tree\['a'\] has spec P\('tp'\), but the mesh has axes \('dp',\)"),
        (P(None, "dp"), "only 1 dims"),
        (P(("dp", "dp")), "names an axis twice"),
        ({"a": P()}, r"tree\['b'\] has no spec"),
        ({"a": P(), "b": P(), "c": P()}, r"a spec for tree\['c'\], but no such leaf"),
        ("dp", "must be like P"),
    ],
)
@every_rank({"dp": 2})
def test_spec_that_does_not_fit_is_named(mesh, specs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shard({"a": torch.ones(2), "b": torch.ones(2)}, specs, mesh)


def test_global_norm_refuses_what_is_not_a_gradient():
    mesh = par.make_mesh(dp=1)
    for leaf in fp8fn.quantize(torch.ones(2)), fp8fn.init_scale_state():
        with pytest.raises(TypeError, match=r"holds (a Quantized|scale state)"):
            par.global_norm({"w": leaf}, P(), mesh)
