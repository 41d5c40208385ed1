"""`fp8fn export`: a run's newest checkpoint as a model folder."""

from pathlib import Path
from typing import Any

import torch
import typer

from fp8fn import checkpoint
from fp8fn.cli import UserError, models, runs


def run(folder: Path, out: Path, format: str, dtype: str, skip: list[str]) -> None:
    """Write `out`, and list the layers that an FP8 format left in high precision."""
    if not runs.saved_steps(folder):
        raise UserError(f"{folder} holds no checkpoint. Give the --out folder of fp8fn train.")
    source = models.pretrained(str((folder / runs.MODEL).absolute()))
    module = source.module
    buffers = source.persistent(dict(module.named_buffers()))
    like = {"params": dict(module.named_parameters()), "buffers": buffers}

    def load(path: Path) -> tuple[Path, Any]:
        return path, checkpoint.load(path, like, partial=True)

    loaded = runs.load_newest(folder, load, typer.echo)
    if loaded is None:
        raise UserError(f"no save has finished in {folder}.")
    path, tree = loaded
    try:
        kept = checkpoint.export(
            out,
            module,
            tree["params"],
            format=format,
            tokenizer=source.tokenizer,
            buffers=tree["buffers"],
            dtype=getattr(torch, dtype),
            skip=skip,
        )
    except ValueError as error:
        raise UserError(str(error)) from None
    for name, reason in kept.items():
        typer.echo(f"In high precision: {name} ({reason})")
    typer.echo(f"Wrote {out} from {path}.")
