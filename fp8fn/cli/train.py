"""`fp8fn train`: starting the ranks, and what each does before and after the loop."""

import functools
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import typer

import fp8fn
from fp8fn import optim, parallel
from fp8fn.cli import UserError, as_user_error, evaluate, loop, metrics, resume, runs
from fp8fn.cli.console import say
from fp8fn.cli.job import Job, Options
from fp8fn.cli.step import Training, for_compute, make_optimizer, make_step
from fp8fn.cli.stopping import Stop
from fp8fn.optim._presets import param_dtype
from fp8fn.parallel import Parallelized

_PROMPT_TOKENS = 16


@functools.wraps(Options, assigned=(), updated=())  # whose fields typer then takes for the flags
def train(**flags: Any) -> None:
    """Train or fine-tune a causal language model in FP8."""
    if signal := _run_ranks(Job(Options(**flags))):
        raise typer.Exit(128 + signal)


def _run_ranks(job: Job) -> int:
    """Join the ranks that exist, or else start them. Returns a signal that came, or 0."""
    ranks = math.prod(job.options.mesh.values())
    if dist.is_initialized():
        return _run_rank(job, Stop())
    if ranks == 1 or "WORLD_SIZE" in os.environ:
        signal = _run_rank(job, Stop())
        dist.destroy_process_group()
        return signal
    with tempfile.TemporaryDirectory() as folder, Stop(note := Path(folder, "stop")).catching():
        try:
            return parallel.launch(_run_rank, ranks, job, Stop(note))[0]
        except parallel.RankError as error:
            cause = error.__cause__
            raise cause if isinstance(cause, UserError) else UserError(str(error)) from None


def _run_rank(job: Job, stop: Stop) -> int:
    """One rank's part. The first one prints, and keeps the run's folder."""
    options, source = job.options, job.source
    with as_user_error(f"cannot train {source.name}: "):
        model = parallel.parallelize(
            *(source.module, parallel.make_mesh(**options.mesh), options.recipe),
            skip=source.head,
            remat=source.blocks if options.remat else (),
            compile=source.blocks if options.compile else (),
            training=True,
        )
    optimizer = make_optimizer(options.optimizer, options.rate, source.module, model)
    _introduce(job, model)
    # A fresh run touches no folder until its model has loaded.
    fresh = None if options.resume else _start(job, model, optimizer)
    with runs.claim(options.out, resume=options.resume) as (folder, log):
        say(f"Run: {folder}")
        restored = None if fresh else resume.restore(folder, job, model, optimizer)
        now, done = restored or (fresh or _start(job, model, optimizer), 0)
        if log is not None:
            metrics.rewind(log, done)
            runs.set_aside(folder, done)
            if not done:
                runs.write_model(folder, source)
        chunked = evaluate.can_chunk_loss(
            _for_evaluation(job, model, "none"), for_compute(now.params)
        )
        step = make_step(model, optimizer, accumulate=options.accumulate, chunked=chunked)
        with stop.catching():
            now, signal = loop.train(job, model, optimizer, step, now, done, folder, log, stop)
    if signal:
        say(f"Stopped. To go on, repeat the command with --out {folder} --resume")
    else:
        now = now._replace(params=for_compute(now.params))
        _report(job, _for_evaluation(job, model, options.recipe), now, chunked=chunked)
    return signal


def _for_evaluation(job: Job, trained: Parallelized, recipe: str) -> Parallelized:
    module, head = job.source.module, job.source.head
    model = parallel.parallelize(module, trained.mesh, recipe, skip=head, training=False)
    model.buffers.update(trained.buffers)
    return model


def _introduce(job: Job, model: Parallelized) -> None:
    device, batches = model.mesh.device_type, job.batches
    say(f"Model: {job.source}\n{model}")
    say(f"Device: {torch.cuda.get_device_name() if device == 'cuda' else 'cpu'}")
    say(f"Kernels: {fp8fn.describe_kernels(job.options.recipe, device)}")
    say(f"Data: {len(batches.training)} sequences, {len(batches.held_out.tokens)} held out")
    if job.options.compile:
        say("The first step compiles a block, which can take a minute.")


def _start(job: Job, model: Parallelized, optimizer: optim.Optimizer) -> Training:
    """The state before the first step. It sets the model's buffers."""
    options, source, dtype = job.options, job.source, param_dtype(job.options.optimizer)
    dither = options.recipe != "none" and dtype == torch.float32  # compact AdamW has its own
    params, buffers = source.init(options.seed, model.specs, model.mesh, dtype=dtype, dither=dither)
    model.buffers.update(buffers)
    exact = _for_evaluation(job, model, "none")
    depends_on = functools.partial(evaluate.depends_on, exact, for_compute(params))
    # Not every model's code works under torch.func.
    with as_user_error(f"cannot train {source.name}: ", (ValueError, RuntimeError)):
        if depends_on(position=0, token=1, packed=False):
            raise UserError(f"{source.name} sees later tokens, so it cannot learn to predict them.")
        if job.batches.packed and depends_on(position=3, token=1, packed=True):
            raise UserError(f"{source.name} cannot keep packed documents apart. Use a text file.")
    return Training(params, model.init_state(device=model.mesh.device_type), optimizer.init(params))


def _report(job: Job, model: Parallelized, now: Training, *, chunked: bool) -> None:
    options, source, held_out = job.options, job.source, job.batches.held_out
    at_once = math.ceil(options.batch_size / options.accumulate)
    loss = evaluate.mean_loss(model, now, held_out, at_once, chunked=chunked)
    if not math.isfinite(loss):
        raise UserError(f"the held-out loss is {loss}: training diverged. Try a smaller --lr.")
    say(f"Held-out loss: {loss:.4f}")
    prompt, length = held_out.tokens[0, :_PROMPT_TOKENS], source.sample_length
    tokens = evaluate.sample(
        model, now, prompt, length=length, window=options.seq_len, seed=options.seed
    )
    say(f"Sample:\n{source.decode(tokens)}")
