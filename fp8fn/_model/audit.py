"""Watching a model's first call for weights that it uses behind the back of their layers."""

from collections.abc import Container, Iterable
from traceback import walk_stack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fp8fn._internals import torch_pytree

_MATMULS = {
    *(F.linear, torch.matmul, torch.mm, torch.addmm, torch.einsum),
    *(Tensor.matmul, Tensor.mm, Tensor.addmm, Tensor.__matmul__, Tensor.__rmatmul__),
}
_ALIASES = {
    *(Tensor.t, Tensor.transpose, Tensor.detach, Tensor.to, Tensor.__getitem__),
    *(Tensor.T.__get__, Tensor.mT.__get__, Tensor.data.__get__),  # type: ignore[attr-defined]
}

_CHECKPOINT = (
    "apply: the module calls torch.utils.checkpoint, whose second run would come after apply has "
    "taken the parameters away. Remove that call and pass remat=[...] to transform, or call "
    "fp8fn.remat in its place."
)


class Audit(TorchFunctionMode):
    """While active, collects in `bypassed` the layers whose weight enters a plain matmul.

    It raises if anything else reads the weight of a `stored` layer, which is NaN in place of a
    `Quantized` one, or if one of `params` is used under `torch.utils.checkpoint`.
    """

    def __init__(
        self, weights: dict[str, Tensor], params: Iterable[object], stored: Container[str] = ()
    ) -> None:
        super().__init__()
        self.params, self.stored = {id(param) for param in params}, stored
        self.layers = WeakIdKeyDictionary({weight: name for name, weight in weights.items()})
        self.bypassed: dict[str, None] = {}
        self.outer_checkpoints = _checkpoints()  # one around the whole of `apply` is fine

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        # torch.func refuses a checkpoint before anything runs in it.
        while isinstance(error, RuntimeError) and traceback:
            if _is_checkpoint(traceback.tb_frame):
                raise ValueError(_CHECKPOINT) from error
            traceback = traceback.tb_next

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(id(arg) in self.params for arg in args) and _checkpoints() > self.outer_checkpoints:
            raise ValueError(_CHECKPOINT)
        result = func(*args, **(kwargs or {}))
        if func in _ALIASES and args[0] in self.layers:
            self.layers[result] = self.layers[args[0]]
        elif func in _MATMULS or (self.stored and _reads_values(func, result)):
            for arg in torch_pytree.tree_leaves((args, kwargs)):
                name = self.layers.get(arg) if isinstance(arg, Tensor) else None
                if name is not None and func in _MATMULS:
                    self.bypassed[name] = None
                elif name in self.stored:
                    raise ValueError(
                        f"apply: the model reads the weight of {name!r} without calling the layer, "
                        "and a Quantized weight has no values there. Pass that weight as a tensor."
                    )
        return result


def _reads_values(func: Any, result: Any) -> bool:
    """Whether `func` takes more of its arguments than a shape, a dtype or a device."""
    name = getattr(func, "__name__", "")
    alike = func is Tensor.to or name.startswith("new_") or name.endswith(("_like", "_as"))
    return not alike and any(isinstance(x, Tensor) for x in torch_pytree.tree_leaves(result))


def _is_checkpoint(frame: Any) -> bool:
    return bool(frame.f_globals.get("__name__") == "torch.utils.checkpoint")


def _checkpoints() -> int:
    """The number of frames of `torch.utils.checkpoint` around this one."""
    return sum(_is_checkpoint(frame) for frame, _ in walk_stack(None))
