"""A run's folder: metrics.jsonl, the model's config and tokenizer, and the checkpoints."""

import os
import re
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
_MARKER = "run.json"


def check_free(out: Path, *, resume: bool) -> None:
    """Nothing is overwritten but, with `resume`, what a run did after its last checkpoint."""
    lines = out / metrics.FILE_NAME
    has_steps = (lines.is_file() and lines.stat().st_size > 0) or bool(saved_steps(out))
    if (out / _MARKER).exists():
        if has_steps and not resume:
            raise UserError(f"{out} already holds a run. Add --resume, or choose another --out.")
    elif has_steps or (out / MODEL).exists() or (out / _CHECKPOINTS).exists():
        raise UserError(
            f"{out} is not a run's folder, but has a {metrics.FILE_NAME}, {MODEL} or "
            f"{_CHECKPOINTS} that a run would overwrite. Choose another --out."
        )


def claim(out: Path | None, *, resume: bool) -> tuple[Path, metrics.Metrics]:
    """The run's folder, which is `out` or else a new one under runs/, and its locked metrics."""
    folder = Path("runs") if out is None else out
    folder.mkdir(parents=True, exist_ok=True)
    if out is None:
        folder /= Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder)).name
    lines = metrics.Metrics(folder)
    check_free(folder, resume=resume)  # again, now that no other command can change it
    if not (folder / _MARKER).exists():
        (folder / _MARKER).write_text('{"version": 1}\n')
    (folder / _CHECKPOINTS).mkdir(exist_ok=True)
    return folder, lines


def describe_model(folder: Path, source: LanguageModel) -> None:
    """Store what `fp8fn export` needs besides the weights."""
    source.module.config.save_pretrained(folder / MODEL)
    source.module.generation_config.to_json_file(folder / MODEL / "generation_config.json")
    source.tokenizer.save_pretrained(folder / MODEL)
    for path in (folder, folder / MODEL, *(folder / MODEL).rglob("*")):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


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
            if error.errno is not None:  # the system's own error, so the files may be whole
                raise UserError(f"cannot read the checkpoint of step {step}: {error}") from None
            damage = error
            say(f"Passing over the checkpoint of step {step}. {error}")
        except ValueError as error:
            raise UserError(str(error)) from None
    if damage is not None:
        raise UserError(f"every checkpoint in {folder} is damaged. {damage}")
    return None


def set_aside(folder: Path, resumed: int) -> None:
    """Rename the damaged checkpoints after the step `resumed`, so that none counts as kept."""
    for path in [checkpoint_path(folder, step) for step in saved_steps(folder) if step > resumed]:
        try:
            checkpoint.read_metadata(path)
        except FileNotFoundError:
            continue  # a save that was cut short
        except OSError:
            pass
        path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))


def prune(folder: Path, newest: int, keep: int | None) -> None:
    """Remove all but the last `keep` complete checkpoints up to the step `newest`."""
    if keep is None:
        return
    paths = [checkpoint_path(folder, step) for step in saved_steps(folder) if step <= newest]
    kept = [path for path in paths if checkpoint.is_complete(path)][:keep]
    for path in paths:
        if path not in kept and not path.is_symlink():  # a link was put there on purpose
            checkpoint.remove(path)
