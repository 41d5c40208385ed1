"""What a run's checkpoints hold, and how a run starts from one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fp8fn
from fp8fn import checkpoint, optim
from fp8fn.cli import UserError, runs
from fp8fn.cli.job import Job
from fp8fn.cli.step import Training
from fp8fn.parallel import P, Parallelized


def _specs(model: Parallelized, tree: dict[str, Any]) -> dict[str, Any]:
    moments = {"step": P(), "mean": model.specs, "square": model.specs}
    return dict.fromkeys(tree, P()) | {"params": model.specs, "opt_state": moments}


def _data_settings(job: Job) -> dict[str, int]:
    """With the step, these fix the position in the data and every random number."""
    options = job.options
    return {
        "--seed": options.seed,
        "--batch-size": options.batch_size,
        "--seq-len": options.seq_len,
        "the checksum of the tokens": job.batches.checksum,
    }


def save(folder: Path, job: Job, model: Parallelized, now: Training, step: int) -> Path:
    """Every rank writes its pieces."""
    tree, path = now._asdict() | {"buffers": model.buffers}, runs.checkpoint_path(folder, step)
    metadata = {"step": step, "recipe": job.options.recipe, "data": _data_settings(job)}
    checkpoint.save(path, tree, _specs(model, tree), model.mesh, metadata=metadata)
    return path


def restore(
    folder: Path,
    job: Job,
    model: Parallelized,
    optimizer: optim.Optimizer,
    say: Callable[[str], None],
) -> tuple[Training, int] | None:
    """The newest complete checkpoint and its step, if there is one. It sets the model's buffers."""

    def load(path: Path) -> tuple[Training, int]:
        metadata = checkpoint.read_metadata(path)
        for name, value in _data_settings(job).items():
            if (saved := metadata["data"][name]) != value:
                raise UserError(
                    f"cannot resume {folder}: {name} was {saved} and is now {value}, so the data "
                    "would not go on where it stopped. Repeat the run's own model, data and flags."
                )
        params, fresh = model.init()[0], model.init_state(device=model.mesh.device_type)
        buffers = {name: torch.empty_like(x, device="meta") for name, x in model.buffers.items()}
        like = {"params": params, "opt_state": optimizer.init(params), "buffers": buffers}
        same_recipe = fp8fn.Recipe.named(metadata["recipe"]) == model.recipe
        like |= {"state": fresh} if same_recipe else {}
        tree = checkpoint.load(path, like, _specs(model, like), model.mesh, partial=True)
        model.buffers.update(tree["buffers"])
        say(f"Resuming after step {metadata['step']}, from {path}.")
        if not same_recipe:
            say(
                f"The recipe was {metadata['recipe']} and is now {job.options.recipe}. Weights and "
                "optimizer state are kept, and scale state starts fresh."
            )
        return Training(tree["params"], tree.get("state", fresh), tree["opt_state"]), metadata[
            "step"
        ]

    return runs.load_newest(folder, load, say)
