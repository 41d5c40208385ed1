"""`fp8fn data`: the records as the model will see them."""

import itertools
import os
import sys
from typing import Annotated

import typer
from typer import Option

from fp8fn._text import printable
from fp8fn.cli import flags, models
from fp8fn.cli.batches import IGNORED
from fp8fn.cli.console import say
from fp8fn.cli.data.corpus import Corpus, load_corpus, plural
from fp8fn.cli.data.loading import describe
from fp8fn.cli.data.sequences import Packed, Windows
from fp8fn.cli.job import Options

_SHOWN_TOKENS = 1000
_WRITTEN_TOKENS = 2**16  # at once, since a text file is one record


def data(
    model: Annotated[str | None, flags.model_option()] = None,
    data: flags.Data = None,
    seq_len: Annotated[int, flags.count("Tokens in each sequence.")] = Options.seq_len,
    records: Annotated[int, Option(min=0, help="How many records to show.")] = 3,
    json: Annotated[
        bool, Option("--json", help="Print every record's input_ids and labels, as JSON Lines.")
    ] = False,
) -> None:
    """Show the first records as the model will see them, with the counted tokens marked."""
    source = models.load(model)
    corpus = load_corpus(source, data)
    sequences = Windows(corpus, seq_len) if corpus.is_text else Packed(corpus, seq_len)
    totals = "\n".join(describe("Data", sequences))
    if json:
        typer.echo(printable(totals, keep="\n"), err=True)
        try:
            for index in range(len(corpus)):
                _print_json(corpus, *corpus.bounds[index : index + 2].tolist())
            sys.stdout.flush()
        except BrokenPipeError:  # as under `head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    if records:
        say("The loss counts the tokens between ⟦ and ⟧.\n")
    for index in range(min(records, len(corpus))):
        start, end = corpus.bounds[index : index + 2].tolist()
        rest = f", the first {_SHOWN_TOKENS:,} shown" if end - start > _SHOWN_TOKENS else ""
        say(f"Record {index + 1}: {plural(end - start, 'token')}{rest}")
        tokens, labels = corpus.read(slice(start, min(end, start + _SHOWN_TOKENS)))
        say(_marked(source, tokens.tolist(), (labels != IGNORED).tolist()) + "\n")
    say(totals)


def _marked(source: models.LanguageModel, tokens: list[int], counts: list[bool]) -> str:
    """Runs are decoded with all that is before them, or they would lose a leading space."""
    whole, parts, done, start = source.decode(tokens), [], 0, 0
    for is_counted, run in itertools.groupby(counts):
        done += len(list(run))
        end = len(source.decode(tokens[:done]))
        parts.append(f"⟦{whole[start:end]}⟧" if is_counted else whole[start:end])
        start = end
    return "".join(parts)


def _print_json(corpus: Corpus, start: int, end: int) -> None:
    for field, opening in enumerate(['{"input_ids": [', '], "labels": [']):
        sys.stdout.write(opening)
        for first in range(start, end, _WRITTEN_TOKENS):
            values = corpus.read(slice(first, min(first + _WRITTEN_TOKENS, end)))[field]
            sys.stdout.write(", " * (first > start) + str(values.tolist())[1:-1])
    sys.stdout.write("]}\n")
