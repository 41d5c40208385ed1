import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import fp8fn
from fp8fn import numerics, parallel
from fp8fn.numerics._advice import is_remedy
from tests import oracle
from tests.numerics.support import figures, wide_ranged
from tests.support import FP8_RECIPES, assert_same, error, peak_bytes, tiny_llama

TENSORS = ("input", "weight", "grad_output")


def by_tensor(report, layer=""):
    return {r["tensor"]: r for r in report.records() if r["layer"] == layer and r["active"]}


def test_every_cast_of_every_recipe_matches_the_oracle():
    layer, x, grad = nn.Linear(150, 140), wide_ranged(3, 12, 150), wide_ranged(3, 12, 140)
    weight = layer.weight.data = wide_ranged(140, 150)
    model = fp8fn.transform(layer, "none")
    report = numerics.report(
        model, *model.init(), x, loss=lambda y: (y * grad).sum(), compare=FP8_RECIPES
    )
    x, grad = x.flatten(0, 1), grad.flatten(0, 1)
    operands = {
        "forward": {"input": x, "weight": weight},
        "grad_input": {"grad_output": grad, "weight": weight.T},
        "grad_weight": {"grad_output": grad.T, "input": x.T},
    }
    records = report.records(per_matmul=True)
    assert len(records) == 6 * len(oracle.RECIPES)
    for r in records:
        grad_dtype, power_of_two, *matmuls = oracle.RECIPES[r["recipe"]]
        pair, sides = matmuls[list(operands).index(r["matmul"])], operands[r["matmul"]]
        tensor = sides[r["tensor"]]
        assert (r["amax"], r["clipped"]) == (tensor.abs().max(), 0)
        if pair is None:
            assert (r["scale"], r["flushed"], r["snr"]) == (None, 0, math.inf)
            continue
        dtype = grad_dtype if r["tensor"] == "grad_output" else oracle.E4M3
        rounded = oracle.round_trip(
            tensor, dtype, pair[list(sides).index(r["tensor"])], power_of_two
        )
        assert (r["flushed"], r["snr"]) == pytest.approx(figures(tensor, rounded), rel=1e-4)
        scale = r["amax"] / oracle.largest(dtype)
        assert r["scale"] == pytest.approx(
            2 ** math.ceil(math.log2(scale)) if power_of_two else scale
        )
    for r, *both in zip(report.records(), records[::2], records[1::2], strict=True):
        assert r["snr"] == min(cast["snr"] for cast in both)
        assert r["flushed"] == max(cast["flushed"] for cast in both)
    assert json.loads(json.dumps(records)) == records


def test_a_stale_state_clips_and_is_left_as_it_was():
    model = fp8fn.transform(nn.Linear(4, 3), "delayed")
    params, state = model.init()
    observed = torch.func.grad(lambda s: model.apply(params, s, torch.ones(2, 4)).sum())(state)
    state = fp8fn.update_state(state, observed)
    before = fp8fn.update_state(model.init_state(), observed)
    x = torch.tensor([[1.75, 1.0, 0.0, 0.0], [2.0, -100.0, 0.0, 0.0]])  # the scale allows 1.75
    report = numerics.report(model, params, state, x, loss=lambda y: 9 * y.sum(), compare="rowwise")
    seen = by_tensor(report)
    assert (seen["input"]["scale"], seen["input"]["clipped"]) == (2**-8, 0.5)
    assert seen["input"]["snr"] == pytest.approx(figures(x, x.clamp(-1.75, 1.75))[1], abs=1e-4)
    assert (seen["weight"]["clipped"], seen["grad_output"]["clipped"]) == (0, 1)
    assert report.suggest() == {"*": "delayed", "": "rowwise"}
    assert_same(state, before)


