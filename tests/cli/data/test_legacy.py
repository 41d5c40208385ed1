"""Runs whose folder has version 1. The numbers were printed by release 6e6e71d."""

import json
import zlib
from pathlib import Path

import pytest

from fp8fn.cli import models
from fp8fn.cli.data import load_batches

LINES = [f"Line {n} é" + " of text" * (n % 7) + "\n \n" * (n % 3 == 0) for n in range(400)]
TEXT = "\n".join(LINES)
RECORDS = [{"text": line * (n % 50 > 0), "messages": []} for n, line in enumerate(LINES)]


@pytest.mark.parametrize(
    ("name", "content", "checksum", "of_batches"),
    [
        ("a.txt", TEXT, 1202966193, 2943177281),
        ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS)), 4196414232, 4283448041),
        ("a.csv", f"text\n{TEXT}", 1186221690, 933996133),
    ],
    ids=["text with blank lines", "JSON Lines", "a table read as text"],
)
def test_old_run_keeps_its_tokens_and_their_order(name, content, checksum, of_batches):
    Path(name).write_text(content)
    sizes = {"batch_size": 3, "seq_len": 16, "seed": 5}
    data = load_batches(models.small_llama(), ["never read", name], **sizes, version=1)
    batches = [*(data[step] for step in (0, 1, 2, 500, 5000, 50_000)), *data.held_out(999)]
    fields = [[None if x is None else x.tolist() for x in batch] for batch in batches]
    assert (data.checksum, zlib.crc32(json.dumps(fields).encode())) == (checksum, of_batches)
