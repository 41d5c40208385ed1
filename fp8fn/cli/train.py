"""`fp8fn train`: starting the ranks, and what each does before and after the loop."""

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console

import fp8fn
from fp8fn import optim, parallel
from fp8fn.cli import UserError, evaluate, loop, resume, runs
from fp8fn.cli.console import make_console, printable
from fp8fn.cli.job import Job, prepare
from fp8fn.cli.metrics import Metrics
from fp8fn.cli.options import Options
from fp8fn.cli.step import Training, make_optimizer, make_step
from fp8fn.cli.stopping import Stop
from fp8fn.parallel import Parallelized

_PROMPT_TOKENS = 16


def run(options: Options) -> int:
    """Train, and report the held-out loss and a sample. Returns a signal that came, or 0."""
    job, ranks = prepare(options), math.prod(options.mesh.values())
    if dist.is_initialized():
        return run_rank(job, Stop())
    if ranks == 1 or "WORLD_SIZE" in os.environ:
        signal = run_rank(job, Stop())
        dist.destroy_process_group()
        return signal
    with tempfile.TemporaryDirectory() as folder, Stop(note := Path(folder, "stop")).catching():
        try:
            return parallel.launch(run_rank, ranks, job, Stop(note))[0]
        except parallel.RankError as error:
            cause = error.__cause__
            raise cause if isinstance(cause, UserError) else UserError(str(error)) from None


def run_rank(job: Job, stop: Stop) -> int:
    """One rank's part. The first one speaks, and keeps the run's folder."""
    options, mesh = job.options, parallel.make_mesh(**job.options.mesh)
    first = mesh.get_rank() == 0
    console = make_console(quiet=not first)
    model = _parallelize(job, mesh, options.recipe, training=True)
    optimizer = make_optimizer(options.lr)
    _introduce(job, model, console)
    # A fresh run touches no folder until its model has loaded.
    fresh = None if options.resume else _start(job, model, optimizer)
    with _claimed(options, first) as (folder, metrics):
        console.print(f"Run: {folder}")
        restored = None if fresh else resume.restore(folder, job, model, optimizer, console.print)
        now, done = restored or (fresh or _start(job, model, optimizer), 0)
        if metrics is not None:
            metrics.rewind(done)
            runs.set_aside(folder, done)
            if not done:
                runs.describe_model(folder, job.source)

        def save(now: Training, step: int) -> None:
            if metrics is not None:
                metrics.sync()
            console.print(f"Saved {resume.save(folder, job, model, now, step)}")
            if first:
                runs.prune(folder, step, options.keep)

        chunked = evaluate.can_chunk_loss(_for_evaluation(job, model, "none"), now.params)
        step = make_step(
            model,
            optimizer,
            accumulate=options.accumulate,
            chunked=chunked,
        )
        with stop.catching():
            now, signal = loop.train(
                *(job, step, now, done),
                save=save,
                stop_signal=functools.partial(stop.requested, mesh),
                metrics=metrics,
                console=console,
            )
    if signal:
        console.print(f"Stopped. To go on, repeat the command with --out {folder} --resume")
    else:
        _report(job, model, now, console, chunked=chunked)
    return signal


def _parallelize(job: Job, mesh: Any, recipe: str, *, training: bool) -> Parallelized:
    source = job.source
    remat = source.blocks if job.options.remat and training else ()
    compiled = source.blocks if job.options.compile and training else ()
    try:
        return parallel.parallelize(
            source.module,
            mesh,
            recipe,
            skip=source.head,
            remat=remat,
            compile=compiled,
            training=training,
        )
    except ValueError as error:
        raise UserError(f"cannot train {source.name}: {error}") from None


def _for_evaluation(job: Job, trained: Parallelized, recipe: str) -> Parallelized:
    model = _parallelize(job, trained.mesh, recipe, training=False)
    model.buffers.update(trained.buffers)
    return model


def _introduce(job: Job, model: Parallelized, console: Console) -> None:
    device, batches = model.mesh.device_type, job.batches
    console.print(f"Model: {job.source.name}, {job.source.module.num_parameters():,} parameters")
    console.print(repr(model))
    console.print(f"Device: {torch.cuda.get_device_name() if device == 'cuda' else 'cpu'}")
    console.print(f"Kernels: {fp8fn.describe_kernels(job.options.recipe, device)}")
    console.print(
        f"Data: {len(batches.training)} sequences, {len(batches.held_out.tokens)} held out"
    )
    if job.options.compile:
        console.print("The first step compiles a block, which can take a minute.")


def _start(job: Job, model: Parallelized, optimizer: optim.Optimizer) -> Training:
    """The state before the first step. It sets the model's buffers."""
    source = job.source
    params, buffers = source.first_weights(job.options.seed, model.specs, model.mesh)
    model.buffers.update(buffers)
    depends_on = functools.partial(evaluate.depends_on, _for_evaluation(job, model, "none"), params)
    try:
        if depends_on(position=0, token=1, packed=False):
            raise UserError(f"{source.name} sees later tokens, so it cannot learn to predict them.")
        if job.batches.packed and depends_on(position=3, token=1, packed=True):
            raise UserError(f"{source.name} cannot keep packed documents apart. Use a text file.")
    except (ValueError, RuntimeError) as error:  # not every model's code works under torch.func
        raise UserError(f"cannot train {source.name}: {error}") from None
    return Training(params, model.init_state(device=model.mesh.device_type), optimizer.init(params))


@contextlib.contextmanager
def _claimed(options: Options, first: bool) -> Iterator[tuple[Path, Metrics | None]]:
    """The run's folder, and on the first rank its metrics."""
    shared: list[Any] = [None]
    metrics = None
    try:
        if first:
            shared[0], metrics = runs.claim(options.out, resume=options.resume)
        dist.broadcast_object_list(shared)
        yield shared[0], metrics
    except OSError as error:
        raise UserError(f"cannot write to {options.out or 'runs'}: {error}") from None
    finally:
        if metrics is not None:
            metrics.close()


def _report(
    job: Job, trained: Parallelized, now: Training, console: Console, *, chunked: bool
) -> None:
    options, source, held_out = job.options, job.source, job.batches.held_out
    model = _for_evaluation(job, trained, options.recipe)
    loss = evaluate.mean_loss(
        model, now, held_out, math.ceil(options.batch_size / options.accumulate), chunked=chunked
    )
    if not math.isfinite(loss):
        raise UserError(f"the held-out loss is {loss}: training diverged. Try a smaller --lr.")
    console.print(f"Held-out loss: {loss:.4f}")
    prompt, length = held_out.tokens[0, :_PROMPT_TOKENS], source.sample_length
    tokens = evaluate.sample(
        model, now, prompt, length=length, window=options.seq_len, seed=options.seed
    )
    console.print(f"Sample:\n{printable(source.decode(tokens), console.encoding)}")
