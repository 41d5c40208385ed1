"""A corpus as sequences of one length: text cut into windows, or records packed whole."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from fp8fn.cli.batches import IGNORED, Batch
from fp8fn.cli.data.cache import Info, MappedArray, cached
from fp8fn.cli.data.corpus import CUT, UNUSED, WHOLE, Corpus, plural
from fp8fn.cli.data.packing import pack

HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 256  # records
_GROUP = 2**15  # records that are packed together


class Windows:
    """Documents end to end, cut into sequences. With `tail`, a last short one is padded."""

    def __init__(self, corpus: Corpus, seq_len: int, *, tail: bool = False) -> None:
        self.corpus, self.seq_len, self.packed = corpus, seq_len, len(corpus) > 1
        whole, rest = divmod(max(len(corpus.tokens) - 1, 0), seq_len)
        self._count = whole + bool(tail and rest)

    def __len__(self) -> int:
        return self._count

    def describe(self) -> list[str]:
        return [f"{plural(len(self), 'sequence')} of {self.seq_len} tokens, cut from the text."]

    def prompt(self, rows: range) -> list[int]:
        start = rows[0] * self.seq_len
        return self.corpus.tokens[start : start + self.seq_len][:16].tolist()

    def batch(self, rows: Sequence[int]) -> Batch:
        # Each window has one more token, for the labels.
        places = np.array(rows, np.int64)[:, None] * self.seq_len + np.arange(self.seq_len + 1)
        tokens = torch.from_numpy(self.corpus.tokens[places.clip(max=len(self.corpus.tokens) - 1)])
        ends = torch.from_numpy(self.corpus.bounds.search(places)).diff() != 0
        is_padding = torch.from_numpy(places[:, 1:] >= len(self.corpus.tokens))
        labels = tokens[:, 1:].masked_fill(ends | is_padding, IGNORED)
        if not self.packed:
            return Batch(tokens[:, :-1], labels)
        index = torch.arange(self.seq_len)
        starts = torch.where(ends.roll(1, 1), index, 0).cummax(1).values
        return Batch(tokens[:, :-1], labels, index - starts)


class Packed:
    """Whole records, and padding. With `hold_out`, the last `held` sequences have the last ones.

    Unless they are `packed`, each has a sequence to itself.
    """

    def __init__(
        self, corpus: Corpus, seq_len: int, *, hold_out: bool = False, packed: bool = True
    ) -> None:
        self.corpus, self.seq_len, self.packed = corpus, seq_len, packed
        plan = seq_len, hold_out, packed
        folder, self._info = cached([corpus.key, *plan], lambda to: _write_plan(to, corpus, *plan))
        self.held: int = self._info["held"]
        self._spans = MappedArray(folder / "spans", "<i8")
        self._rows = MappedArray(folder / "rows", "<i8")

    def __len__(self) -> int:
        return len(self._rows) - 1

    def describe(self) -> list[str]:
        info, lines = self._info, []
        if len(self):
            padding = 1 - info["filled"] / (len(self) * self.seq_len)
            count = plural(len(self), "sequence")
            lines.append(f"{count} of {self.seq_len} tokens, with {padding:.1%} padding.")
        if info["too long"]:
            lines.append(
                f"Left out: {plural(info['too long'], 'record')} too long for --seq-len "
                f"{self.seq_len}. The longest has {info['longest']} tokens."
            )
        if info["unused"]:
            lines.append(f"Left out: {plural(info['unused'], 'record')} with no token to learn.")
        return lines

    def prompt(self, rows: range) -> list[int]:
        """The first record that has a prompt, up to its first counted token."""
        spans = sorted(span for row in rows[:64] for span in self._row(row))
        for start, end in spans:
            tokens, labels = self.corpus.read(slice(start, end))
            if first := int((labels != IGNORED).argmax()):
                return tokens[:first].tolist()
        return self.corpus.tokens[slice(*spans[0])][:16].tolist()

    def batch(self, rows: Sequence[int]) -> Batch:
        """A row of -1 is all padding. Padding is in documents of its own, with no labels."""
        tokens, positions = np.zeros((2, len(rows), self.seq_len), np.int64)
        labels = np.full_like(tokens, IGNORED)
        for i, row in enumerate(rows):
            spans = self._row(row) if row >= 0 else []
            lengths = [end - start for start, end in spans]
            used = sum(lengths)
            # It stays within the records' positions, since the largest chooses longrope's factors.
            padding = np.arange(self.seq_len - used) % max(lengths, default=1)
            positions[i] = np.concatenate([*map(np.arange, lengths), padding])
            if spans:
                places = np.concatenate([np.arange(*span) for span in spans])
                tokens[i, :used], unshifted = self.corpus.read(places)
                labels[i, : used - 1] = np.where(positions[i, 1:used], unshifted[1:], IGNORED)
        arrays = (tokens, labels, positions) if self.packed else (tokens, labels)
        return Batch(*map(torch.from_numpy, arrays))

    def _row(self, row: int) -> list[list[int]]:
        first, last = self._rows[row : row + 2]
        return self._spans[2 * first : 2 * last].reshape(-1, 2).tolist()


def _write_plan(folder: Path, corpus: Corpus, seq_len: int, hold_out: bool, packed: bool) -> Info:
    """The spans of tokens in the order of their rows, and where each row's spans start."""
    info = dict.fromkeys(("too long", "longest", "unused", "filled", "held"), 0)
    count = 0
    for starts, ends, rules in _records(corpus):
        lengths = ends - starts
        is_long = (rules == WHOLE) & (lengths > seq_len)
        info["too long"] += int(is_long.sum())
        info["longest"] = max(info["longest"], int(lengths[is_long].max(initial=0)))
        info["unused"] += int((rules == UNUSED).sum())
        count += int(((rules == WHOLE) & ~is_long).sum())
        count += int((-((1 - lengths[rules == CUT]) // max(seq_len - 1, 1))).sum())
    held = max(1, min(int(count * HELD_OUT_SHARE), _MOST_HELD_OUT)) if hold_out and count else 0
    spans, written = _spans(corpus, seq_len), 0
    with (folder / "spans").open("wb") as span_file, (folder / "rows").open("wb") as row_file:
        row_file.write(bytes(8))
        for is_held, part in enumerate([itertools.islice(spans, count - held), spans]):
            while group := list(itertools.islice(part, _GROUP)):
                lengths = [end - start for start, end in group]
                info["filled"] += sum(lengths)
                for row in pack(lengths, seq_len) if packed else ([i] for i in range(len(group))):
                    span_file.write(np.array([group[i] for i in row], "<i8").tobytes())
                    row_file.write((written := written + len(row)).to_bytes(8, "little"))
                    info["held"] += is_held
    return info


def _records(corpus: Corpus) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    for first in range(0, len(corpus), _GROUP):
        bounds = corpus.bounds[first : first + _GROUP + 1]
        yield bounds[:-1], bounds[1:], corpus.rules[first : first + _GROUP]


def _spans(corpus: Corpus, seq_len: int) -> Iterator[tuple[int, int]]:
    """Each record that fits. A document's parts share a token, so that each is predicted once."""
    for arrays in _records(corpus):
        for start, end, rule in zip(*(array.tolist() for array in arrays), strict=True):
            if rule == WHOLE and end - start <= seq_len:
                yield start, end
            elif rule == CUT:
                for first in range(start, end - 1, max(seq_len - 1, 1)):
                    yield first, min(first + seq_len, end)
