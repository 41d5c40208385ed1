"""The flags of `fp8fn train`, and the checks that need nothing but them."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from fp8fn.cli import UserError, flags
from fp8fn.cli.data.files import absolute
from fp8fn.cli.flags import count

DEFAULT_STEPS = 150
_MOST_EPOCHS = 10**6


def _switch(name: str, help: str) -> Any:
    """It can be turned off too, since a run or a file may have turned it on."""
    return Option(f"--{name}/--no-{name}", help=help)


def _steps(help: str, default: str) -> Any:
    return Option(min=1, help=help, show_default=default)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class Options:
    config: Annotated[
        Path | None, Option(help="A TOML or YAML file of these options. Flags override it.")
    ] = None
    model: Annotated[str | None, flags.model_option()] = None
    data: flags.Data = None
    eval_data: Annotated[
        list[str] | None,
        Option(help="Validation data, given as --data is.", show_default="a part of --data"),
    ] = None
    recipe: Annotated[str, Option(help=flags.RECIPE_HELP)] = "rowwise"
    skip: Annotated[
        list[str] | None,
        Option(help="A glob of modules to keep in high precision. May be repeated."),
    ] = None
    lora: Annotated[
        int | None, count("Train adapters of this rank, over a frozen base.", "all weights")
    ] = None
    lora_alpha: Annotated[
        float | None,
        Option(help="Adapters are scaled by this over their rank.", show_default="twice the rank"),
    ] = None
    lora_targets: Annotated[
        list[str] | None,
        Option(
            help="The layers to adapt, as in q_proj,v_proj or by a glob. May be repeated.",
            show_default="every linear layer but the head",
        ),
    ] = None
    optimizer: flags.Optimizer = "adamw"
    steps: Annotated[int | None, _steps("Optimizer steps.", str(DEFAULT_STEPS))] = None
    epochs: Annotated[float | None, Option(help="Passes over the data, for --steps.")] = None
    batch_size: Annotated[int, count("Sequences in a step, over all ranks.")] = 8
    seq_len: Annotated[int, count("Tokens in each sequence.")] = 128
    pack: Annotated[bool, _switch("pack", "Let several records share a sequence.")] = True
    lr: Annotated[
        float | None,
        Option(
            help="Learning rate after warm-up.",
            show_default="3e-3, or 1e-4 for a pretrained --model, or 2e-4 with --lora",
        ),
    ] = None
    schedule: Annotated[
        Literal["constant", "cosine", "linear", "wsd"],
        Option(help="The rate after warm-up. wsd is constant, and decays in the last fifth."),
    ] = "constant"
    warmup: Annotated[
        float | None,
        Option(help="Steps of warm-up, or below 1 their share of all steps.", show_default="10"),
    ] = None
    weight_decay: Annotated[float, Option(help="For matrices, and not norms or biases.")] = 0.01
    seed: Annotated[int, flags.seed_option("Seeds new weights, batches and dropout.")] = 0
    compile: Annotated[bool, _switch("compile", "Compile the model's blocks.")] = False
    remat: Annotated[bool, _switch("remat", "Recompute each block in backward.")] = False
    accumulate: Annotated[int, count("Microbatches to split each batch into.", "1, or --pp")] = 1
    dp: Annotated[int | None, count("Ranks that split the batch and the parameters.", "1")] = None
    ep: Annotated[int, count("Ranks that split the batch and the experts.")] = 1
    tp: Annotated[int, count("Ranks that split each layer.")] = 1
    cp: Annotated[int, count("Ranks that split each sequence.")] = 1
    pp: Annotated[int, count(flags.PP_HELP)] = 1
    stages: flags.Stages = None
    fp8_ring: Annotated[bool, _switch("fp8-ring", "With --cp, send keys and values in FP8.")] = (
        False
    )
    overlap: Annotated[bool, _switch("overlap", "With --tp, multiply while tokens travel.")] = False
    timeout: Annotated[int, count("Seconds that a rank waits for the others.")] = 600
    out: Annotated[
        Path | None,
        Option(help="Folder for metrics and checkpoints.", show_default="a new one in runs/"),
    ] = None
    eval_every: Annotated[int | None, _steps("Steps between validations.", "at the end")] = None
    save_every: Annotated[int | None, _steps("Steps between checkpoints.", "at the end")] = None
    keep: Annotated[int | None, _steps("How many of the newest checkpoints to keep.", "all")] = None
    tensorboard: Annotated[bool, _switch("tensorboard", "Log for TensorBoard too.")] = False
    resume: Annotated[
        bool,
        _switch("resume", "Go on from the newest checkpoint in --out, with the run's own options."),
    ] = False

    @property
    def rate(self) -> float:
        """The learning rate."""
        is_new = self.model is None or flags.names_config(self.model)
        usual = 3e-3 if is_new else 2e-4 if self.lora else 1e-4
        return usual if self.lr is None else self.lr

    @property
    def mesh(self) -> dict[str, int]:
        """The sizes of the axes. Under torchrun, "dp" by default takes the ranks that are left."""
        left = int(os.environ.get("WORLD_SIZE", "1")) // (self.pp * self.ep * self.cp * self.tp)
        experts = {"ep": self.ep} if self.ep > 1 else {}
        stages = {"pp": self.pp} if self.pp > 1 else {}
        return {**stages, "dp": self.dp or max(left, 1), **experts, "cp": self.cp, "tp": self.tp}

    @property
    def pipeline(self) -> dict[str, Any]:
        """What `parallelize` needs to know of the stages."""
        return flags.pipeline(self.pp, self.stages, self.accumulate)

    @property
    def microbatches(self) -> int:
        return self.pipeline.get("microbatches", self.accumulate)

    def stored(self) -> dict[str, Any]:
        """What the run's folder keeps, as JSON that means the same in any working directory."""
        values: dict[str, Any] = dataclasses.asdict(self) | self.mesh
        for name in ("data", "eval_data"):
            values[name] = [absolute(path) for path in values[name] or ()] or None
        if self.model is not None and (Path(self.model).is_dir() or flags.names_config(self.model)):
            values["model"] = str(Path(self.model).absolute())
        return {name: x for name, x in values.items() if name not in ("config", "out", "resume")}

    def __post_init__(self) -> None:
        flags.check_recipes(self.recipe)
        self._check_numbers()
        self._check_mesh()
        if self.steps is not None and self.epochs is not None:
            raise UserError("--steps and --epochs both say how long to train. Give one.")
        if self.resume and self.out is None:
            raise UserError("--resume needs --out, the folder of the run.")
        if self.lora is None and (self.lora_alpha is not None or self.lora_targets):
            raise UserError("--lora-alpha and --lora-targets need --lora, the adapters' rank.")

    def _check_numbers(self) -> None:
        for name in ("lr", "warmup", "weight_decay", "epochs", "lora_alpha"):
            value, positive = getattr(self, name), name in ("epochs", "lora_alpha")
            if value is not None and (not 0 <= value < math.inf or (positive and value == 0)):
                sign = "positive" if positive else "not negative"
                raise UserError(f"{flag_of(name)} must be finite and {sign}, not {value}.")
        if (self.epochs or 0) > _MOST_EPOCHS:
            raise UserError(f"--epochs is {self.epochs:g}, and may be at most {_MOST_EPOCHS:,}.")
        if self.warmup is not None and self.warmup > 1 and self.warmup % 1:
            raise UserError(f"--warmup is a number of steps or a share below 1, not {self.warmup}.")

    def _check_mesh(self) -> None:
        dp, ranks = self.mesh["dp"], math.prod(self.mesh.values())
        if ranks != int(os.environ.get("WORLD_SIZE", ranks)):
            mesh = " ".join(f"--{axis} {size}" for axis, size in self.mesh.items())
            raise UserError(
                f"{mesh} needs {ranks} ranks, but the job has {os.environ['WORLD_SIZE']}."
            )
        if (parts := self.microbatches * dp * self.ep) > self.batch_size:
            axes = f"--dp {dp}" + f" --ep {self.ep}" * (self.ep > 1)
            flag = "--accumulate" if self.microbatches == self.accumulate else "--pp"
            raise UserError(
                f"{flag} {self.microbatches} and {axes} split each batch into {parts} parts, "
                f"but --batch-size is only {self.batch_size}."
            )
        if self.overlap and self.tp == 1:
            raise UserError("--overlap needs --tp of 2 or more. Without that, no tokens travel.")
        if self.fp8_ring and self.cp == 1:
            raise UserError("--fp8-ring needs --cp of 2 or more. Without that, there is no ring.")
