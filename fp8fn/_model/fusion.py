"""Recognising RMSNorm and SwiGLU modules by what their code does, and giving them fused kernels."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fp8fn._internals import has_hooks
from fp8fn._layers.lora import MlpAdapters
from fp8fn._layers.mlp import adapted_mlp
from fp8fn._layers.rms_norm import rms_norm
from fp8fn._layers.route import autocast_dtype
from fp8fn._model.context import Converted, mix_in
from fp8fn._model.huggingface.adapters import (
    Adapter,
    base_layer,
    is_lora,
    is_unchanged_lora,
    plain_adapter,
)
from fp8fn._model.huggingface.modules import is_llama_norm, is_silu
from fp8fn._model.linear import weight_of
from fp8fn._model.selection import Selected
from fp8fn.kernels.formats import SOURCE_DTYPES

_NAMESPACES = {"torch", "nn", "functional", "F", "silu"}


class FusedRmsNorm(Converted):
    """With `fp8_rounds_twice`, as in Llama, values are rounded before the weight is applied too."""

    weight: Tensor
    fp8_rounds_twice: bool

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        x, weight, rounds_twice = (*args, *kwargs.values())[0], self.weight, self.fp8_rounds_twice
        eps: Any = self.variance_epsilon if rounds_twice else self.eps
        if eps is None and x.dtype == torch.float32:
            eps = torch.finfo(torch.float32).eps
        # For 16 bits, torch's own has a default eps and an autocast rule that vary by version.
        as_torch = x.dtype == weight.dtype and (x.dtype == torch.float32 or not autocast_dtype(x))
        if (
            eps is not None
            and (rounds_twice or as_torch)
            and len(args) + len(kwargs) == 1
            and x.shape[-1:] == weight.shape
            and x.dtype in SOURCE_DTYPES
            and weight.dtype in SOURCE_DTYPES
            and self.fp8_context.watcher is None
        ):
            return rms_norm(x, weight, eps, rounds_twice, self.fp8_context.memo)
        return super().forward(*args, **kwargs)


def match_rms_norm(module: Any, selected: Selected) -> bool | None:
    """Whether it rounds twice. A norm with hooks is left alone: one could write through `.data`."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, nn.Parameter) or weight.ndim != 1 or not is_unchanged(module):
        return None
    if type(module).forward is nn.RMSNorm.forward:
        return False
    return True if is_llama_norm(module) else None


def convert_rms_norm(module: nn.Module, rounds_twice: bool) -> None:
    mix_in(module, FusedRmsNorm, fp8_rounds_twice=rounds_twice)


class MlpConfig(NamedTuple):
    """The names of the layers."""

    gate: str
    up: str
    down: str


class FusedGatedMlp(Converted):
    """Hands its three layers to `gated_mlp`, unless a mesh has taken its config away.

    Any of them may be under LoRA, whose switches are read at each call.
    """

    fp8_config: MlpConfig | None

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        config, inputs = self.fp8_config, (*args, *kwargs.values())
        if config is None or self.fp8_context.watcher is not None or len(inputs) != 1:
            return super().forward(*args, **kwargs)
        layers = [getattr(self, name) for name in config]
        if (adapters := _adapters(layers)) is None:
            return super().forward(*args, **kwargs)
        (gate, up, down), last, memo = map(base_layer, layers), adapters[2], self.fp8_context.memo
        readers = gate.fp8_weight(), up.fp8_weight()
        terms = [a.term(gate.fp8_own_tokens(inputs[0]), memo) if a else None for a in adapters[:2]]
        x, casts = gate.fp8_input(inputs[0], readers)
        a, dropout = (weight_of(last.a), last.dropout) if last else (None, 0.0)
        added = MlpAdapters(terms[0], terms[1], a, dropout)
        y, projected = adapted_mlp(x, *readers, down.fp8_weight(), added, memo, casts)
        return y if last is None or projected is None else (y + last.expand(projected)).to(y.dtype)


def _adapters(layers: list[nn.Module]) -> list[Adapter | None] | None:
    """Each layer's adapter if it has one, or None if a layer must take PEFT's own `forward`."""
    found = [plain_adapter(x) if is_lora(x) and not has_hooks(x) else None for x in layers]
    return found if all(a or not is_lora(x) for x, a in zip(layers, found, strict=True)) else None


def match_gated_mlp(module: nn.Module, selected: Selected) -> MlpConfig | None:
    if not selected.recomputed.isdisjoint(module.children()) or not (names := _swiglu(module)):
        return None
    layers = [module.get_submodule(name) for name in names]
    gate, up, down = map(selected.fusable_recipe, layers)
    if not (gate and down and gate == up) or (adapters := _adapters(layers)) is None:
        return None
    halves = [half for x in adapters if x for half in (x.a, x.b)]
    return None if any(map(selected.is_in_fp8, halves)) else names


def convert_gated_mlp(module: nn.Module, config: MlpConfig) -> None:
    mix_in(module, FusedGatedMlp, fp8_config=config)


def is_unchanged(module: nn.Module) -> bool:
    return not has_hooks(module) and "forward" not in vars(module)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_lora(m) or super().is_leaf_module(m, module_qualified_name)


def _swiglu(module: nn.Module) -> MlpConfig | None:
    """Its layers, if `module` does `gated_mlp` and nothing else."""
    outer = dict(module.named_children())
    children = {name: base_layer(m) if is_unchanged_lora(m) else m for name, m in outer.items()}
    linears = [m for m in children.values() if type(m) is nn.Linear and m.bias is None]
    code = getattr(type(module).forward, "__code__", None)
    # Such code reads no other state and has no other effect, so one trace shows all that it does.
    if (
        len(linears) != 3
        or code is None
        or not {*code.co_names, *code.co_freevars} <= {*children, *_NAMESPACES}
        or "forward" in vars(module)
        or not all(map(is_unchanged, children.values()))
        or not all(m in linears or is_silu(m) for m in children.values())
    ):
        return None
    try:
        graph = _Tracer().trace(module)
    except Exception:  # whatever it does with its argument, it is not just that
        return None
    return _match(list(graph.nodes), children)


def _match(nodes: list[Any], children: dict[str, Any]) -> MlpConfig | None:
    def argument(node: Any, kind: type, function: Any = None) -> Any:
        """The one tensor that `node` takes, if it calls such a module or this function."""
        if not isinstance(node, fx.Node) or len(node.args) != 1:
            return None
        calls_module = node.op == "call_module" and type(children[str(node.target)]) is kind
        return node.args[0] if calls_module or node.target is function else None

    x, down = nodes[0], nodes[-1].args[0]
    product = argument(down, nn.Linear)
    if len(nodes) != 7 or getattr(product, "target", None) is not operator.mul:
        return None
    for activated, up in (product.args, product.args[::-1]):
        gate = argument(activated, nn.SiLU, F.silu)
        if argument(gate, nn.Linear) is x and argument(up, nn.Linear) is x:
            names = MlpConfig(gate.target, up.target, down.target)
            alike = children[gate.target].weight.shape == children[up.target].weight.shape
            return names if len(set(names)) == 3 and alike else None
    return None
