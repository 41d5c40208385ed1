"""The optimizers that the command and `estimate` know by name."""

import glob
import typing
from collections.abc import Collection, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fp8fn._model.huggingface.experts import find_experts, routers_of
from fp8fn._model.linear import linear_weights
from fp8fn._names import join_name
from fp8fn.optim._adamw import adamw
from fp8fn.optim._globs import Decay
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
    in_muon: Collection[str] = (),
) -> Optimizer:
    """For a transformers language model. Norms and biases are not decayed.

    "muon" takes the matrices inside the blocks, each expert's by itself, with updates of the size
    of AdamW's, so that one rate serves both. AdamW takes the rest, and the routers. For a run that
    goes on, `in_muon` names the parameters that its checkpoint has Muon's state for.
    """
    if name not in typing.get_args(Name):
        raise ValueError(f"optimizer must be one of {typing.get_args(Name)}, not {name!r}.")
    trained = {key: param for key, param in module.named_parameters() if param.requires_grad}
    matrices = _matrices(module, trained, in_muon) if name == "muon" else []
    decay = _decay(module, {key: param for key, param in trained.items() if key not in matrices})
    plain = adamw(
        lr, betas=(0.9, 0.95), weight_decay=weight_decay, decay=decay, compact=name == "compact"
    )
    if not matrices:
        return plain
    options = {"weight_decay": weight_decay, "adjust_lr_fn": "match_rms_adamw"}
    hidden = muon(lr, **options, specs=specs, mesh=mesh)  # type: ignore[arg-type]
    if len(matrices) == len(trained):
        return hidden
    return partition({tuple(map(glob.escape, matrices)): hidden, "*": plain})


def _matrices(module: Any, trained: Mapping[str, Tensor], in_muon: Collection[str]) -> list[str]:
    """Muon's parameters. The first names its state in checkpoints, so their order is fixed."""
    head, linear = getattr(module.get_output_embeddings(), "weight", None), linear_weights(module)
    keys = [key for key, weight in linear.items() if weight.ndim == 2 and weight is not head]
    keys += [k for k, p in trained.items() if p.ndim == 3 and (k in linear or "expert" in k)]
    if in_muon:
        return [key for key in keys if key in in_muon]
    routers = {router for name in find_experts(module) for router in routers_of(module, name)}
    return [key for key in keys if key.rpartition(".")[0] not in routers]


def _decay(module: nn.Module, params: Mapping[str, Tensor]) -> Decay:
    """The experts' biases are stacked, so their dims do not tell them from weights."""
    biases = {join_name(name, key) for name, x in find_experts(module).items() for key in x.biases}
    if biases.isdisjoint(params):
        return lambda param: param.ndim > 1
    return [glob.escape(key) for key, p in params.items() if p.ndim > 1 and key not in biases]
