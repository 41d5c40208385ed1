"""What a run's checkpoints hold: writing one, going on from one, and looking at one."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

import fp8fn
from fp8fn import checkpoint, optim
from fp8fn.cli import UserError, models, runs
from fp8fn.cli.console import say
from fp8fn.cli.job import Job
from fp8fn.cli.step import Training
from fp8fn.optim._presets import param_dtype
from fp8fn.parallel import P, Parallelized

# What may differ between two copies of one model's config.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")
# With the step, these options and the tokens fix the position in the data and every random number.
_DATA_FLAGS = {"seed": "--seed", "batch_size": "--batch-size", "seq_len": "--seq-len"}
_CHECKSUM = "the checksum of the tokens"


def _specs(model: Parallelized, optimizer: optim.Optimizer, tree: dict[str, Any]) -> dict[str, Any]:
    sharded = {"params": model.specs, "opt_state": optimizer.specs(model.specs)}
    return dict.fromkeys(tree, P()) | sharded


def _optimizer_of(metadata: dict[str, Any]) -> str:
    return metadata.get("optimizer", "adamw")  # the first release had no other


def _data_settings(job: Job) -> dict[str, int]:
    settings = {flag: getattr(job.options, name) for name, flag in _DATA_FLAGS.items()}
    return settings | {_CHECKSUM: job.batches.checksum}


def save(
    folder: Path,
    job: Job,
    model: Parallelized,
    optimizer: optim.Optimizer,
    now: Training,
    step: int,
) -> None:
    """Every rank writes its shards."""
    tree = now._asdict() | {"buffers": job.source.persistent(model.buffers)}
    path, recipe, lr = runs.checkpoint_path(folder, step), job.options.recipe, job.options.rate
    metadata = {"step": step, "recipe": recipe, "lr": lr, "data": _data_settings(job)}
    metadata["optimizer"] = job.options.optimizer
    checkpoint.save(path, tree, _specs(model, optimizer, tree), model.mesh, metadata=metadata)
    say(f"Saved {path}")


def restore(
    folder: Path, job: Job, model: Parallelized, optimizer: optim.Optimizer
) -> tuple[Training, int] | None:
    """The newest complete checkpoint and its step, if there is one. It sets the model's buffers."""

    def load(path: Path) -> tuple[Training, int]:
        metadata = _read_metadata(path)
        _check_same_run(folder, job, metadata)
        dtype, fresh = (
            param_dtype(job.options.optimizer),
            model.init_state(device=model.mesh.device_type),
        )
        params = {name: param.to(dtype) for name, param in model.init()[0].items()}
        stored = job.source.persistent(model.buffers)
        buffers = {name: torch.empty_like(x, device="meta") for name, x in stored.items()}
        like = {"params": params, "opt_state": optimizer.init(params), "buffers": buffers}
        same_recipe = fp8fn.Recipe.named(metadata["recipe"]) == model.recipe
        like |= {"state": fresh} if same_recipe else {}
        tree = checkpoint.load(path, like, _specs(model, optimizer, like), model.mesh, partial=True)
        model.buffers.update(checkpoint.rebuild_buffers(job.source.module, tree["buffers"]))
        say(f"Resuming after step {metadata['step']}, from {path}.")
        if metadata["lr"] != job.options.rate:
            say(f"The learning rate was {metadata['lr']} and is now {job.options.rate}.")
        if not same_recipe:
            say(
                f"The recipe was {metadata['recipe']} and is now {job.options.recipe}. Weights and "
                "optimizer state are kept, and scale state starts fresh."
            )
        now = Training(tree["params"], tree.get("state", fresh), tree["opt_state"])
        return now, metadata["step"]

    restored = runs.load_newest(folder, load)
    if restored is None:
        say(f"There is no complete checkpoint in {folder}, so the run starts afresh.")
    return restored


def _read_metadata(path: Path) -> dict[str, Any]:
    metadata = checkpoint.read_metadata(path)
    if "data" not in metadata:
        raise UserError(f"fp8fn train did not write {path}.")
    return metadata


def _check_same_run(folder: Path, job: Job, metadata: dict[str, Any]) -> None:
    def settings(config: Any) -> dict[str, Any]:
        values = json.loads(json.dumps(config.to_dict()))
        return {f"the model's {key}": x for key, x in values.items() if key not in _INCIDENTAL}

    before = settings(models.read_config(str(folder / runs.MODEL))) | metadata["data"]
    now = settings(job.source.module.config) | _data_settings(job)
    before["--optimizer"], now["--optimizer"] = _optimizer_of(metadata), job.options.optimizer
    for name, value in before.items():
        if now.get(name, value) != value:
            raise UserError(
                f"cannot resume {folder}: {name} was {value} and is now {now[name]}. Repeat the "
                "run's own model, data and flags."
            )


def weights_like(source: models.LanguageModel, path: Path) -> dict[str, Any]:
    """The parameters and buffers of a checkpoint, without values."""
    return source.weights(param_dtype(_optimizer_of(checkpoint.read_metadata(path))))


class SavedRun:
    """A checkpoint, unsharded. `settings` are the run's recipe, seed and sizes of a batch."""

    def __init__(self, folder: Path, path: Path, device: str) -> None:
        metadata, source = _read_metadata(path), runs.read_model(folder)
        self.step, recipe, data = metadata["step"], metadata["recipe"], metadata["data"]
        self.settings = {"recipe": recipe} | {name: data[f] for name, f in _DATA_FLAGS.items()}
        self.checksum = data[_CHECKSUM]
        self.source = dataclasses.replace(source, name=f"{folder} after step {self.step}")
        like = weights_like(source, path)
        if fp8fn.Recipe.named(recipe).delayed:
            model = fp8fn.transform(source.module, recipe, skip=source.head)
            like["state"] = model.init_state(device=device)
        tree = checkpoint.load(path, like, partial=True)
        self.params, self.state = tree["params"], tree.get("state")
        self.buffers = checkpoint.rebuild_buffers(source.module, tree["buffers"])


def read_newest(folder: Path, device: str) -> SavedRun:
    """The newest complete checkpoint. Nothing in the folder changes, so the run may go on."""
    if found := runs.load_newest(folder, lambda path: SavedRun(folder, path, device)):
        return found
    raise UserError(f"no save has finished in {folder}. Train with --save-every.")
