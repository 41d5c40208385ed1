"""The files that --data names, and their bytes."""

import contextlib
import glob
import gzip
import hashlib
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from fp8fn.cli import UserError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
_IN_FOLDERS = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet", ".txt", ".md", ".rst")
_ABOUT_THE_DATA = ("readme", "license", "dataset_info", "dataset_infos", "dataset_dict")


@dataclass
class DataFile:
    """A file as the user named it, with what reading it has shown so far."""

    name: str
    path: Path
    notes: list[str] = field(default_factory=list)
    share_read: float = 0.0

    @property
    def suffix(self) -> str:
        return _suffix(self.name)

    def digest(self) -> str:
        with _reading(self.name), self.path.open("rb") as raw:
            return hashlib.file_digest(raw, "sha256").hexdigest()

    def blocks(self, size: int) -> Iterator[bytes]:
        """The bytes, after gzip if they are compressed."""
        with _reading(self.name), self.path.open("rb") as raw:
            total = self.path.stat().st_size
            stream: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            while block := stream.read(size):
                self.share_read = raw.tell() / total
                yield block


@contextlib.contextmanager
def opened(patterns: Sequence[str]) -> Iterator[tuple[list[DataFile], list[Path]]]:
    """The files in order, and those in a folder that are not data."""
    paths: list[Path] = []
    passed_over: list[Path] = []
    for pattern in patterns:
        found: dict[Path, Path] = {}  # links may lead to a file twice
        for match in _matches(str(pattern)):
            inside, others = _in_folder(match) if match.is_dir() else ([match], [])
            found |= {path.resolve(): path for path in inside}
            passed_over += others
        paths += found.values()
    with contextlib.ExitStack() as stack:
        yield [DataFile(str(path), _rereadable(path, stack)) for path in paths], passed_over


def expand_home(text: str) -> str:
    """As a shell would have, for a path in quotes or in a file."""
    return str(Path(text).expanduser()) if text.startswith("~/") else text


def absolute(pattern: str) -> str:
    """A name that stands for the same files in any working directory."""
    here = glob.escape(str(Path.cwd())) if _is_glob(pattern) else Path.cwd()
    return str(Path(here, expand_home(pattern)))


def _is_glob(pattern: str) -> bool:
    return glob.escape(pattern) != pattern and not Path(expand_home(pattern)).exists()


def _matches(pattern: str) -> list[Path]:
    if not pattern:
        raise UserError("the name of a data file is empty.")
    with _reading(pattern):
        path = Path(expand_home(pattern))
        if not _is_glob(pattern):
            return [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise UserError(f"cannot read {pattern}: no file matches it.")
    return [match for match in matches if match.is_file()] or [
        folder for folder in matches if not set(folder.parents).intersection(matches)
    ]


def _in_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    def is_data(path: Path) -> bool:
        return _suffix(path.name) in _IN_FOLDERS and path.stem.lower() not in _ABOUT_THE_DATA

    # Unlike Path.rglob, this follows links and leaves out hidden files.
    names = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    paths = sorted(path for name in names if not (path := folder / name).is_dir())
    if not any(map(is_data, paths)):
        raise UserError(
            f"{folder} holds no {', '.join(_IN_FOLDERS)} file. Name other text files with a "
            f"pattern, as in '{folder}/**/*.py'."
        )
    return list(filter(is_data, paths)), [path for path in paths if not is_data(path)]


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _rereadable(path: Path, stack: contextlib.ExitStack) -> Path:
    """A pipe can be read only once, so it is copied."""
    if path.is_file():
        return path
    with _reading(str(path)), path.open("rb") as pipe:
        copy = stack.enter_context(scratch_file())
        shutil.copyfileobj(pipe, copy)
        copy.flush()
    return Path(copy.name)


def scratch_file() -> IO[bytes]:
    return tempfile.NamedTemporaryFile(prefix="fp8fn-")


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {name}: {reason}.") from None
