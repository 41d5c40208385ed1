"""The flags of `fp8fn train`, and all that is checked before a rank starts or a weight is read."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from fp8fn import parallel
from fp8fn.cli import UserError, as_user_error, flags, models, runs
from fp8fn.cli.flags import count


@dataclass(frozen=True, kw_only=True)
class Options:
    model: Annotated[str | None, flags.model_option()] = None
    data: flags.Data = None
    recipe: Annotated[str, Option(help=flags.RECIPE_HELP)] = "rowwise"
    optimizer: flags.Optimizer = "adamw"
    steps: Annotated[int, count("Optimizer steps.")] = 150
    batch_size: Annotated[int, count("Sequences in a step, over all ranks.")] = 8
    seq_len: Annotated[int, count("Tokens in each sequence.")] = 128
    lr: Annotated[
        float | None,
        Option(help="Learning rate after warm-up.", show_default="3e-3, or 1e-4 with --model"),
    ] = None
    seed: Annotated[int, flags.seed_option("Seeds new weights, batches and dropout.")] = 0
    compile: Annotated[bool, Option("--compile", help="Compile the model's blocks.")] = False
    remat: flags.Remat = False
    accumulate: Annotated[int, count("Microbatches to split each batch into.")] = 1
    out: Annotated[
        Path | None,
        Option(help="Folder for metrics and checkpoints.", show_default="a new one in runs/"),
    ] = None
    dp: Annotated[int | None, count("Ranks that split the batch and the parameters.", "1")] = None
    tp: Annotated[int, count("Ranks that split each layer.")] = 1
    cp: Annotated[int, count("Ranks that split each sequence.")] = 1
    save_every: Annotated[int | None, count("Steps between checkpoints.", "only at the end")] = None
    keep: Annotated[int | None, count("How many of the newest checkpoints to keep.", "all")] = None
    resume: Annotated[
        bool, Option("--resume", help="Go on from the newest complete checkpoint in --out.")
    ] = False

    @property
    def rate(self) -> float:
        """The learning rate."""
        return self.lr if self.lr is not None else 3e-3 if self.model is None else 1e-4

    @property
    def mesh(self) -> dict[str, int]:
        """The sizes of the axes. Under torchrun, "dp" by default takes the ranks that are left."""
        left = int(os.environ.get("WORLD_SIZE", "1")) // (self.cp * self.tp)
        return {"dp": self.dp or max(left, 1), "cp": self.cp, "tp": self.tp}

    def __post_init__(self) -> None:
        flags.check_recipes(self.recipe)
        if not 0 <= self.rate < math.inf:
            raise UserError(f"--lr must be finite and not negative, not {self.lr}.")
        dp, ranks = self.mesh["dp"], math.prod(self.mesh.values())
        if ranks != int(os.environ.get("WORLD_SIZE", ranks)):
            raise UserError(
                f"--dp {dp} --cp {self.cp} --tp {self.tp} needs {ranks} ranks, but the job has "
                f"{os.environ['WORLD_SIZE']}."
            )
        if self.accumulate * dp > self.batch_size:
            raise UserError(
                f"--accumulate {self.accumulate} and --dp {dp} split each batch into "
                f"{self.accumulate * dp} parts, but --batch-size is only {self.batch_size}."
            )
        if self.resume and self.out is None:
            raise UserError("--resume needs --out, the folder of the run.")


class Job:
    """The options with the model's description and the data. What does not fit is refused."""

    def __init__(self, options: Options) -> None:
        if options.out is not None:
            runs.check_free(options.out, resume=options.resume)
        self.options, self.source = options, models.load(options.model)
        with as_user_error(f"the mesh does not fit {self.source.name}. "):
            parallel.check_mesh(self.source.module, plan=None, **options.mesh)
        self.batches = self.source.read_batches(
            options.data, batch_size=options.batch_size, seq_len=options.seq_len, seed=options.seed
        )