class Tangle(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.tied, self.never, self.aside = (nn.Linear(8, 8) for _ in range(4))
        self.skipped, self.frozen = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
        self.tied.weight = self.twice.weight

    def forward(self, x):
        with torch.no_grad():
            self.aside(x)
        self.never(x[:0])
        y = self.twice(self.twice(x).relu_() * 50)
        return self.frozen(self.skipped(self.tied(y))).square().mean()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_layers_that_run_twice_never_or_without_a_gradient(mode):
    module, x = Tangle(), torch.randn(5, 8)
    model = fp8fn.transform(module, "none", skip="skipped", remat="tied")
    params, state = model.init()
    with mode():
        report = numerics.report(model, params, state, x, compare="tensorwise")
    names = ("twice", "tied", "never", "aside", "skipped")
    calls = [[r["calls"] for r in by_tensor(report, name).values()] for name in names]
    assert calls == [[2, 2, 2], [1, 1, 1], [0, 0, 0], [1, 1, 0], []]
    assert by_tensor(report, "never")["input"]["snr"] is None
    casts = {r["matmul"] for r in report.records(per_matmul=True) if r["layer"] == "frozen"}
    assert casts == {"forward", "grad_input"}

    first = module.twice(x)
    second = module.twice(inner := first.relu() * 50)
    loss = module.frozen(module.skipped(module.tied(second))).square().mean()
    grads = torch.cat(torch.autograd.grad(loss, [first, second]))
    assert report.loss == pytest.approx(loss.item())
    assert by_tensor(report, "twice")["grad_output"]["amax"] == pytest.approx(
        float(grads.abs().max())
    )
    rounded = torch.cat([oracle.round_trip(t, oracle.E4M3, oracle.ONE, False) for t in (x, inner)])
    expected = figures(torch.cat([x, inner.detach()]), rounded)[1]
    assert report.records()[1]["snr"] == pytest.approx(expected, rel=1e-4)


def test_a_quantized_weight_is_read_as_stored_and_cast_only_for_backward():
    model, x = fp8fn.transform(nn.Linear(32, 24)), torch.randn(4, 32)
    params, state = model.init()
    stored = params["weight"] = fp8fn.quantize(params["weight"], block=(1, -1))
    report = numerics.report(model, params, state, x, loss=torch.var)
    casts = {(r["tensor"], r["matmul"]): r for r in report.records(per_matmul=True)}
    assert [matmul for _, matmul in casts] == ["forward", "forward", "grad_input", "grad_input"]
    assert casts["weight", "forward"]["scale"] == pytest.approx(float(stored.scale.max()))
    assert casts["weight", "forward"]["snr"] > 130  # the rounding of fp32
    values = fp8fn.dequantize(stored).T
    expected = figures(values, oracle.round_trip(values, oracle.E4M3, oracle.ROW, True))[1]
    assert casts["weight", "grad_input"]["snr"] == pytest.approx(expected, rel=1e-4)


def test_a_language_model_with_its_own_loss_remat_and_a_recipe_per_layer():
    module, tokens = tiny_llama(), torch.randint(64, (2, 24))
    recipes = {"*": "delayed", "*.down_proj": "blockwise"}
    model = fp8fn.transform(module, recipes, skip="lm_head", remat="model.layers.*")
    params, state = model.init()
    report = numerics.report(model, params, state, tokens, labels=tokens)
    records = report.records()
    assert [(r["layer"], r["calls"]) for r in records[::3]] == [(n, 1) for n in model.layers]
    assert all(r["recipe"] == ("blockwise" if "down" in r["layer"] else "delayed") for r in records)
    assert all(r["calls"] == 1 and 24 < r["snr"] < 34 for r in records)
    suggestion = report.suggest()
    again = fp8fn.transform(module, suggestion)
    assert again.recipes == model.recipes | {"lm_head": fp8fn.Recipe.named("none")}
    with pytest.raises(ValueError, match="Pass labels"):
        numerics.report(model, params, state, tokens)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_figures_do_not_depend_on_magnitude(size):
    model, x = fp8fn.transform(nn.Linear(32, 8, bias=False), "tensorwise"), torch.randn(16, 32)
    usual, extreme = (
        by_tensor(numerics.report(model, *model.init(), x * n, loss=lambda y: y.abs().mean()))
        for n in (1, size)
    )
    for key in ("snr", "loss_noise"):
        assert extreme["input"][key] == pytest.approx(usual["input"][key], rel=1e-3)


def test_zeros_are_exact_and_the_first_non_finite_tensor_is_named():
    model = fp8fn.transform(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)))
    params, state = model.init()
    params["1.weight"][0, 0] = math.inf
    report = numerics.report(model, params, state, torch.zeros(2, 4), loss=torch.sum)
    zeros, broken = by_tensor(report, "0")["input"], by_tensor(report, "1")["weight"]
    assert (zeros["amax"], zeros["flushed"], zeros["snr"]) == (0, 0, math.inf)
    assert broken["amax"] == math.inf
    assert all(math.isnan(broken[key]) for key in ("scale", "flushed", "clipped", "snr"))
    assert "not finite is the weight of '1'" in str(report)
    with pytest.raises(ValueError, match="the weight of '1' is not finite"):
        report.suggest()


