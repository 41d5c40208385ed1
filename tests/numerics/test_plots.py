import math

import numpy as np
import pytest
import torch
from matplotlib.text import Text
from torch import nn

import fp8fn
from fp8fn import numerics


def blocks(count):
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(count)))


def report_on(module, x, recipe="tensorwise", **options):
    model = fp8fn.transform(module, recipe)
    return numerics.report(model, *model.init(), x, loss=torch.var, **options)


def test_the_map_sets_layers_out_by_block_and_kind():
    report = report_on(blocks(5), torch.randn(4, 8), compare=["rowwise"])
    figure = numerics.plot_snr(report)
    panel = figure.axes[5]
    assert (panel.get_title(), figure.axes[7].get_ylabel()) == ("weight", "rowwise")
    ratios = [r["snr"] for r in report.records() if r["tensor"] == "weight" and not r["active"]]
    np.testing.assert_array_equal(panel.images[0].get_array().T.flatten(), ratios)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["*.0", "*.1"]


def test_flushed_and_clipped_shares_cover_as_much_of_a_cell():
    model = fp8fn.transform(nn.Linear(4, 3), "delayed")
    params, state = model.init()
    observed = torch.func.grad(lambda s: model.apply(params, s, torch.ones(2, 4)).sum())(state)
    x = torch.tensor([[1e-9, 1e-9, 1e-9, 1e-9], [1e-9, 1.0, 1.0, 2.0]])  # the scale allows 1.75
    report = numerics.report(model, params, fp8fn.update_state(state, observed), x, loss=torch.sum)
    panel = numerics.plot_snr(report).axes[0]
    assert panel.get_ylim() == (0.5, -0.5)
    spans = [sorted(set(bars.get_paths()[0].vertices[:, 1])) for bars in panel.collections]
    assert spans == [[0.5 - 5 / 8, 0.5], [-0.5, -0.5 + 1 / 8]]


def test_magnitudes_are_counted_by_binade_after_scaling():
    x = torch.tensor([[896.0, -3.0, 2.0, 0.0, 1e-4, 0, 0, 0]])  # the scale is 2
    for source, layer in ((x, None), (report_on(blocks(1), x), "0.0")):
        (axes,) = numerics.plot_magnitudes(source, layer, recipes=["tensorwise"]).axes
        counts, edges, _ = axes.patches[0].get_data()
        assert {e: n for e, n in zip(edges, counts, strict=False) if n} == {-15: 1, 0: 2, 8: 1}
        assert "25.0% flushed" in axes.get_legend().get_texts()[0].get_text()


def test_a_report_without_finite_values_still_plots():
    report = report_on(blocks(1), torch.full((2, 8), math.nan), compare=["none"])
    figure = numerics.plot_snr(report)
    assert len(figure.axes[0].lines[0].get_xdata()) == 2  # the crosses
    assert figure._repr_png_().startswith(b"\x89PNG")
    texts = numerics.plot_magnitudes(report).axes[0].texts
    assert texts[0].get_text() == "The tensor is not finite."


def test_scales_come_from_states_or_from_reports():
    layer, sizes = nn.Linear(8, 8), (448.0, 448.0 * 8, 448.0 / 4)
    model = fp8fn.transform(layer, "delayed")
    params, state = model.init(history=1)
    states, reports = [state], {}
    for step, size in enumerate(sizes, 1):
        x = torch.full((2, 8), size)
        observed = torch.func.grad(lambda s, x: model.apply(params, s, x).sum())(states[-1], x)
        states.append(fp8fn.update_state(states[-1], observed))
        reports[10 * step] = report_on(layer, x, "rowwise")
    figure = numerics.plot_scales(states)
    assert [axes.get_title("left") for axes in figure.axes] == ["input", "weight", "grad_output"]
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), [np.nan, 0, 3, -2])
    line = numerics.plot_scales(reports).axes[0].lines[0]
    assert line.get_xydata().tolist() == [[10, 0], [20, 3], [30, -2]]


def test_equal_scales_are_drawn_where_they_are_and_an_empty_panel_says_so():
    model = fp8fn.transform(blocks(1), "delayed")
    params, state = model.init()
    assert "No scale at any step" in numerics.plot_scales([state]).axes[0].texts[0].get_text()
    params |= {name: torch.full((8, 8), 448.0) for name in params if "weight" in name}
    observed = torch.func.grad(lambda s: model.apply(params, s, torch.ones(2, 8)).sum())(state)
    panel = numerics.plot_scales([fp8fn.update_state(state, observed)]).axes[1]
    below, above = panel.lines
    assert below.get_ydata().tolist() == above.get_ydata().tolist() == [0]
    assert below.get_linewidth() > above.get_linewidth()
    assert not panel.texts


def test_names_and_labels_are_drawn_as_text(tmp_path):
    name, module = "é$\x1b\u202e", nn.Sequential()
    module.add_module(name, nn.Linear(8, 8))
    report = report_on(module, torch.randn(2, 8))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2}')
    for figure in (
        numerics.plot_snr(report),
        numerics.plot_magnitudes(report),
        numerics.plot_scales([report]),
        numerics.plot_losses({name: tmp_path}),
    ):
        assert any(r"é\$\x1b\u202e" in text.get_text() for text in figure.findobj(Text))


def test_mistakes_are_named():
    report = report_on(blocks(1), torch.ones(2, 8))
    with pytest.raises(ValueError, match=r"no layer '0\.2'"):
        numerics.plot_magnitudes(report, "0.2")
    for source in (report, torch.ones(2, 8)):
        with pytest.raises(ValueError, match="ass tensor="):
            numerics.plot_magnitudes(source, "weight")
    with pytest.raises(ValueError, match="List it in compare"):
        numerics.plot_magnitudes(report, recipes="mxfp8")
    with pytest.raises(ValueError, match="holds no scales"):
        numerics.plot_scales([{}, {}])
    with pytest.raises(TypeError, match="'input' is not a step"):
        numerics.plot_scales(fp8fn.init_linear_state())
