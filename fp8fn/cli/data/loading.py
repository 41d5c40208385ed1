"""The batch of each step, and the held-out batches."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fp8fn.cli import UserError
from fp8fn.cli.batches import Batch
from fp8fn.cli.data import legacy
from fp8fn.cli.data.corpus import Corpus, load_corpus, plural
from fp8fn.cli.data.sequences import HELD_OUT_SHARE, Packed, Windows
from fp8fn.cli.data.tokenizing import today

_MOST_HELD_OUT = 64  # sequences of text


@dataclass(kw_only=True)
class Batches:
    """The first `training` of the `sequences`, shuffled anew for each epoch.

    The held-out ones are the rows `held` of `evaluation`, which may be the same sequences.
    """

    sequences: Windows | Packed
    training: int
    evaluation: Windows | Packed
    held: range
    batch_size: int
    seed: int
    date: str
    _order: tuple[int, np.ndarray] | None = field(default=None, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_order": None}

    def __getitem__(self, step: int) -> Batch:
        """The batch of a step, counted from 0. It depends on nothing that happened before."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._order is None or self._order[0] != epoch:
            self._order = None  # so that there are never two
            order = np.arange(self.training, dtype=np.min_scalar_type(self.training))
            np.random.default_rng([self.seed, epoch]).shuffle(order)
            self._order = epoch, order
        rows = self._order[1][position * self.batch_size :][: self.batch_size].tolist()
        return self.sequences.batch(rows + [-1] * (self.batch_size - len(rows)))

    @property
    def steps_per_epoch(self) -> int:
        """Packed records are all seen, so their last batch is filled up with padding."""
        whole, rest = divmod(self.training, self.batch_size)
        return whole + bool(rest and isinstance(self.sequences, Packed))

    def held_out(self, at_once: int) -> Iterator[Batch]:
        """Batches of at most `at_once` sequences."""
        for start in range(0, len(self.held), at_once):
            yield self.evaluation.batch(self.held[start : start + at_once])

    def prompt(self) -> list[int]:
        """A held-out record up to its first counted token, or the first 16 held-out tokens."""
        return self.evaluation.prompt(self.held)

    @property
    def packed(self) -> bool:
        """Whether training or held-out batches have positions."""
        return self.sequences.packed or self.evaluation.packed

    @property
    def is_chat(self) -> bool:
        """Whether the training data has conversations, or prompts with completions."""
        return bool(self.sequences.corpus.kinds.keys() - {"text", "token ids"})

    @property
    def checksum(self) -> int:
        """Of the tokens and labels, and of whether some are held out, which changes the batches."""
        return self.checksums[self.evaluation is not self.sequences]

    @property
    def checksums(self) -> tuple[int, int]:
        """The checksum of this training data without --eval-data, and with it."""
        own = self.sequences.corpus.checksum
        return own, zlib.crc32(b"none held out", own)

    @property
    def eval_checksum(self) -> int:
        return self.evaluation.corpus.checksum

    @property
    def summary(self) -> str:
        lines = describe("Data", self.sequences)
        epoch = f"An epoch is {plural(self.steps_per_epoch, 'step')}."
        if self.evaluation is not self.sequences:
            return "\n".join([*lines, f"  {epoch}", *describe("Held out", self.evaluation)])
        split = f"{plural(self.training, 'sequence')} to train on, {len(self.held)} held out."
        return "\n".join([*lines, f"  {split} {epoch}"])


def describe(title: str, sequences: Windows | Packed) -> list[str]:
    """The totals, and all that was left out or had to be decided."""
    corpus = sequences.corpus
    kinds = [f"{n:,} {kind}" if n < len(corpus) else kind for kind, n in corpus.kinds.items()]
    totals = (
        f"{title}: {plural(len(corpus), 'record')} ({', '.join(kinds)}), "
        f"{plural(len(corpus.tokens), 'token')}, {corpus.counted:,} counted"
    )
    return [totals, *(f"  {line}" for line in [*sequences.describe(), *corpus.notes])]


def load_batches(
    source: Any,
    data: Sequence[str] | None,
    *,
    eval_data: Sequence[str] | None = None,
    batch_size: int,
    seq_len: int,
    seed: int,
    pack: bool = True,
    version: int = 2,
    date: str | None = None,
) -> Batches:
    """What --data and --eval-data stand for, in the tokens of `source`, a `LanguageModel`.

    `version` is that of the run's folder. Some chat templates write the `date`, so a run that
    resumes passes the one of its first batches.
    """
    source.check_length(seq_len)
    date = date or today()
    corpus = legacy.load_corpus(source, data) if version == 1 else load_corpus(source, data, date)
    hold_out = not eval_data or version == 1  # a run of version 1 always held its end out
    sequences: Windows | Packed
    if _is_windowed(corpus, pack):
        sequences = Windows(corpus, seq_len)
        _check_enough_text(corpus, batch_size, seq_len, hold_out)
        count = len(sequences)
        held = min(int(count * HELD_OUT_SHARE), _MOST_HELD_OUT, count - batch_size)
        held = max(held, 1) if hold_out else 0
    else:
        sequences = _not_empty(Packed(corpus, seq_len, hold_out=hold_out, packed=pack))
        held = sequences.held
        if held == len(sequences):
            raise UserError(
                f"too little data: {corpus.name} has one record that can be used, and one is held "
                f"out. {' '.join(sequences.describe()[1:])} Add records, or give --eval-data."
            )
    training = len(sequences) - held
    evaluation, rows = sequences, range(training, len(sequences))
    if eval_data:
        other = load_corpus(source, eval_data, date)
        if _is_windowed(other, pack):
            evaluation = Windows(other, seq_len, tail=True)
        else:
            evaluation = Packed(other, seq_len, packed=pack)
        if shared := other.paths & corpus.paths:
            other.notes.append(f"Trained on too: {plural(len(shared), 'file')} that --data names.")
        rows = range(len(_not_empty(evaluation)))
    return Batches(
        sequences=sequences,
        training=training,
        evaluation=evaluation,
        held=rows,
        batch_size=batch_size,
        seed=seed,
        date=date,
    )


def _is_windowed(corpus: Corpus, pack: bool) -> bool:
    return corpus.is_text and (pack or len(corpus) == 1)


def _check_enough_text(corpus: Corpus, batch_size: int, seq_len: int, hold_out: bool) -> None:
    needed = (batch_size + hold_out) * seq_len + 1
    if len(corpus.tokens) < needed:
        rest = "and one held-out sequence need" if hold_out else "needs"
        raise UserError(
            f"too little data: {corpus.name} has {len(corpus.tokens)} tokens, but a batch of "
            f"{batch_size} sequences of {seq_len} {rest} {needed}. Use more text, or a smaller "
            "--batch-size or --seq-len."
        )


def _not_empty(sequences: Any) -> Any:
    if not len(sequences):
        reasons = " ".join(sequences.describe())
        raise UserError(f"no record of {sequences.corpus.name} can be used. {reasons}")
    return sequences