def test_loss_noise_is_near_the_exact_first_order_figure():
    layer, x, labels = nn.Linear(64, 48), torch.randn(128, 64), torch.randint(48, (128,))
    x[0] *= 30
    model = fp8fn.transform(layer)
    report = numerics.report(model, *model.init(), x, loss=lambda y: F.cross_entropy(y, labels))
    weight = layer.weight.detach().double()
    grad = (layer(x).detach().softmax(1) - F.one_hot(labels, 48)) / 128
    x8, weight8 = (oracle.round_trip(t, oracle.E4M3, oracle.ROW, True) for t in (x, weight))
    changes = {"input": (x8 - x) @ weight.T, "weight": x.double() @ (weight8 - weight).T}
    for tensor, change in changes.items():
        exact = (grad * change).norm() * 128**0.5 / report.loss
        assert by_tensor(report)[tensor]["loss_noise"] == pytest.approx(float(exact), rel=0.15)


def test_following_the_suggestion_removes_the_error_that_outliers_cause():
    module = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    with torch.no_grad():
        module[0].weight[0] *= 1e6  # one huge feature, which the next layer undoes
        module[1].weight[:, 0] /= 1e6
    x, held_out = torch.randn(2, 64, 256)
    model = fp8fn.transform(module, "tensorwise")
    params, state = model.init()
    report = numerics.report(
        model, params, state, x, loss=torch.var, compare=["rowwise", "blockwise"], isolate=True
    )
    suggestion = report.suggest()
    assert suggestion == {"*": "tensorwise", "0": "none", "1": "none"}
    assert error(model.apply(params, state, held_out), module(held_out)) > 0.5
    better = fp8fn.transform(module, suggestion)
    assert error(better.apply(params, state, held_out), module(held_out)) < 0.06
    assert report.suggest(min_snr=0, max_flushed=1, max_loss_noise=1e9) == {"*": "tensorwise"}


def test_a_finer_recipe_is_preferred_to_high_precision():
    module, x = nn.Sequential(), torch.randn(16, 32)
    module.add_module("a[0]", nn.Linear(32, 32).requires_grad_(False))
    module.extend([nn.LayerNorm(32), nn.Linear(32, 32)])
    x[3] *= 1e6
    model = fp8fn.transform(module, "tensorwise")
    compare = ["delayed", "rowwise", "mxfp8"]
    report = numerics.report(model, *model.init(), x, loss=torch.var, compare=compare, isolate=True)
    assert report.loss == pytest.approx(module(x).var().item())
    recipes = fp8fn.transform(module, report.suggest()).recipes
    assert recipes == {"a[0]": fp8fn.Recipe.named("rowwise"), "2": model.recipe}


def test_a_coarser_recipe_is_not_suggested_for_being_lucky():
    layer = nn.Linear(8, 8).requires_grad_(False)
    model, x = fp8fn.transform(layer, "rowwise"), torch.full((2, 8), 1.06)  # exact only tensorwise
    layer.weight.fill_(1.06)
    report = numerics.report(model, *model.init(), x, loss=torch.sum, compare="tensorwise")
    assert all(r["snr"] > 100 for r in report.records() if not r["active"])
    assert report.suggest(min_snr=30)[""] == "none"


