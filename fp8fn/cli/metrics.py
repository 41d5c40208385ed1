"""A run's metrics.jsonl."""

import json
import math
from typing import BinaryIO

FILE_NAME = "metrics.jsonl"


def rewind(file: BinaryIO, step: int) -> None:
    """Drop the lines after `step`, whose steps are about to be taken again."""
    file.seek(0)
    length = 0
    for line in file.read().splitlines(keepends=True):
        try:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
        except (ValueError, KeyError, TypeError):  # torn by a crash
            break
        length += len(line)
    file.truncate(length)


def write(file: BinaryIO, **metrics: float) -> None:
    """One line, at once. JSON has no NaN, so a number that is not finite becomes null."""
    record = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    file.write(f"{json.dumps(record)}\n".encode())
