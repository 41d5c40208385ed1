"""The command line. Each command's flags are the parameters of its function."""

from typing import Any

import typer
from typer.core import TyperGroup

from fp8fn._text import printable
from fp8fn.cli import UserError
from fp8fn.cli.benchmark import benchmark
from fp8fn.cli.config import TrainCommand
from fp8fn.cli.data.command import data
from fp8fn.cli.doctor import doctor
from fp8fn.cli.estimate import estimate
from fp8fn.cli.export import export
from fp8fn.cli.failures import as_one_line
from fp8fn.cli.inspect import inspect
from fp8fn.cli.train import train

_UsageError: Any = typer.BadParameter.__base__  # click's, which newer versions of typer bundle


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A mistake in the input ends a command with a message, and no traceback."""
        try:
            with as_one_line():
                return super().invoke(ctx)
        except (UserError, OSError) as error:
            typer.echo("error: " + printable(error, keep="\n"), err=True)
            raise typer.Exit(1) from None
        except _UsageError as error:
            error.message = printable(error.message, keep="\n")
            raise


app = typer.Typer(
    cls=_Commands,
    help="FP8 training for PyTorch as pure functions.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command(cls=TrainCommand)(train)
for command in (data, export, inspect, doctor, estimate, benchmark):
    app.command()(command)
