"""A run's metrics.jsonl."""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import BinaryIO

import filelock

from fp8fn.cli import UserError

FILE_NAME = "metrics.jsonl"


class Metrics:
    """The open file. It is locked until it is closed, so two commands cannot write to one run."""

    def __init__(self, file: BinaryIO, folder: Path) -> None:
        self._file = file
        with contextlib.suppress(OSError):  # some network file systems have no locks
            if not filelock.lock_descriptor(file.fileno(), blocking=False):
                raise UserError(f"another command is training in {folder}.")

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
