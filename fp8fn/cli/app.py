"""The command line."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from fp8fn.cli import UserError
from fp8fn.cli.options import Options

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """FP8 training for PyTorch as pure functions."""


@app.command()
def train(
    model: Annotated[
        str | None,
        Option(help="A Hugging Face id or folder.", show_default="a small new Llama on bytes"),
    ] = None,
    data: Annotated[
        Path | None,
        Option(
            help='A text file, or JSON Lines with a "text" field.',
            show_default="the help texts that come with Python",
        ),
    ] = None,
    recipe: Annotated[
        str,
        Option(help="tensorwise, delayed, rowwise, rowwise_with_gw_hp, blockwise, mxfp8 or none."),
    ] = "rowwise",
    steps: Annotated[int, Option(min=1, help="Optimizer steps.")] = 150,
    batch_size: Annotated[int, Option(min=1, help="Sequences in a step, over all ranks.")] = 8,
    seq_len: Annotated[int, Option(min=1, help="Tokens in each sequence.")] = 128,
    lr: Annotated[
        float | None,
        Option(help="Learning rate after warm-up.", show_default="3e-3, or 1e-4 with --model"),
    ] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="Seeds new weights, batches and dropout.")
    ] = 0,
    compile: Annotated[bool, Option("--compile", help="Compile the step.")] = False,
    remat: Annotated[bool, Option("--remat", help="Recompute each block in backward.")] = False,
    accumulate: Annotated[int, Option(min=1, help="Microbatches to split each batch into.")] = 1,
    out: Annotated[
        Path | None,
        Option(help="Folder for metrics and checkpoints.", show_default="a new one in runs/"),
    ] = None,
    dp: Annotated[
        int | None,
        Option(min=1, help="Ranks that split the batch and the parameters.", show_default="1"),
    ] = None,
    tp: Annotated[int, Option(min=1, help="Ranks that split each layer.")] = 1,
    cp: Annotated[int, Option(min=1, help="Ranks that split each sequence.")] = 1,
    save_every: Annotated[
        int | None, Option(min=1, help="Steps between checkpoints.", show_default="only at the end")
    ] = None,
    keep: Annotated[
        int | None,
        Option(min=1, help="How many of the newest checkpoints to keep.", show_default="all"),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the newest complete checkpoint in --out.")
    ] = False,
) -> None:
    """Train or fine-tune a causal language model in FP8."""
    flags: dict[str, Any] = locals() | {
        "lr": lr if lr is not None else 3e-3 if model is None else 1e-4
    }
    with _reporting_mistakes():
        options = Options(**flags)
        from fp8fn.cli.train import run  # importing transformers takes seconds

        if signal := run(options):
            raise typer.Exit(128 + signal)


@app.command()
def export(
    run_dir: Annotated[Path, Argument(help="The --out folder of fp8fn train.")],
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    format: Annotated[
        Literal["hf", "compressed-tensors", "fine-grained"],
        Option(help="High precision, FP8 with a scale per row, or FP8 in 128 x 128 tiles."),
    ] = "hf",
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"],
        Option(help="For the weights that are not in FP8."),
    ] = "float32",
    skip: Annotated[
        list[str] | None,
        Option(help="A glob of modules to keep in high precision. May be repeated."),
    ] = None,
) -> None:
    """Write a run's newest checkpoint as a model folder that serving tools load."""
    with _reporting_mistakes():
        from fp8fn.cli.export import run

        run(run_dir, out, format, dtype, skip or [])


@contextlib.contextmanager
def _reporting_mistakes() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
