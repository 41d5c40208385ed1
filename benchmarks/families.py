"""Every causal language model type of transformers on each axis, against the plain module.

    python -m benchmarks.families [types ...] [--axes dp tp] [--write]

A tiny model runs under the recipe "none" on 2 ranks. Its loss and raw gradients must be those of
the module's own autograd in one process. With --write, the table goes into docs/families.md.
"""

import argparse
import faulthandler
import functools
import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks import families_table
from benchmarks.tiny_models import VOCABULARY, build, causal_types
from fp8fn.parallel import RankError, launch, make_mesh, parallelize, shard, unshard

AXES = ["dp", "tp", "cp", "pp"]
TOLERANCE = 1e-3  # of a gradient's norm. Sums in another order give about 1e-6.
SECONDS = 300  # for one type, after which its ranks are taken to hang
DOC = Path(__file__).parents[1] / "docs" / "families.md"
_OURS = re.compile(r"(parallelize|transform|apply|loss|value_and_grad): ")
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}

Result = tuple[Tensor, dict[str, Tensor]]


def batch() -> tuple[Tensor, Tensor]:
    """Tokens of an odd length, and labels of which each sequence ignores another number."""
    tokens = torch.randint(3, VOCABULARY, (4, 13), generator=torch.Generator().manual_seed(0))
    return tokens, tokens.masked_fill(torch.arange(13) < 2 * torch.arange(4)[:, None], -100)


def expected(module: nn.Module, own_loss: bool) -> Result:
    tokens, labels = batch()
    if own_loss:
        loss = module(input_ids=tokens, labels=labels, use_cache=False).loss
    else:
        logits = module(input_ids=tokens, use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
    grads = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return loss.detach(), dict(zip(trained, grads, strict=True))


def found(model: Any, own_loss: bool) -> Result:
    tokens, labels = shard(batch(), model.batch_spec, model.mesh)
    target = {"labels" if own_loss else "shift_labels": labels}
    loss, (grads, _) = model.value_and_grad(*model.init(), input_ids=tokens, **target)
    return loss, unshard(grads, {name: model.specs[name] for name in grads}, model.mesh)


def difference(ours: Result, theirs: Result) -> tuple[float, str]:
    """The largest relative error. A gradient that is zero but for rounding has a floor."""
    floor = 1e-3 * max(grad.norm() for grad in theirs[1].values())
    errors = {n: (ours[1][n] - g).norm() / g.norm().clamp(min=floor) for n, g in theirs[1].items()}
    errors["the loss"] = 10 * (ours[0] / theirs[0] - 1).abs()
    return max((float(error.nan_to_num(torch.inf)), name) for name, error in errors.items())


def compare(module: nn.Module, mesh: Any) -> tuple[str, str]:
    """The outcome, and a note. A model whose own loss is refused gets a plain cross-entropy."""
    try:
        theirs, own_loss = expected(module, True), True
    except Exception:  # its loss needs other inputs than tokens
        own_loss = False
    try:
        model = parallelize(module, mesh, "none")
        try:
            ours = found(model, own_loss)
        except (ValueError, NotImplementedError) as error:
            if "loss" not in str(error):
                raise
            ours = found(model, own_loss := False)
    except Exception as error:
        if isinstance(error, (ValueError, NotImplementedError)) and _OURS.match(str(error)):
            return "refused", str(error)
        return "crashed", f"{type(error).__name__}: {error}"
    error, where = difference(ours, theirs if own_loss else expected(module, False))
    if not error < TOLERANCE:
        return "wrong", f"{where} is off by {error:.1e}"
    return "runs", repr(model).partition("on the mesh")[2] + ("" if own_loss else "\nother loss")


def has_ordinary_attention(module: Any) -> bool:
    """Whether tokens meet in softmax attention alone: in no recurrence, convolution or indexer."""
    config = module.config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ())
    names = " ".join(type(m).__name__ for m in module.get_decoder().modules())
    others = "Mamba|Rwkv|LSTM|Recurrent|Delta|Lightning|Indexer|Conv1d"
    return kinds <= _ATTENTION and "Attention" in names and not re.search(others, names)


def sweep(types: list[str], axes: list[str], log: Path) -> None:
    """On each rank. The first appends a line to `log` for each type."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    meshes = {axis: make_mesh(**{axis: 2}) for axis in axes}
    for name in types:
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            module = build(name)
            expected(module, False)
        except Exception:  # its sizes are not known, or it needs other inputs than tokens
            row: dict[str, Any] = {"type": name}
        else:
            row = {"type": name, "ordinary": has_ordinary_attention(module)}
            row |= {axis: compare(module, mesh) for axis, mesh in meshes.items()}
        if torch.distributed.get_rank() == 0:
            with log.open("a") as file:
                print(json.dumps(row), file=file)
    faulthandler.cancel_dump_traceback_later()


def run(types: list[str], axes: list[str], log: Path) -> list[dict[str, Any]]:
    """The rows of `log`, once it has one for each type. Ranks that die are started again."""
    log.touch()
    while True:
        rows = {row["type"]: row for row in map(json.loads, log.read_text().splitlines())}
        if not (left := [name for name in types if name not in rows]):
            return [rows[name] for name in types]
        try:
            launch(functools.partial(sweep, left, axes, log), 2)
        except RankError as error:
            died = left[len(log.read_text().splitlines()) - len(rows)]
            row = {"type": died, "ordinary": True} | dict.fromkeys(axes, ("crashed", str(error)))
            with log.open("a") as file:
                print(json.dumps(row), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", default=causal_types())
    parser.add_argument("--axes", nargs="+", default=AXES, choices=AXES)
    parser.add_argument("--log", type=Path, help="keeps the results, so that a run can go on")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = run(options.types, options.axes, options.log or Path(folder) / "log")
    print(tables := families_table.tables(rows, options.axes))
    if options.write:
        head, mark, _ = DOC.read_text().partition("## Results\n")
        DOC.write_text(f"{head}{mark}\n{tables}\n")


if __name__ == "__main__":
    main()
