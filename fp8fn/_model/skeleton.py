"""A module without its weights, as a pure function of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._internals import tensor_dicts
from fp8fn._model.context import (
    NO_CONTEXT,
    NO_INPUTS,
    Context,
    Converted,
    LayerInputs,
    bind,
    harvest,
)
from fp8fn._model.copying import Closures, ShallowCopier, check_separate
from fp8fn._model.huggingface import modules as huggingface
from fp8fn._names import join_name


def weightless_copy(module: nn.Module) -> nn.Module:
    """A deep copy whose parameters and buffers are on the meta device. Ties are kept."""
    memo: dict[int, Any] = {}
    for owner in module.modules():  # deepcopy refuses a computed tensor, as weight_norm leaves
        memo.update({id(x): x.detach() for x in vars(owner).values() if isinstance(x, Tensor)})
    for buffer in module.buffers():
        memo[id(buffer)] = torch.empty_like(buffer, device="meta")
    for param in module.parameters():
        memo[id(param)] = nn.Parameter(torch.empty_like(param, device="meta"), requires_grad=False)
    copy = Closures(module).deepcopy(module, memo)
    for owner in copy.modules():
        # In inference, torch's encoder would run a fused kernel that bypasses its linear layers.
        if isinstance(owner, nn.TransformerEncoderLayer):
            owner.activation_relu_or_gelu = 0
        if isinstance(owner, nn.TransformerEncoder):
            owner.use_nested_tensor = False
        huggingface.drop_hub_kernels(owner)
    check_separate(copy, module)
    return copy


def real_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Copies of the buffers. Rotary frequencies on meta are rebuilt: no checkpoint holds them."""
    buffers = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
    return buffers | huggingface.rebuilt_frequencies(module)


class Skeleton:
    """A converted, weightless module that no call changes.

    Each call runs a shallow copy of its own, and so does that call's recomputation in backward.
    Dynamo cannot make one and has no need to: while it traces, it only notes changes to objects.

    Attributes:
        modules: the submodules, by name.
        blanks: the meta tensor in each slot, which is a place that holds a parameter or a buffer.
    """

    def __init__(self, module: nn.Module) -> None:
        self.modules: dict[str, Any] = dict(module.named_modules())
        self._converted = [name for name, m in self.modules.items() if isinstance(m, Converted)]
        self.blanks: dict[str, Tensor] = {}
        self._places: dict[str, tuple[str, int, str]] = {}
        for name, owner in self.modules.items():
            for kind, held in enumerate(tensor_dicts(owner)):
                for key in [key for key, x in held.items() if x is not None]:
                    self.blanks[join_name(name, key)] = held[key]
                    self._places[join_name(name, key)] = name, kind, key
        self._copy = torch.compiler.disable(ShallowCopier(module).copy)

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return Skeleton, (self.modules[""],)

    def __deepcopy__(self, memo: Any) -> "Skeleton":
        return self

    def call(
        self,
        tensors: dict[str, Tensor],
        inputs: Mapping[str, LayerInputs],
        context: Context,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """The module's result. A buffer that it rebinds is written back into `tensors`."""
        # A graph break inside `try` makes all of this function run eagerly, and so on a copy.
        modules = self.modules if torch.compiler.is_dynamo_compiling() else self._copy()
        converted = [modules[name] for name in self._converted]
        places = [
            (slot, tensor_dicts(modules[name])[kind], key)
            for slot, (name, kind, key) in self._places.items()
        ]
        try:  # as `functional_call`, which would spend several times as long on finding the places
            for slot, held, key in places:
                held[key] = tensors[slot]
            bind(converted, context, [inputs.get(name, NO_INPUTS) for name in self._converted])
            names = list(context.sown or ())
            result, sown = harvest(
                [modules[n] for n in names], lambda: modules[""](*args, **kwargs)
            )
            if context.sown:
                context.sown.update(zip(names, sown, strict=True))
            return result
        finally:
            bind(converted, NO_CONTEXT, [NO_INPUTS] * len(converted))
            for slot, held, key in places:
                tensors[slot], held[key] = held.get(key, tensors[slot]), self.blanks[slot]
