"""A file's text, a block at a time."""

import codecs
import itertools
import re
from collections.abc import Iterator

import charset_normalizer

from fp8fn.cli import UserError
from fp8fn.cli.data.files import DataFile

_BLOCK = 2**16
# The first wins a tie. Left to itself, the library takes most Western text for another code page.
_ENCODINGS = [
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *("cp1252", "cp1251", "cp932", "gb18030", "cp949"),
]


def read_text(file: DataFile) -> Iterator[str]:
    """Blocks of text, in which each line ends with a line feed and has no byte order mark."""
    rest, is_first = "\n", True
    for block in _decoded(file):
        # A line end, or the mark that a joined file has after it, may go on in the next block.
        text, rest = rest + block, ""
        if block:
            whole = len(text.rstrip("\r\ufeff").removesuffix("\n").rstrip("\r"))
            text, rest = text[:whole], text[whole:]
        if "\r" in text or "\ufeff" in text:
            text = re.sub("(?:\r*\n|\r)\ufeff*", "\n", text)
        if text:
            yield text[is_first:]
            is_first = False


def _decoded(file: DataFile) -> Iterator[str]:
    """The last block is empty, and no other."""
    encoding = _encoding(_sample(file))
    if encoding != "utf-8" and (note := f"was read as {encoding}") not in file.notes:
        file.notes.append(note)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for block in itertools.chain(file.blocks(_BLOCK), [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
            raise UserError(
                f"{file.name}, line {line}: the byte 0x{error.object[error.start]:02x} is not "
                f"valid {encoding.upper()}. The file is not text, or not in one known encoding."
            ) from None
        if "\0" in text:
            raise UserError(f"{file.name} holds NUL bytes, so it is not a text file.")
        line += text.count("\n")
        if text or not block:
            yield text


def _encoding(sample: bytes) -> str:
    """Text that starts as UTF-8 is UTF-8: the library would take "São" or "├─" for a code page."""
    first = re.search("[^\x01-\x7f]+", sample.decode(errors="surrogateescape"))
    if first is None or not re.search("[\0\udc80-\udcff]", first[0]):
        return "utf-8"
    matches = charset_normalizer.from_bytes(
        sample, steps=_BLOCK // 512, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    ties = [(m.chaos, _ENCODINGS.index(name)) for m in matches for name in m.could_be_from_charset]
    return codecs.lookup(_ENCODINGS[min(ties)[1]]).name if ties else "utf-8"


def _sample(file: DataFile) -> bytes:
    """The first block that is not ASCII, or else the first. It ends with a whole character."""
    first = next(file.blocks(_BLOCK), b"")
    block = next((block for block in file.blocks(_BLOCK) if not block.isascii()), first)
    if len(block) < _BLOCK:
        return block
    return block[: next((end for end in range(_BLOCK, 0, -4) if block[end - 1] < ord("0")), 0)]
