"""The training loop, with its progress bar, metrics and saves."""

import math
import os
import time
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from rich.progress import MofNCompleteColumn, Progress

from fp8fn.cli import UserError, metrics, resume, runs
from fp8fn.cli.console import console, say
from fp8fn.cli.job import Job
from fp8fn.cli.step import Training, TrainStep
from fp8fn.cli.stopping import Stop
from fp8fn.optim import Optimizer
from fp8fn.parallel import Parallelized


def train(
    job: Job,
    model: Parallelized,
    optimizer: Optimizer,
    step: TrainStep,
    now: Training,
    done: int,
    folder: Path,
    log: BinaryIO | None,
    stop: Stop,
) -> tuple[Training, int]:
    """Take the steps after `done`. Returns the result, and the signal that stopped it or 0.

    `log` is the file of metrics, which only the first rank has.
    """

    def save(now: Training, number: int) -> None:
        if log is not None:
            os.fsync(log.fileno())  # the metrics must be as durable as the checkpoint
        resume.save(folder, job, model, optimizer, now, number)
        if log is not None and options.keep:
            runs.prune(folder, number, options.keep)

    options, losses, saved, number, signal = job.options, [], done, done, 0
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, refresh_per_second=2, redirect_stdout=False
    ) as progress:
        task = progress.add_task("loss", total=max(options.steps, done), completed=done)
        while number < options.steps and not (signal := stop.requested(model.mesh)):
            number += 1
            _seed(options.seed, number)
            began = time.perf_counter()
            now, *results = step(now, job.batches[number - 1])
            loss, norm = torch.stack(results).tolist()  # the step's one wait for the GPU
            speed = options.batch_size * options.seq_len / (time.perf_counter() - began)
            skipped = not (math.isfinite(loss) and math.isfinite(norm))
            if log is not None:
                figures = {"loss": loss, "grad_norm": norm, "tokens_per_second": speed}
                metrics.write(log, step=number, **figures, skipped=skipped)
            if skipped:
                say(f"Step {number} skipped: loss {loss:.4g}, gradient norm {norm:.4g}")
            else:
                losses.append(loss)
            progress.update(task, advance=1, description=f"loss {loss:.4f}")
            if not console.is_terminal and number % max(options.steps // 10, 1) == 0:
                say(f"Step {number}/{options.steps}: loss {loss:.4f}")  # for log files
            if options.save_every and number % options.save_every == 0:
                save(now, saved := number)
    if saved < number:
        save(now, number)

    if number > done and not losses:
        raise UserError(f"all {number - done} steps were skipped, because none was finite.")
    if len(losses) < number - done:
        say(f"Skipped {number - done - len(losses)} of {number - done} steps.")
    if losses:
        say(f"Training loss: {losses[0]:.4f} at first, {losses[-1]:.4f} at last")
    return now, signal


def _seed(seed: int, step: int) -> None:
    """Dropout depends on the step and the rank alone, so a resumed run draws the same numbers."""
    entropy = [seed, step, torch.distributed.get_rank()]
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
