"""Turning Ctrl-C, SIGTERM and a hang-up into a request that every rank sees between two steps."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.distributed.device_mesh import DeviceMesh

from fp8fn import parallel
from fp8fn.cli.console import say

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 2  # for Python to act on a second Ctrl-C by itself


class Stop:
    """A request to stop. Through the file `note`, it reaches the ranks that a process started."""

    def __init__(self, note: Path | None = None) -> None:
        self._note, self._signal = note, 0

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Within this, a signal makes the request. A second Ctrl-C interrupts as usual."""

        def request(number: int, _: object) -> None:
            if self._signal and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number
            if self._note is not None:
                self._note.write_bytes(bytes([number]))

        # Under nohup, a hang-up stays ignored.
        ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        before = {n: signal.signal(n, request) for n in _SIGNALS[: 2 if ignored else 3]}
        try:
            with _listening():
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def requested(self, mesh: DeviceMesh) -> int:
        """The number of the signal that any rank got, or 0. Every rank must ask."""
        noted = self._note.read_bytes() if self._note and self._note.exists() else b""
        mine = max(self._signal, *noted, 0)
        if mesh.size() == 1:  # nobody to ask, so no wait for the GPU
            return mine
        return int(parallel.pmax(torch.full((), mine, device=mesh.device_type), mesh))


@contextlib.contextmanager
def _listening() -> Iterator[None]:
    """Python runs no handler while a rank waits for another, so a thread hears Ctrl-C too."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    before, ended = signal.set_wakeup_fd(writer), threading.Event()

    def listen() -> None:
        with os.fdopen(reader, "rb", buffering=0) as numbers:
            heard = (byte[0] for byte in iter(lambda: numbers.read(1), b"") if byte[0] in _SIGNALS)
            if next(heard, None):
                say("Stopping after this step, to save. Ctrl-C now exits at once, without saving.")
            for number in heard:
                if number == signal.SIGINT and not ended.wait(_GRACE_SECONDS):
                    os._exit(128 + signal.SIGINT)

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        signal.set_wakeup_fd(before)
        os.close(writer)
