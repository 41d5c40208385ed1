"""What a run's checkpoints hold, and how a run starts from one."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fp8fn
from fp8fn import checkpoint, optim
from fp8fn.cli import UserError, models, runs
from fp8fn.cli.job import Job
from fp8fn.cli.step import Training
from fp8fn.parallel import P, Parallelized

# What may differ between two copies of one model's config.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")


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
    tree = now._asdict() | {"buffers": job.source.persistent(model.buffers)}
    path, options = runs.checkpoint_path(folder, step), job.options
    metadata = {
        "step": step,
        "recipe": options.recipe,
        "lr": options.lr,
        "data": _data_settings(job),
    }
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
        _check_same_run(folder, job, metadata)
        params, fresh = model.init()[0], model.init_state(device=model.mesh.device_type)
        stored = job.source.persistent(model.buffers)
        buffers = {name: torch.empty_like(x, device="meta") for name, x in stored.items()}
        like = {"params": params, "opt_state": optimizer.init(params), "buffers": buffers}
        same_recipe = fp8fn.Recipe.named(metadata["recipe"]) == model.recipe
        like |= {"state": fresh} if same_recipe else {}
        tree = checkpoint.load(path, like, _specs(model, like), model.mesh, partial=True)
        model.buffers.update(checkpoint.rebuild_buffers(job.source.module, tree["buffers"]))
        say(f"Resuming after step {metadata['step']}, from {path}.")
        if metadata["lr"] != job.options.lr:
            say(f"The learning rate was {metadata['lr']} and is now {job.options.lr}.")
        if not same_recipe:
            say(
                f"The recipe was {metadata['recipe']} and is now {job.options.recipe}. Weights and "
                "optimizer state are kept, and scale state starts fresh."
            )
        return Training(tree["params"], tree.get("state", fresh), tree["opt_state"]), metadata[
            "step"
        ]

    restored = runs.load_newest(folder, load, say)
    if restored is None:
        say(f"There is no complete checkpoint in {folder}, so the run starts afresh.")
    return restored


def _check_same_run(folder: Path, job: Job, metadata: dict[str, Any]) -> None:
    if "data" not in metadata:
        raise UserError(f"cannot resume {folder}: fp8fn train did not write its newest checkpoint.")
    before, now = (
        {f"the model's {key}": x for key, x in config.to_dict().items() if key not in _INCIDENTAL}
        for config in (models.read_config(str(folder / runs.MODEL)), job.source.module.config)
    )
    before, now = before | metadata["data"], json.loads(json.dumps(now)) | _data_settings(job)
    for name, value in json.loads(json.dumps(before)).items():
        if now.get(name, value) != value:
            raise UserError(
                f"cannot resume {folder}: {name} was {value} and is now {now[name]}. Repeat the "
                "run's own model, data and flags."
            )
