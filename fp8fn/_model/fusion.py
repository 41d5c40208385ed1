"""Recognising RMSNorm and SwiGLU modules by what their code does, and giving them fused kernels."""

import dis
import operator
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fp8fn._internals import has_hooks
from fp8fn._layers.memo import Memo
from fp8fn._layers.rms_norm import rms_norm
from fp8fn._layers.route import autocast_dtype
from fp8fn._model.selection import Selection
from fp8fn._model.shared_inputs import link_siblings
from fp8fn._model.skeleton import mix_in
from fp8fn._recipe import quantizes
from fp8fn.kernels.formats import SOURCE_DTYPES

_NAMESPACES = {"torch", "nn", "functional", "F", "silu"}


def fuse(module: nn.Module, skeleton: nn.Module, selection: Selection) -> list[str]:
    """Change the modules of `skeleton` that are recognised in `module`, and return their names."""
    in_fp8 = {id(module.get_submodule(n)): r for n, r in selection.recipes.items() if quantizes(r)}
    apart = {id(module.get_submodule(name)) for name in selection.recomputed}
    at_once = {key: recipe for key, recipe in in_fp8.items() if key not in apart}
    fused = []
    for name, owner in module.named_modules() if in_fp8 else ():
        copy = skeleton.get_submodule(name)
        if "forward" in vars(copy):
            continue
        link_siblings(owner, copy, at_once)
        if (rounds_twice := _rms_norm_kind(owner)) is not None:
            vars(copy)["fp8_rounds_twice"] = rounds_twice
            mix_in(copy, _RmsNorm)
        elif parts := _swiglu_parts(owner):
            gate, up, down = (in_fp8.get(id(owner.get_submodule(part))) for part in parts)
            if not (gate and down) or gate != up or any(id(m) in apart for m in owner.children()):
                continue
            vars(copy)["fp8_parts"] = parts
            mix_in(copy, GatedMlp)
        else:
            continue
        copy.register_buffer("fp8_scope", None, persistent=False)
        fused.append(name)
    return fused


def _rms_norm_kind(module: nn.Module) -> bool | None:
    """`Normed.rounds_twice` if this is torch's RMSNorm or has the code of Llama's, or else None."""
    weight, forward = getattr(module, "weight", None), type(module).forward
    if not isinstance(weight, nn.Parameter) or weight.ndim != 1:
        return None
    if forward is nn.RMSNorm.forward:
        return False
    if "transformers" not in sys.modules or not hasattr(module, "variance_epsilon"):
        return None
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    known = LlamaRMSNorm.forward
    same = known.__module__ == LlamaRMSNorm.__module__ and _code(forward) == _code(known)
    return True if same else None


def _code(function: Any) -> list[tuple[str, Any]]:
    return [(step.opname, step.argval) for step in dis.get_instructions(function)]


def _swiglu_parts(module: nn.Module) -> tuple[str, str, str] | None:
    """The names of gate, up and down, if `module` does `gated_mlp` and nothing else."""
    children = dict(module.named_children())
    linears = [m for m in children.values() if type(m) is nn.Linear and m.bias is None]
    code = getattr(type(module).forward, "__code__", None)
    # Such code reads no other state and has no other effect, so one trace shows all that it does.
    if (
        len(linears) != 3
        or code is None
        or not {*code.co_names, *code.co_freevars} <= {*children, *_NAMESPACES}
        or any(has_hooks(m) or "forward" in vars(m) for m in children.values())
        or not all(m in linears or _is_silu(m) for m in children.values())
    ):
        return None
    try:
        graph = fx.Tracer().trace(module)
    except Exception:  # whatever it does with its argument, it is not just that
        return None
    return _match(list(graph.nodes), children)


def _is_silu(module: nn.Module) -> bool:
    name = f"{type(module).__module__}.{type(module).__name__}"
    return type(module) is nn.SiLU or name == "transformers.activations.SiLUActivation"


def _match(nodes: list[Any], children: dict[str, Any]) -> tuple[str, str, str] | None:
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
            parts = (gate.target, up.target, down.target)
            alike = children[gate.target].weight.shape == children[up.target].weight.shape
            return parts if len(set(parts)) == 3 and alike else None
    return None


class _RmsNorm:
    fp8_watcher = None

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        x, weight = (*args, *kwargs.values())[0], self.weight
        fits = (
            len(args) + len(kwargs) == 1
            and x.shape[-1:] == weight.shape
            and x.dtype in SOURCE_DTYPES
            and weight.dtype in SOURCE_DTYPES
            and self.fp8_watcher is None
        )
        if fits and self.fp8_rounds_twice:
            return rms_norm(x, weight, self.variance_epsilon, True, Memo(self.fp8_scope))
        # For 16 bits, torch's own has a default eps and an autocast rule that vary by version.
        if fits and x.dtype == weight.dtype == torch.float32:
            eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
            return rms_norm(x, weight, eps, False, Memo(self.fp8_scope))
        if fits and x.dtype == weight.dtype and self.eps is not None and not autocast_dtype(x):
            return rms_norm(x, weight, self.eps, False, Memo(self.fp8_scope))
        return super().forward(*args, **kwargs)  # type: ignore[misc]


class GatedMlp:
    """Hands its three layers to `gated_mlp`, unless `fp8_parts` has been emptied."""

    fp8_watcher = None

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        if not self.fp8_parts or self.fp8_watcher is not None or len(args) + len(kwargs) != 1:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        gate, up, down = [getattr(self, name) for name in self.fp8_parts]
        return gate.gated((*args, *kwargs.values())[0], up, down)
