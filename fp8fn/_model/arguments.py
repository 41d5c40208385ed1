"""Checks of the dicts that `apply` takes, with errors that name the entry at fault."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8fn._checks import some
from fp8fn._quantized import Quantized

Params = Mapping[str, Tensor | Quantized]
State = dict[str, dict[str, Any]]  # of `ScaleState`, which for experts lie one level deeper


def check_params(
    params: Params, shapes: Mapping[str, tuple[int, ...]], where: str = "apply"
) -> torch.device:
    """The device of the parameters, which must have these names and shapes."""
    check_names("params", params, shapes, where)
    tensors = {name: x.data if isinstance(x, Quantized) else x for name, x in params.items()}
    device = torch.device("meta")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise ValueError(
                f"{where}: params[{name!r}] has shape {list(tensors[name].shape)}, but the "
                f"module's has {list(shape)}."
            )
        if device.type == "meta":
            device = tensors[name].device
    check_filled("params", tensors, device, where)
    return device


def check_names(what: str, given: Any, expected: Mapping[str, Any], where: str = "apply") -> None:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{where}: {what} must be a dict, not {type(given).__name__}. The call is "
            "apply(params, state, *inputs), with params and state from init()."
        )
    missing = [name for name in expected if name not in given]
    extra = [name for name in given if name not in expected]
    if missing or extra:
        raise ValueError(
            f"{where}: {what} does not fit the model. It lacks {some(map(repr, missing))} and adds "
            f"{some(map(repr, extra))}."
        )


def check_filled(
    what: str, tensors: Mapping[str, Tensor], device: torch.device, where: str = "apply"
) -> None:
    empty = [name for name, x in tensors.items() if x.is_meta and device.type != "meta"]
    if empty:
        raise ValueError(
            f"{where}: the parameters are on {device}, but these {what} are still on the meta "
            f"device: {some(map(repr, empty))}. Give them values"
            + (" in model.buffers." if what == "buffers" else ".")
        )
