"""The command line."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from fp8fn import costs
from fp8fn.cli.doctor import doctor
from fp8fn.cli.flags import DEFAULTS, RECIPE_HELP, Data, model_option
from fp8fn.cli.inspect import inspect
from fp8fn.cli.mistakes import checking_flags, reporting_mistakes
from fp8fn.cli.options import Options

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """FP8 training for PyTorch as pure functions."""


@app.command()
def train(
    model: Annotated[str | None, model_option()] = None,
    data: Data = None,
    recipe: Annotated[str, Option(help=RECIPE_HELP)] = DEFAULTS["recipe"],
    steps: Annotated[int, Option(min=1, help="Optimizer steps.")] = 150,
    batch_size: Annotated[
        int, Option(min=1, help="Sequences in a step, over all ranks.")
    ] = DEFAULTS["batch_size"],
    seq_len: Annotated[int, Option(min=1, help="Tokens in each sequence.")] = DEFAULTS["seq_len"],
    lr: Annotated[
        float | None,
        Option(help="Learning rate after warm-up.", show_default="3e-3, or 1e-4 with --model"),
    ] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="Seeds new weights, batches and dropout.")
    ] = DEFAULTS["seed"],
    compile: Annotated[bool, Option("--compile", help="Compile the model's blocks.")] = False,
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
    with reporting_mistakes():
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
    with reporting_mistakes():
        from fp8fn.cli.export import run

        run(run_dir, out, format, dtype, skip or [])


app.command()(inspect)
app.command()(doctor)


@app.command()
def estimate(
    model: Annotated[
        str,
        Option(
            help="A Hugging Face id, a folder, a config.json, or one of llama-2-7b, llama-2-13b, "
            "llama-3-8b, llama-3-70b and llama-3-405b."
        ),
    ],
    gpu: Annotated[
        str, Option(help="a100, l4, l40s, h100, h100-pcie, h200, h200-nvl or b200.")
    ] = "h100",
    recipe: Annotated[str, Option(help=RECIPE_HELP)] = "rowwise",
    batch_size: Annotated[
        int | None,
        Option(min=1, help="Sequences in a step, over all ranks.", show_default="--dp"),
    ] = None,
    seq_len: Annotated[
        int | None,
        Option(min=1, help="Tokens in each sequence.", show_default="8192, or the model's limit"),
    ] = None,
    dp: Annotated[int, Option(min=1, help="Ranks that split the batch and the parameters.")] = 1,
    tp: Annotated[int, Option(min=1, help="Ranks that split each layer.")] = 1,
    cp: Annotated[int, Option(min=1, help="Ranks that split each sequence.")] = 1,
    remat: Annotated[bool, Option("--remat", help="Recompute each block in backward.")] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16"], Option(help="Of the parameters. Activations are bf16.")
    ] = "float32",
    skip_small: Annotated[
        bool, Option("--skip-small", help="Keep the layers that are too small to gain in bf16.")
    ] = False,
) -> None:
    """Predict the time and the memory of a training step on GPUs, without one."""
    with reporting_mistakes():
        from fp8fn.cli.estimate import run

        run(
            *(model, gpu, recipe, dtype),
            batch_size=batch_size or dp,
            seq_len=seq_len,
            mesh={"dp": dp, "cp": cp, "tp": tp},
            remat=remat,
            skip_small=skip_small,
        )


@app.command()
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
        Option(help="step, block, casts or linears. May be repeated.", show_default="all"),
    ] = None,
) -> None:
    """Time a training step and its parts against bf16 and other FP8 libraries."""
    with reporting_mistakes():
        with checking_flags():
            lines = costs.benchmark(recipe, compile=compile, minutes=minutes, parts=part)
        for line in lines:
            typer.echo(line)
