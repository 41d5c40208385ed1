"""A copy of a module without its weights, whose submodules can be given other behaviour."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._autodiff.remat import remat_call
from fp8fn._model.copying import check_separate, copy_with_closures


def join_name(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def weightless_copy(module: nn.Module) -> nn.Module:
    """A deep copy whose parameters and buffers are on the meta device. Ties are kept."""
    memo: dict[int, Any] = {}
    for owner in module.modules():  # deepcopy refuses a computed tensor, as weight_norm leaves
        memo.update({id(x): x.detach() for x in vars(owner).values() if isinstance(x, Tensor)})
    for buffer in module.buffers():
        memo[id(buffer)] = torch.empty_like(buffer, device="meta")
    for param in module.parameters():
        memo[id(param)] = nn.Parameter(torch.empty_like(param, device="meta"), requires_grad=False)
    skeleton = copy_with_closures(module, memo)
    for owner in skeleton.modules():
        # In inference, torch's encoder would run a fused kernel that bypasses its linear layers.
        if isinstance(owner, nn.TransformerEncoderLayer):
            owner.activation_relu_or_gelu = 0
        if isinstance(owner, nn.TransformerEncoder):
            owner.use_nested_tensor = False
        # transformers swaps in kernels from its hub, which do not work under torch.func.
        if hasattr(type(owner), "kernel_layer_name"):
            vars(owner).pop("forward", None)
        vars(owner).pop("_use_kernels", None)
    check_separate(skeleton, module)
    return skeleton


def is_conv1d(layer: nn.Module) -> bool:
    """Whether this is the linear layer of GPT-2 and its relatives, whose weight is [K, N]."""
    return any(
        cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
        for cls in type(layer).__mro__
    )


def is_linear(layer: nn.Module) -> bool:
    """Whether a user would take `layer` for a linear layer."""
    return isinstance(layer, nn.Linear) or is_conv1d(layer)


def obstacle(layer: nn.Module, parent: nn.Module | None) -> str | None:
    """Why a linear layer cannot be converted, or None if it can."""
    if isinstance(parent, nn.MultiheadAttention) and (
        type(parent).forward is nn.MultiheadAttention.forward
    ):
        return "MultiheadAttention never calls it"
    known = ("Linear.forward", "Conv1D.forward", "FalconLinear.forward")
    forward = type(layer).forward
    ours = forward.__qualname__ in known and forward.__module__.startswith(
        ("torch.", "transformers.")
    )
    return None if ours and "forward" not in vars(layer) else "it has a forward of its own"


def recompute(block: nn.Module) -> None:
    """Make a skeleton's module recompute its forward in backward."""
    mix_in(block, _Recomputed)


@contextlib.contextmanager
def watch(
    skeleton: nn.Module, callback: Callable[[str, Tensor, Tensor, Tensor], Tensor]
) -> Iterator[None]:
    """Have each converted layer return `callback(name, x, weight, y)` in place of its result `y`.

    Meanwhile every layer is called as a module, and nothing is recomputed.
    """
    for owner in skeleton.modules():
        vars(owner)["fp8_watcher"] = callback
    try:
        yield
    finally:
        for owner in skeleton.modules():
            del vars(owner)["fp8_watcher"]


def disable_cache(skeleton: nn.Module) -> None:
    """Turn off the key-value cache that a transformers model makes by default."""
    for owner in skeleton.modules():
        if getattr(getattr(owner, "config", None), "use_cache", False):
            owner.config.use_cache = False  # type: ignore[union-attr]


def mix_in(module: Any, mixin: type) -> None:
    """Put `mixin` before the module's class. Hooks and `isinstance` keep working."""
    if "forward" in vars(module):  # it would hide the mixin's, so it moves into a class too
        vars(module)["patched_forward"] = vars(module).pop("forward")
        mix_in(module, _Patched)
    module.__class__ = _subclass(mixin, module.__class__)


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


class _Recomputed:
    fp8_watcher = None

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.fp8_watcher is not None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return remat_call(super().forward, args, kwargs, self)  # type: ignore[misc]


class _Patched:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.patched_forward(*args, **kwargs)


def real_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Copies of the buffers. Rotary frequencies on meta are rebuilt: no checkpoint holds them."""
    buffers = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
    for prefix, owner in module.named_modules():
        rotary = type(owner).__name__.endswith("RotaryEmbedding") and hasattr(owner, "config")
        if rotary and any(buffer.is_meta for buffer in owner.buffers()):
            with torch.device("cpu"):
                buffers.update(type(owner)(owner.config).named_buffers(prefix))
    return buffers
