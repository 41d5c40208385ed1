"""Recognising the stacked experts of transformers, and the routers beside them."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8fn._model.huggingface.modules import known_class
from fp8fn._names import join_name

_ROUTERS = ("gate", "router", "shared_expert_gate")
_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_BIASES = ("e_score_correction_bias", "expert_bias")


class ExpertsLayout(NamedTuple):
    """How a module holds its experts.

    Attributes:
        up, down: the names of the two stacks of weights. A bias has "_bias" after its weight's.
        transposed: whether they are [E, K, N], and not [E, N, K].
    """

    up: str
    down: str
    transposed: bool
    has_bias: bool

    @property
    def weights(self) -> tuple[str, str]:
        return self.up, self.down

    @property
    def biases(self) -> tuple[str, ...]:
        return (f"{self.up}_bias", f"{self.down}_bias") if self.has_bias else ()

    @property
    def has_gate(self) -> bool:
        return self.up == "gate_up_proj"


def experts_layout(module: Any) -> ExpertsLayout | None:
    """That of a module behind transformers' experts interface or of Llama 4's, and else None."""
    if known_class(module, ["Llama4TextExperts"]):
        return ExpertsLayout("gate_up_proj", "down_proj", True, False)
    if not hasattr(type(module), "_apply_gate") or "is_transposed" not in vars(module):
        return None
    up = "gate_up_proj" if module.has_gate else "up_proj"
    return ExpertsLayout(up, "down_proj", module.is_transposed, module.has_bias)


def find_experts(module: nn.Module) -> dict[str, ExpertsLayout]:
    """The modules that hold experts, by name."""
    layouts = {name: experts_layout(owner) for name, owner in module.named_modules()}
    return {name: layout for name, layout in layouts.items() if layout}


def parent_of(module: nn.Module, name: str) -> nn.Module:
    return module.get_submodule(name.rpartition(".")[0])


def routers_of(module: nn.Module, experts: str) -> list[str]:
    """The names of the modules that weigh the `experts`, and of all modules within those."""
    prefix, children = experts.rpartition(".")[0], parent_of(module, experts).named_children()
    routers = [(join_name(prefix, key), child) for key, child in children if key in _ROUTERS]
    return [name for path, router in routers for name, _ in router.named_modules(prefix=path)]


def top_k(module: nn.Module, experts: str) -> int:
    """The number of `experts` that a token goes to, or 1 if nothing says."""
    owners = [*map(module.get_submodule, routers_of(module, experts)), parent_of(module, experts)]
    owners.append(getattr(module.get_submodule(experts), "config", module))
    found = (getattr(owner, key, None) for owner in owners for key in _TOP_K)
    return next((k for k in found if isinstance(k, int)), 1)


def router_bias(module: nn.Module, experts: str) -> str | None:
    """The name of the tensor that steers the choice of `experts`, if it has an entry for each."""
    prefix, parent = experts.rpartition(".")[0], parent_of(module, experts)
    tensors = (*parent.named_buffers(prefix), *parent.named_parameters(prefix))
    number = len(module.get_parameter(join_name(experts, "down_proj")))
    found = (name for name, x in tensors if x.numel() == number)
    return next((name for name in found if name.rpartition(".")[2] in _BIASES), None)


def activate(experts: Any, x: Tensor) -> Tensor:
    """What the module does with the result of its first layer."""
    if not getattr(experts, "has_gate", True):
        return experts.act_fn(x)
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(x)
    gate, up = x.chunk(2, dim=-1)
    return up * experts.act_fn(gate)
