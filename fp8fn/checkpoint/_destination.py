"""Filling a new or an empty folder so that it never loads as part of a model."""

import contextlib
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from fp8fn._text import printable
from fp8fn.checkpoint._folder import make_folders, publish, sync

_NO_CONTENT = re.compile(r"lost\+found|\..*\.partial-[0-9a-f]{8}")  # a new disk's, and our own
_CONFIGS = ("config.json", "adapter_config.json")  # without which a folder does not load


def check_free(path: Path) -> None:
    if path.exists() and not (
        path.is_dir() and all(_NO_CONTENT.fullmatch(entry.name) for entry in path.iterdir())
    ):
        raise FileExistsError(f"export: {printable(path)} exists. Choose a new or an empty folder.")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A hidden folder whose contents become those of `path` if the block succeeds.

    A `path` that exists is never replaced: it may be a mount point, or a shell's current folder.
    """
    within = path.exists()
    folder = (path if within else path.parent) / f".{path.name}.partial-{secrets.token_hex(4)}"
    try:
        make_folders(folder)
        yield folder
        for entry in [*folder.rglob("*"), folder]:
            (sync if entry.is_dir() else publish)(entry)
        check_free(path)
        if within:
            _move_up(folder)
        else:
            folder.rename(path)  # which replaces a folder only if it is empty
        sync(folder.parent)
    except SafetensorError as error:
        raise OSError(printable(f"export: cannot write {path}: {error}")) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _move_up(folder: Path) -> None:
    """Move its contents to its parent, the config last. After an error they are moved back."""
    with contextlib.ExitStack() as undo:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name in _CONFIGS):
            sync(folder.parent)
            undo.callback(entry.rename(folder.parent / entry.name).rename, entry)
        undo.pop_all()
