"""A run's folder: metrics.jsonl, the model's config and tokenizer, and the checkpoints."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import filelock
import torch.distributed as dist

from fp8fn import checkpoint
from fp8fn.cli import UserError, as_user_error, models
from fp8fn.cli.console import say
from fp8fn.cli.metrics import FILE_NAME

T = TypeVar("T")

MODEL = "model"
_CHECKPOINTS = "checkpoints"
_MARKER = "run.json"


def check_free(out: Path, *, resume: bool) -> None:
    """Nothing is overwritten but, with `resume`, what a run did after its last checkpoint."""
    lines = out / FILE_NAME
    has_steps = (lines.is_file() and lines.stat().st_size > 0) or bool(saved_steps(out))
    if (out / _MARKER).exists():
        if has_steps and not resume:
            raise UserError(f"{out} already holds a run. Add --resume, or choose another --out.")
    elif has_steps or (out / MODEL).exists() or (out / _CHECKPOINTS).exists():
        raise UserError(
            f"{out} is not a run's folder, but has a {FILE_NAME}, {MODEL} or "
            f"{_CHECKPOINTS} that a run would overwrite. Choose another --out."
        )


def is_run(folder: Path) -> bool:
    """A folder with a config of its own is a model, whatever else it holds."""
    began = (folder / FILE_NAME).exists() or bool(saved_steps(folder))
    return began and not (folder / "config.json").exists()


@contextlib.contextmanager
def claim(out: Path | None, *, resume: bool) -> Iterator[tuple[Path, BinaryIO | None]]:
    """The run's folder, `out` or else a new one under runs/, and on the first rank its metrics.

    That file is locked while it is open, so two commands cannot write to one run.
    """
    folder, metrics = out or Path("runs"), None
    with as_user_error(f"cannot write to {folder}: ", (OSError,)), contextlib.ExitStack() as stack:
        if dist.get_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            if out is None:
                prefix = time.strftime("%Y%m%d-%H%M%S-")
                folder /= Path(tempfile.mkdtemp(prefix=prefix, dir=folder)).name
            metrics = stack.enter_context((folder / FILE_NAME).open("a+b", buffering=0))
            with contextlib.suppress(OSError):  # some network file systems have no locks
                if not filelock.lock_descriptor(metrics.fileno(), blocking=False):
                    raise UserError(f"another command is training in {folder}.")
            check_free(folder, resume=resume)  # again, now that no other command can change it
            if not (folder / _MARKER).exists():
                (folder / _MARKER).write_text('{"version": 1}\n')
            (folder / _CHECKPOINTS).mkdir(exist_ok=True)
        dist.broadcast_object_list(shared := [folder])
        yield shared[0], metrics


def read_model(folder: Path) -> models.LanguageModel:
    return models.read_saved(folder / MODEL)


def write_model(folder: Path, source: models.LanguageModel) -> None:
    """Store what `fp8fn export` needs besides the weights."""
    source.save(folder / MODEL)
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


def load_newest(folder: Path, load: Callable[[Path], T]) -> T | None:
    """`load` of the newest complete checkpoint, or None if no save has finished."""
    damage = None
    for step in saved_steps(folder):
        try:
            with as_user_error():
                return load(checkpoint_path(folder, step))
        except FileNotFoundError:
            continue  # a save that was cut short
        except OSError as error:
            if error.errno is not None:  # the system's own error, so the files may be intact
                raise UserError(f"cannot read the checkpoint of step {step}: {error}") from None
            damage = error
            say(f"Passing over the checkpoint of step {step}. {error}")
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


def prune(folder: Path, newest: int, keep: int) -> None:
    """Remove all but the last `keep` complete checkpoints up to the step `newest`."""
    paths = [checkpoint_path(folder, step) for step in saved_steps(folder) if step <= newest]
    kept = [path for path in paths if checkpoint.is_complete(path)][:keep]
    for path in paths:
        if path not in kept and not path.is_symlink():  # a link was put there on purpose
            checkpoint.remove(path)
