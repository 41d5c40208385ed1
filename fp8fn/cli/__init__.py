"""The `fp8fn` command. It trains with the library's public names, and is an example of them."""

import contextlib
import os
import sys
from collections.abc import Iterator

# The command sets this for itself and its ranks. But while the package is in reach, transformers
# still runs code from the hub as it imports GPT-Neo or Bark.
if os.environ.get("USE_HUB_KERNELS") == "NO" and "transformers" not in sys.modules:
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]


class UserError(Exception):
    """A mistake in the command's input. It is shown as a message, without a traceback."""


@contextlib.contextmanager
def as_user_error(
    prefix: str = "", kinds: tuple[type[Exception], ...] = (ValueError,)
) -> Iterator[None]:
    """Around calls that hand the user's input to the library, whose errors are then the user's."""
    try:
        yield
    except kinds as error:
        raise UserError(f"{prefix}{error}") from None
