"""`--pp`, against one process with the same microbatches."""

import pytest

from tests.cli.commands import SMALL, assert_refused, curve, fp8fn, tiny_run, train, train_on


@pytest.mark.slow
@pytest.mark.ranks
def test_stages_train_as_one_process_and_their_checkpoint_resumes_on_another_mesh(tmp_path):
    flags = [*tiny_run(tmp_path), "--recipe", "none", "--batch-size", 5, "--accumulate", 2]
    train_on(1, *flags, "--out", "alone")
    output = train_on(4, *flags, "--pp", 2, "--dp", 2, "--steps", 2, "--out", "stages")
    assert "in stages of 1, 1 blocks: 1F1B, 2 microbatches" in output
    train_on(2, "--resume", "--steps", 3, "--tp", 2, "--out", "stages")
    assert curve(tmp_path / "stages") == pytest.approx(curve(tmp_path / "alone"), rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stages", 2], "--stages needs --pp"),
        (["--pp", 2, "--stages", "1,x"], "--stages is a positive number"),
        (["--pp", 2, "--stages", 3], "3 stages, which is no multiple of --pp 2"),
        (["--pp", 2, "--stages", 4, "--accumulate", 3], "--accumulate must be a multiple of"),
        (["--pp", 2, "--dp", 2], "--pp 2 and --dp 2 split each batch into 4 parts"),
        (["--pp", 2, "--stages", "50,1"], "the stages have 51 blocks in all"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message):
    assert_refused(train(*SMALL, *flags), message)


@pytest.mark.slow
def test_estimate_shows_the_bubble(tmp_path):
    result = fp8fn("estimate", *tiny_run(tmp_path)[:2], "--pp", 2, "--accumulate", 4)
    assert "Step: 4 x 32 tokens" in result.output
    assert "bubble" in result.output
