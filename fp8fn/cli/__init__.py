"""The `fp8fn` command. It uses only the library's public names, and is an example of them."""


class UserError(Exception):
    """A mistake in the command's input. It is shown as a message, without a traceback."""
