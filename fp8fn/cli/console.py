"""The command's output."""

import os
import sys
from typing import Any

from rich.console import Console


def make_console(*, quiet: bool) -> Console:
    """A console that prints text as it is, and goes silent if its reader goes away."""
    file: Any = _Forgiving(sys.stdout)
    return Console(
        file=file, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet
    )


class _Forgiving:
    """Ctrl-C also ends a `tee` that the output is piped to, and the run must still be saved."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def printable(text: str, encoding: str) -> str:
    """`text` without control characters, which a terminal would obey."""
    shown = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
    return shown.encode(encoding, errors="replace").decode(encoding)
