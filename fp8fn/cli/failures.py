"""Failures of the machine or of other ranks, which need a cause and no traceback."""

import contextlib
import re
from collections.abc import Iterator

import torch
import torch.distributed as dist

from fp8fn.cli import UserError

_MEMORY = (
    "out of memory. Try a smaller --batch-size or --seq-len, or for training --accumulate, "
    "--remat, --optimizer compact or --lora."
)
_TIMEOUT = (
    "another rank did not answer within --timeout. It may be stopped, or on a node that is down. "
    "--resume goes on from the last checkpoint."
)
_PEER = "lost the connection to another rank, which has probably died. Its own output says why."
# The CPU's allocator and gloo raise a plain RuntimeError, so only the text tells.
_PATTERNS = {
    "can't allocate memory|bad_alloc|out of memory": _MEMORY,
    "timed out|timeout after": _TIMEOUT,
    "connection (closed|reset)|broken pipe|connectFullMesh": _PEER,
}


@contextlib.contextmanager
def as_one_line() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if (cause := _cause(error)) is None:
            raise
        detail = re.sub(r"^\[.*?\]\s*", "", str(error).strip().partition("\n")[0])[:200]
        raise UserError(f"{cause} ({detail})" if detail else cause) from None


def _cause(error: Exception) -> str | None:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return _MEMORY
    matches = (text for key, text in _PATTERNS.items() if re.search(key, str(error), re.I))
    return next(matches, _PEER if isinstance(error, dist.DistError) else None)
