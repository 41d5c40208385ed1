"""The command's output."""

import os
import sys
from typing import Any

import torch.distributed as dist
from rich import filesize
from rich.console import Console

from fp8fn._text import printable


class _Stdout:
    """Standard output on the first rank, which goes silent if its reader goes away.

    Ctrl-C also ends a `tee` that the output is piped to, and the run must still be saved.
    """

    def write(self, text: str) -> None:
        if dist.is_initialized() and dist.get_rank() > 0:
            return
        encoding = self.encoding or "utf-8"  # a StringIO has none
        try:
            sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)


_stdout: Any = _Stdout()
console = Console(file=_stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: object) -> None:
    """Print lines that may hold the user's text. No escape code or markup in them acts."""
    console.print(printable(text, keep="\n\t"))


def size(nbytes: float) -> str:
    """A number of bytes, as in "1.5 GiB"."""
    suffixes = ["B", "KiB", "MiB", "GiB", "TiB"]
    unit, suffix = filesize.pick_unit_and_suffix(int(nbytes), suffixes, 1024)
    return f"{nbytes / unit:.{int(unit > 1)}f} {suffix}"