def test_a_remedy_is_nowhere_coarser():
    named = fp8fn.Recipe.named
    remedies = {
        own: [r for r in FP8_RECIPES if r != own and is_remedy(named(r), named(own))]
        for own in FP8_RECIPES
    }
    finer = ["rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]
    assert remedies == {
        "tensorwise": finer,
        "delayed": ["tensorwise", *finer],
        "rowwise": ["blockwise", "mxfp8"],
        "rowwise_with_gw_hp": [],
        "blockwise": ["mxfp8"],
        "mxfp8": [],
    }


def test_an_infinite_loss_has_no_loss_noise():
    model, x = fp8fn.transform(nn.Linear(4, 3)), torch.randn(2, 4)
    report = numerics.report(model, *model.init(), x, loss=lambda y: y.sum() + math.inf)
    assert all(math.isnan(by_tensor(report)[name]["loss_noise"]) for name in ("input", "weight"))
    assert str(report).splitlines()[-3].endswith("nan")


def test_dropout_leaves_the_global_generator_as_it_was():
    model, x = fp8fn.transform(nn.Sequential(nn.Linear(4, 3), nn.Dropout())), torch.randn(2, 4)
    before = torch.get_rng_state()
    numerics.report(model, *model.init(), x, loss=torch.sum)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_is_refused_as_by_apply(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    model = fp8fn.transform(Checkpointed(nn.Linear(4, 4), nn.Linear(4, 4)))
    with pytest.raises(ValueError, match=r"calls torch\.utils\.checkpoint"):
        numerics.report(model, *model.init(), torch.ones(2, 4), loss=torch.sum)


def test_compare_takes_none_and_custom_recipes_but_no_dict():
    model, mine = fp8fn.transform(nn.Linear(4, 3)), fp8fn.Recipe(grad_weight=None)

    def report(compare):
        return numerics.report(
            model, *model.init(), torch.ones(2, 4), loss=torch.sum, compare=compare
        )

    assert report(None).records() == report(()).records()
    found = report(mine)
    assert found.records()[1]["recipe"] == repr(mine)
    assert (str(found).count("custom 1"), str(found).count(repr(mine))) == (5, 1)
    for compare in ({"*": "mxfp8"}, [{"*": "mxfp8"}]):
        with pytest.raises(TypeError, match="compare takes names and Recipes, not dict"):
            report(compare)


def test_a_layer_that_dominates_the_loss_noise_is_found_though_its_snr_is_usual():
    class Branches(nn.ModuleList):
        def forward(self, x):
            return sum(layer(x) * gain for layer, gain in zip(self, (1, 1, 9, 1), strict=True))

    model = fp8fn.transform(Branches(nn.Linear(32, 4) for _ in range(4)))
    report = numerics.report(model, *model.init(), torch.randn(64, 32), loss=torch.var)
    assert min(r["snr"] for r in report.records()) > 29
    assert report.suggest() == {"*": "rowwise", "2": "none"}
    assert str(report.table(worst=1)).splitlines()[2].startswith("2 ")


def test_no_layers_tensors_are_kept():
    x = torch.randn(256, 64)

    def peak(depth):
        model = fp8fn.transform(nn.Sequential(*(nn.Linear(64, 64) for _ in range(depth))))
        params, state = model.init()
        return peak_bytes(lambda: numerics.report(model, params, state, x, loss=torch.sum))

    assert (peak(6) - peak(2)) / 4 < 0.2 * x.nbytes


def test_tables_show_the_figures_and_escape_names():
    module = nn.Sequential()
    module.add_module("<b>&\x1b[bold]世界\u202e\n", nn.Linear(2, 2))
    model = fp8fn.transform(module, "tensorwise")
    report = numerics.report(model, *model.init(), torch.tensor([[896, 1e-4]]), loss=torch.sum)
    row = str(report).splitlines()[2].split()
    assert row[:7] == [
        r"<b>&\x1b[bold]世界\u202e\n",
        "input",
        "tensorwise",
        "896",
        "2",
        "50.00%",
        "0",
    ]
    assert "&lt;b&gt;&amp;" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({}, 2, "not a loss"),
        ({"loss": lambda y: y}, 2, r"returned \[2, 3\]"),
        ({"loss": lambda y: y.detach().sum()}, 2, "no gradient"),
        ({"loss": torch.sum}, 0, "no converted layer ran"),
        ({"loss": torch.sum, "compare": ["fine"]}, 2, "Unknown recipe"),
    ],
)
def test_mistakes_are_named(options, rows, message):
    model = fp8fn.transform(nn.Linear(4, 3))
    with pytest.raises(ValueError, match=message):
        numerics.report(model, *model.init(), torch.ones(rows, 4), **options)


def test_a_mesh_of_one_rank_gives_the_same_report():
    module, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    models = fp8fn.transform(module), parallel.parallelize(module, parallel.make_mesh(dp=1))
    plain, meshed = (numerics.report(m, *m.init(), x, loss=torch.var).records() for m in models)
    assert plain == meshed


def test_a_mesh_of_several_ranks_is_refused():
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    model = parallel.parallelize(nn.Sequential(nn.Linear(8, 8)), parallel.make_mesh(dp=2))
    with pytest.raises(ValueError, match="mesh of 2 ranks"):
        numerics.report(model, *model.init(), torch.ones(4, 8), loss=torch.sum)
