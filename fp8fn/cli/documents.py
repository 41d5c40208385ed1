"""Reading training text, however the file was saved."""

import codecs
import json
import re
from pathlib import Path
from pydoc_data.topics import topics

from fp8fn.cli import UserError

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def builtin_documents() -> list[str]:
    """The English help texts in the standard library, without the paragraphs that they repeat."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return ["\n".join(dict.fromkeys(part for part in paragraphs if part.strip()))]


def read_documents(path: Path) -> list[str]:
    """A document for each record of JSON Lines, or one for a text file. Blank lines are dropped."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    numbered = enumerate(re.split(r"\r*\n|\r", _decode(raw, path)), start=1)
    # Files that were joined have a byte order mark at the start of later lines too.
    lines = {n: line for n, text in numbered if (line := text.lstrip("\ufeff")).strip()}
    if not lines:
        raise UserError(f"{path} holds no text.")
    first, is_json = next(iter(lines.values())), path.suffix.lower() in _JSON_SUFFIXES
    if is_json and first.lstrip().startswith("[") and _is_a(list, "\n".join(lines.values())):
        raise UserError(
            f'{path} is one JSON array. Save it as JSON Lines, with one {{"text": ...}} object on '
            "each line."
        )
    if is_json or _is_a(dict, first):
        texts = (_text_field(line, f"{path}, line {n}") for n, line in lines.items())
        return [text for text in texts if text]
    return ["\n".join(lines.values())]


def _decode(raw: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in raw:
        # UTF-16 without a mark: spaces and ASCII letters have a zero for their high byte.
        even, odd = raw[0::2].count(0), raw[1::2].count(0)
        if max(even, odd) > max(4 * min(even, odd), len(raw) // 50):
            encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise UserError(
            f"{path}, line {line}: the byte 0x{raw[error.start]:02x} is not valid "
            f"{encoding.upper()}. Save the file as UTF-8 text."
        ) from None
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, so it is not a text file.")
    return text


def _parse(text: str) -> object:
    return json.loads(text, parse_int=_integer)


def _integer(digits: str) -> float:
    """Python refuses to read an integer of thousands of digits."""
    return int(digits) if len(digits) < 100 else float(digits)


def _is_a(kind: type, text: str) -> bool:
    try:
        return isinstance(_parse(text), kind)
    except (json.JSONDecodeError, RecursionError):
        return False


def _text_field(line: str, where: str) -> str:
    try:
        record = _parse(line)
    except RecursionError:
        raise UserError(f"{where}: the JSON is nested too deeply.") from None
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where}: {error.msg} at column {error.colno}. Each line must be one JSON object."
        ) from None
    if not isinstance(record, dict):
        raise UserError(f'{where}: expected an object with a "text" field, not {line[:40]}.')
    if "text" not in record:
        raise UserError(f'{where}: there is no "text" field, only {json.dumps(list(record))}.')
    text = record["text"]
    if not isinstance(text, str):
        raise UserError(f'{where}: "text" must be a string, not {json.dumps(text)[:40]}.')
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f'{where}: "text" holds half of a surrogate pair, which is no character.')
    return text
