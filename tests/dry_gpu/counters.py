"""What a process on the dry GPU has asked of it."""

import contextlib
import ctypes

LAUNCHES = ("torch", "triton", "gemm", "copy")
KINDS = (*LAUNCHES, "sync", "to_host", "to_device", "nccl", "misaligned")


def _read():
    library = ctypes.CDLL("libcuda.so.1")
    return {kind: ctypes.c_long.in_dll(library, f"n_{kind}").value for kind in KINDS}


@contextlib.contextmanager
def counting():
    """A dict that holds, once the block ends, the calls of each kind and all "launches"."""
    before, counts = _read(), {}
    yield counts
    counts.update({kind: now - before[kind] for kind, now in _read().items()})
    counts["launches"] = sum(counts[kind] for kind in LAUNCHES)
