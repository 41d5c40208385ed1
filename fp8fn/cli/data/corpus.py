"""The tokens of some files, end to end in the cache."""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from fp8fn.cli import UserError
from fp8fn.cli.batches import IGNORED
from fp8fn.cli.data import files
from fp8fn.cli.data.cache import Info, MappedArray, cached
from fp8fn.cli.data.containers import read_records
from fp8fn.cli.data.records import Record, Text
from fp8fn.cli.data.tokenizing import Encoded, Encoder

BUILTIN_NAME = "the built-in text"
# What may happen to a record that is longer than a sequence, or that has no label.
CUT, WHOLE, UNUSED = range(3)


def builtin_text() -> str:
    """The English help texts in the standard library, without the paragraphs that they repeat."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n".join(dict.fromkeys(part for part in paragraphs if part.strip()))


class Corpus:
    """Record i has the tokens from `bounds[i]` to `bounds[i + 1]`, and the rule `rules[i]`."""

    def __init__(
        self,
        name: str,
        folder: Path,
        info: Info,
        notes: Sequence[str] = (),
        paths: Iterable[Path] = (),
    ) -> None:
        self.name, self.key, self.notes = name, folder.name, list(notes)
        self.paths = set(paths)
        self.kinds: dict[str, int] = info["kinds"]
        self.checksum: int = info["checksum"]
        self.counted: int = info["counted"]
        self.largest: int = info["largest"]
        self.tokens = MappedArray(folder / "tokens", "<i4")
        self._label_minus_token = MappedArray(folder / "labels", "<i4")
        self.bounds = MappedArray(folder / "bounds", "<i8")
        self.rules = MappedArray(folder / "rules", "i1")

    def __len__(self) -> int:
        return len(self.rules)

    @property
    def is_text(self) -> bool:
        return set(self.kinds) == {"text"}

    def read(self, index: Any) -> tuple[np.ndarray, np.ndarray]:
        """The tokens at some places, and their labels, unshifted."""
        tokens = self.tokens[index]
        return tokens, tokens + self._label_minus_token[index]


def load_corpus(source: Any, patterns: Sequence[str] | None, date: str | None = None) -> Corpus:
    """What --data stands for, in the tokens of `source`, a `LanguageModel`."""
    encoder = Encoder(source.tokenizer, source.name, date)
    if patterns:
        corpus = _load_files(encoder, patterns)
    else:
        text = builtin_text()

        def build(folder: Path) -> Info:
            encoded = encoder.encode([Text(BUILTIN_NAME, [text])])
            return write_corpus(folder, encoded) | {"kinds": encoder.kinds}

        corpus = Corpus(BUILTIN_NAME, *cached([encoder.fingerprint(), text], build))
    check_vocabulary(source, corpus)
    return corpus


def check_vocabulary(source: Any, corpus: Corpus) -> None:
    size = len(source.module.get_input_embeddings().weight)
    if corpus.largest >= size:
        has_ids = "token ids" in corpus.kinds
        origin = f"{corpus.name} has" if has_ids else f"the tokenizer of {source.name} gives"
        raise UserError(f"{origin} the token {corpus.largest}, but the model has only {size}.")


def _load_files(encoder: Encoder, patterns: Sequence[str]) -> Corpus:
    name = ", ".join(map(str, patterns[:3])) + (" and more" if len(patterns) > 3 else "")
    with files.opened(patterns) as (sources, passed_over):

        def stamps() -> list[tuple[int, int]]:
            return [((stat := x.path.stat()).st_size, stat.st_mtime_ns) for x in sources]

        def build(folder: Path) -> Info:
            info = write_corpus(folder, _encode_with_progress(encoder, sources))
            if stamps() != before:
                raise UserError(f"{name} changed while it was being read.")
            if not encoder.kinds:
                raise UserError(f"{name} holds no text.")
            notes = [(index, note) for index, file in enumerate(sources) for note in file.notes]
            return info | {"kinds": encoder.kinds, "of records": encoder.notes, "of files": notes}

        before, contents = stamps(), [(file.suffix, file.digest()) for file in sources]
        folder, info = cached([encoder.fingerprint(), contents], build)
    notes = [f"{sources[index].name} {note}." for index, note in info["of files"]]
    notes += [f"{plural(n, 'record')} with {note}." for note, n in info["of records"].items()]
    if passed_over:
        notes.append(f"Not read: {plural(len(passed_over), 'file')}, such as {passed_over[0]}.")
    return Corpus(name, folder, info, notes, [file.path.resolve() for file in sources])


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _encode_with_progress(encoder: Encoder, sources: list[files.DataFile]) -> Iterator[Encoded]:
    sizes, console = [file.path.stat().st_size for file in sources], Console(stderr=True)
    if not console.is_terminal and sum(sizes) > 2**24:  # for log files
        console.print(f"Tokenizing {sum(sizes) / 1e6:,.0f} MB.", highlight=False)
    current, done = sources[0], 0

    def records() -> Iterator[Record]:
        nonlocal current, done
        for current, size in zip(sources, sizes, strict=True):
            is_empty = True
            for record in read_records(current):
                is_empty = False
                yield record
            current.notes += ["holds no text"] * is_empty
            current.share_read, done = 0, done + size

    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task, since = progress.add_task("Tokenizing", total=sum(sizes)), 0
        for part in encoder.encode(records()):
            if (since := since + len(part.tokens)) > 2**14:
                read, since = current.share_read * current.path.stat().st_size, 0
                progress.update(task, completed=done + read)
            yield part


def write_corpus(folder: Path, parts: Iterable[Encoded]) -> Info:
    """Labels are stored as their difference from the tokens, so those of text take no disk."""
    total = counted = largest = start = 0
    sums, is_learned = [0, 0, 0], False
    with (
        (folder / "tokens").open("wb") as token_file,
        (folder / "labels").open("wb") as label_file,
        (folder / "bounds").open("wb") as bound_file,
        (folder / "rules").open("wb") as rule_file,
    ):
        bound_file.write(bytes(8))
        for _, tokens, labels, is_last in parts:
            token_file.write(data := tokens.astype("<i4").tobytes())
            sums[0], largest = zlib.crc32(data, sums[0]), max(largest, int(tokens.max(initial=0)))
            if labels is None:
                label_file.seek(len(data), os.SEEK_CUR)
                counted += len(tokens)
            else:
                label_file.write(data := (labels - tokens).astype("<i4").tobytes())
                largest, counts = max(largest, int(labels.max(initial=0))), labels != IGNORED
                counted += int(counts.sum())
                is_learned |= bool(counts[total == start :].any())  # nothing predicts the first
                sums[1] = zlib.crc32(data, sums[1])
            total += len(tokens)
            if is_last:
                rule = CUT if labels is None else WHOLE if is_learned else UNUSED
                rule = UNUSED if total - start < 2 else rule
                bound_file.write(bound := total.to_bytes(8, "little"))
                rule_file.write(bytes([rule]))
                sums[2] = zlib.crc32(bound + bytes([rule]), sums[2])
                start, is_learned = total, False
        label_file.truncate(4 * total)
    return {"checksum": zlib.crc32(str(sums).encode()), "counted": counted, "largest": largest}
