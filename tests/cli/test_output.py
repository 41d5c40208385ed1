"""Whatever a user's names, paths and data hold, the command prints them as text."""

import re
from pathlib import Path

import pytest

from tests.cli.commands import fp8fn, tiny_run
from tests.support import tiny_llama

ODD = "é[bold]:dog:\x1b[2J\x9b\r\u202e"
SHOWN = r"é[bold]:dog:\x1b[2J\x9b\r\u202e"


def assert_is_text(result, exit_code, shown=SHOWN):
    assert result.exit_code == exit_code, result.output
    assert shown in result.output
    assert not re.search("[\x1b\x9b\u202e]", result.output)


@pytest.mark.slow
def test_folders_with_escape_codes_are_used_as_they_are_and_shown_as_text(tmp_path):
    flags = [*tiny_run(tmp_path, tiny_llama(num_hidden_layers=1)), "--steps", 1, "--out", ODD]
    assert_is_text(fp8fn("train", *flags), 0)
    assert_is_text(fp8fn("train", *flags), 1)
    assert_is_text(fp8fn("export", ODD, f"{ODD}/served"), 0)
    assert Path(ODD, "served/config.json").exists()


@pytest.mark.parametrize(
    "args",
    [
        ["train", "--data", ODD],
        ["train", "--model", f"./{ODD}"],
        ["inspect", "--data", ODD],
        ["export", ODD, "out"],
        ["estimate", "--model", f"./{ODD}"],
        ["doctor", "--device", ODD],
    ],
)
def test_error_shows_an_argument_as_text(args):
    assert_is_text(fp8fn(*args), 1)


@pytest.mark.parametrize("args", [[ODD], ["train", f"--{ODD}"], ["train", ODD]])
def test_usage_error_shows_an_argument_as_text(args):
    assert_is_text(fp8fn(*args), 2, "[bold]")


def test_error_shows_a_line_of_data_as_text():
    Path("data.jsonl").write_text('"世界\u202e\x9b[bold]"', encoding="utf-8")
    assert_is_text(fp8fn("train", "--data", "data.jsonl"), 1, r'"世界\u202e\x9b[bold]"')
