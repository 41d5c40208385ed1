"""The settings of a training run."""

import math
from dataclasses import dataclass
from pathlib import Path

import fp8fn
from fp8fn.cli import UserError


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `fp8fn train`, whose help describes them."""

    model: str | None
    data: Path | None
    recipe: str
    steps: int
    batch_size: int
    seq_len: int
    lr: float
    seed: int
    compile: bool
    remat: bool
    accumulate: int
    out: Path | None

    def __post_init__(self) -> None:
        try:
            fp8fn.Recipe.named(self.recipe)
        except ValueError as error:
            raise UserError(str(error)) from None
        if not 0 <= self.lr < math.inf:
            raise UserError(f"--lr must be finite and not negative, not {self.lr}.")
        if self.accumulate > self.batch_size:
            raise UserError(
                f"--accumulate {self.accumulate} splits each batch into that many parts, but "
                f"--batch-size is only {self.batch_size}."
            )
