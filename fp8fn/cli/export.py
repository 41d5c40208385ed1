"""`fp8fn export`: a run's newest checkpoint as a model folder."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from typer import Argument, Option

from fp8fn import checkpoint
from fp8fn.checkpoint._destination import check_free
from fp8fn.cli import UserError, as_user_error, resume, runs
from fp8fn.cli.console import say


def export(
    run_dir: Annotated[Path, Argument(help="The --out folder of fp8fn train.")],
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    format: Annotated[
        Literal["hf", "compressed-tensors", "fine-grained", "adapter"],
        Option(
            help="High precision, FP8 with a scale per row, FP8 in 128 x 128 tiles, or a LoRA "
            "run's adapter alone. The others merge it."
        ),
    ] = "hf",
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Option(help="For the weights that are not in FP8. auto is that of the run's --model."),
    ] = "float32",
    skip: Annotated[
        list[str] | None,
        Option(help="A glob of modules to keep in high precision. May be repeated."),
    ] = None,
    model: Annotated[
        str | None,
        Option(help="Where a LoRA run's base is now.", show_default="where the run got it"),
    ] = None,
    step: Annotated[
        int | None, Option(help="The step of the checkpoint.", show_default="the newest")
    ] = None,
) -> None:
    """Write a run's newest checkpoint as a model folder that serving tools load."""
    if not runs.saved_steps(run_dir):
        raise UserError(f"{run_dir} holds no checkpoint. Give the --out folder of fp8fn train.")
    if step is not None and step not in (steps := runs.saved_steps(run_dir)):
        raise UserError(f"{run_dir} has no checkpoint of step {step}, but of {sorted(steps)}.")
    source = runs.read_model(run_dir)
    if source.adapters is None and (format == "adapter" or model is not None):
        flag = "--format adapter" if format == "adapter" else "--model"
        raise UserError(f"{flag} is for a run with --lora, and {run_dir} trained the whole model.")
    if model is not None:
        source = source.with_base_at(model)
    check_free(out)

    def load(path: Path) -> tuple[Path, Any]:
        return path, checkpoint.load(path, resume.weights_like(source, path), partial=True)

    loaded = runs.load_newest(run_dir, load, only=step)
    if loaded is None:
        raise UserError(f"no save{f' of step {step}' if step else ''} has finished in {run_dir}.")
    path, weights = loaded
    if source.adapters is not None and format != "adapter":
        weights["params"] = source.stored_base() | weights["params"]
    with as_user_error():
        reasons = checkpoint.export(
            out,
            source.module,
            **weights,
            format=format,
            tokenizer=source.tokenizer,
            dtype=source.dtype if dtype == "auto" else getattr(torch, dtype),
            skip=skip or (),
        )
    for note in source.notes:
        say(note)
    for name, reason in reasons.items():
        say(f"In high precision: {name} ({reason})")
    say(f"Wrote {out} from {path}.")
