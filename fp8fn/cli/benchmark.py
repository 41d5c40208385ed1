"""`fp8fn benchmark`."""

from typing import Annotated

from typer import Option

from fp8fn import costs
from fp8fn.cli import as_user_error
from fp8fn.cli.console import say


def benchmark(
    recipe: Annotated[
        list[str] | None,
        Option(help="May be repeated.", show_default="rowwise, tensorwise, delayed and blockwise"),
    ] = None,
    compile: Annotated[
        bool | None, Option(help="Compile the layers.", show_default="on a GPU")
    ] = None,
    minutes: Annotated[float, Option(help="Build and compile nothing new after this long.")] = 7,
    part: Annotated[
        list[str] | None,
        Option(help="step, block, experts, casts or linears. May be repeated.", show_default="all"),
    ] = None,
) -> None:
    """Time a training step and its parts against bf16 and other FP8 libraries."""
    with as_user_error():
        lines = costs.benchmark(recipe, compile=compile, minutes=minutes, parts=part)
    for line in lines:
        say(line)
