"""Casting a model's weights once for all the microbatches of a step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8fn._internals import check_on_device
from fp8fn._layers.weights import Weight, cast_weight
from fp8fn._model.arguments import check_names
from fp8fn._model.linear_module import BINS_SLOTS, READY_SLOTS
from fp8fn._model.skeleton import join_name

Weights = dict[str, tuple[Any, Tensor]]  # by name, a skeleton's layer and its weight

_SAMPLED = 8  # rows and columns of each weight. A step of an optimizer moves nearly every element.


def cast_all(weights: Weights, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Each layer's casts, and a sample of the weights that they were made from."""
    layers = {}
    for name, (layer, weight) in weights.items():
        weight = weight.mT if layer.fp8_transposed else weight
        bins = (None, state.get(join_name(name, BINS_SLOTS[1])), None)
        casts: Any = cast_weight(Weight.fresh(weight, layer.fp8_recipe, bins))
        made = (*casts.straight, *casts.transposed, casts.amax)
        layers[layer.fp8_label] = {
            slot: x for slot, x in zip(READY_SLOTS, made, strict=True) if x is not None
        }
    return {"layers": layers, "sample": _sample(weights)}


def slots(casts: Any, weights: Weights) -> dict[str, Tensor]:
    """What `cast_all` made, by slot, after a check that it was made from `weights`."""
    if not isinstance(casts, Mapping) or set(casts) != {"layers", "sample"}:
        raise TypeError("apply: fp8_weights must be the result of cast_weights(params, state).")
    labels = {layer.fp8_label: name for name, (layer, _) in weights.items()}
    check_names("fp8_weights", casts["layers"], labels)
    if weights:
        check_on_device(
            ~((_sample(weights) - casts["sample"]).abs() > 0).any(),
            "apply: the weights have changed since cast_weights. Call it after every update.",
        )
    layers = casts["layers"].items()
    return {join_name(labels[key], slot): x for key, made in layers for slot, x in made.items()}


def _sample(weights: Weights) -> Tensor:
    parts = []
    for _, weight in weights.values():
        down, across = (max(n // _SAMPLED, 1) for n in weight.shape)
        parts.append(weight.detach()[::down, ::across].flatten().float())
    return torch.cat(parts) if parts else torch.empty(0)
