"""`fp8fn train`: what each rank does before and after the loop."""

import contextlib
import functools
import importlib.util
import math
import secrets
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import typer
from torch.distributed.device_mesh import DeviceMesh

import fp8fn
from fp8fn import parallel
from fp8fn.cli import UserError, as_user_error, balancing, evaluate, ranks, resume, runs
from fp8fn.cli.console import say
from fp8fn.cli.health import Health
from fp8fn.cli.job import Job
from fp8fn.cli.loop import Loop
from fp8fn.cli.metrics import Log
from fp8fn.cli.options import Options
from fp8fn.cli.step import Step, Training, specs_of
from fp8fn.cli.stopping import Stop
from fp8fn.optim._presets import preset
from fp8fn.parallel import Parallelized

_SHARING_SECONDS = 5  # that a network file system may take to show a new file on another node


@functools.wraps(Options, assigned=(), updated=())  # whose fields typer then takes for the flags
def train(**flags: Any) -> None:
    """Train or fine-tune a causal language model in FP8."""
    options = Options(**flags)
    for name, wanted in (("tensorboard", options.tensorboard), ("peft", options.lora)):
        if wanted and importlib.util.find_spec(name) is None:
            raise UserError(f"these options need {name}. Run: pip install {name}")
    if signal := ranks.run(Job(options), _run_rank):
        raise typer.Exit(128 + signal)


def _run_rank(job: Job, mesh: DeviceMesh, stop: Stop) -> int:
    """One rank's part. The first prints, and keeps the folder. Returns a signal that came, or 0."""
    options, source = job.options, job.source
    with as_user_error(f"cannot train {source.name}: ", (ValueError, NotImplementedError)):
        model = parallel.parallelize(
            *(source.module, mesh, options.recipe),
            skip=job.skip,
            remat=source.blocks if options.remat else (),
            compile=source.blocks if options.compile else (),
            fp8_ring=options.fp8_ring,
            overlap=options.overlap,
            training=True,
            **options.pipeline,
        )
    specs = specs_of(model, resume.trained_like(job))
    optimizer = preset(
        *(options.optimizer, source.module, job.rate, specs, mesh, options.weight_decay),
        in_muon=resume.in_muon(job),
    )
    _introduce(job, model)

    def start() -> tuple[Training, int]:
        params, frozen = resume.read_weights(job, model)
        state = model.init_state(device=mesh.device_type)
        now = Training(
            params, state, optimizer.init(params), frozen, resume.moving_biases(job, model)
        )
        evaluate.check_causal(job, model, now)
        return now, 0

    fresh = None if options.resume else start()  # it touches no folder until its model has loaded
    with contextlib.ExitStack() as stack:
        folder, log = _open_folder(options, stack)
        now, done = fresh or resume.restore(folder, job, model, optimizer) or start()
        if balancing.has_routers(model):
            say(balancing.summary(model, balancing.biases_in(model, {**now.params, **now.biases})))
        health = Health()
        for figures in ranks.on_first(lambda: _prepare_folder(job, folder, log, done)):
            health.add(*figures)
        if options.tensorboard:
            log.open_tensorboard(done)
        evaluator = evaluate.Evaluator(job, model, now)
        step = Step(model, optimizer, options.microbatches, evaluator.chunked)
        loop = Loop(job, step, evaluator, folder, log, health, now, done)
        with stop.catching():
            signal = loop.run(stop)
    if signal:
        say(f"Stopped. To go on: fp8fn train --resume --out {folder}")
    else:
        _report(loop)
    return signal


def _introduce(job: Job, model: Parallelized) -> None:
    device = model.mesh.device_type
    say("\n".join([f"Model: {job.source}", *job.source.notes, str(model)]))
    say(f"Device: {torch.cuda.get_device_name() if device == 'cuda' else 'cpu'}")
    say(f"Kernels: {fp8fn.describe_kernels(job.options.recipe, device)}")
    say(job.batches.summary)
    say(f"Steps: {job.steps}, or {job.steps / job.batches.steps_per_epoch:.3g} epochs")
    if job.options.compile:
        say("The first step compiles a block, which can take a minute.")


def _open_folder(options: Options, stack: contextlib.ExitStack) -> tuple[Path, Log]:
    """The run's folder, which the first rank claims and every rank must see, and its log."""
    files = []

    def claim() -> tuple[Path, str]:
        folder, file = stack.enter_context(runs.claim(options.out, resume=options.resume))
        files.append(file)
        (folder / (token := f".seen-{secrets.token_hex(8)}")).touch()
        return folder, token

    def look() -> None:
        deadline = time.monotonic() + _SHARING_SECONDS
        while not any(folder.glob(token + "*")):  # a listing, since a miss may be cached
            if time.monotonic() > deadline:
                raise UserError(
                    f"rank {dist.get_rank()} does not see the first rank's {first} at "
                    f"{folder.absolute()}. --out must be one folder that all nodes share."
                )
            time.sleep(0.1)

    first, token = ranks.on_first(claim)
    folder = options.out or first
    try:
        ranks.on_each(look)
    finally:
        if files:
            (folder / token).unlink()
    say(f"Run: {folder}")
    return folder, stack.enter_context(Log(folder, files[0] if files else None))


def _prepare_folder(job: Job, folder: Path, log: Log, done: int) -> list[tuple[float, float]]:
    """Make it ready for the steps after `done`. Returns the losses and norms up to there."""
    if not done:
        runs.write_model(folder, job.source)
    runs.set_aside_damaged(folder, done)
    runs.describe(folder, date=job.batches.date, options=job.options.stored(), has_saved=bool(done))
    return log.rewind(done)


def _report(loop: Loop) -> None:
    loss = loop.held_out_loss
    loss = loop.evaluator.held_out_loss(loop.now) if loss is None else loss
    if not math.isfinite(loss):
        raise UserError(f"the held-out loss is {loss}: training diverged. Try a smaller --lr.")
    say(f"Held-out loss: {loss:.4f}")
    say(f"Sample:\n{loop.evaluator.sample(loop.now)}")
