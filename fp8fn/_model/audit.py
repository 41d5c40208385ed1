"""Watching a model's first call for weights that it uses behind the back of their layers."""

import inspect
from collections.abc import Iterable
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

_CHECKPOINT = (
    "apply: the module calls torch.utils.checkpoint, whose second run would come after apply has "
    "taken the parameters away. Remove that call and pass remat=[...] to transform, or call "
    "fp8fn.remat in its place."
)


class Audit(TorchFunctionMode):
    """While active, collects in `bypassed` the layers whose weight enters a plain matmul.

    It raises if one of `params` is used under `torch.utils.checkpoint`.
    """

    def __init__(self, weights: dict[str, Tensor], params: Iterable[object] = ()) -> None:
        super().__init__()
        self.params = {id(param) for param in params}
        self.layers = WeakIdKeyDictionary({weight: name for name, weight in weights.items()})
        self.bypassed: dict[str, None] = {}

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        # torch.func refuses a checkpoint before anything runs in it.
        while isinstance(error, RuntimeError) and traceback:
            if _is_checkpoint(traceback.tb_frame):
                raise ValueError(_CHECKPOINT) from error
            traceback = traceback.tb_next

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(id(arg) in self.params for arg in args) and _under_checkpoint():
            raise ValueError(_CHECKPOINT)
        result = func(*args, **(kwargs or {}))
        if func in _ALIASES and args[0] in self.layers:
            self.layers[result] = self.layers[args[0]]
        elif func in _MATMULS:
            for arg in (*args, *(kwargs or {}).values()):
                if isinstance(arg, Tensor) and arg in self.layers:
                    self.bypassed[self.layers[arg]] = None
        return result


def _is_checkpoint(frame: Any) -> bool:
    return bool(frame.f_globals.get("__name__") == "torch.utils.checkpoint")


def _under_checkpoint() -> bool:
    """Whether a checkpoint began inside `apply`. One around the whole of `apply` is fine."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "fp8fn._model.transform":
        if _is_checkpoint(frame):
            return True
        frame = frame.f_back
    return False
