"""Text for a terminal: tables, and what came from a user, such as a layer's name or a path."""

import io
import unicodedata
from collections.abc import Iterable, Sequence

from rich.box import Box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_RULE_UNDER_HEADER = Box("    \n    \n -  \n" + "    \n" * 5, ascii=True)
# Controls, format characters such as U+202E, surrogates, and line and paragraph separators.
_ESCAPED_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"  # format characters that Persian and emoji are spelled with


def printable(text: object, *, keep: str = "") -> str:
    r"""`text` with escapes for the characters that a terminal would obey, except those in `keep`.

    >>> print(printable("Grüße\x1b[2J\u202e\n"))
    Grüße\x1b[2J\u202e\n
    """
    keep += _JOINERS
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in _ESCAPED_CATEGORIES and c not in keep else c
        for c in str(text)
    )


def tabulate(header: Sequence[str], rows: Iterable[Sequence[str]], *, names: int = 1) -> str:
    """A table in plain text, never wrapped. The columns after the first `names` hold numbers."""
    table = Table(box=_RULE_UNDER_HEADER, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, title in enumerate(header):
        table.add_column(Text(printable(title)), justify="left" if index < names else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    file = io.StringIO()
    Console(file=file, width=2**20, color_system=None, force_jupyter=False).print(table)
    return file.getvalue().rstrip("\n")
