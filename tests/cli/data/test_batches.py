import json
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fp8fn import parallel
from fp8fn.cli import UserError, models, step
from fp8fn.cli.data import corpus, load_batches
from tests.cli.data.sources import assistant, encoded, jsonl, source, user
from tests.support import assert_same, tiny_llama

MODEL = source()


def load(*data, model=MODEL, batch_size=2, seq_len=64, seed=0, **options):
    return load_batches(model, data, batch_size=batch_size, seq_len=seq_len, seed=seed, **options)


def numbered(lengths):
    """Records that start with their own number, and whose first two tokens do not count."""
    ids = ([n // 300, n % 300, *[7 + n % 5] * (size - 2)] for n, size in enumerate(lengths))
    return [{"input_ids": x, "labels": [-100, -100, *x[2:]]} for x in ids]


def unpacked(batches):
    """The tokens and shifted labels of each document that has a label, in sorted order."""
    documents = []
    for batch in batches:
        starts = (batch.positions.flatten() == 0).nonzero().flatten()[1:]
        fields = (x.flatten().tensor_split(starts) for x in batch)
        for tokens, labels, positions in zip(*fields, strict=True):
            assert positions.tolist() == list(range(len(tokens)))
            documents += [(tokens.tolist(), labels.tolist())] * bool((labels >= 0).any())
    return sorted(documents)


def shifted(records):
    return sorted((x["input_ids"], [*x["labels"][1:], -100]) for x in records)


def epoch(batches, number=0):
    return [batches[number * batches.steps_per_epoch + i] for i in range(batches.steps_per_epoch)]


def test_each_epoch_has_every_record_whole_and_once_but_for_the_held_out_end():
    records = numbered(random.Random(0).choices(range(3, 65), k=100))
    batches = load(jsonl(records), batch_size=7)
    assert unpacked(epoch(batches)) == unpacked(epoch(batches, 1)) == shifted(records[:95])
    assert unpacked(batches.held_out(2)) == shifted(records[95:])
    assert {batch.tokens.shape for batch in epoch(batches)} == {(7, 64)}


def test_with_eval_data_nothing_is_held_out():
    records = numbered([10] * 30)
    batches = load(jsonl(records[:20]), eval_data=[jsonl(records[20:], "eval.jsonl")])
    assert unpacked(epoch(batches)) == shifted(records[:20])
    assert unpacked(batches.held_out(1)) == shifted(records[20:])
    assert batches.checksum != load("data.jsonl").checksum


def test_records_that_are_too_long_or_have_no_label_are_counted():
    records = numbered([64, 65, 2, 90, 10, 10])
    batches = load(jsonl(records))
    assert unpacked(epoch(batches)) == shifted([records[0], records[4]])
    assert "2 records too long for --seq-len 64. The longest has 90 tokens." in batches.summary
    assert "1 record with no token to learn" in batches.summary


def test_documents_among_chats_are_cut_and_each_token_is_predicted_once():
    batches = load(jsonl([{"input_ids": list(range(150))}, *numbered([5])]))
    labels = [label for _, labels in unpacked(epoch(batches)) for label in labels if label >= 0]
    assert labels == list(range(1, 150))


@pytest.mark.parametrize("longest", [100, 256, 400])
def test_padding_is_under_5_percent_on_mixed_lengths(longest):
    lengths = [n for n in random.Random(0).choices(range(10, longest), k=600) if n <= 256]
    batches = load(jsonl(numbered(lengths)), seq_len=256, batch_size=1)
    rows = batches.steps_per_epoch + len(list(batches.held_out(1)))
    assert (padding := 1 - sum(lengths) / (256 * rows)) < 0.05
    assert f"{padding:.1%} padding" in batches.summary


def test_packed_records_have_the_loss_of_each_on_its_own():
    module, documents = tiny_llama(), [[1, 2, 3], [4, 5, 6, 7, 8], [9, 10], [11] * 9]
    batch = load(jsonl({"input_ids": x} for x in documents), seq_len=13)[0]
    model = parallel.parallelize(module, parallel.make_mesh(dp=1), "none")
    alone = [
        F.cross_entropy(module(x[None, :-1]).logits[0], x[1:], reduction="none")
        for x in map(torch.tensor, documents[:3])
    ]
    loss, _ = step.make_loss(model)(*model.init(), {}, step.my_share(model, batch))
    assert_same(loss, torch.cat(alone).mean(), 1e-5)


def test_text_is_cut_into_sequences_whose_documents_stay_apart():
    bytes_ = models.small_llama()
    batches = load(
        jsonl({"text": x} for x in ["ab", "cdef", "ghijk"]), model=bytes_, seq_len=5, batch_size=1
    )
    tokens, labels, positions = (x[0].tolist() for x in batches[0])
    assert (bytes(tokens), positions) == (b"ab\ncd", [0, 1, 2, 0, 1])
    assert labels == [*b"b\n", -100, *b"de"]
    assert [bytes(x.tokens[0].tolist()) for x in batches.held_out(9)] == [b"ef\ngh"]


def test_every_token_of_a_short_eval_text_is_predicted():
    Path("a.txt").write_text("abcdefg")
    batches = load(model=models.small_llama(), seq_len=5, eval_data=["a.txt"])
    (batch,) = batches.held_out(9)
    assert batch.labels.flatten().tolist() == [*b"bcdefg\n", -100, -100, -100]


def test_batch_is_a_function_of_the_seed_and_the_step():
    batches = load(jsonl(numbered([40] * 40)))
    in_order = [batches[index] for index in range(60)]
    copy = pickle.loads(pickle.dumps(batches))
    for index in (45, 3, 22):
        assert_same(load("data.jsonl")[index], in_order[index])
        assert_same(copy[index], in_order[index])
    assert not torch.equal(in_order[0].tokens, in_order[batches.steps_per_epoch].tokens)
    assert not torch.equal(in_order[0].tokens, load("data.jsonl", seed=1)[0].tokens)


def test_prompt_is_a_held_out_question_as_a_server_would_render_it():
    batches = load(jsonl({"messages": [user(f"Q{n}"), assistant("A")]} for n in range(5)))
    expected = MODEL.tokenizer.apply_chat_template([user("Q4")], add_generation_prompt=True)
    assert batches.is_chat
    assert batches.prompt() == expected["input_ids"]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"text": "a"}], "too little data: data.jsonl has 2 tokens.* need 193"),
        (numbered([5]), "too little data: data.jsonl has one record"),
        (numbered([70, 80]), "no record of data.jsonl can be used.*The longest has 80"),
    ],
)
def test_too_little_data_is_refused(records, message):
    with pytest.raises(UserError, match=message):
        load(jsonl(records))


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """The files that were read into an empty cache."""
    monkeypatch.setenv("FP8FN_CACHE", str(tmp_path / "cache"))
    files, read = [], corpus.read_records
    monkeypatch.setattr(corpus, "read_records", lambda file: files.append(file) or read(file))
    return files


