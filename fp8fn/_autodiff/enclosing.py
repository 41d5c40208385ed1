"""What the running code is inside of. Each thread has its own answer.

Dynamo traces a `threading.local`, and guards on it. It cannot trace a `ContextVar`.
"""

import threading


class _Enclosing(threading.local):
    """Whoever sets an attribute puts the old value back, so that it follows the call stack."""

    def __init__(self) -> None:
        self.axes: tuple[str, ...] = ()
        self.recomputing = False


enclosing = _Enclosing()


def mapped_axes() -> tuple[str, ...]:
    """The names of the mesh axes whose `shard_map` body is running."""
    return enclosing.axes


def is_recomputing() -> bool:
    """Whether `remat` is running this code for the second time, in backward."""
    return enclosing.recomputing
