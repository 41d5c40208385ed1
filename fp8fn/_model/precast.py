"""Casting a model's weights once for all the microbatches of a step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8fn._internals import check_on_device
from fp8fn._layers.weights import Weight, cast_weight
from fp8fn._model.arguments import check_names
from fp8fn._model.context import NO_INPUTS, LayerInputs
from fp8fn._model.linear import LinearConfig

Weights = list[tuple[LinearConfig, Tensor]]

_SAMPLED = 8  # rows and columns of each weight. A step of an optimizer moves nearly every element.


def cast_all(weights: Weights, inputs: Mapping[str, LayerInputs]) -> dict[str, Any]:
    """Each layer's casts, and a sample of the weights that they were made from."""
    layers = {}
    for config, weight in weights:
        values = weight.mT if config.transposed else weight
        bins = inputs.get(config.name, NO_INPUTS).bins
        layers[config.label] = cast_weight(Weight.fresh(values, config.recipe, bins))
    return {"layers": layers, "sample": _sample(weights)}


def by_layer(casts: Any, weights: Weights) -> dict[str, Any]:
    """What `cast_all` made, by the layer's name, after a check that it was made from `weights`."""
    if not isinstance(casts, Mapping) or set(casts) != {"layers", "sample"}:
        raise TypeError("apply: fp8_weights must be the result of cast_weights(params, state).")
    names = {config.label: config.name for config, _ in weights}
    check_names("fp8_weights", casts["layers"], names)
    if weights:
        now, then = _sample(weights), casts["sample"]
        check_on_device(
            ((now == then) | (now.isnan() & then.isnan())).all(),
            "apply: the weights have changed since cast_weights. Call it after every update.",
        )
    return {name: casts["layers"][label] for label, name in names.items()}


def _sample(weights: Weights) -> Tensor:
    parts = []
    for _, weight in weights:
        down, across = (max(n // _SAMPLED, 1) for n in weight.shape)
        parts.append(weight.detach()[::down, ::across].flatten().float())
    return torch.cat(parts) if parts else torch.empty(0)
