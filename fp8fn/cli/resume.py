"""What a run's checkpoints hold: writing one, going on from one, and looking at one."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fp8fn
from fp8fn import checkpoint, optim
from fp8fn.checkpoint import _manifest
from fp8fn.cli import UserError, balancing, models, runs
from fp8fn.cli.console import say
from fp8fn.cli.job import CHECKSUM, DATA_FLAGS, Job
from fp8fn.cli.options import flag_of
from fp8fn.cli.step import Step, Training, for_compute, specs_of
from fp8fn.optim._presets import param_dtype
from fp8fn.parallel import P, Parallelized

_SHAPE_THE_RATE = ("schedule", "warmup", "weight_decay")


def trained_like(job: Job) -> dict[str, Tensor]:
    """The whole parameters that are trained, without values."""
    return job.source.weights(param_dtype(job.options.optimizer))["params"]


def read_weights(job: Job, model: Parallelized) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The trained and the frozen parameters before the first step. It sets the model's buffers."""
    options, dtype = job.options, param_dtype(job.options.optimizer)
    is_whole = dtype == torch.float32 and not options.lora  # compact AdamW has its own dither
    weights, buffers = job.source.init(
        *(options.seed, model.specs, model.mesh),
        dtype=dtype,
        dither=is_whole and job.source.takes_dither(options.recipe),
        quantize=model if options.lora and options.recipe != "none" else None,
    )
    model.buffers.update(buffers)
    params = {name: weights.pop(name) for name in trained_like(job)}
    return params, for_compute(weights)


def moving_biases(job: Job, model: Parallelized) -> dict[str, Tensor]:
    """`Training.biases`, from the model's buffers. Adapters could not carry a change of them."""
    return {} if job.options.lora else balancing.biases_in(model, model.buffers)


def _specs(model: Parallelized, optimizer: optim.Optimizer, tree: dict[str, Any]) -> dict[str, Any]:
    specs = specs_of(model, tree["params"])
    return dict.fromkeys(tree, P()) | {"params": specs, "opt_state": optimizer.specs(specs)}


def _optimizer_of(metadata: dict[str, Any]) -> str:
    return metadata.get("optimizer", "adamw")  # the first release had no other


def in_muon(job: Job) -> list[str]:
    """The parameters that Muon has in the run that goes on. Older runs gave it some routers."""
    folder, leaves = job.options.out, {}
    if folder and job.options.resume:
        for step in runs.saved_steps(folder):
            with contextlib.suppress(OSError, ValueError):  # `restore` reports these
                leaves = _manifest.parse("load", runs.checkpoint_path(folder, step))["leaves"]
                break
    return [name.partition("/momentum/")[2] for name in leaves if "/momentum/" in name]


def save(folder: Path, job: Job, step: Step, now: Training, number: int) -> None:
    """Every rank writes its shards."""
    options, model, path = job.options, step.model, runs.checkpoint_path(folder, number)
    tree = {"params": now.params, "state": now.state, "opt_state": now.opt_state}
    tree["buffers"] = job.source.persistent(model.buffers | dict(now.biases))
    metadata = {"step": number, "lr": options.rate, "steps": job.steps, "data": job.data_settings()}
    metadata |= {n: getattr(options, n) for n in ("recipe", "skip", "optimizer", *_SHAPE_THE_RATE)}
    checkpoint.save(path, tree, _specs(model, step.optimizer, tree), model.mesh, metadata=metadata)
    say(f"Saved {path}")


def restore(
    folder: Path, job: Job, model: Parallelized, optimizer: optim.Optimizer
) -> tuple[Training, int] | None:
    """The newest complete checkpoint and its step, if there is one. It sets the model's buffers."""
    options = job.options

    def load(path: Path) -> tuple[Training, int]:
        metadata = _read_metadata(path)
        _check_same_run(folder, job, metadata)
        frozen = read_weights(job, model)[1] if options.lora else {}
        fresh, shards = model.init_state(device=model.mesh.device_type), model.init()[0]
        params = {name: shards[name].to(x.dtype) for name, x in trained_like(job).items()}
        stored = job.source.persistent(model.buffers)
        buffers = {name: torch.empty_like(x, device="meta") for name, x in stored.items()}
        like = {"params": params, "opt_state": optimizer.init(params), "buffers": buffers}
        same_recipe = fp8fn.Recipe.named(metadata["recipe"]) == fp8fn.Recipe.named(options.recipe)
        if same_scales := same_recipe and (metadata.get("skip") or []) == (options.skip or []):
            like["state"] = fresh
        tree = checkpoint.load(path, like, _specs(model, optimizer, like), model.mesh, partial=True)
        model.buffers.update(checkpoint.rebuild_buffers(job.source.module, tree["buffers"]))
        say(f"Resuming after step {metadata['step']}, from {path}.")
        _tell_changes(job, metadata)
        if not same_scales:
            say("Weights and optimizer state are kept, and scale state starts fresh.")
        now = Training(tree["params"], tree.get("state", fresh), tree["opt_state"], frozen)
        return now._replace(biases=moving_biases(job, model)), metadata["step"]

    restored = runs.load_newest(folder, load)
    if restored is None:
        say(f"There is no complete checkpoint in {folder}, so the run starts afresh.")
    return restored


