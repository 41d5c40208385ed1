"""Records as tokens and labels, a bounded number of characters at a time."""

import datetime
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import transformers

from fp8fn.cli import UserError
from fp8fn.cli.batches import IGNORED
from fp8fn.cli.data.records import Chat, Completion, Record, Text, Tokens
from fp8fn.cli.data.templates import ChatTemplate, Span

_PIECE = 2**14  # characters
_CONTEXT = 256  # characters on each side of a cut, which are taken to decide its tokens
# The tokenizer holds over 100 bytes for each token of a batch.
_BATCH_CHARACTERS = 2**18
_BATCH_PIECES = 1024


def today() -> str:
    return datetime.date.today().isoformat()


class Encoded(NamedTuple):
    """A record or the next part of one. Without `labels` every token counts, and it may be cut."""

    record: Record
    tokens: np.ndarray
    labels: np.ndarray | None
    is_last: bool


class _Piece(NamedTuple):
    """Part of a record's text, from `offset` on. Its first `skip` tokens are only context."""

    record: Record
    text: str
    spans: list[Span] | None = None
    offset: int = 0
    skip: int = 0
    is_first: bool = True
    is_last: bool = True


class Encoder:
    """`kinds` and `notes` count the records that it has seen."""

    def __init__(self, tokenizer: Any, name: str, date: str | None = None) -> None:
        self.tokenizer, self._name, self._date = tokenizer, name, date or today()
        first = tokenizer("a")["input_ids"][:1]
        self.start: list[int] = first if first == [tokenizer.bos_token_id] else []
        self.end: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._template = ChatTemplate(tokenizer, self._date)
        self.kinds, self.notes = Counter[str](), Counter[str]()

    def fingerprint(self) -> list[Any]:
        """All that decides the tokens, apart from the text."""
        tokenizer = self.tokenizer
        if tokenizer.is_fast:
            rules = tokenizer.backend_tokenizer.to_str()
        else:
            rules = json.dumps([tokenizer.get_vocab(), tokenizer.init_kwargs], default=str)
            rules += str(getattr(tokenizer, "bpe_ranks", ""))
        date = self._date if "strftime_now" in str(tokenizer.chat_template) else None
        return [
            [transformers.__version__, type(tokenizer).__name__, rules, self.start, self.end],
            [tokenizer.special_tokens_map, tokenizer.split_special_tokens],
            [tokenizer.chat_template, date],
        ]

    def ids(self, texts: list[str]) -> list[list[int]]:
        return self._call(texts)["input_ids"] if texts else []

    def encode(self, records: Iterable[Record]) -> Iterator[Encoded]:
        batch, size = [], 0
        for record in records:
            for piece in self._pieces(record):
                batch.append(piece)
                size += len(record.ids if isinstance(record, Tokens) else piece.text)
                if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
                    yield from self._encode(batch)
                    batch, size = [], 0
        yield from self._encode(batch)

    def _call(self, texts: list[str], **options: bool) -> Any:
        return self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )

    def _pieces(self, record: Record) -> Iterator[_Piece]:
        if (isinstance(record, Text) and record.blocks == [""]) or (
            isinstance(record, Tokens) and not len(record.ids)
        ):
            self.notes["no content, and so no place in the data"] += 1
            return
        self.kinds[record.kind] += 1
        ending = [] if self.end else ["\n"]
        if isinstance(record, Tokens):
            yield _Piece(record, "")
        elif isinstance(record, Text):
            yield from self._cut(record, itertools.chain(record.blocks, ending), None)
        elif isinstance(record, Completion):
            if not (record.prompt and record.completion):
                self.notes["an empty prompt or completion"] += 1
            text = "".join([record.prompt, record.completion, *ending])
            yield from self._cut(record, [text], [(len(record.prompt), len(text))])
        elif not self.tokenizer.chat_template:
            raise UserError(
                f"{record.where} is a conversation, but {self._name} has no chat template. Use an "
                "instruct model, or put a chat_template.jinja into the model's folder."
            )
        else:
            try:
                text, spans, notes = self._template.render(record)
            except ValueError as error:
                raise UserError(f"{record.where}: {error}") from None
            self.notes.update(notes)
            yield from self._cut(record, [text], spans)

    def _cut(self, record: Record, blocks: Iterable[str], spans: Any) -> Iterator[_Piece]:
        """Each piece starts with the end of the one before, so that it is not taken for a start."""
        text, offset, skip = "", 0, 0
        for block in blocks:
            if not block.isascii() and re.search("[\ud800-\udfff]", block):
                raise UserError(f"{record.where} holds half of a surrogate pair: no character.")
            for start in range(0, len(block), _PIECE):
                text += block[start : start + _PIECE]
                while len(text) > _PIECE + _CONTEXT:
                    cut, next_skip = self._boundary(text)
                    yield _Piece(record, text[:cut], spans, offset, skip, not offset, False)
                    text, offset, skip = text[cut - _CONTEXT :], offset + cut - _CONTEXT, next_skip
        yield _Piece(record, text, spans, offset, skip, not offset)

    def _boundary(self, text: str) -> tuple[int, int]:
        """A place that no token spans, and the number of tokens in the context before it."""
        words = re.compile(r"(?<=\S)\s").finditer(text, _PIECE // 2, _PIECE)
        places = [found.start() for found in words][:-9:-1]
        for cut in [*places, *range(_PIECE, _PIECE - 64, -1)]:
            left, both = self.ids([text[cut - _CONTEXT : end] for end in (cut, cut + _CONTEXT)])
            if both[: len(left)] == left:
                break
        return cut, len(left)

    def _encode(self, batch: list[_Piece]) -> Iterator[Encoded]:
        if not batch:
            return
        has_offsets = self.tokenizer.is_fast and any(piece.spans for piece in batch)
        result = self._call([piece.text for piece in batch], return_offsets_mapping=has_offsets)
        for index, (piece, ids) in enumerate(zip(batch, result["input_ids"], strict=True)):
            record = piece.record
            if isinstance(record, Tokens):
                yield Encoded(record, record.ids, record.labels, True)
                continue
            start, end = self._added(piece, ids)
            tokens, labels = np.array(start + ids[piece.skip :] + end, np.int32), None
            if piece.spans:
                offsets = result["offset_mapping"][index] if has_offsets else None
                counts = self._in_spans(piece, ids, offsets)[piece.skip :]
                counts = np.concatenate([[False] * len(start), counts, [True] * len(end)])
                labels = np.where(counts, tokens, IGNORED)
            yield Encoded(record, tokens, labels, piece.is_last)

    def _added(self, piece: _Piece, ids: list[int]) -> tuple[list[int], list[int]]:
        """The tokens that start and end a document, unless a template or the text has them."""
        if isinstance(piece.record, Chat):
            return [], []
        text = piece.record.completion if isinstance(piece.record, Completion) else piece.text
        needs_start = piece.is_first and ids[:1] != self.start
        needs_end = self.end and piece.is_last
        needs_end = needs_end and not text.rstrip().endswith(self.tokenizer.eos_token)
        return self.start if needs_start else [], self.end if needs_end else []

    def _in_spans(self, piece: _Piece, ids: list[int], offsets: Any) -> np.ndarray:
        """Whether each token has a character in one of the spans."""
        counts = np.zeros(len(ids), bool)
        bounds = np.array(offsets or [], np.int64).reshape(-1, 2)
        for start, end in np.array(piece.spans) - piece.offset:
            if offsets is not None:
                # A tokenizer that trims its offsets leaves none to a token of spaces.
                counts |= (bounds[:, 1] > start) & ((bounds[:, 0] < end) | (bounds[:, 1] == end))
            elif end > 0:  # a tokenizer in Python gives no offsets
                before, through = self.ids([piece.text[: max(start, 0)], piece.text[:end]])
                same = itertools.takewhile(bool, map(int.__eq__, before, ids))
                counts[sum(same) : len(through)] = True
        return counts
