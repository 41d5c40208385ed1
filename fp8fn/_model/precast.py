"""Casting a model's weights once for all the microbatches of a step."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._internals import check_on_device
from fp8fn._layers.grouped.route import cast_stack
from fp8fn._layers.weights import Weight, cast_weight
from fp8fn._model.arguments import check_names
from fp8fn.kernels.cast.specs import Casts

_SAMPLED = 8  # along each dim of each weight. A step of an optimizer moves nearly every element.


def cast_all(weights: Mapping[str, Weight]) -> dict[str, Any]:
    """The casts of each weight or stack by its label, and a sample of what they were made from."""
    layers = {
        label: (cast_weight if weight.values.ndim == 2 else cast_stack)(weight)
        for label, weight in weights.items()
    }
    return {"layers": layers, "sample": _sample(list(weights.values()))}


def checked(casts: Any, weights: Mapping[str, Weight]) -> Mapping[str, Casts]:
    """What `cast_all` made, by label, after a check that it was made from `weights`."""
    if not isinstance(casts, Mapping) or set(casts) != {"layers", "sample"}:
        raise TypeError("apply: fp8_weights must be the result of cast_weights(params, state).")
    check_names("fp8_weights", casts["layers"], weights)
    if weights:
        now, then = _sample(list(weights.values())), casts["sample"]
        check_on_device(
            ((now == then) | (now.isnan() & then.isnan())).all(),
            "apply: the weights have changed since cast_weights. Call it after every update.",
        )
    return casts["layers"]


def _sample(weights: Sequence[Weight]) -> Tensor:
    parts = []
    for values, *_ in weights:
        steps = tuple([slice(None, None, max(n // _SAMPLED, 1)) for n in values.shape])
        parts.append(values.detach()[steps].flatten().float())
    return torch.cat(parts) if parts else torch.empty(0)
