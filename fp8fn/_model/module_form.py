"""The skeleton with weights of its own, as an ordinary module that others may go on changing."""

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

import optree
import torch
from torch import Tensor, nn

from fp8fn._internals import Movable, has_global_hooks, has_hooks, saved_tensor_hooks, torch_pytree
from fp8fn._layers.memo import Memo
from fp8fn._model.activations import is_repeatable
from fp8fn._model.arguments import State
from fp8fn._model.context import Context, Converted, LayerInputs, mix_in, mix_out
from fp8fn._model.copying import Closures
from fp8fn._model.experts import Fp8Experts
from fp8fn._model.fusion import FusedGatedMlp, FusedRmsNorm, MlpConfig, is_unchanged
from fp8fn._model.huggingface.adapters import base_layer, is_lora, is_unchanged_lora
from fp8fn._model.huggingface.balancing import Balanced, Router
from fp8fn._model.huggingface.experts import activate
from fp8fn._model.huggingface.loss import CausalLM, Head
from fp8fn._model.huggingface.modules import is_silu, known_class
from fp8fn._model.linear import Fp8Linear
from fp8fn._model.module_state import (
    Delayed,
    DelayedExperts,
    DelayedLinear,
    ModuleState,
    follow_zero_grad,
)
from fp8fn._quantized import Quantized, dequantize, quantize


def module_form(
    skeleton: nn.Module,
    tensors: Mapping[str, Tensor],
    stored: Mapping[str, Quantized],
    state: State,
    idle: Container[str],
    group: torch.distributed.ProcessGroup | None,
) -> nn.Module:
    """A copy of `skeleton` that owns `tensors`. `stored` and `state` are by the names of layers.

    The `idle` entries of the state belong to no converted layer, and are only kept.
    """
    kept = {name: scales for name, scales in state.items() if name in idle}
    state = {name: scales for name, scales in state.items() if name not in idle}
    places = (*skeleton.named_parameters(), *skeleton.named_buffers())
    memo = {id(place): tensors[name] for name, place in places if name in tensors}
    module = Closures(skeleton).deepcopy(skeleton, memo)
    for owner in module.modules():
        mix_out(owner, Head, CausalLM, Balanced, Router)
    for name, weight in stored.items():
        _store(module.get_submodule(name), weight)
    for name, scales in state.items():
        layer = module.get_submodule(name)
        mix_in(layer, DelayedLinear if isinstance(layer, Fp8Linear) else DelayedExperts)
        assert isinstance(layer, Delayed)
        layer.fp8_load("to_module", scales)
    for owner in module.modules():
        if isinstance(owner, FusedGatedMlp):
            mix_in(owner, _GuardedMlp, fp8_names=vars(owner).pop("fp8_config"))
        if isinstance(owner, Fp8Experts) and vars(owner).pop("fp8_activation", None):
            mix_in(owner, _GuardedExperts)
        # PEFT skips the outermost hooks, and transformers finds a model's outputs by its class.
        if owner is module or known_class(owner, ["PreTrainedModel"]):
            if state:
                owner.register_forward_pre_hook(follow_zero_grad)
        elif _shares(owner):
            mix_in(owner, _Sharing)
    vars(module)["fp8_state"] = ModuleState(module, group, bool(state), kept)
    return module


class _GuardedMlp(Converted):
    """Is fused only while its parts are as `transform` found them."""

    fp8_names: MlpConfig

    @property
    def fp8_config(self) -> MlpConfig | None:
        parts: dict[str, Any] = {
            n: base_layer(x) if is_unchanged_lora(x) else x for n, x in self.named_children()
        }
        gate, up, _ = layers = [parts[name] for name in self.fp8_names]
        intact = (
            all(isinstance(x, Fp8Linear) and x.bias is None for x in layers)
            and all(type(x).forward is _Sharing.forward for x in layers)
            and gate.fp8_config.recipe == up.fp8_config.recipe
            and all(is_unchanged(x) and (x in layers or is_silu(x)) for x in parts.values())
            and not has_global_hooks()
        )
        return self.fp8_names if intact else None


class _GuardedExperts(Fp8Experts):
    """Is fused around its activation as that is now, which a graph cannot take."""

    def fp8_fused(self) -> Callable[[Tensor], Tensor] | None:
        if torch.compiler.is_compiling() or has_global_hooks():
            return None
        is_plain = is_repeatable(self, self.fp8_config.layout)
        return functools.partial(activate, self) if is_plain else None


