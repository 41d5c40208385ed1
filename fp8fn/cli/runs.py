"""A run's folder: its description, metrics.jsonl, the model's files and the checkpoints."""

import contextlib
import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import filelock

from fp8fn import checkpoint
from fp8fn.checkpoint._folder import sync
from fp8fn.cli import UserError, as_user_error, models
from fp8fn.cli.console import say
from fp8fn.cli.metrics import FILE_NAME

T = TypeVar("T")

VERSION = 2
MODEL = "model"
_CHECKPOINTS = "checkpoints"
_DESCRIPTION = "run.json"


def read_description(folder: Path) -> dict[str, Any]:
    """The contents of run.json. Version 1 had nothing but its number."""
    path, description = folder / _DESCRIPTION, {"version": 1, "options": {}, "has_saved": False}
    if path.is_file():
        with as_user_error(f"{path} is damaged: ", (ValueError, TypeError)):
            description.update(json.loads(path.read_bytes().strip() or "{}"))
    version = description["version"]
    if isinstance(version, int) and version > VERSION:
        raise UserError(
            f"{path} has version {version}, but this fp8fn knows versions up to {VERSION}. "
            "Upgrade fp8fn."
        )
    if version not in (1, VERSION) or not isinstance(description["options"], dict):
        raise UserError(f"{path} is damaged: it does not describe a run.")
    return description


def describe(folder: Path, **changes: Any) -> None:
    """Change run.json, atomically and durably."""
    path, before = folder / _DESCRIPTION, read_description(folder)
    if before | changes != before or not path.exists():
        staged = path.with_name(f".{path.name}.partial")
        staged.write_text(json.dumps(before | changes, indent=1) + "\n")
        sync(staged)
        staged.replace(path)
        sync(folder)


def reading(out: Path | None) -> dict[str, Any]:
    """How a run reads its data: by its `version`, and on the `date` that a chat template may write.

    A run that has a checkpoint keeps both, and with them its tokens and their order.
    """
    description = read_description(out) if out and saved_steps(out) else {"version": VERSION}
    return {"version": description["version"], "date": description.get("date")}


def check_free(out: Path, *, resume: bool) -> None:
    """A run may start in a folder that holds none, and with `resume` go on in one that does."""
    lines, saves = out / FILE_NAME, out / _CHECKPOINTS
    has_steps = (lines.is_file() and lines.stat().st_size > 0) or bool(saved_steps(out))
    if not (out / _DESCRIPTION).exists():
        if has_steps or (out / MODEL).exists() or saves.exists():
            raise UserError(
                f"{out} is not a run's folder, but has a {FILE_NAME}, {MODEL} or "
                f"{_CHECKPOINTS} that a run would overwrite. Choose another --out."
            )
        return
    has_saved = read_description(out)["has_saved"]
    if has_steps and not resume:
        raise UserError(f"{out} already holds a run. Add --resume, or choose another --out.")
    if has_steps and (has_saved or not saves.is_dir()) and not any(saves.glob("*step-*")):
        raise UserError(
            f"cannot resume {out}: its checkpoints are no longer in {saves}. Put them back, or "
            "start a new run with another --out."
        )


def is_run(folder: Path) -> bool:
    """A folder with a config of its own is a model, whatever else it holds."""
    began = (folder / FILE_NAME).exists() or bool(saved_steps(folder))
    return began and not (folder / "config.json").exists()


@contextlib.contextmanager
def claim(out: Path | None, *, resume: bool) -> Iterator[tuple[Path, BinaryIO]]:
    """The run's folder, `out` or else a new one under runs/, and the file of its metrics.

    That file is locked while it is open, so two commands cannot write to one run.
    """
    folder = out or Path("runs")
    with as_user_error(f"cannot write to {folder}: ", (OSError,)), contextlib.ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        if out is None:
            prefix = time.strftime("%Y%m%d-%H%M%S-")
            folder /= Path(tempfile.mkdtemp(prefix=prefix, dir=folder)).name
        metrics = stack.enter_context((folder / FILE_NAME).open("a+b", buffering=0))
        with contextlib.suppress(OSError):  # some network file systems have no locks
            if not filelock.lock_descriptor(metrics.fileno(), blocking=False):
                raise UserError(f"another command is training in {folder}.")
        check_free(folder, resume=resume)  # again, now that no other command can change it
        describe(folder, version=reading(folder)["version"])
        (folder / _CHECKPOINTS).mkdir(exist_ok=True)
        yield folder, metrics


def read_model(folder: Path) -> models.LanguageModel:
    read_description(folder)
    return models.read_saved((folder / MODEL).absolute())


def write_model(folder: Path, source: models.LanguageModel) -> None:
    """Store what `fp8fn export` needs besides the weights. An earlier, other model is kept."""
    staged, final = folder / f".{MODEL}.partial", folder / MODEL
    shutil.rmtree(staged, ignore_errors=True)
    source.save(staged)
    if final.exists() and _contents(final) == _contents(staged):
        shutil.rmtree(staged)
        return
    for path in (*staged.rglob("*"), staged):
        sync(path)
    if final.exists():
        _set_aside(final, "superseded")
    staged.rename(final)
    sync(folder)


def _contents(folder: Path) -> set[tuple[Path, int]]:
    """Each file with the hash of its bytes."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {(path.relative_to(folder), hash(path.read_bytes())) for path in files}


def _set_aside(path: Path, reason: str) -> None:
    path.rename(path.with_name(f"{reason}-{path.name}-{time.time_ns()}"))


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / _CHECKPOINTS / f"step-{step:08d}"


def saved_steps(folder: Path) -> list[int]:
    """The steps at which a save began, the newest first."""
    matches = (re.fullmatch(r"step-(\d{8,})", p.name) for p in (folder / _CHECKPOINTS).glob("*"))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def load_newest(folder: Path, load: Callable[[Path], T], only: int | None = None) -> T | None:
    """`load` of the newest complete checkpoint, or of the step `only`. None if no save finished."""
    damage = None
    for step in saved_steps(folder) if only is None else [only]:
        try:
            with as_user_error():
                return load(checkpoint_path(folder, step))
        except FileNotFoundError:
            continue  # a save that was cut short
        except OSError as error:
            if error.errno is not None or only is not None:  # with an errno, it may be intact
                raise UserError(f"cannot read the checkpoint of step {step}: {error}") from None
            damage = error
            say(f"Passing over the checkpoint of step {step}. {error}")
    if damage is not None:
        raise UserError(f"every checkpoint in {folder} is damaged. {damage}")
    return None


def set_aside_damaged(folder: Path, resumed: int) -> None:
    """Rename the damaged checkpoints after the step `resumed`, so that none counts as kept."""
    for path in [checkpoint_path(folder, step) for step in saved_steps(folder) if step > resumed]:
        try:
            checkpoint.read_metadata(path)
        except FileNotFoundError:
            continue  # a save that was cut short
        except OSError:
            pass
        _set_aside(path, "damaged")


def set_aside_diverged(folder: Path, first: int) -> None:
    """Rename the checkpoints from the step `first` on, so that none is resumed or exported."""
    for step in saved_steps(folder):
        if step >= first:
            _set_aside(checkpoint_path(folder, step), "diverged")


def prune(folder: Path, newest: int, keep: int) -> None:
    """Remove all but the last `keep` complete checkpoints up to the step `newest`."""
    paths = [checkpoint_path(folder, step) for step in saved_steps(folder) if step <= newest]
    kept = [path for path in paths if checkpoint.is_complete(path)][:keep]
    for path in paths:
        if path not in kept and not path.is_symlink():  # a link was put there on purpose
            checkpoint.remove(path)
