import csv
import gzip
import io
import json
import os
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from fp8fn.cli import UserError
from fp8fn.cli.data.corpus import load_corpus
from fp8fn.cli.data.records import RECORD_LIMIT
from tests.cli.data.sources import assistant, encoded, jsonl, marked, source, user

TEXTS = ["Grüße aus Köln, “die schöne Stadt”", 'One.\n\n  Two; "quoted"', "007", "NA", "the end"]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
MODEL = source()


def texts(*patterns):
    return [text[1:-1].removesuffix("<|im_end|>") for text in marked(MODEL, *patterns)]


def as_csv(records, **options):
    writer = csv.DictWriter(file := io.StringIO(), list(records[0]), lineterminator="\n", **options)
    writer.writeheader()
    for record in records:
        writer.writerow({k: x if isinstance(x, str) else json.dumps(x) for k, x in record.items()})
    return file.getvalue()


def as_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_parquet(records):
    table = pyarrow.Table.from_struct_array(pyarrow.array(records))
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


CONTAINERS = {
    "a.jsonl": as_jsonl,
    "a.json": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "a.csv": as_csv,
    "a.tsv": lambda records: as_csv(records, delimiter="\t"),
    "semicolons.CSV": lambda records: as_csv(records, delimiter=";"),
    "lines-without-a-suffix": as_jsonl,
    "array.txt": lambda records: json.dumps(records, ensure_ascii=False),
    "table.txt": as_csv,
}
FORMS = {
    "clean": lambda text: text.encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "joined files with BOMs": lambda text: text.replace("\n", "\n\ufeff").encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16 and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 LE without BOM": lambda text: text.encode("utf-16-le"),
    "UTF-16 BE without BOM": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_file_reads_the_same_however_it_was_saved(form):
    Path("a.txt").write_bytes(FORMS[form]("\n".join(TEXTS) + "\n"))
    assert texts("a.txt") == ["\n".join(TEXTS)]
    for name, container in CONTAINERS.items():
        Path(name).write_bytes(FORMS[form](container(RECORDS)))
        assert texts(name) == TEXTS, name


CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
OTHER_CALL = {"type": "function", "function": {"name": "g", "arguments": {"b": "x"}}}


@pytest.mark.parametrize(
    "records",
    [
        RECORDS,
        [{"messages": [user(text), assistant(text)]} for text in TEXTS],
        [{"messages": [user("a"), assistant("", tool_calls=[x])]} for x in (CALL, OTHER_CALL)],
        [{"prompt": [user(text)], "completion": [assistant(text)]} for text in TEXTS],
        [{"instruction": "a", "input": text, "output": "b"} for text in ["", *TEXTS]],
        [{"input_ids": [5, 6, n], "labels": [-100, 6, n]} for n in range(3)],
    ],
    ids=["text", "messages", "tool calls", "prompts", "Alpaca", "token ids"],
)
def test_every_container_holds_every_kind_of_record(records):
    expected = encoded(MODEL, jsonl(records))
    files = {name: CONTAINERS[name](records).encode() for name in ("a.json", "a.csv")}
    for name, content in {**files, "a.parquet": as_parquet(records)}.items():
        Path(name).write_bytes(content)
        Path(f"{name}.gz").write_bytes(gzip.compress(content))
        assert encoded(MODEL, name) == encoded(MODEL, f"{name}.gz") == expected, name


@pytest.mark.parametrize(
    "text",
    [
        "\nimport os\n\n\ndef f():\n    return 1  \n\t\n",
        "[A link](a.md) starts this page.\n\n{not: json}",
        "Well, well\nOh, no\nYes, sir",
        "∀x∈ℝ: x²≥0 ⇒ ∑ᵢ aᵢ ≤ ∫f \x1b[0m\u2028",  # noqa: RUF001
        "1" * 5000,
        "[" * 5000,
    ],
    ids=["source", "brackets", "commas", "symbols", "long number", "deep"],
)
def test_text_is_kept_as_it_is(text):
    Path("a.txt").write_text(text + "\n")
    assert texts("a.txt") == [text]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "plain words\n" * 6000 + "A naïve café"),
        ("cp1252", "It\u2019s fine."),
        ("cp1251", "Съешь же ещё этих мягких французских булок, да выпей чаю."),
        ("cp932", "これは日本語の文章です。今日はいい天気ですね。"),
        ("utf-16", "Grüße"),
    ],
    ids=lambda value: value[:6],
)
def test_encoding_is_named_when_it_is_not_utf_8(encoding, text):
    Path("a.txt").write_bytes(text.encode(encoding))
    assert texts("a.txt") == [text]
    assert load_corpus(MODEL, ["a.txt"]).notes == [f"a.txt was read as {encoding}."]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_records_and_line_ends_may_span_blocks(name, monkeypatch):
    monkeypatch.setattr("fp8fn.cli.data.decoding._BLOCK", 64)
    records = [{"text": "é" * n + "\n\\ 1"} for n in range(1, 70)]
    Path(name).write_bytes(FORMS["CRLF"](CONTAINERS[name](records)))
    assert texts(name) == [record["text"] for record in records]


