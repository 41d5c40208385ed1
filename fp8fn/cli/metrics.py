"""A run's folder and its metrics.jsonl."""

import json
import math
import tempfile
import time
from pathlib import Path
from typing import TextIO

from fp8fn.cli import UserError

FILE_NAME = "metrics.jsonl"


def refuse_existing(out: Path | None) -> None:
    """An earlier run is never overwritten."""
    if out is not None and (out / FILE_NAME).is_file() and (out / FILE_NAME).stat().st_size:
        raise UserError(f"{out} already holds a run. Choose another --out, or remove it.")


def open_metrics(out: Path | None) -> TextIO:
    """The metrics file of a new run, in `out` or else in a new folder under runs/."""
    folder = Path("runs") if out is None else out
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if out is None:
            made = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder)
            folder /= Path(made).name
        return (folder / FILE_NAME).open("a", encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}.") from None


def write_step(file: TextIO, **metrics: float) -> None:
    """One flushed line. JSON has no NaN, so a number that is not finite becomes null."""
    record = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    try:
        print(json.dumps(record), file=file, flush=True)
    except OSError as error:
        raise UserError(f"cannot write to {file.name}: {error.strerror}.") from None
