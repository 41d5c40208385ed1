"""The command line."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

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
    batch_size: Annotated[int, Option(min=1, help="Sequences in each optimizer step.")] = 8,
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
        Path | None, Option(help="Folder for metrics.jsonl.", show_default="a new one in runs/")
    ] = None,
) -> None:
    """Train or fine-tune a causal language model in FP8."""
    try:
        options = Options(
            model=model,
            data=data,
            recipe=recipe,
            steps=steps,
            batch_size=batch_size,
            seq_len=seq_len,
            lr=lr if lr is not None else 3e-3 if model is None else 1e-4,
            seed=seed,
            compile=compile,
            remat=remat,
            accumulate=accumulate,
            out=out,
        )
        from fp8fn.cli.train import run  # importing transformers takes seconds

        run(options)
    except UserError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
