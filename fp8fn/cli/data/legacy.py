"""The tokens of runs whose folder has version 1, which must resume on the data that they began on.

Nothing here may change. It drops blank lines, reads only the last --data, and holds it in memory.
"""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fp8fn.cli import UserError
from fp8fn.cli.data import files
from fp8fn.cli.data.cache import Info, cached
from fp8fn.cli.data.corpus import BUILTIN_NAME, Corpus, builtin_text, check_vocabulary, write_corpus
from fp8fn.cli.data.decoding import read_text
from fp8fn.cli.data.records import Text
from fp8fn.cli.data.tokenizing import Encoded, Encoder


def load_corpus(source: Any, patterns: Sequence[str] | None) -> Corpus:
    encoder = Encoder(source.tokenizer, source.name)
    name, documents, notes = BUILTIN_NAME, [builtin_text()], []
    if patterns:
        with files.opened(patterns[-1:]) as ((file, *_), _):
            name, documents = file.name, _documents(file)
            notes = [f"{name} {note}." for note in file.notes]

    def build(folder: Path) -> Info:
        texts = documents if encoder.end else [f"{text}\n" for text in documents]
        arrays = [np.array(encoder.start + x + encoder.end, "<i8") for x in encoder.ids(texts)]
        info = write_corpus(folder, (Encoded(Text(name, []), x, None, True) for x in arrays))
        checksum = 0
        for array in [*arrays, *(np.full_like(x, index) for index, x in enumerate(arrays))]:
            checksum = zlib.crc32(array.tobytes(), checksum)
        return info | {"checksum": checksum, "kinds": {"text": len(documents)}}

    corpus = Corpus(name, *cached(["version 1", encoder.fingerprint(), documents], build), notes)
    check_vocabulary(source, corpus)
    return corpus


def _documents(file: files.DataFile) -> list[str]:
    numbered = enumerate("".join(read_text(file)).split("\n"), start=1)
    lines = {number: line for number, line in numbered if line.strip()}
    if not lines:
        raise UserError(f"{file.name} holds no text.")
    if file.suffix not in files.JSON_SUFFIXES and _object(next(iter(lines.values()))) is None:
        return ["\n".join(lines.values())]
    texts = {number: (_object(line) or {}).get("text") for number, line in lines.items()}
    for number, text in texts.items():
        if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
            raise UserError(
                f'{file.name}, line {number} is no JSON object with a "text", so this is not the '
                "data that the run began on."
            )
    return [text for text in texts.values() if text]


def _object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line, parse_int=float)  # int refuses thousands of digits
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
