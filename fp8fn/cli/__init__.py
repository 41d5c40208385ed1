"""The `fp8fn` command. It trains with the library's public names, and is an example of them."""

import contextlib
from collections.abc import Iterator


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
