import json

import pytest

from tests.cli.commands import assert_refused, fp8fn
from tests.cli.data.sources import assistant, jsonl, source, user


@pytest.fixture
def model():
    saved = source("like Phi-3")
    saved.module.save_pretrained("model")
    saved.tokenizer.save_pretrained("model")
    return saved


def chats(*answers):
    return [{"messages": [user("Q"), assistant(answer)]} for answer in answers]


def test_first_records_are_shown_marked_and_as_text_with_the_totals(model):
    data = jsonl(chats("\x1b[2J[red]", "B", "C " * 50))
    result = fp8fn("data", "--model", "model", "--data", data, "--records", 1, "--seq-len", 32)
    assert "<|user|>\nQ<|end|>\n<|assistant|>\n⟦\\x1b[2J[red]<|end|>⟧\n</s>\n" in result.stdout
    assert "Record 2" not in result.stdout
    assert "3 records (messages)" in result.stdout
    assert "1 record too long for --seq-len 32" in result.stdout


def test_json_has_every_record_of_every_file_with_unshifted_labels(model):
    records = chats("A", "B " * 50)
    files = ["--data", jsonl(records[:1], "a.jsonl"), "--data", jsonl(records[1:], "b.jsonl")]
    result = fp8fn("data", "--model", "model", *files, "--json", "--seq-len", 32)
    reference, expected = source("like Phi-3", markers=True).tokenizer, []
    for record in records:
        one = reference.apply_chat_template(record["messages"], return_assistant_tokens_mask=True)
        pairs = zip(one["input_ids"], one["assistant_masks"], strict=True)
        labels = [token if counts else -100 for token, counts in pairs]
        expected.append({"input_ids": one["input_ids"], "labels": labels})
    assert list(map(json.loads, result.stdout.splitlines())) == expected
    counted = sum(label >= 0 for record in expected for label in record["labels"])
    assert f"{counted} counted" in result.stderr


def test_json_holds_a_long_text_whole(tmp_path):
    (tmp_path / "a.txt").write_text(text := "One.\n\nTwo.\n" * 7000)
    record = json.loads(fp8fn("data", "--data", "a.txt", "--json").stdout)
    assert record["input_ids"] == record["labels"] == list(text.encode())


def test_error_shows_the_file_s_text_as_text():
    assert_refused(fp8fn("data", "--data", jsonl([{"\u202e": 1}])), r"line 1: .*\\u202e")
