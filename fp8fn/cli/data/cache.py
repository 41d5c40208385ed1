"""Folders of arrays that one process builds, and that other ranks and later runs map."""

import contextlib
import functools
import hashlib
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

import fp8fn
from fp8fn.cli import UserError

_FORMAT = 1  # raise it with any change to the files, or to the tokens that some input gives
_MANIFEST = "manifest.json"

Info = dict[str, Any]


def cached(key: object, build: Callable[[Path], Info]) -> tuple[Path, Info]:
    """The folder that `build` filled for this key, now or earlier, and what it returned."""
    described = json.dumps([_FORMAT, fp8fn.__version__, key], sort_keys=True, default=str)
    folder = _root() / hashlib.sha256(described.encode()).hexdigest()[:32]
    try:
        if (info := _read(folder)) is None:
            with filelock.FileLock(folder.with_suffix(".lock")):
                info = _read(folder) or _write(folder, build)
    except OSError as error:
        raise UserError(
            f"cannot write tokens to {error.filename or folder}: {error.strerror}. Set "
            "FP8FN_CACHE to another folder."
        ) from None
    return folder, info


def _root() -> Path:
    if chosen := os.environ.get("FP8FN_CACHE"):
        return Path(chosen).expanduser().absolute()
    with contextlib.suppress(OSError, RuntimeError):
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fp8fn").absolute()
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    return Path(_for_this_process().name)  # a container's home is often read-only


@functools.cache
def _for_this_process() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fp8fn-")


def _read(folder: Path) -> Info | None:
    """None unless every file is there at its full size."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / _MANIFEST).read_text())
        if all((folder / name).stat().st_size == n for name, n in manifest["sizes"].items()):
            return manifest["info"]
    return None


def _write(folder: Path, build: Callable[[Path], Info]) -> Info:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        info = build(partial)
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        (partial / _MANIFEST).write_text(text := json.dumps({"sizes": sizes, "info": info}))
        for path in partial.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return json.loads(text)["info"]


class MappedArray:
    """A file of numbers. It is pickled as its path, and its pages do not stay in this process."""

    def __init__(self, path: Path, dtype: Any) -> None:
        self._path, self._dtype = path, dtype
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else None
        self._array = np.frombuffer(self._map or b"", dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self._path, self._dtype)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._released(np.array(self._array[index], np.int64))

    def search(self, values: Any) -> np.ndarray:
        """In a sorted array, how many numbers are at most each of `values`."""
        return self._released(self._array.searchsorted(values, side="right"))

    def _released(self, result: Any) -> Any:
        if self._map and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)  # the system's page cache keeps them
        return result
