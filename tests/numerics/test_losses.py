import json
import math
import subprocess
import sys

import numpy as np
import pytest

from fp8fn import numerics


def write(path, *points, tail=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in points)
    path.write_text("".join(lines) + tail)
    return path


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_torn_line_is_left_out_and_the_later_attempt_counts(tmp_path):
    points = [(1, 5), (2, 4), (3, 9), (4, 9), (5, 9), (3, 3), (4, 2)]
    write(tmp_path / "metrics.jsonl", *points, tail='{"step": 5, "lo')
    with pytest.warns(UserWarning, match="3 of the 7 points .* line 6 goes back to step 3"):
        (line,) = numerics.plot_losses(tmp_path).axes[0].lines
    assert line.get_xydata().tolist() == [[1, 5], [2, 4], [3, 3], [4, 2]]


def test_values_that_are_not_finite_are_marked_and_stay_out_of_the_mean(tmp_path):
    file = write(tmp_path / "a.jsonl", (1, 4), (2, None), (3, 2), (4, 3), (5, math.inf))
    figure = numerics.plot_losses(file, smooth=3)
    curve, crosses, _ = figure.axes[0].lines
    np.testing.assert_array_equal(curve.get_ydata(), [4, np.nan, 3, 2.5, np.nan])
    assert crosses.get_xdata().tolist() == [2, 5]
    assert legend(figure) == ["a.jsonl", "not finite"]


@pytest.mark.filterwarnings("error:plot_losses")
def test_a_header_is_skipped_and_strings_may_say_that_a_value_is_not_finite(tmp_path):
    file = write(tmp_path / "a.jsonl", (1, 4), (2, "nan"), (3, "-Infinity"), (4, "inf"))
    file.write_text('{"config": {"lr": 1}}\n' + file.read_text())
    curve, crosses, _ = numerics.plot_losses(file).axes[0].lines
    assert (curve.get_ydata()[0], crosses.get_xdata().tolist()) == (4, [2, 3, 4])
    with pytest.warns(UserWarning, match='1 of the 2 points .* line 2 has no "step"'):
        numerics.plot_losses(write(file, (1, 4), tail='{"loss": 3}\n'))


def test_labels_tell_runs_apart_and_seeds_share_a_colour(tmp_path):
    files = [write(tmp_path / name / "0" / "metrics.jsonl", (1, 1)) for name in ("_a", "b")]
    assert legend(numerics.plot_losses(files)) == ["_a/0", "b/0"]
    figure = numerics.plot_losses({"$\\both$": files, "one": files[0]})
    assert [line.get_color() for line in figure.axes[0].lines] == ["C0", "C0", "C1"]
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no whole line with 'loss'"),
        ('{"step"\n{"step": 2, "loss": 1}\n', "line 1, is not JSON"),
        ('{"loss": 1}\n', "no whole line with 'loss' and a step"),
        ('{"step": 1, "train_loss": 1}\n', "keys are 'step', 'train_loss'"),
        ('{"step": "a", "loss": 1}\n', 'line 1, has no number for "step"'),
        ('{"step": 1, "loss": "low"}\n', "line 1, has 'low'"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        numerics.plot_losses(write(tmp_path / "metrics.jsonl", tail=text))


@pytest.mark.slow
def test_matplotlib_is_needed_only_to_plot_and_is_left_as_it_was(tmp_path):
    code = """
import sys
sys.modules["matplotlib"] = None
from fp8fn import numerics
try:
    numerics.plot_losses(sys.argv[1])
except ImportError as error:
    print(error)
del sys.modules["matplotlib"]
import matplotlib
before = dict(dict.items(matplotlib.rcParams))
numerics.plot_losses(sys.argv[1])._repr_png_()
assert dict(dict.items(matplotlib.rcParams)) == before and "matplotlib.pyplot" not in sys.modules
"""
    file = write(tmp_path / "metrics.jsonl", (1, 1))
    done = subprocess.run([sys.executable, "-c", code, file], stdout=subprocess.PIPE, check=True)
    assert b"plot_losses needs matplotlib" in done.stdout
