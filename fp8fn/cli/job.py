"""All that is checked before a rank starts or a weight is read."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8fn import optim, parallel
from fp8fn._model.huggingface.experts import find_experts
from fp8fn.cli import UserError, as_user_error, models, runs
from fp8fn.cli.data import load_batches
from fp8fn.cli.options import DEFAULT_STEPS, Options, flag_of

_WARMUP_STEPS = 10
_DECAY_SHARE = 0.2  # of the steps, under the schedule "wsd"

# With the step, these options and the tokens fix the position in the data and every random number.
DATA_FLAGS = {
    "seed": "--seed",
    "batch_size": "--batch-size",
    "seq_len": "--seq-len",
    "pack": "--pack",
}
CHECKSUM = "the checksum of the tokens"


class Job:
    """The options with the model's description and the data. What does not fit is refused.

    Attributes:
        steps, warmup: their numbers, however the options gave them.
    """

    def __init__(self, options: Options) -> None:
        if options.out is not None:
            runs.check_free(options.out, resume=options.resume)
        self.options, self.source = options, _source(options)
        if options.ep > 1 and not find_experts(self.source.module):
            raise UserError(
                f"--ep shards stacked experts, and {self.source.name} has none. Use --dp."
            )
        with as_user_error(f"the mesh does not fit {self.source.name}. "):
            stages = options.pipeline.get("stages")
            parallel.check_mesh(self.source.module, plan=None, stages=stages, **options.mesh)
        settings = {name: getattr(options, name) for name in DATA_FLAGS}
        self.batches = load_batches(
            self.source,
            options.data,
            eval_data=options.eval_data,
            **settings,
            **runs.reading(options.out),
        )
        self.steps = options.steps or DEFAULT_STEPS
        if options.epochs is not None:
            self.steps = max(math.ceil(round(options.epochs * self.batches.steps_per_epoch, 6)), 1)
        self.warmup = _warmup(options, self.steps)

    @property
    def skip(self) -> list[str]:
        return [*self.source.head, *(self.options.skip or ())]

    def rate(self, updates: Tensor) -> Tensor:
        """The learning rate after so many updates. Neither the first nor the last step has 0."""
        peak, kind, warmup, end = self.options.rate, self.options.schedule, self.warmup, self.steps
        if kind == "constant":
            return peak * ((updates + 1) / max(warmup, 1)).clamp_max(1)
        start = max(warmup, 1)
        if kind == "wsd":
            decay = min(math.ceil(_DECAY_SHARE * end), end - start) + 1
            schedule = optim.warmup_stable_decay(peak, start, end + 1, decay)
        else:
            make = optim.warmup_cosine if kind == "cosine" else optim.warmup_linear
            schedule = make(peak, start, end + 1)
        return torch.as_tensor(schedule(updates + 1))

    def data_settings(self) -> dict[str, int]:
        """What must stay the same for a step to have the same batch."""
        settings = {flag: getattr(self.options, name) for name, flag in DATA_FLAGS.items()}
        return settings | {CHECKSUM: self.batches.checksum}

    def shared_settings(self) -> dict[str, Any]:
        """What the ranks of a job must agree on. Their files may be in different places."""
        paths = ("model", "data", "eval_data")
        values = self.options.stored() | {"resume": self.options.resume}
        return {
            **{flag_of(name): value for name, value in values.items() if name not in paths},
            **self.source.identity(),
            "the checksum of the tokens of --data": self.batches.checksum,
            "the checksum of the tokens of --eval-data": self.batches.eval_checksum,
            "whether there is --eval-data": bool(self.options.eval_data),
        }


def _source(options: Options) -> models.LanguageModel:
    name, out = options.model, options.out
    is_gone = name is not None and Path(name).is_absolute() and not Path(name).exists()
    if is_gone and out and options.resume and not options.lora and runs.saved_steps(out):
        return runs.read_model(out)  # the checkpoint has all the weights
    source = models.load(name)
    if options.lora is None:
        return source
    targets = [part.strip() for text in options.lora_targets or () for part in text.split(",")]
    alpha = options.lora_alpha or 2.0 * options.lora
    return source.with_adapters(options.lora, alpha, targets or None)


def _warmup(options: Options, steps: int) -> int:
    decays = options.schedule != "constant"
    if options.warmup is None:
        return min(_WARMUP_STEPS, steps // 2) if decays else _WARMUP_STEPS
    warmup = math.ceil(round(options.warmup * steps, 6) if options.warmup < 1 else options.warmup)
    if decays and warmup > steps:
        raise UserError(
            f"--warmup {warmup} leaves --schedule {options.schedule} no room in {steps} steps."
        )
    return warmup
