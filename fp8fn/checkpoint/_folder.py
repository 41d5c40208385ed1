"""Changing a checkpoint's folder so that it holds a complete checkpoint at every moment.

A save writes into a new subfolder. One rename then replaces the manifest, which names the
subfolder in use, and only after that is the old one removed.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock

from fp8fn._checks import some
from fp8fn._text import printable
from fp8fn.checkpoint import _manifest
from fp8fn.checkpoint._manifest import MANIFEST

_SUBFOLDER = re.compile(r"pieces-[0-9a-f]{16}")
# safetensors writes a file under a temporary name first.
_OUR_FILE = re.compile(rf"rank-\d+-\d+\.safetensors|\.tmp\w{{6}}|{re.escape(MANIFEST)}")


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(file: Path) -> None:
    """`sync` a file, and let those read it who may read its folder. safetensors hides it."""
    with contextlib.suppress(OSError):  # not every file system has modes
        file.chmod(file.parent.stat().st_mode & 0o666)
    sync(file)


def make_folders(path: Path) -> None:
    """Create `path` and its parents, durably."""
    for folder in reversed([p for p in (path, *path.parents) if not p.exists()]):
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


class Draft(contextlib.ExitStack):
    """A save in progress. Leaving the `with` block without a commit removes what it wrote."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._committed = path, False
        self._folder = path / f"pieces-{secrets.token_hex(8)}"

    def begin(self) -> str:
        """Claim the path, and return the name of the new subfolder. Only one rank calls this."""
        path = self._path
        if path.exists() and not path.is_dir():
            raise FileExistsError(
                f"save: {printable(path)} is a file, but a checkpoint is a folder."
            )
        make_folders(path)
        self.enter_context(_locked(path))
        if (path / MANIFEST).exists():
            with contextlib.suppress(OSError):  # a damaged one is replaced, but nothing goes early
                _sweep(path, keep=_manifest.parse("save", path)["folder"])
        elif others := [repr(p.name) for p in sorted(path.iterdir()) if not _is_subfolder(p)]:
            raise FileExistsError(
                f"save: {printable(path)} is not a checkpoint, and holds {some(others)}. Choose a "
                "new or an empty folder."
            )
        else:
            _sweep(path)
        self.callback(self._abandon)
        self._folder.mkdir()
        return self._folder.name

    def commit(self, manifest: bytes) -> None:
        """Make the new subfolder the checkpoint. Its files must be on the disk."""
        staged = self._folder / MANIFEST
        staged.write_bytes(manifest)
        for path in (staged, self._folder, self._path):
            sync(path)
        self._committed = True  # before the rename, which an interrupt may follow at once
        staged.replace(self._path / MANIFEST)
        _sweep(self._path, keep=self._folder.name)

    def _abandon(self) -> None:
        if not self._committed:
            _remove(self._folder)


def _sweep(path: Path, keep: str | None = None) -> None:
    """Remove the subfolders of saves, except `keep`."""
    sync(path)  # the manifest that no longer needs them must be on the disk first
    for folder in list(path.iterdir()):
        if _is_subfolder(folder) and folder.name != keep:
            _remove(folder)


def _is_subfolder(path: Path) -> bool:
    return bool(_SUBFOLDER.fullmatch(path.name)) and path.is_dir() and not path.is_symlink()


def _remove(folder: Path) -> None:
    """Remove only what a save wrote. If that fails, the next save tries again."""
    with contextlib.suppress(OSError):
        for file in list(folder.iterdir()):
            if _OUR_FILE.fullmatch(file.name):
                file.unlink()
        folder.rmdir()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep out a second save, which would take this one's subfolder for debris."""
    descriptor = os.open(path, os.O_RDONLY)  # the folder itself, so there is no lock file
    try:
        taken = False
        with contextlib.suppress(OSError):  # some network file systems have no locks
            taken = not filelock.lock_descriptor(descriptor, blocking=False)
        if taken:
            raise OSError(
                f"save: another process is saving to {printable(path)}. If it is a rank of this "
                "job, pass the whole mesh."
            )
        yield
    finally:
        with contextlib.suppress(OSError):  # a forked child may hold the descriptor too
            filelock.unlock_descriptor(descriptor)
        os.close(descriptor)


def remove(path: _manifest.StrPath) -> None:
    """Delete the checkpoint at `path`, complete or not. Files that no save wrote are left.

    After a kill, the path holds the whole checkpoint or none. One process calls this.
    """
    path = Path(path)
    with _locked(path):
        (path / MANIFEST).unlink(missing_ok=True)
        _sweep(path)
    with contextlib.suppress(OSError):
        path.rmdir()
