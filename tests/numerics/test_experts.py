"""The report on mixtures of experts."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
import transformers

import fp8fn
from fp8fn import numerics
from fp8fn.numerics import _layer
from tests import oracle
from tests.experts import VOCABULARY, tiny_moe
from tests.numerics.support import figures, wide_ranged
from tests.support import FP8_RECIPES, error

EXPERTS = "model.layers.1.mlp.experts"


def three_experts(transposed):
    @transformers.integrations.use_experts_implementation(
        has_gate=False, is_transposed=transposed, has_bias=True
    )
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn = torch.nn.ReLU()
            for name, (n, k) in {"up_proj": (12, 16), "down_proj": (16, 12)}.items():
                shape = (3, k, n) if transposed else (3, n, k)
                setattr(self, name, torch.nn.Parameter(torch.randn(shape)))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(3, n)))

    return Experts(transformers.PreTrainedConfig())


class Routed(torch.nn.Module):
    """Three experts with biases. Each token goes to one, by `sizes`, and their order is mixed."""

    def __init__(self, sizes, transposed=False):
        super().__init__()
        self.experts = three_experts(transposed)
        self.chosen = torch.arange(3).repeat_interleave(torch.tensor(sizes))
        self.chosen = self.chosen[torch.randperm(sum(sizes))].tolist()

    def forward(self, x):
        return self.experts(x, torch.tensor(self.chosen)[:, None], torch.ones(len(x), 1))

    def rows(self, x, expert):
        return x[torch.tensor(self.chosen) == expert]


def select(records, **wanted):
    return [r for r in records if all(r.get(key) == value for key, value in wanted.items())]


@pytest.mark.slow
@pytest.mark.parametrize(("transposed", "batch"), [(False, 2**19), (True, 1)])
def test_every_cast_of_every_expert_matches_the_oracle(transposed, batch, monkeypatch):
    monkeypatch.setattr(_layer, "_BATCH", batch)
    module, grad = Routed([5, 0, 135], transposed), wide_ranged(140, 16)
    x, own, tensors = wide_ranged(140, 16), module.experts, {}
    for e in range(3):
        up, down = (w[e].T if transposed else w[e] for w in (own.up_proj, own.down_proj))
        early = F.linear(module.rows(x, e), up, own.up_proj_bias[e])
        last = module.rows(grad, e)
        tensors["experts.gate_up", e] = module.rows(x, e), up, last @ down * (early > 0)
        tensors["experts.down", e] = early.relu(), down, last
    model = fp8fn.transform(module, "rowwise")
    options = {"loss": lambda y: (y * grad).sum(), "compare": FP8_RECIPES, "isolate": True}
    report = numerics.report(model, *model.init(), x, **options)

    records = report.records(per_matmul=True, per_expert=True)
    assert len(records) == 2 * 3 * 6 * len(FP8_RECIPES)
    for r in records:
        rows, weight, g = (tensor.detach() for tensor in tensors[r["layer"], r["expert"]])
        operands = {
            "forward": {"input": rows, "weight": weight},
            "grad_input": {"grad_output": g, "weight": weight.T},
            "grad_weight": {"grad_output": g.T, "input": rows.T},
        }
        grad_dtype, power_of_two, *matmuls = oracle.RECIPES[r["recipe"]]
        pair, sides = matmuls[list(operands).index(r["matmul"])], operands[r["matmul"]]
        tensor = sides[r["tensor"]]
        if not tensor.numel():
            assert (r["calls"], r["amax"], r["snr"]) == (0, None, None)
        elif pair is not None:
            dtype = grad_dtype if r["tensor"] == "grad_output" else oracle.E4M3
            block = pair[list(sides).index(r["tensor"])]
            expected = figures(tensor, oracle.round_trip(tensor, dtype, block, power_of_two))
            assert (r["flushed"], r["snr"]) == pytest.approx(expected, rel=1e-4)
    for r in report.records():
        each = select(records, layer=r["layer"], tensor=r["tensor"], recipe=r["recipe"], calls=1)
        assert r["snr"] == min(one["snr"] for one in each)
        assert r["flushed"] == max(one["flushed"] for one in each)
    assert json.loads(json.dumps(records)) == records
    assert "Experts without tokens, of which only weights are measured: 1." in repr(report)


def test_loss_noise_of_experts_adds_up_and_follows_its_formula():
    module, x, grad = Routed([1, 0, 1]), torch.randn(2, 16), torch.randn(2, 16)
    model, own = fp8fn.transform(module, "none"), module.experts
    options = {"loss": lambda y: (y * grad).sum(), "compare": "tensorwise"}
    report, variances = numerics.report(model, *model.init(), x, **options), []
    for e in (0, 2):
        hidden = own.act_fn(F.linear(module.rows(x, e), own.up_proj[e], own.up_proj_bias[e]))
        weight = own.down_proj[e].detach()
        lost = oracle.round_trip(weight, oracle.E4M3, oracle.ONE, False) - weight
        variances.append((hidden.double() @ lost.T * module.rows(grad, e)).square().sum().item())
    wanted = {"layer": "experts.down", "tensor": "weight", "recipe": "tensorwise"}
    records = select([*report.records(per_expert=True), *report.records()], **wanted)
    expected = [variances[0], 0, variances[1], sum(variances)]
    assert [r["loss_noise"] for r in records] == pytest.approx(
        [math.sqrt(2 * variance) / abs(report.loss) for variance in expected], rel=1e-4
    )


@pytest.mark.slow
def test_one_bad_expert_of_many_is_named_and_its_module_gets_a_finer_recipe():
    module, tokens = tiny_moe("qwen3_moe", num_experts=128), torch.randint(VOCABULARY, (1, 4))
    model = fp8fn.transform(module, "tensorwise", skip="*.0.mlp.experts")
    params, state = model.init()
    counts = model.apply_with_load(params, state, model.buffers, tokens)[1].counts[EXPERTS]
    bad = int((counts == 0).nonzero()[-1])  # so that the pass stays as it is
    params[f"{EXPERTS}.down_proj"][bad, 0, 0] = 1e6
    report = numerics.report(model, params, state, tokens, labels=tokens, compare="mxfp8")
    (record,) = select(report.records(), layer=f"{EXPERTS}.down", tensor="weight", active=True)
    assert record["expert"] == bad
    assert record["flushed"] > 0.9
    lines = repr(report.table(worst=1)).splitlines()
    assert any(line.startswith(f"{EXPERTS}.down") for line in lines)
    assert any("weight" in line and line.endswith(f" {bad}") for line in lines)
    limits = {"max_flushed": 0.1, "min_snr": 15, "max_loss_noise": 1}
    recipes = fp8fn.transform(module, report.suggest(**limits)).recipes
    assert recipes[EXPERTS] == fp8fn.Recipe.named("mxfp8")
    assert recipes["model.layers.0.mlp.experts"] == fp8fn.Recipe.named("none")

    params[f"{EXPERTS}.down_proj"][bad, 0, 0] = math.inf
    report = numerics.report(model, params, state, tokens, labels=tokens)
    with pytest.raises(ValueError, match=f"the weight of expert {bad} in '{EXPERTS}.down' is not"):
        report.suggest()
    each = select(report.records(per_expert=True), layer=f"{EXPERTS}.down", tensor="weight")
    assert [r["expert"] for r in each if math.isnan(r["snr"])] == [bad]


def warm(model, params, x):
    state = model.init_state()
    observed = torch.func.grad(lambda state: model.apply(params, state, x).sum())(state)
    return fp8fn.update_state(state, observed)


def test_each_expert_clips_at_its_own_delayed_scale():
    module = Routed([2, 3, 4])
    model, sizes = fp8fn.transform(module, "delayed"), torch.tensor([1.0, 4.0, 64.0])
    params, _ = model.init()
    state = warm(model, params, sizes[module.chosen, None].expand(9, 16))
    report = numerics.report(model, params, state, torch.full((9, 16), 3.0), loss=torch.sum)
    wanted = {"layer": "experts.gate_up", "tensor": "input"}
    records = select([*report.records(per_expert=True), *report.records()], **wanted)
    assert [(r["expert"], r["scale"], r["clipped"]) for r in records] == [
        (0, 2**-8, 1),
        (1, 2**-6, 0),
        (2, 2**-2, 0),
        (0, 2**-2, 1),
    ]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_stored_stack_is_cast_again_only_for_other_blocks(transposed):
    module, x = Routed([2, 3, 4], transposed).requires_grad_(False), torch.randn(9, 16)
    model = fp8fn.transform(module, "rowwise_exact")
    params, state = model.init()
    params = model.quantize_frozen(params)
    report = numerics.report(model, params, state, x, loss=torch.sum, compare="tensorwise")
    stack = fp8fn.dequantize(params["experts.down_proj"])
    weight = stack[1].T if transposed else stack[1]
    records = select(report.records(per_matmul=True, per_expert=True), expert=1)
    assert not select(records, matmul="grad_weight")
    snrs = [r["snr"] for r in select(records, layer="experts.down", tensor="weight")]
    assert snrs[0] > 120
    blocks = [(-1, 1), oracle.ONE, oracle.ONE]
    rounded = [oracle.round_trip(weight, oracle.E4M3, block, False) for block in blocks]
    assert snrs[1:] == pytest.approx([figures(weight, each)[1] for each in rounded], rel=1e-4)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "llama4_text"])
@pytest.mark.filterwarnings("error:transform")
def test_an_isolated_pass_has_the_models_own_loss_and_the_advice_converts(family):
    module, tokens = tiny_moe(family), torch.randint(VOCABULARY, (2, 8))
    model = fp8fn.transform(module, "rowwise", remat="model.layers")
    report = numerics.report(model, *model.init(), tokens, labels=tokens, isolate=True)
    assert error(torch.tensor(report.loss), module(tokens, labels=tokens).loss) < 1e-5
    assert report._tokens == 16
    seen = {r["layer"] for r in report.records() if r["calls"] and "expert" in r}
    modules = [name for name in model.layers if name.endswith(".experts")]
    assert seen == {f"{name}.{part}" for name in modules for part in ("gate_up", "down")}
    recipes = fp8fn.transform(module, report.suggest(min_snr=60)).recipes
    assert {recipes[name] for name in modules} == {fp8fn.Recipe.named("none")}


@pytest.mark.slow
def test_plots_show_both_layers_of_experts():
    model, x = fp8fn.transform(Routed([2, 0, 4]), "delayed"), torch.ones(6, 16)
    params, _ = model.init()
    state = warm(model, params, x)
    report = numerics.report(model, params, state, x, loss=torch.sum)
    labels = numerics.plot_snr(report).axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == ["experts.gate_up", "experts.down"]
    steps = numerics.plot_magnitudes(report, "experts.down", "weight").axes[0].patches[0]
    assert steps.get_data().values.sum() == 3 * 16 * 12
    for history in ([state], [report]):
        assert -8 in [
            y for line in numerics.plot_scales(history).axes[0].lines for y in line.get_ydata()
        ]
