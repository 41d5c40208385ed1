"""The ranks of a run: starting or joining them, and what they check together."""

import datetime
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import fp8fn
from fp8fn import parallel
from fp8fn._checks import some
from fp8fn.cli import UserError
from fp8fn.cli.failures import as_one_line
from fp8fn.cli.job import Job
from fp8fn.cli.stopping import Stop
from fp8fn.parallel._comm.mesh import join_job

T = TypeVar("T")

RunRank = Callable[[Job, DeviceMesh, Stop], int]


def run(job: Job, run_rank: RunRank) -> int:
    """Join the ranks that exist, or else start them. Returns the first one's result."""
    ranks = math.prod(job.options.mesh.values())
    if dist.is_initialized():
        return _on_mesh(job, run_rank, Stop())
    if ranks == 1 or "WORLD_SIZE" in os.environ:
        result = _on_mesh(job, run_rank, Stop())
        dist.destroy_process_group()
        return result
    with tempfile.TemporaryDirectory() as folder, Stop(note := Path(folder, "stop")).catching():
        try:
            return parallel.launch(_on_mesh, ranks, job, run_rank, Stop(note))[0]
        except parallel.RankError as error:
            cause = error.__cause__
            if isinstance(cause, UserError | OSError):
                raise cause from None
            raise UserError(str(error).removeprefix("launch: ")) from None


def _on_mesh(job: Job, run_rank: RunRank, stop: Stop) -> int:
    timeout = datetime.timedelta(seconds=job.options.timeout)
    with as_one_line():
        join_job()
        _check_agreement(job.shared_settings() | {"the version of fp8fn": fp8fn.__version__})
        mesh = parallel.make_mesh(**job.options.mesh)  # which would hang if they did not agree
        for group in (dist.group.WORLD, *mesh.get_all_groups()):
            group.set_timeout(timeout)  # type: ignore[union-attr]
        return run_rank(job, mesh, stop)


def _gather(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def _check_agreement(mine: dict[str, Any]) -> None:
    everyone = _gather(mine)
    for rank, theirs in enumerate(everyone):
        differences = [
            f"{name} is {everyone[0].get(name)} on rank 0 and {theirs.get(name)} on rank {rank}"
            for name in everyone[0] | theirs
            if everyone[0].get(name) != theirs.get(name)
        ]
        if differences:
            raise UserError(
                f"the ranks differ: {some(differences)}. Give all the same model, data and flags."
            )


def on_each(step: Callable[[], T]) -> list[T]:
    """Every rank's `step()`. If one meets a mistake of the user's, all raise it."""
    try:
        outcome: Any = step()
    except (UserError, OSError) as error:
        outcome = UserError(str(error))
    outcomes = _gather(outcome)
    if failure := next((x for x in outcomes if isinstance(x, UserError)), None):
        raise failure
    return outcomes


def on_first(step: Callable[[], T]) -> T:
    """The result of `step()`, which only the first rank runs."""
    results: list[Any] = on_each(lambda: step() if dist.get_rank() == 0 else None)
    return results[0]
