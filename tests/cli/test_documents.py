import json

import pytest
import torch

from fp8fn.cli import UserError
from fp8fn.cli.batches import Batches
from fp8fn.cli.documents import read_documents

LINES = ["Grüße, 世界", "  an indented\u2028line", "the end"]
FORMS = {
    "clean": lambda text: text.encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "joined files with BOMs": lambda text: text.replace("\n", "\n\ufeff").encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \t\n")).encode(),
    "UTF-16 and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 LE without BOM": lambda text: text.encode("utf-16-le"),
    "UTF-16 BE without BOM": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["data.txt", "data.jsonl", "records-without-a-suffix"])
def test_file_reads_the_same_however_it_was_saved(form, name, tmp_path):
    records = [json.dumps({"id": 1, "text": line}, ensure_ascii=False) for line in LINES]
    lines, expected = (LINES, ["\n".join(LINES)]) if name == "data.txt" else (records, LINES)
    (tmp_path / name).write_bytes(FORMS[form]("\n".join(lines) + "\n"))
    assert read_documents(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "holds no text"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: the byte 0xe9 is not valid UTF-8"),
        ("a.txt", b"\0\0\0\0data", "not a text file"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: Unterminated string"),
        ("a.jsonl", b'{"body": "a"}', 'line 1: there is no "text" field, only ."body".'),
        ("a.jsonl", b'{"text": null}', "must be a string, not null"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.json", b'[{"text": "a"}]', "is one JSON array"),
        ("a.json", b'[\n  {"text": "a"}\n]', "is one JSON array"),
        ("a.jsonl", b'["a"]\n["b"]', "line 1: expected an object"),
        pytest.param("a.jsonl", b"1" * 5000, "line 1: expected an object", id="long number"),
    ],
)
def test_unreadable_file_is_named_with_the_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_documents(tmp_path / name)


@pytest.mark.parametrize("character", "1[")
def test_text_may_begin_with_a_line_that_is_too_much_for_the_json_parser(character, tmp_path):
    (tmp_path / "a.txt").write_text(character * 5000 + "\nmore")
    assert read_documents(tmp_path / "a.txt") == [character * 5000 + "\nmore"]


def test_each_pass_covers_the_training_data_once_and_never_the_held_out_end():
    def batches(seed):
        return Batches([list(range(85))], "x", batch_size=5, seq_len=4, seed=seed)

    data = batches(0)
    passes = [torch.cat([data[i].labels for i in range(start, start + 4)]) for start in (0, 4)]
    assert all(sorted(p.flatten().tolist()) == list(range(1, 81)) for p in passes)
    assert data.held_out.labels.tolist() == [[81, 82, 83, 84]]
    assert not torch.equal(*passes)
    assert torch.equal(batches(0)[5].tokens, data[5].tokens)
    assert not torch.equal(batches(1)[5].tokens, data[5].tokens)
