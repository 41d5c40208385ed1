"""The frozen FP8 weights of a module from `to_module`, which are none of its parameters."""

from typing import Any

from torch import nn

from fp8fn._model.copying import Closures
from fp8fn._quantized import Quantized


def with_frozen_as_parameters(module: nn.Module) -> tuple[nn.Module, dict[str, Quantized]]:
    """`module` with a parameter on the meta device for each such weight, and those weights.

    It is a copy if there are any, and shares every tensor with `module`.
    """
    memo: dict[int, Any] = {id(x): x for x in (*module.parameters(), *module.buffers())}
    weights = {}
    layer: Any
    for name, layer in module.named_modules():
        if hasattr(type(layer), "fp8_stored"):
            weight = layer.fp8_stored.mT if layer.fp8_config.transposed else layer.fp8_stored
            plain = nn.Linear(weight.shape[1], weight.shape[0], device="meta").requires_grad_(False)
            plain.bias = layer.bias
            memo[id(layer)], weights[f"{name}.weight"] = plain, weight
    return (Closures(module).deepcopy(module, memo) if weights else module), weights
