"""`fp8fn export`: a run's newest checkpoint as a model folder."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from typer import Argument, Option

from fp8fn import checkpoint
from fp8fn.cli import UserError, as_user_error, resume, runs
from fp8fn.cli.console import say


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
    if not runs.saved_steps(run_dir):
        raise UserError(f"{run_dir} holds no checkpoint. Give the --out folder of fp8fn train.")
    source = runs.read_model(run_dir)

    def load(path: Path) -> tuple[Path, Any]:
        return path, checkpoint.load(path, resume.weights_like(source, path), partial=True)

    loaded = runs.load_newest(run_dir, load)
    if loaded is None:
        raise UserError(f"no save has finished in {run_dir}.")
    path, weights = loaded
    with as_user_error():
        reasons = checkpoint.export(
            out,
            source.module,
            **weights,
            format=format,
            tokenizer=source.tokenizer,
            dtype=getattr(torch, dtype),
            skip=skip or (),
        )
    for name, reason in reasons.items():
        say(f"In high precision: {name} ({reason})")
    say(f"Wrote {out} from {path}.")
