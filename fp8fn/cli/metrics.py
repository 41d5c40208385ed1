"""A run's metrics.jsonl, and the same figures for TensorBoard."""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

FILE_NAME = "metrics.jsonl"
SUPERSEDED = "metrics-superseded.jsonl"


class Log(contextlib.ExitStack):
    """Writes the figures of steps. Only the first rank has a `file`, and the others do nothing."""

    def __init__(self, folder: Path, file: BinaryIO | None) -> None:
        super().__init__()
        self._folder, self._file = folder, file
        self._board: Any = None

    def rewind(self, step: int) -> list[tuple[float, float]]:
        """Move what follows `step` to another file. Returns the losses and norms up to there."""
        assert self._file is not None
        self._file.seek(0)
        text, figures, position, end = self._file.read(), [], 0, 0
        for line in text.splitlines(keepends=True):
            position += len(line)
            with contextlib.suppress(ValueError, KeyError, TypeError):  # torn, blank or a note
                if (row := json.loads(line))["step"] <= step:
                    end = position
                    figures.append((float(row["loss"]), float(row["grad_norm"])))
        if text[end:].strip():
            with (self._folder / SUPERSEDED).open("ab", buffering=0) as other:
                other.write(text[end:].rstrip() + b"\n")
                os.fsync(other.fileno())
        self._file.truncate(end)
        if end and not text[:end].endswith(b"\n"):
            self._file.write(b"\n")
        return figures

    def open_tensorboard(self, done: int) -> None:
        """TensorBoard then hides what earlier commands logged after the step `done`."""
        if self._file is not None:
            from torch.utils.tensorboard import SummaryWriter

            folder, first = self._folder / "tensorboard", done + 1 if done else 0
            self._board = self.enter_context(SummaryWriter(str(folder), purge_step=first))

    def write(self, step: int, figures: dict[str, float]) -> None:
        """One line, at once. JSON has no NaN, so a number that is not finite becomes null."""
        if self._file is not None:
            record = {name: x if math.isfinite(x) else None for name, x in figures.items()}
            self._file.write(f"{json.dumps({'step': step} | record)}\n".encode())
        self.plot(step, figures)

    def plot(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items() if self._board else ():
            self._board.add_scalar(name, float(value), step)

    def sync(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())
        if self._board:
            self._board.flush()
