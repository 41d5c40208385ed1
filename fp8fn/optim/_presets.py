"""The optimizers that the command and `estimate` know by name."""

import glob
import typing
from typing import Any, Literal

import torch
from torch import nn

from fp8fn._model.linear import linear_weights
from fp8fn.optim._adamw import adamw
from fp8fn.optim._muon import muon
from fp8fn.optim._optimizer import Optimizer, Rate
from fp8fn.optim._partition import partition

Name = Literal["adamw", "compact", "muon"]


def param_dtype(name: str) -> torch.dtype:
    """The dtype in which this optimizer keeps the parameters."""
    return torch.bfloat16 if name == "compact" else torch.float32


def preset(
    name: str,
    module: nn.Module,
    lr: Rate,
    specs: Any = None,
    mesh: Any = None,
    weight_decay: float = 0.01,
) -> Optimizer:
    """For a transformers language model. Norms and biases are not decayed.

    "muon" takes the matrices inside the blocks, with updates of the size of AdamW's, so that one
    rate serves both. AdamW takes the rest.
    """
    if name not in typing.get_args(Name):
        raise ValueError(f"optimizer must be one of {typing.get_args(Name)}, not {name!r}.")
    decays: dict[str, Any] = {"weight_decay": weight_decay, "decay": lambda p: p.ndim > 1}
    plain = adamw(lr, betas=(0.9, 0.95), **decays, compact=name == "compact")
    if name != "muon":
        return plain
    head = getattr(module.get_output_embeddings(), "weight", None)  # type: ignore[operator]
    matrices = [key for key, weight in linear_weights(module).items() if weight is not head]
    trained = {key: param for key, param in module.named_parameters() if param.requires_grad}
    matrices += [key for key, param in trained.items() if param.ndim == 3 and "expert" in key]
    options = {"weight_decay": weight_decay, "adjust_lr_fn": "match_rms_adamw"}
    hidden = muon(lr, **options, specs=specs, mesh=mesh)  # type: ignore[arg-type]
    if len(matrices) in (0, len(trained)):
        return hidden if matrices else plain
    return partition({tuple(map(glob.escape, matrices)): hidden, "*": plain})
