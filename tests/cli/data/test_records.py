import pytest

from fp8fn.cli import UserError
from fp8fn.cli.data.corpus import builtin_text, load_corpus
from tests.cli.data.sources import assistant, encoded, jsonl, marked, source, user

CHAT = "<s><|system|>S<|end|>[INST] Q [/INST]⟦A</s>⟧"
TURNS = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "One.\n\n  Two.\n", "id": 1}, "⟦<s>One.\n\n  Two.\n</s>⟧"),
        ({"text": "<s>Ended.</s>"}, "⟦<s>Ended.</s>⟧"),
        ({"prompt": "Q:", "completion": " A"}, "<s>Q:⟦ A</s>⟧"),
        ({"prompt": "<s>Q:", "completion": " A</s>"}, "<s>Q:⟦ A</s>⟧"),
        ({"system": "S", "prompt": "Q:", "completion": " A"}, "<s>S\n\nQ:⟦ A</s>⟧"),
        ({"prompt": "[1]", "completion": "[2]"}, "<s>[1]⟦[2]</s>⟧"),
        (
            {"instruction": "Q", "input": "", "output": "A", "text": "a rendering"},
            "<s>### Instruction:\nQ\n\n### Response:\n⟦A</s>⟧",
        ),
        (
            {"instruction": "Q", "input": "I", "output": "A"},
            "<s>### Instruction:\nQ\n\n### Input:\nI\n\n### Response:\n⟦A</s>⟧",
        ),
        ({"conversations": [{"from": "system", "value": "S"}, *TURNS]}, CHAT),
        ({"conversations": TURNS, "system": "S", "prompt": "Q"}, CHAT),
        (
            {"system": "S", "messages": [user([{"type": "text", "text": "Q"}]), assistant("A")]},
            CHAT,
        ),
        ({"system": "S", "prompt": [user("Q")], "completion": "A"}, CHAT),
    ],
)
def test_each_kind_of_record_has_its_text_and_counted_tokens(record, expected):
    assert marked(source("like Mistral", bos=True), jsonl([record])) == [expected]


def test_document_ends_with_a_newline_if_the_tokenizer_has_no_end():
    records = [{"text": "a"}, {"prompt": "Q:", "completion": " A"}]
    assert marked(source(eos=False), jsonl(records)) == ["⟦a\n⟧", "Q:⟦ A\n⟧"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ([5, 6, 7], [5, 6, 7])),
        ({"labels": [-100, 6, -100]}, ([5, 6, 7], [-100, 6, -100])),
        (
            {"completion_mask": [0, 1, 1], "assistant_masks": [1, 0, 1]},
            ([5, 6, 7], [-100, -100, 7]),
        ),
        ({"attention_mask": [1, 1, 0], "labels": [-100, 6, 7]}, ([5, 6], [-100, 6])),
    ],
)
def test_token_ids_are_taken_as_they_are(fields, expected):
    assert encoded(source(bos=True), jsonl([{"input_ids": [5, 6, 7], **fields}])) == [expected]


@pytest.mark.parametrize("kind", ["bytes", "marked spaces"])
@pytest.mark.parametrize("has_spaces", [True, False])
def test_long_text_has_the_tokens_of_one_call(kind, has_spaces, tmp_path):
    model, text = source(bos=True, kind=kind), builtin_text()[:90_000].strip()
    text = text if has_spaces else "".join(text.split())
    (tmp_path / "a.txt").write_text(text)
    ((tokens, _),) = encoded(model, "a.txt")
    assert tokens == [*model.tokenizer(text)["input_ids"], model.tokenizer.eos_token_id]


def test_empty_records_are_reported():
    records = [{"text": ""}, {"text": "a"}, {"prompt": "Q", "completion": ""}]
    corpus = load_corpus(source(), [jsonl(records)])
    assert len(corpus) == 2
    assert corpus.notes == [
        "1 record with no content, and so no place in the data.",
        "1 record with an empty prompt or completion.",
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"body": "a"}, 'its fields are ."body".. It needs one of'),
        ("a", "expected an object"),
        ({"text": None}, '"text" must be a string, not null'),
        ({"text": "\ud83d"}, "surrogate"),
        ({"messages": []}, '"messages" is empty'),
        ({"messages": [user("a")]}, "no message of the assistant"),
        ({"messages": [{"role": "critic", "content": "a"}]}, 'the role "critic"'),
        ({"messages": [{"role": "assistant"}]}, 'has no "content"'),
        ({"messages": [user([{"type": "image"}]), assistant("a")]}, 'a part of type "image"'),
        ({"conversations": TURNS, "image": "cat.png"}, 'it has "image"'),
        ({"messages": [user("a"), assistant("b", train_detail=[{}])]}, "train_detail"),
        ({"prompt": "a", "completion": "b", "label": False}, "a bad completion"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "several packed"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 1, 2]}, "several packed"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2, 1]}, "several packed"),
        ({"input_ids": [1, 2.5]}, "must hold integers"),
        ({"input_ids": [1, -1]}, "negative"),
        ({"input_ids": [1, 2], "labels": [2]}, '2 "input_ids", but 1 in "labels"'),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "are shifted"),
    ],
)
def test_bad_record_is_refused_with_its_line(record, message):
    with pytest.raises(UserError, match=f"data.jsonl, line 2.*{message}"):
        encoded(source(), jsonl([{"text": "fine"}, record]))


def test_token_outside_the_vocabulary_is_refused():
    with pytest.raises(UserError, match="has the token 400, but the model has only 400"):
        encoded(source(), jsonl([{"input_ids": [1, 2], "labels": [-100, 400]}]))
