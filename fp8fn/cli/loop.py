"""The training loop, with its progress bar, metrics, validations and saves."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from rich.progress import MofNCompleteColumn, Progress

from fp8fn.cli import UserError, balancing, ranks, resume, runs, usage
from fp8fn.cli.console import console, say
from fp8fn.cli.evaluate import Evaluator
from fp8fn.cli.health import MOST_SKIPPED, Health, is_finite
from fp8fn.cli.job import Job
from fp8fn.cli.metrics import Log
from fp8fn.cli.step import Step, Training
from fp8fn.cli.stopping import Stop


@dataclass
class Loop:
    """The steps of one command.

    Attributes:
        now, number: the state, and the steps that it has behind it.
        held_out_loss: that of `now`, if it is known.
    """

    job: Job
    step: Step
    evaluator: Evaluator
    folder: Path
    log: Log
    health: Health
    now: Training
    number: int
    held_out_loss: float | None = None
    losses: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._start = self._saved = self._sound = self.number  # `_sound` is the last sound step
        self._updates = self.now.updates
        self._usage = usage.Usage(self.job.source, self.step.model)
        self._validates = bool(self.job.options.eval_every or self.job.options.eval_data)

    def run(self, stop: Stop) -> int:
        """Take the steps that are left. Returns the signal that stopped them, or 0."""
        steps, save_every, signal = self.job.steps, self.job.options.save_every, 0
        if self._validates and self.number == 0:
            self.log.plot(0, self._validate())
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(
            *columns, console=console, refresh_per_second=2, redirect_stdout=False
        ) as progress:
            task = progress.add_task("loss", total=max(steps, self.number), completed=self.number)
            while self.number < steps and not (signal := stop.requested(self.step.model.mesh)):
                status = self._advance()
                progress.update(task, advance=1, description=status)
                if not console.is_terminal and self.number % max(steps // 10, 1) == 0:
                    say(f"Step {self.number}/{steps}: {status}")  # for log files
                if save_every and self.number % save_every == 0:
                    self._save()
        taken = self.number - self._start
        if taken and not self.losses:
            raise UserError(f"all {taken} steps were skipped, because none was finite.")
        if self._saved < self.number:
            self._save()
        if len(self.losses) < taken:
            say(f"Skipped {taken - len(self.losses)} of {taken} steps.")
        if self.losses:
            say(f"Training loss: {self.losses[0]:.4f} at first, {self.losses[-1]:.4f} at last")
        if self.number - self._sound >= MOST_SKIPPED:
            say(
                f"The run may have diverged: no step after {self._sound} was sound. To export an "
                "earlier checkpoint, give --step."
            )
        return signal

    def _advance(self) -> str:
        """Take a step and log it. Returns its figures in words."""
        options, batch = self.job.options, self.job.batches[self.number]
        self.number, self.held_out_loss = self.number + 1, None
        self._seed(self.number)
        began = time.perf_counter()
        self.now, results = self.step(self.now, batch)
        values = torch.stack([*results.values()]).tolist()  # the step's one wait for the GPU
        figures = dict(zip(results, values, strict=True))
        loss, norm = figures["loss"], figures["grad_norm"]
        used = self._usage.of_step(batch, time.perf_counter() - began)
        skipped, rate = not is_finite(loss, norm), float(self.job.rate(torch.tensor(self._updates)))
        figures |= {**used, "lr": rate, "skipped": skipped}
        is_due = options.eval_every and self.number % options.eval_every == 0
        if is_due or (self._validates and self.number == self.job.steps):
            figures |= self._validate()
        self.log.write(self.number, figures)
        self._judge(loss, norm)
        return ", ".join([f"loss {loss:.4f}", *balancing.describe(figures), usage.describe(used)])

    def _validate(self) -> dict[str, float]:
        self.held_out_loss = self.evaluator.held_out_loss(self.now)
        when = f"After step {self.number}" if self.number else "Before training"
        say(f"{when}: held-out loss {self.held_out_loss:.4f}")
        return {"eval_loss": self.held_out_loss}

    def _judge(self, loss: float, norm: float) -> None:
        """Every rank has the same figures, and so comes to the same end."""
        if not is_finite(loss, norm):
            say(f"Step {self.number} skipped: loss {loss:.4g}, gradient norm {norm:.4g}")
        else:
            self.losses.append(loss)
            self._updates += 1
        if ratio := self.health.jump(norm):
            say(
                f"Step {self.number}: the gradient norm jumped to {norm:.4g}, which is "
                f"{ratio:.3g} times its recent median."
            )
        if self.health.is_sound(loss, norm):
            self._sound = self.number
        self.health.add(loss, norm)
        if self.health.skipped >= MOST_SKIPPED:
            raise UserError(ranks.on_first(self._give_up))

    def _give_up(self) -> str:
        """A step shows the weights before it, so those after the last sound one are not sound."""
        runs.set_aside_diverged(self.folder, max(self._sound, self._start + 1))
        newest = max(runs.saved_steps(self.folder), default=0)
        advice = f"To go on after step {newest}, use --resume with a smaller --lr."
        if not self.losses and newest:
            advice = (
                f"If the checkpoint of step {newest} is to blame, move it away, and --resume takes "
                "the one before."
            )
        return (
            f"training diverged: steps {self.number - MOST_SKIPPED + 1} to {self.number} were all "
            f"skipped, because none was finite. {advice if newest else 'Try a smaller --lr.'}"
        )

    def _save(self) -> None:
        self.log.sync()  # the metrics must be as durable as the checkpoint
        resume.save(self.folder, self.job, self.step, self.now, self.number)
        self._saved, keep = self.number, self.job.options.keep
        ranks.on_first(lambda: runs.describe(self.folder, has_saved=True))
        if not keep or not ranks.on_first(lambda: len(runs.saved_steps(self.folder)) > keep):
            return
        # Only a checkpoint that trains on may displace another, so try it on the next batch.
        self._seed(self.number + 1)
        loss, norm = self.step.try_out(self.now, self.job.batches[self.number])
        if self.health.is_sound(loss, norm):
            ranks.on_first(lambda: runs.prune(self.folder, self.number, keep))
        else:
            state = "has risen to" if math.isfinite(loss) and norm > 0 else "is"
            say(
                f"Older checkpoints are kept, since this one may have diverged: its loss {state} "
                f"{loss:.4g}, with a gradient norm of {norm:.4g}."
            )

    def _seed(self, step: int) -> None:
        """Dropout depends on the step and the rank alone, so a resumed run draws the same."""
        entropy = [self.job.options.seed, step, self.step.model.dropout_rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
