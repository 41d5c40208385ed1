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

from fp8fn._checks import some
from fp8fn.checkpoint import _manifest
from fp8fn.checkpoint._manifest import MANIFEST

_SUBFOLDER = re.compile(r"pieces-[0-9a-f]{16}")
# safetensors writes a file under a temporary name first.
_OUR_FILE = re.compile(rf"rank-\d+-\d+\.safetensors|\.tmp\w{{6}}|{re.escape(MANIFEST)}")


def file_name(rank: int, index: int) -> str:
    return f"rank-{rank:05d}-{index:03d}.safetensors"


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


class Draft:
    """A save in progress. Leaving the `with` block without a commit removes what it wrote."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._folder = path / f"pieces-{secrets.token_hex(8)}"
        self._stack = contextlib.ExitStack()
        self._committed = False

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def begin(self) -> str:
        """Claim the path, and return the name of the new subfolder. Only one rank calls this."""
        path = self._path
        if path.exists() and not path.is_dir():
            raise FileExistsError(f"save: {path} is a file, but a checkpoint is a folder.")
        make_folders(path)
        self._stack.enter_context(_locked(path))
        if not (path / MANIFEST).exists():
            if others := [repr(p.name) for p in sorted(path.iterdir()) if not _is_subfolder(p)]:
                raise FileExistsError(
                    f"save: {path} is not a checkpoint, and holds {some(others)}. Choose a new or "
                    "an empty folder."
                )
            self._sweep(keep=None)
        else:
            with contextlib.suppress(OSError):  # a damaged one is replaced, but nothing goes early
                self._sweep(keep=_manifest.parse("save", path)["folder"])
        self._stack.callback(self._abandon)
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
        self._sweep(keep=self._folder.name)

    def _sweep(self, keep: str | None) -> None:
        sync(self._path)  # the manifest that no longer needs them must be on the disk first
        for folder in list(self._path.iterdir()):
            if _is_subfolder(folder) and folder.name != keep:
                _remove(folder)

    def _abandon(self) -> None:
        if not self._committed:
            _remove(self._folder)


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
    import fcntl  # `import fp8fn` must work where there is none

    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(
                f"save: another process is saving to {path}. If it is a rank of this job, pass "
                "the whole mesh."
            ) from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        with contextlib.suppress(OSError):  # a forked child may hold the descriptor too
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def remove(path: _manifest.StrPath) -> None:
    """Delete the checkpoint at `path`, complete or not. Files that no save wrote are left.

    After a kill, the path holds the whole checkpoint or none. One process calls this.
    """
    path = Path(path)
    with _locked(path):
        (path / MANIFEST).unlink(missing_ok=True)
        sync(path)
        for folder in filter(_is_subfolder, list(path.iterdir())):
            _remove(folder)
    with contextlib.suppress(OSError):
        path.rmdir()
