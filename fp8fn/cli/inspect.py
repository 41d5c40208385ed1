"""`fp8fn inspect`: the report on a language model, and its plots."""

import importlib.util
import json
import math
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typer import Option

import fp8fn
from fp8fn import numerics
from fp8fn.cli import UserError, as_user_error, flags, models, resume, runs
from fp8fn.cli.batches import IGNORED, Batch
from fp8fn.cli.console import say
from fp8fn.cli.data import Batches, load_batches
from fp8fn.cli.flags import count
from fp8fn.cli.options import Options
from fp8fn.cli.step import autocast, for_compute

_EARLIER_BATCHES = 4  # that fill a delayed recipe's state; an empty one could never clip
_DEFAULTS = {name: getattr(Options, name) for name in ("recipe", "batch_size", "seq_len", "seed")}
_SHOWN = {name: f"the run's, or {value}" for name, value in _DEFAULTS.items()}


def inspect(
    model: Annotated[str | None, flags.model_option(", or the --out folder of fp8fn train")] = None,
    data: flags.Data = None,
    recipe: Annotated[
        str | None, Option(help=flags.RECIPE_HELP, show_default=_SHOWN["recipe"])
    ] = None,
    compare: Annotated[
        list[str] | None,
        Option(
            help="Another recipe to measure on the same tensors. May be repeated.",
            show_default="rowwise and blockwise",
        ),
    ] = None,
    batch_size: Annotated[
        int | None, count("Sequences in the batch.", _SHOWN["batch_size"])
    ] = None,
    seq_len: Annotated[int | None, count("Tokens in each sequence.", _SHOWN["seq_len"])] = None,
    seed: Annotated[
        int | None, flags.seed_option("Seeds new weights and the batch.", _SHOWN["seed"])
    ] = None,
    worst: Annotated[
        int | None,
        Option(min=0, help="How many of the worst layers to print.", show_default="every layer"),
    ] = None,
    out: Annotated[Path, Option(help="Folder for the plots and records.")] = Path("runs/inspect"),
) -> None:
    """Show what FP8 does to each layer's tensors on one batch, and suggest a recipe for each."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError("fp8fn inspect needs matplotlib. Run: pip install matplotlib")
    compare = compare or ["rowwise", "blockwise"]
    flags.check_recipes(Options.recipe if recipe is None else recipe, *compare)
    for path in (out, *out.parents):
        if path.exists() and not path.is_dir():
            raise UserError(f"--out must be a folder, but {path} is a file.")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    saved = resume.read_newest(Path(model), device) if model and runs.is_run(Path(model)) else None
    source = saved.source if saved else models.load(model)
    given = {"recipe": recipe, "batch_size": batch_size, "seq_len": seq_len, "seed": seed}
    settings = saved.settings if saved else _DEFAULTS
    settings = settings | {name: value for name, value in given.items() if value is not None}
    own = settings.pop("recipe")
    batches = load_batches(source, data, **settings, **(saved.reading if saved else {}))
    out.mkdir(parents=True, exist_ok=True)

    say(f"Model: {source}")
    if saved and saved.checksum not in batches.checksums:
        say("This is not the text that the run trained on. To see that, give its --data.")
    with (
        as_user_error(f"cannot inspect {source.name}: ", (ValueError, RuntimeError)),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "report: .* on a tie")  # the table says so too
        report, states = _measure(source, saved, batches, own, compare, device)
    say(report.table(worst=worst))
    try:
        say(f"Suggestion: {json.dumps(report.suggest(), indent=2)}")
    except ValueError as error:
        say(f"No suggestion. {error}")
    say(f"Saved in {out}: {', '.join(_save(report, states, out))}")


def _measure(
    source: models.LanguageModel,
    saved: resume.SavedRun | None,
    batches: Batches,
    recipe: str,
    compare: list[str],
    device: str,
) -> tuple[numerics.Report, list[Any]]:
    """The report, and if a delayed state had to be filled, the state after each earlier batch."""
    skip = [*source.head, *(saved.skip if saved else ())]
    model = fp8fn.transform(source.module, recipe, skip=skip, training=False)
    params, buffers = (saved.params, saved.buffers) if saved else source.init(batches.seed)
    params = for_compute({name: param.to(device) for name, param in params.items()})
    model.buffers.update(buffers)

    def loss(state: Any, batch: Batch) -> Tensor:
        with autocast(batch.tokens):
            return _mean_loss(model.apply(params, state, batch.tokens, **batch.options), batch)

    state, states, first = model.init_state(device=device), [], saved.step if saved else 0
    if state and saved and saved.state:
        state = saved.state
    elif state:
        for index in range(first, first + _EARLIER_BATCHES):
            _, observed = fp8fn.value_and_grad(loss)(state, batches[index].share(1, 0, device))
            states.append(state := fp8fn.update_state(state, observed))
    batch = batches[first + len(states)].share(1, 0, device)
    with autocast(batch.tokens):
        report = numerics.report(
            *(model, params, state, batch.tokens),
            **batch.options,
            loss=lambda result: _mean_loss(result, batch),
            compare=compare,
        )
    return report, states


def _mean_loss(result: Any, batch: Batch) -> Tensor:
    logits, labels = result.logits.flatten(0, 1).float(), batch.labels.flatten()
    return F.cross_entropy(logits, labels, ignore_index=IGNORED)


def _save(report: numerics.Report, states: list[Any], out: Path) -> list[str]:
    figures = {"snr.png": numerics.plot_snr(report)}
    for tensor in ("input", "weight", "grad_output"):
        figures[f"magnitudes-{tensor}.png"] = numerics.plot_magnitudes(report, tensor=tensor)
    (out / "scales.png").unlink(missing_ok=True)  # an earlier call's would pass for this one's
    if states:
        figures["scales.png"] = numerics.plot_scales(states)
    for name, figure in figures.items():
        figure.savefig(out / name, dpi=120)
    lines = (json.dumps({key: _plain(x) for key, x in r.items()}) for r in report.records())
    (out / "records.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return [*figures, "records.jsonl"]


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float` reads."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
