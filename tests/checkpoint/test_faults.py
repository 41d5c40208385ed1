"""Kills, full disks, damage and other people's files."""

import errno
import fcntl
import itertools
import os
import re
import resource
import shutil
import signal

import pytest
import torch

from fp8fn.checkpoint import (
    _files,
    export,
    from_pretrained,
    is_complete,
    load,
    read_metadata,
    remove,
    save,
)
from tests.checkpoint.trees import assert_identical, listing

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

STEPS = [(os, name) for name in ("mkdir", "fsync", "replace", "unlink", "rmdir")]
STEPS += [(_files, "save_file")]


def tree(step):
    return {"a": torch.full((4,), float(step)), "b": torch.arange(4) + step, "step": step}


def fail_at(patch, index, fail):
    """Call `fail` before the file-system step with this index. Returns the steps so far."""
    seen = []

    def wrap(name, f):
        def wrapped(*args, **kwargs):
            seen.append(name)
            if len(seen) == index + 1:
                fail()
            return f(*args, **kwargs)

        return wrapped

    for owner, name in STEPS:
        patch.setattr(owner, name, wrap(name, getattr(owner, name)))
    return seen


def killed_save(path, index):
    if (pid := os.fork()) == 0:
        try:
            fail_at(pytest.MonkeyPatch(), index, lambda: os.kill(os.getpid(), signal.SIGKILL))
            save(path, tree(2), metadata={"step": 2})
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])


def failed_save(path, index):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        seen = fail_at(patch, index, fail)
        try:
            save(path, tree(2), metadata={"step": 2})
        except OSError:
            return True
    assert read_metadata(path) == {"step": 2}
    return len(seen) > index


@pytest.mark.slow
@pytest.mark.parametrize("interrupted", [killed_save, failed_save])
@pytest.mark.parametrize("before", [None, 1])
def test_fault_at_any_step_leaves_the_old_or_the_new(tmp_path, monkeypatch, interrupted, before):
    monkeypatch.setattr(_files, "FILE_BYTES", 16)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it matters only when the power fails
    found = []
    for index in itertools.count():
        path = tmp_path / str(index)
        if before:
            save(path, tree(before), metadata={"step": before})
        if not interrupted(path, index):
            break
        found.append(read_metadata(path)["step"] if is_complete(path) else None)
        if found[-1]:
            assert_identical(load(path, tree(0)), tree(found[-1]))
        save(path, tree(3))
        assert_identical(load(path, tree(0)), tree(3))
        assert len(listing(path)) == 4, "the next save clears the debris"
    assert set(found) == {before, 2}


def test_everything_is_on_the_disk_before_the_rename_and_that_before_any_removal(
    tmp_path, monkeypatch
):
    save(tmp_path, tree(1))
    events = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    for name in ("replace", "unlink"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, n=name, f=real: (events.append(n), f(*a)))
    save(tmp_path, tree(2))
    rename = events.index("replace")
    assert set(events[:rename]) == {p.stat().st_ino for p in (tmp_path, *tmp_path.rglob("*"))}
    assert events[rename + 1 :] == [tmp_path.stat().st_ino, "unlink"]


def test_write_that_runs_out_of_room_changes_nothing(tmp_path):
    save(tmp_path, tree(1))
    before, limits = listing(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*safetensors"):
            save(tmp_path, torch.ones(4096))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert listing(tmp_path) == before


def test_any_altered_byte_is_detected_and_its_file_named(tmp_path):
    save(tmp_path, tree(1))
    for file in [p for p in tmp_path.rglob("*") if p.is_file()]:
        intact = file.read_bytes()
        with file.open("r+b", buffering=0) as stream:
            for index, byte in enumerate(intact):
                os.pwrite(stream.fileno(), bytes([byte ^ 1]), index)
                with pytest.raises(OSError, match=re.escape(f"{file} is damaged")):
                    load(tmp_path, tree(0))
                os.pwrite(stream.fileno(), bytes([byte]), index)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
@pytest.mark.parametrize("keep", [0, 0.5, None])
def test_truncated_or_missing_file_is_named_and_can_be_saved_over(tmp_path, pattern, keep):
    save(tmp_path, tree(1))
    file = next(tmp_path.rglob(pattern))
    file.unlink() if keep is None else os.truncate(file, int(file.stat().st_size * keep))
    assert not is_complete(tmp_path)
    for read in (read_metadata, lambda path: load(path, tree(0))):
        with pytest.raises(OSError, match=file.name):
            read(tmp_path)
    save(tmp_path, tree(2))
    assert_identical(load(tmp_path, tree(0)), tree(2))


def test_what_is_not_a_checkpoint_is_never_touched(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match=r"notes\.txt"):
            save(path, tree(1))
        with pytest.raises(FileNotFoundError, match="not a complete checkpoint"):
            load(path, tree(1))
        assert not is_complete(path)
    assert listing(tmp_path) == {"notes.txt": b"mine"}


def test_files_put_into_a_checkpoint_survive_the_next_save(tmp_path):
    save(tmp_path, tree(1))
    (pieces,) = tmp_path.glob("pieces-*")
    shutil.copytree(pieces, tmp_path / "pieces-backup")
    for folder in (tmp_path, pieces):
        (folder / "model.safetensors").write_text("mine")
    save(tmp_path, tree(2))
    assert [p.read_text() for p in tmp_path.rglob("model.safetensors")] == ["mine", "mine"]
    assert len(listing(tmp_path / "pieces-backup")) == 1


def test_second_save_at_the_same_time_is_refused(tmp_path, monkeypatch):
    def fsync(_):
        with pytest.raises(OSError, match="another process is saving"):
            save(tmp_path, {})

    monkeypatch.setattr(os, "fsync", fsync)
    save(tmp_path, tree(1))
    assert_identical(load(tmp_path, tree(0)), tree(1))


def test_folder_that_another_release_has_locked_is_left_alone(tmp_path):
    save(tmp_path, tree(1))
    before, descriptor = listing(tmp_path), os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    for change in (remove, lambda path: save(path, tree(2))):
        with pytest.raises(OSError, match="another process is saving"):
            change(tmp_path)
    assert listing(tmp_path) == before
    os.close(descriptor)
    remove(tmp_path)
    assert not tmp_path.exists()


def test_file_system_without_locks_still_takes_a_save(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    save(tmp_path, tree(1))
    assert_identical(load(tmp_path, tree(0)), tree(1))


@pytest.mark.parametrize(
    "fail",
    [
        lambda path: load(path, {}),
        lambda path: load(path / "saved", {}),
        lambda path: save(path, {}),
        lambda path: export(path, None, {}),
        lambda path: from_pretrained(torch.nn.Linear(1, 1), path),
    ],
)
def test_error_shows_a_path_with_escape_codes_as_text(tmp_path, fail):
    path = tmp_path / "é\x1b[2J\u202e"
    save(path / "saved", tree(1))
    with pytest.raises((OSError, ValueError), match=re.escape(r"é\x1b[2J\u202e")):
        fail(path)
