"""Converted modules, and what one call of a model gives them besides their parameters."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from fp8fn._layers.memo import Memo
from fp8fn._layers.weights import NO_BINS, Bins
from fp8fn._quantized import Quantized
from fp8fn.kernels.cast.specs import Casts


@dataclass(frozen=True)
class Context:
    """What the modules share during one call. The defaults are those outside any.

    Attributes:
        memo: where layers find the casts of an input that another has made.
        head: what a language model's head calls, with itself and its input, in place of its matmul.
        loss_function: what replaces a language model's own.
        watcher: each linear layer returns `watcher(name, x, weight, bias, y)` in place of `y`.
            One of experts adds its index in the module, the groups' sizes and the number of tokens.
            Meanwhile nothing is fused, recomputed or compiled.
        compiles: whether blocks may run compiled.
        sequence: under sequence parallelism, an empty tensor that is as long as the whole sequence.
        total: on a mesh, the sum over the ranks that hold other tokens.
        mask: if the attention mask does not say so, 0 for this rank's tokens that are padding.
        shards: under context parallelism, what moves tokens between ranks, and their documents.
        sown: the call fills it with what the `Sowing` modules of these names sowed.
        stage: in a pipeline, what runs the blocks, or stands in for them.
    """

    memo: Memo | None = None
    head: Callable[[Any, Tensor], Any] | None = None
    loss_function: Callable[..., Tensor] | None = None
    watcher: Callable[..., Tensor] | None = None
    compiles: bool = True
    sequence: Tensor | None = None
    total: Callable[[Tensor], Tensor] | None = None
    mask: Tensor | None = None
    shards: Any = None
    sown: dict[str, tuple[Tensor, ...]] | None = None
    stage: Any = None


class LayerInputs(NamedTuple):
    """One layer's own tensors during one call. A pytree.

    Traced code must not call `_replace`, whose result torch 2.11 loses at a graph break.

    Attributes:
        bins: its state under a delayed recipe.
        stored: its weight as [N, K], if that was given as `Quantized`.
        casts: what `cast_weights` made of its weight.
        amaxes: if its weight is sharded, those over all shards, for forward and for backward.
        parts: for experts, the inputs of their two layers.
    """

    bins: Bins = NO_BINS
    stored: Quantized | None = None
    casts: Casts | None = None
    amaxes: tuple[Tensor | None, Tensor | None] = (None, None)
    parts: tuple[Any, ...] = ()


NO_CONTEXT, NO_INPUTS = Context(), LayerInputs()


class Converted(nn.Module):
    """The base of the mixins that give a module other behaviour."""

    fp8_context: Context = NO_CONTEXT
    fp8_inputs: LayerInputs = NO_INPUTS

    def fp8_reads_sizes(self) -> bool:
        """Whether its forward takes shapes from a tensor's values."""
        return False

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (_ancestry(type(self)),), self.__getstate__()


class Sowing(Converted):
    """A module with side results, which `harvest` collects.

    Unlike those that a hook takes, they leave a recomputed block among its results.
    """

    fp8_sown: tuple[Tensor, ...] | None  # None unless it is being harvested

    def fp8_sow(self, *values: Tensor) -> None:
        if self.fp8_sown is not None:
            object.__setattr__(self, "fp8_sown", (*self.fp8_sown, *values))


def harvest(modules: Sequence[Sowing], f: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """The result of `f`, and what each of `modules` sowed during it."""
    before = [module.fp8_sown for module in modules]
    try:
        for module in modules:
            object.__setattr__(module, "fp8_sown", ())
        return f(), [module.fp8_sown for module in modules]
    finally:
        for module, sown in zip(modules, before, strict=True):
            object.__setattr__(module, "fp8_sown", sown)


def bind(modules: Sequence[Converted], context: Context, inputs: Sequence[LayerInputs]) -> None:
    for module, own in zip(modules, inputs, strict=True):
        # nn.Module's own __setattr__ would take ten times as long.
        object.__setattr__(module, "fp8_context", context)
        object.__setattr__(module, "fp8_inputs", own)


def mix_in(module: nn.Module, mixin: type, **attributes: Any) -> None:
    """Put `mixin` before the module's class. Hooks and `isinstance` keep working."""
    if "forward" in vars(module):  # it would hide the mixin's, so it moves into a class too
        mix_in(module, _Patched, patched_forward=vars(module).pop("forward"))
    vars(module).update(attributes)
    module.__class__ = _subclass(mixin, cast(type, type(module)))


def mix_out(module: nn.Module, *mixins: type[Converted]) -> None:
    """Undo `mix_in` for those of `mixins` that the module has."""
    module.__class__ = _combined([cls for cls in _ancestry(type(module)) if cls not in mixins])


class _Patched(Converted):
    patched_forward: Callable[..., Any]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.patched_forward(*args, **kwargs)


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"_mixed": (mixin, base)})


def _ancestry(cls: type) -> list[type]:
    """The original class and then its mixins, which unlike `cls` pickle can find by name."""
    if "_mixed" not in vars(cls):
        return [cls]
    mixin, base = vars(cls)["_mixed"]
    return [*_ancestry(base), mixin]


def _combined(ancestry: list[type]) -> type:
    return functools.reduce(lambda base, mixin: _subclass(mixin, base), ancestry)


def _blank(ancestry: list[type]) -> Any:
    return object.__new__(_combined(ancestry))