def _tell_changes(job: Job, metadata: dict[str, Any]) -> None:
    options = job.options
    pairs = {"The learning rate": ("lr", options.rate), "The recipe": ("recipe", options.recipe)}
    pairs |= {flag_of(n): (n, getattr(options, n)) for n in ("skip", *_SHAPE_THE_RATE)}
    if options.schedule != "constant":
        pairs["The schedule's number of steps"] = ("steps", job.steps)
    for title, (key, value) in pairs.items():
        if metadata.get(key, value) != value:
            say(f"{title} was {metadata[key]} and is now {value}.")


def _read_metadata(path: Path) -> dict[str, Any]:
    metadata = checkpoint.read_metadata(path)
    if "data" not in metadata:
        raise UserError(f"fp8fn train did not write {path}.")
    metadata["data"].setdefault("--pack", True)  # the first release always did
    return metadata


def _check_same_run(folder: Path, job: Job, metadata: dict[str, Any]) -> None:
    before = {"--lora": runs.read_description(folder)["options"].get("lora")}
    before |= runs.read_model(folder).identity() | metadata["data"]
    now = {"--lora": job.options.lora} | job.source.identity() | job.data_settings()
    before["--optimizer"], now["--optimizer"] = _optimizer_of(metadata), job.options.optimizer
    if before[CHECKSUM] != now[CHECKSUM] and before[CHECKSUM] in job.batches.checksums:
        raise UserError(
            f"cannot resume {folder}: --eval-data cannot be added or removed, since without it a "
            "part of --data is held out."
        )
    for name, value in before.items():
        if now.get(name, value) != value:
            raise UserError(
                f"cannot resume {folder}: {name} was {value} and is now {now[name]}. Give the "
                "run's own model, data and flags."
            )


def read_options(folder: Path) -> dict[str, Any]:
    """The options of the run in `folder`. For a folder without them, those that its files show."""
    stored = runs.read_description(folder)["options"]
    paths = [runs.checkpoint_path(folder, step) for step in runs.saved_steps(folder)]
    if stored or (path := next(filter(checkpoint.is_complete, paths), None)) is None:
        return stored
    metadata, saved = _read_metadata(path), runs.read_model(folder)
    is_default = saved.identity() == models.load(None).identity()
    return {
        "model": None if is_default else str((folder / runs.MODEL).absolute()),
        **{name: metadata["data"][flag] for name, flag in DATA_FLAGS.items()},
        **{"recipe": metadata["recipe"], "lr": metadata["lr"]},
        "optimizer": _optimizer_of(metadata),
    }


def weights_like(source: models.LanguageModel, path: Path) -> dict[str, Any]:
    """The parameters and buffers of a checkpoint, without values."""
    return source.weights(param_dtype(_optimizer_of(checkpoint.read_metadata(path))))


class SavedRun:
    """A checkpoint, unsharded, with any frozen base.

    Attributes:
        settings: the run's recipe, and the options that fix its batches.
        reading: that of its folder.
    """

    def __init__(self, folder: Path, path: Path, device: str) -> None:
        metadata, source = _read_metadata(path), runs.read_model(folder)
        self.step, recipe, data = metadata["step"], metadata["recipe"], metadata["data"]
        self.settings = {"recipe": recipe} | {name: data[f] for name, f in DATA_FLAGS.items()}
        self.checksum, self.skip = data[CHECKSUM], metadata.get("skip") or []
        self.reading = runs.reading(folder)
        like = weights_like(source, path)
        if fp8fn.Recipe.named(recipe).delayed:
            model = fp8fn.transform(source.module, recipe, skip=[*source.head, *self.skip])
            like["state"] = model.init_state(device=device)
        tree = checkpoint.load(path, like, partial=True)
        base = source.init(self.settings["seed"])[0] if source.adapters else {}
        self.params, self.state = base | tree["params"], tree.get("state")
        self.buffers = checkpoint.rebuild_buffers(source.module, tree["buffers"])
        self.source = dataclasses.replace(source, name=f"{folder} after step {self.step}")


def read_newest(folder: Path, device: str) -> SavedRun:
    """The newest complete checkpoint. Nothing in the folder changes, so the run may go on."""
    if found := runs.load_newest(folder, lambda path: SavedRun(folder, path, device)):
        return found
    raise UserError(f"no save has finished in {folder}. Train with --save-every.")
