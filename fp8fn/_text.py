"""Showing text that came from a user, such as a layer's name, a path or a line of data."""

import unicodedata

# Controls, format characters such as U+202E, surrogates, and line and paragraph separators.
_ESCAPED_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"  # format characters that Persian and emoji are spelled with


def printable(text: str, *, keep: str = "") -> str:
    r"""`text` with escapes for the characters that a terminal would obey, except those in `keep`.

    >>> print(printable("Grüße\x1b[2J\u202e\n"))
    Grüße\x1b[2J\u202e\n
    """
    keep += _JOINERS
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in _ESCAPED_CATEGORIES and c not in keep else c
        for c in text
    )
