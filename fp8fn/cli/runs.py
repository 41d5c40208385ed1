"""A run's folder: metrics.jsonl, the model's config and tokenizer, and the checkpoints."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fp8fn import checkpoint
from fp8fn.cli import UserError, metrics
from fp8fn.cli.models import LanguageModel

T = TypeVar("T")

MODEL = "model"
_CHECKPOINTS = "checkpoints"
_DISCARDED = "discarded"


def refuse_existing(out: Path) -> None:
    """An earlier run is never overwritten."""
    lines = out / metrics.FILE_NAME
    if (lines.is_file() and lines.stat().st_size) or saved_steps(out):
        raise UserError(f"{out} already holds a run. Add --resume, or choose another --out.")
    if (out / MODEL).exists() and not lines.exists():
        raise UserError(
            f"{out} already holds a {MODEL!r} that is not a run's. Choose another --out."
        )


def make_folder(out: Path | None) -> Path:
    """`out`, or else a new folder under runs/."""
    folder = Path("runs") if out is None else out
    folder.mkdir(parents=True, exist_ok=True)
    if out is None:
        folder /= Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder)).name
    return folder


def describe_model(folder: Path, source: LanguageModel) -> None:
    """Store what `fp8fn export` needs besides the weights."""
    source.module.config.save_pretrained(folder / MODEL)
    source.tokenizer.save_pretrained(folder / MODEL)
    for path in (folder / MODEL).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / _CHECKPOINTS / f"step-{step:08d}"


def saved_steps(folder: Path) -> list[int]:
    """The steps at which a save began, the newest first."""
    matches = (re.fullmatch(r"step-(\d{8,})", p.name) for p in (folder / _CHECKPOINTS).glob("*"))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def load_newest(folder: Path, load: Callable[[Path], T], say: Callable[[str], None]) -> T | None:
    """`load` of the newest checkpoint that is whole, or None if no save has finished."""
    damage = None
    for step in saved_steps(folder):
        try:
            return load(checkpoint_path(folder, step))
        except FileNotFoundError:
            continue  # a save that was cut short
        except OSError as error:
            damage = error
            say(f"Passing over the checkpoint of step {step}. {error}")
        except ValueError as error:
            raise UserError(str(error)) from None
    if damage is not None:
        raise UserError(f"every checkpoint in {folder} is damaged. {damage}")
    return None


def prune(folder: Path, newest: int, keep: int | None) -> None:
    """Remove all but the last `keep` complete checkpoints up to the step `newest`."""
    if keep is None:
        return
    paths = [checkpoint_path(folder, step) for step in saved_steps(folder) if step <= newest]
    kept = [path for path in paths if checkpoint.is_complete(path)][:keep]
    discarded = folder / _CHECKPOINTS / _DISCARDED
    for path in paths:
        if path not in kept:
            shutil.rmtree(discarded, ignore_errors=True)
            path.rename(discarded)  # so that a kill leaves no half of a checkpoint
            shutil.rmtree(discarded)
