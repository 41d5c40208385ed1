"""The manifest: the one file that makes a folder a checkpoint, and says what it holds."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from fp8fn._text import printable

Json = dict[str, Any]
StrPath = str | os.PathLike[str]

MANIFEST = "fp8fn-checkpoint.json"
VERSION = 1


def is_complete(path: StrPath) -> bool:
    """Whether a save to `path` finished, and all its files are there in full. Reads no tensor.

    `read_metadata` raises with the reason where this is False. A checkpoint in a newer format
    raises a `ValueError`, so that it is not taken for debris.
    """
    try:
        read("is_complete", Path(path))
    except OSError as error:
        if error.errno is not None:  # the system's own, such as no permission: it may be complete
            raise
        return False
    return True


def read_metadata(path: StrPath) -> dict[str, Any]:
    """The `metadata` that was saved at `path`. Reads no tensor, and raises as `load` does."""
    return read("read_metadata", Path(path))["metadata"]


def encode(**body: Any) -> bytes:
    """The bytes of a manifest with these keys, its version and its checksum."""
    body = {"version": VERSION, **body}
    return json.dumps({**body, "crc32": checksum(body)}).encode() + b"\n"


def checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def read(where: str, path: Path) -> Json:
    """The manifest of a checkpoint whose files all have their sizes."""
    manifest = parse(where, path)
    check_sizes(where, path / manifest["folder"], manifest["files"])
    return manifest


def parse(where: str, path: Path) -> Json:
    """The manifest, if it is intact and in a version that this release knows."""
    file = path / MANIFEST
    if not file.is_file():
        reason = f"it has no {MANIFEST}" if path.is_dir() else "there is no such folder"
        message = f"{where}: {path} is not a complete checkpoint: {reason}."
        raise FileNotFoundError(printable(message))
    try:
        manifest = json.loads(file.read_bytes())
        newer = manifest["version"] > VERSION
    except (ValueError, KeyError, TypeError):
        raise damaged(where, file, "it is not the JSON of a manifest") from None
    if newer:
        raise ValueError(
            f"{where}: {printable(file)} has format version {manifest['version']}, but this fp8fn "
            f"knows versions up to {VERSION}. Upgrade fp8fn."
        )
    if manifest.pop("crc32", None) != checksum(manifest):
        raise damaged(where, file, "its checksum is wrong")
    return manifest


def check_sizes(where: str, folder: Path, files: Json) -> None:
    for name, record in files.items():
        file = folder / name
        if not file.is_file():
            raise damaged(where, file, "it is missing")
        if (size := file.stat().st_size) != record["bytes"]:
            raise damaged(where, file, f"it has {size} bytes instead of {record['bytes']}")


def damaged(where: str, file: Path, reason: str) -> OSError:
    return OSError(printable(f"{where}: {file} is damaged: {reason}."))