@pytest.mark.parametrize(
    "content",
    [
        "An export\n\nID;Text\n1;a, b\n;\n\n2;c\n",
        "sep=;\nid;text\n1;a, b\nid;text\n2;c",
        "text\na, b\nc\n",
        'text, id\n"a, b", 1\nc, 2\n',
        'id, text\n1,"a, b"\n2, c\n',
    ],
)
def test_table_is_read_as_people_save_it(content):
    Path("a.csv").write_text(content)
    assert texts("a.csv") == ["a, b", "c"]


def test_cell_may_hold_the_name_of_its_column():
    Path("a.csv").write_text("id,text\n1,text\n2,b\n")
    assert texts("a.csv") == ["text", "b"]


def test_files_folders_and_patterns_are_all_read_in_order():
    for name in ("b[1].jsonl", "f/b.jsonl", "f/a/z.jsonl", "f/.hidden.jsonl", "f/README.md"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        jsonl([{"text": name}], name)
    Path("f/A").symlink_to("a")
    assert texts("b[1].jsonl", "f") == ["b[1].jsonl", "f/a/z.jsonl", "f/b.jsonl"]
    assert texts("f/**/*.jsonl", "b[1].jsonl") == ["f/a/z.jsonl", "f/b.jsonl", "b[1].jsonl"]
    assert load_corpus(MODEL, ["f"]).notes == ["Not read: 1 file, such as f/README.md."]


def test_data_may_come_from_a_pipe():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:  # noqa: PTH123
        pipe.write(as_jsonl(RECORDS))
        pipe.close()
        assert texts(f"/dev/fd/{reading}") == TEXTS


IDS = np.random.default_rng(0).integers(1, 50_000, 2000).astype("<u2").tobytes()
BAD_FILES = [
    ("a.txt", b" \n\n", "holds no text"),
    ("a.txt", "é\n".encode() + b"caf\xe9\n", "line 2: the byte 0xe9 is not valid UTF-8"),
    ("a.txt", b"\0\0\0\0data", "not a text file"),
    ("a.bin", IDS, "raw numbers"),
    ("ids", IDS, "not (a )?text"),
    ("a.txt", b'["a", "b"]', "line 1: expected an object"),
    ("a.txt", b"name,age\nAda,36\nBob,41\n", 'a table: its fields are ."name", "age".'),
    ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: the JSON is not valid"),
    ("a.jsonl", b"1" * 5000, "line 1: .*too long a number"),
    ("a.json", b'[{"text": "a"},\n', "the JSON array does not end"),
    ("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-9], "ended before"),
    ("a.csv", b"id,text\n1,a\n2,b,c\n", "row 2: the header has 2 cells, but this row has 3"),
    ("a.csv", b'id,text\n1,"a\n2,b\n', "row 1: a quote is never closed"),
    ("a.csv", b'id, text\n1, "a"\n', "row 1: a space stands before the quote"),
    ("a.csv", b"id,kind\n1,text\n2,video\n", 'its fields are ."id", "kind".'),
    ("a.csv", b"text,Text\na,b\n", "two columns of one name"),
    ("a.parquet", as_parquet(RECORDS)[:-20], "as Parquet"),
    ("a.parquet", as_parquet([{"body": "a"}]), 'its fields are ."body".'),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[x[2] for x in BAD_FILES])
def test_unreadable_file_is_named_with_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        encoded(MODEL, name)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("b.txt", "No such file"), ("*.csv", "no file matches"), (".", "holds no"), ("", "empty")],
)
def test_name_that_stands_for_no_data_is_refused(pattern, message):
    with pytest.raises(UserError, match=message):
        encoded(MODEL, pattern)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_record_over_the_limit_is_refused(name):
    records = [{"text": "a"}, {"text": "a" * (RECORD_LIMIT + 1)}]
    content = CONTAINERS[name](records).encode() if name in CONTAINERS else as_parquet(records)
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=r"(line|row) 2: .* over the limit of 10,000,000 char"):
        encoded(MODEL, name)
