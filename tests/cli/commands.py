"""Running the command: here, on the ranks that tests share, or as a process of its own."""

import json
import os
import re
import sys

import pytest
import tokenizers
import transformers
from typer.testing import CliRunner

from fp8fn.cli import models
from fp8fn.cli.app import app
from tests.ranks import on_ranks
from tests.support import tiny_llama

SMALL = ["--steps", "3", "--batch-size", "3", "--seq-len", "16"]
TRAIN = [sys.executable, "-m", "fp8fn", "train"]
WORDS = ["<eos>", "<unk>", "the", "a", "of", "is"]


def fp8fn(*args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "BYTES_IN_SAMPLE", 4)
        patch.setattr(models, "TOKENS_IN_SAMPLE", 2)
        return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def train(*args):
    return fp8fn("train", *args)


def train_on(ranks, *args):
    """The output of a run that must succeed. On several ranks, it joins their job."""

    def run(folder):
        os.chdir(folder)
        result = train(*args)
        assert result.exit_code == 0, result.output
        return result.output

    folder = os.getcwd()  # noqa: PTH109
    return run(folder) if ranks == 1 else on_ranks(ranks, run, folder)[0]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def curve(folder):
    """Each step's number, loss and gradient norm, end to end."""
    return [row[key] for row in metrics(folder) for key in ("step", "loss", "grad_norm")]


def save_model(folder, module=None, tokenizer=True):
    (module or tiny_llama(max_position_embeddings=32)).save_pretrained(folder)
    if tokenizer:
        vocabulary = {word: i for i, word in enumerate(WORDS)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        backend = transformers.TokenizersBackend(tokenizer_object=words, eos_token="<eos>")
        backend.save_pretrained(folder)
    return folder


def tiny_run(folder, module=None):
    """The flags for a model and JSON Lines that are made in `folder`."""
    texts = (" ".join(WORDS[2 + n * k % 4] for k in range(2 + n % 7)) for n in range(60))
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    return [
        "--model",
        save_model(folder / "model", module),
        "--data",
        folder / "data.jsonl",
        *SMALL,
    ]


def assert_refused(result, message):
    assert result.exit_code == 1
    assert re.search(f"^error: .*{message}.*$", result.stderr, re.M), result.stderr
