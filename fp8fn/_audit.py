"""Finding converted layers whose weight a model multiplies by itself, and so not in FP8."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_MATMULS = {
    *(F.linear, torch.matmul, torch.mm, torch.addmm, torch.einsum),
    *(Tensor.matmul, Tensor.mm, Tensor.addmm, Tensor.__matmul__, Tensor.__rmatmul__),
}
_ALIASES = {
    *(Tensor.t, Tensor.transpose, Tensor.detach, Tensor.to, Tensor.__getitem__),
    *(Tensor.T.__get__, Tensor.mT.__get__),  # type: ignore[attr-defined]
}


class Audit(TorchFunctionMode):
    """While active, collects in `bypassed` the layers whose weight enters a plain matmul."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.layers = WeakIdKeyDictionary({weight: name for name, weight in weights.items()})
        self.bypassed: dict[str, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALIASES and args[0] in self.layers:
            self.layers[result] = self.layers[args[0]]
        elif func in _MATMULS:
            for arg in (*args, *(kwargs or {}).values()):
                if isinstance(arg, Tensor) and arg in self.layers:
                    self.bypassed[self.layers[arg]] = None
        return result
