"""A run's metrics.jsonl."""

import fcntl
import json
import math
import os
from pathlib import Path

from fp8fn.cli import UserError

FILE_NAME = "metrics.jsonl"


class Metrics:
    """The open file. It is locked, so two commands cannot write to one run."""

    def __init__(self, folder: Path) -> None:
        self._file = (folder / FILE_NAME).open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise UserError(f"another command is training in {folder}.") from None
        except OSError:
            pass  # some network file systems have no locks

    def close(self) -> None:
        self._file.close()

    def rewind(self, step: int) -> None:
        """Drop the lines after `step`, whose steps are about to be taken again."""
        self._file.seek(0)
        length = 0
        for line in self._file.read().splitlines(keepends=True):
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):  # torn by a crash
                break
            length += len(line)
        self._file.truncate(length)

    def write(self, **metrics: float) -> None:
        """One line, at once. JSON has no NaN, so a number that is not finite becomes null."""
        record = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._file.write(f"{json.dumps(record)}\n".encode())

    def sync(self) -> None:
        """Make the lines so far as durable as the checkpoint that follows them."""
        os.fsync(self._file.fileno())
