"""Which container a file is, and the records in it."""

import itertools
import json
import re
from collections.abc import Iterator

from fp8fn.cli import UserError
from fp8fn.cli.data import tables
from fp8fn.cli.data.decoding import read_text
from fp8fn.cli.data.files import CSV_SUFFIXES, JSON_SUFFIXES, DataFile
from fp8fn.cli.data.records import RECORD_LIMIT, Record, Text, parse_record, too_large

_NOT_READ = {
    "raw numbers": (".bin", ".idx", ".npy", ".npz", ".pt", ".pkl", ".safetensors"),
    "Arrow data": (".arrow", ".feather"),
    "an archive": (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z"),
    "a formatted document": (".pdf", ".doc", ".docx", ".rtf", ".xls", ".xlsx", ".ods"),
}
# An object's first key, or an array's first string or inner array.
_JSON_START = re.compile(
    r'\s*(\[?\s*\{\s*"[^"\n]*"\s*:|\[\s*"([^"\\\n]|\\.)*"\s*(,\s*"|\]\s*\Z)|\[\s*\[\s*(\{|"|\d+,))'
)
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def read_records(file: DataFile) -> Iterator[Record]:
    """The records of a file. A text file is one, whose blocks are read as they are needed."""
    if next(file.blocks(4), b"") == b"PAR1" or file.suffix == ".parquet":
        rows = tables.read_parquet(file)
    elif kind := next((k for k, suffixes in _NOT_READ.items() if file.suffix in suffixes), None):
        raise UserError(
            f"cannot read {file.name}: a {file.suffix} file is {kind}. Give text, JSON, CSV or "
            'Parquet, plain or gzipped. Token ids go into records, as {"input_ids": [...]}.'
        )
    else:
        blocks, head = read_text(file), ""
        for block in blocks:
            if (head := head + block).strip():
                break
        else:
            return
        blocks = itertools.chain([head], blocks)
        may_be_other = file.suffix not in (".md", ".rst")
        if file.suffix in JSON_SUFFIXES or (may_be_other and _JSON_START.match(head)):
            rows = _read_json(file.name, blocks)
        elif file.suffix in CSV_SUFFIXES or (may_be_other and tables.is_table(head)):
            rows = tables.read_csv(file, head, blocks)
        else:
            yield Text(file.name, _without_last_newline(blocks))
            return
    for where, fields in rows:
        yield parse_record(fields, where)


def _without_last_newline(blocks: Iterator[str]) -> Iterator[str]:
    """A document gets an end of its own, so a file reads the same with and without this one."""
    previous = ""
    for block in filter(None, blocks):
        yield previous
        previous = block
    yield previous.removesuffix("\n")


def _read_json(name: str, blocks: Iterator[str]) -> Iterator[tuple[str, object]]:
    """Each value and its place: of JSON Lines, of an array, or of objects on several lines."""
    decode = json.JSONDecoder().raw_decode
    text, at, line, in_array = "", 0, 1, False

    def read_more() -> bool:
        """Doubles what is left, so that a long record is parsed only a few times."""
        nonlocal text, at
        parts, wanted = [text[at:]], min(len(text) - at, RECORD_LIMIT - len(text) + at)
        while wanted >= 0 and (block := next(blocks, None)) is not None:
            parts.append(block)
            wanted -= len(block)
        if len(parts) > 1:
            text, at = "".join(parts), 0
        return len(parts) > 1

    def advance(end: int) -> None:
        nonlocal at, line
        line, at = line + text.count("\n", at, end), end

    while True:
        advance(_BETWEEN_RECORDS.match(text, at).end())  # type: ignore[union-attr]
        where = f"{name}, line {line}"
        if at == len(text):
            if read_more():
                continue
            if in_array:
                raise UserError(f"{where}: the JSON array does not end. Is the file cut short?")
            return
        if text[at] == "[]"[in_array]:
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = decode(text, at)
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if is_cut and len(text) - at > RECORD_LIMIT:
                raise too_large(where) from None
            if is_cut and read_more():
                continue
            # The parser notices a missing brace only in the next line, so the record is named.
            raise UserError(f"{where}: the JSON is not valid: {_reason(error)}.") from None
        except (RecursionError, ValueError):
            raise UserError(f"{where}: the JSON is too deep, or has too long a number.") from None
        if end - at > RECORD_LIMIT:
            raise too_large(where)
        yield where, value
        advance(end)


def _reason(error: json.JSONDecodeError) -> str:
    near = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    return f"{error.msg.removesuffix(' at')} at {near or 'the end of the line'}"
