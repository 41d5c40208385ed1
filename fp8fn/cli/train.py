"""`fp8fn train`: set-up, the loop, and the report."""

import math
import time
from typing import TextIO

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor

import fp8fn
from fp8fn.cli import UserError, evaluate, metrics, models
from fp8fn.cli.batches import Batches
from fp8fn.cli.documents import builtin_documents, read_documents
from fp8fn.cli.options import Options
from fp8fn.cli.step import Training, make_optimizer, make_step, start

_PROMPT_TOKENS = 16


def run(options: Options) -> None:
    """Train, and report the held-out loss and a sample."""
    metrics.refuse_existing(options.out)
    source, batches = _load(options)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    remat = source.blocks if options.remat else ()
    try:
        model = fp8fn.transform(
            source.module, options.recipe, skip=source.head, remat=remat, training=True
        )
    except ValueError as error:
        raise UserError(f"cannot train {source.name}: {error}") from None

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    with metrics.open_metrics(options.out) as file:
        console.print(f"Model: {source.name}, {source.module.num_parameters():,} parameters")
        console.print(repr(model))
        console.print(f"Device: {torch.cuda.get_device_name() if device.type == 'cuda' else 'cpu'}")
        console.print(f"Kernels: {fp8fn.describe_kernels(options.recipe, device)}")
        console.print(f"Data: {len(batches.training)} sequences, {len(batches.held_out)} held out")
        console.print(f"Metrics: {file.name}")
        if options.compile:
            console.print("Compiling, which can take minutes.")
        now = _train(model, batches, options, device, file, console)
    _report(source, now, batches.held_out.to(device), options, console)


def _load(options: Options) -> tuple[models.LanguageModel, Batches]:
    documents = builtin_documents() if options.data is None else read_documents(options.data)
    torch.manual_seed(options.seed)
    source = models.small_llama() if options.model is None else models.pretrained(options.model)
    if source.context and options.seq_len > source.context:
        raise UserError(
            f"--seq-len is {options.seq_len}, but {source.name} takes at most {source.context}."
        )
    return source, Batches(
        source.tokenize(documents),
        str(options.data or "the built-in text"),
        batch_size=options.batch_size,
        seq_len=options.seq_len,
        seed=options.seed,
    )


def _train(
    model: fp8fn.Transformed,
    batches: Batches,
    options: Options,
    device: torch.device,
    file: TextIO,
    console: Console,
) -> Training:
    optimizer = make_optimizer(options.lr)
    step = make_step(model, optimizer, accumulate=options.accumulate, compile=options.compile)
    now = start(model, optimizer, device)
    losses = []
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        task = progress.add_task("loss", total=options.steps)
        for number in range(1, options.steps + 1):
            began = time.perf_counter()
            now, *results = step(now, batches[number - 1].to(device))
            loss, norm = map(float, results)
            speed = options.batch_size * options.seq_len / (time.perf_counter() - began)
            skipped = not (math.isfinite(loss) and math.isfinite(norm))
            metrics.write_step(
                file,
                step=number,
                loss=loss,
                grad_norm=norm,
                tokens_per_second=speed,
                skipped=skipped,
            )
            if skipped:
                console.print(f"Step {number} skipped: loss {loss:.4g}, gradient norm {norm:.4g}")
            else:
                losses.append(loss)
            progress.update(task, advance=1, description=f"loss {loss:.4f}")
            if not console.is_terminal and number % max(options.steps // 10, 1) == 0:
                console.print(f"Step {number}/{options.steps}: loss {loss:.4f}")  # for log files

    if not losses:
        raise UserError(f"all {options.steps} steps were skipped, because none was finite.")
    if len(losses) < options.steps:
        console.print(f"Skipped {options.steps - len(losses)} of {options.steps} steps.")
    console.print(f"Training loss: {losses[0]:.4f} at first, {losses[-1]:.4f} at last")
    return now


def _report(
    source: models.LanguageModel,
    now: Training,
    held_out: Tensor,
    options: Options,
    console: Console,
) -> None:
    model = fp8fn.transform(source.module, options.recipe, skip=source.head, training=False)
    at_once = math.ceil(options.batch_size / options.accumulate)
    console.print(f"Held-out loss: {evaluate.mean_loss(model, now, held_out, at_once):.4f}")
    prompt, length = held_out[0, :_PROMPT_TOKENS], source.sample_length
    tokens = evaluate.sample(
        model, now, prompt, length=length, window=options.seq_len, seed=options.seed
    )
    console.print(f"Sample:\n{_printable(source.decode(tokens), console.encoding)}")


def _printable(text: str, encoding: str) -> str:
    """`text` without control characters, which a terminal would obey."""
    shown = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
    return shown.encode(encoding, errors="replace").decode(encoding)