def _shares(module: nn.Module) -> bool:
    """Whether it reads a memo, or its children have something to share in one."""
    if is_lora(module):  # what its base layer shares, it shares with those beside this one
        return False
    return isinstance(module, (Fp8Linear, FusedGatedMlp)) or any(
        isinstance(x, FusedRmsNorm) or getattr(base_layer(x), "fp8_followers", ())
        for x in module.children()
    )


class _Sharing(Converted):
    """The outermost of these gives those within it a memo for one call, as `apply` does.

    So does the outermost within a checkpoint, whose second run must save what its first did.
    """

    fp8_hooks: Any = None  # the `saved_tensor_hooks` under which the memo was made

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = self.fp8_context, self.fp8_hooks
        # A checkpoint that is being compiled may not change a module.
        if torch.compiler.is_compiling() or (outer[0].memo and outer[1] == saved_tensor_hooks()):
            return super().forward(*args, **kwargs)
        inside = [x for x in self.modules() if isinstance(x, Converted)]
        # A hook could change a tensor unseen, or gather a weight that another layer reads ahead.
        hooked = any(has_hooks(x) for x in inside if isinstance(x, (Fp8Linear, FusedRmsNorm)))
        x = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        memo = None if hooked or has_global_hooks() or x is None else Memo.new(x.device)
        try:
            _share(inside, Context(memo), saved_tensor_hooks())
            return super().forward(*args, **kwargs)
        finally:
            _share(inside, *outer)


def _share(modules: list[Converted], context: Context, hooks: Any) -> None:
    for module in modules:
        vars(module).update(fp8_context=context, fp8_hooks=hooks)


def _store(layer: Any, weight: Any) -> None:
    del layer.weight
    weight = optree.tree_map(Tensor.detach, weight.mT if layer.fp8_config.transposed else weight)
    mix_in(layer, _StoredLinear, fp8_inputs=LayerInputs(stored=weight))
    layer.register_state_dict_post_hook(_save_stored)
    layer.register_load_state_dict_pre_hook(_load_stored)


class _StoredLinear(Movable, Fp8Linear):
    """A layer whose weight exists only in FP8, and is never written to."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        values = dequantize(self.fp8_stored)
        return (values.mT if self.fp8_config.transposed else values).as_subclass(_ReadOnly)

    @property
    def fp8_stored(self) -> Quantized:
        assert self.fp8_inputs.stored is not None
        return self.fp8_inputs.stored

    def fp8_move(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().fp8_move(convert)
        old = self.fp8_stored
        carrier = convert(old.carrier.new_zeros(())).expand(old.shape)
        data, scale = old.data.to(carrier.device), old.scale.to(carrier.device)
        new = replace(old, data=data, scale=scale, carrier=carrier)
        self.fp8_inputs = self.fp8_inputs._replace(stored=new)


def _save_stored(layer: _StoredLinear, saved: dict[str, Any], prefix: str, _: Any) -> None:
    """On the CPU, since all the values together may not fit where their FP8 form does."""
    values = layer.weight.contiguous().as_subclass(Tensor)
    saved[f"{prefix}weight"] = values if values.is_meta else values.cpu()


def _load_stored(layer: _StoredLinear, saved: dict[str, Any], prefix: str, *rest: Any) -> None:
    *_, missing, _, errors = rest
    key, old = f"{prefix}weight", layer.fp8_stored
    if key not in saved:
        return missing.append(key)
    values = saved.pop(key).detach().to(old.carrier)
    values = values.mT if layer.fp8_config.transposed else values
    if values.shape != old.shape:
        return errors.append(f"size mismatch for {key}, which must be {list(layer.weight.shape)}.")
    new = quantize(values, dtype=old.data.dtype, block=old.block, power_of_two=old.power_of_two)
    layer.fp8_inputs = layer.fp8_inputs._replace(stored=new)


class _ReadOnly(Tensor):
    """The values of a stored weight. A change to them would be lost, so it raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        in_place = name in ("__set__", "__setitem__") or (name[-1] == "_" and name[0] != "_")
        if in_place and isinstance(args[0], cls):
            raise RuntimeError(
                "this weight is stored in FP8, and cannot be changed in place. Merge adapters into "
                "the original module, or give to_module the weight in high precision."
            )
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        plain = torch_pytree.tree_map_only(cls, lambda x: x.as_subclass(Tensor), (args, kwargs))
        return func(*plain[0], **(plain[1] or {}))