def test_starts_at_once_and_later_ones_share_one_tokenizing(reads):
    name = jsonl(numbered([10] * 500))
    with ThreadPoolExecutor(3) as pool:
        checksums = set(pool.map(lambda x: load(name, model=x).checksum, [source(), source()]))
    Path(name).rename("moved.jsonl")
    assert checksums == {load("moved.jsonl", seq_len=32).checksum}
    assert len(reads) == 1


def test_cache_follows_the_content_the_tokenizer_and_the_template(reads):
    cases = [(MODEL, "A"), (MODEL, "B"), (source("like Qwen3"), "B"), (source(kind="other"), "B")]
    results = [
        encoded(model, jsonl([{"messages": [user("Q"), assistant(answer)]}]))
        for model, answer in cases
    ]
    assert len(set(map(str, results))) == len(reads) == 4


def test_damaged_cache_is_built_again_and_a_failure_leaves_nothing(reads):
    expected = encoded(MODEL, jsonl(numbered([9, 9])))
    next(Path("cache").glob("*/tokens")).write_bytes(b"cut")
    assert encoded(MODEL, "data.jsonl") == expected
    with pytest.raises(UserError):
        encoded(MODEL, jsonl([*numbered([9]), "bad"]))
    assert len(list(Path("cache").glob("*/"))) == 1


def test_cache_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setenv("FP8FN_CACHE", jsonl(numbered([9, 9])))
    with pytest.raises(UserError, match=r"cannot write tokens .* Set FP8FN_CACHE"):
        load("data.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_memory_does_not_grow_with_the_file(name, monkeypatch):
    monkeypatch.setattr("fp8fn.cli.data.tokenizing._BATCH_CHARACTERS", 2**14)

    def peak(count):
        text = "<|assistant|>" * 80  # few tokens, since tracing them is slow
        Path(name).write_text(
            json.dumps([{"text": text}] * count) if "json" in name else text * count
        )
        tracemalloc.start()
        try:
            load(name)[0]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(200)
    assert peak(1200) - small < 300_000  # the file grows by a million bytes
