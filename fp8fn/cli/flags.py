"""What several commands' flags have in common."""

from pathlib import Path
from typing import Annotated, Any

from typer import CallbackParam, Option

import fp8fn
from fp8fn.cli import UserError, as_user_error
from fp8fn.optim import _presets as presets

RECIPES = (
    *("tensorwise", "delayed", "rowwise", "rowwise_exact", "rowwise_with_gw_hp"),
    *("blockwise", "blockwise_exact", "mxfp8"),
)
RECIPE_HELP = f"{', '.join(RECIPES)} or none."

Data = Annotated[
    list[str] | None,
    Option(
        help="A file, folder or pattern: text, JSON, CSV or Parquet, of documents or chats. May be "
        "repeated.",
        metavar="PATH",
        show_default="the help texts that come with Python",
    ),
]
Optimizer = Annotated[
    presets.Name,
    Option(
        help="AdamW, compact AdamW with bf16 parameters in 5 bytes each, or Muon for the matrices "
        "in the blocks and AdamW for the rest."
    ),
]
Remat = Annotated[bool, Option("--remat", help="Recompute each block in backward.")]
Stages = Annotated[
    str | None,
    Option(
        help="With --pp: the number of stages, or the blocks in each, as in 7,9,9,7. Several on "
        "each rank are interleaved.",
        show_default="one on each rank",
    ),
]
PP_HELP = "Ranks that split the blocks, as a pipeline."


def count(help: str, default: str | bool = True) -> Any:
    """A flag for a positive integer. `default` says what happens without it."""
    return Option(min=1, help=help, show_default=default, callback=_check_size)


def _check_size(param: CallbackParam, value: int | None) -> int | None:
    if value is not None and value >= 2**31:
        raise UserError(f"{param.opts[0]} is {value}, but must be below {2**31}.")
    return value


def seed_option(help: str, default: str | bool = True) -> Any:
    return Option(min=0, max=2**32 - 1, help=help, show_default=default)


def model_option(also: str = "") -> Any:
    return Option(
        help=f"A Hugging Face id or folder, or a config.json for a new model{also}.",
        show_default="a small new Llama on bytes",
    )


def names_config(model: str) -> bool:
    """Whether --model is the config of a new model. A folder always stands for its weights."""
    return model.endswith(".json") and not Path(model).is_dir()


def pipeline(pp: int, stages: str | None, accumulate: int) -> dict[str, Any]:
    """The options of `parallelize` for these flags."""
    if pp == 1:
        if stages is not None:
            raise UserError("--stages needs --pp of 2 or more.")
        return {}
    parts = str(pp if stages is None else stages).split(",")
    if not all(part.strip().isdecimal() and int(part) for part in parts):
        raise UserError(f"--stages is a positive number, or several with commas, not {stages!r}.")
    sizes, microbatches = list(map(int, parts)), pp if accumulate == 1 else accumulate
    number = len(sizes) if sizes[1:] else sizes[0]
    if number % pp:
        raise UserError(f"--stages gives {number} stages, which is no multiple of --pp {pp}.")
    if microbatches % pp if number > pp else microbatches < pp:
        rule = "a multiple of" if number > pp else "at least"
        raise UserError(f"with {number} stages, --accumulate must be {rule} --pp {pp}.")
    return {"stages": sizes if sizes[1:] else number, "microbatches": microbatches}


def check_recipes(*names: str) -> None:
    with as_user_error():
        for name in names:
            fp8fn.Recipe.named(name)
