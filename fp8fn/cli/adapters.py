"""LoRA's settings, the layers that they choose, and the PEFT model that they make."""

import copy
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8fn._checks import nearest
from fp8fn._model.huggingface.modules import is_conv1d
from fp8fn._model.linear import is_linear, obstacle
from fp8fn._names import is_inside
from fp8fn.checkpoint._architecture import towers
from fp8fn.cli import UserError, as_user_error

_ALL_LINEAR = "all-linear"  # PEFT's word for the default


class Adapters(NamedTuple):
    """`targets` are PEFT's target_modules: layers' whole names, or their last parts."""

    rank: int
    alpha: float
    targets: list[str]

    def added_to(self, base: Any, origin: str) -> Any:
        """A PeftModel around a copy of `base`, on the meta device, that names `origin` as base."""
        import peft

        base = copy.deepcopy(base)
        layers = {name: m for name, m in base.named_modules() if _is_named(name, self.targets)}
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=int(self.alpha) if self.alpha % 1 == 0 else self.alpha,
            target_modules=self.targets,
            fan_in_fan_out=any(map(is_conv1d, layers.values())),
        )
        with (
            as_user_error("cannot add adapters to these --lora-targets: "),
            torch.device("meta"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", module="peft")  # of ties, which export takes care of
            module = peft.get_peft_model(base, config)
        config = module.peft_config["default"]
        config.base_model_name_or_path = origin
        config.target_modules = set(self.targets)  # PEFT shortens a long list to the last parts
        return module


def choose_targets(base: Any, wanted: Sequence[str] | None) -> list[str]:
    """The `targets` for these names and globs, by default the language model's linear layers."""
    modules, head, outside = dict(base.named_modules()), base.get_output_embeddings(), towers(base)
    linears = [
        name
        for name, layer in modules.items()
        if is_linear(layer) and not obstacle(layer, modules[name.rpartition(".")[0]])
    ]
    usual = [
        name
        for name in linears
        if modules[name] is not head and not any(name == x or is_inside(name, x) for x in outside)
    ]
    layers = linears + [name for name, layer in modules.items() if isinstance(layer, nn.Embedding)]
    chosen: set[str] = set()
    for target in wanted or [_ALL_LINEAR]:
        named = [name for name in layers if _is_named(name, [target])]
        named = [name for name in named if name in usual] or named
        globs = (target, f"*.{target}", f"{target}.*", f"*.{target}.*")
        matched = [name for name in usual if any(fnmatchcase(name, glob) for glob in globs)]
        matched = matched or [name for name in layers if fnmatchcase(name, target)]
        found = usual if target == _ALL_LINEAR else named or matched
        if not found:
            last = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(
                f"the LoRA target {target!r} matches no linear layer or embedding. The nearest "
                f"names are {nearest(target, last)}."
            )
        chosen.update(found)
    # PEFT takes a bare gate_proj or down_proj for the stacked experts' weights too.
    stacked = any(x.ndim > 2 and "expert" in name for name, x in base.named_parameters())
    others = modules.keys() - chosen
    return sorted({_shortest(name, others, 1 + stacked) for name in chosen})


def _is_named(name: str, targets: Sequence[str]) -> bool:
    """As PEFT matches a list of names."""
    return any(name == target or name.endswith(f".{target}") for target in targets)


def _shortest(name: str, others: set[str], parts: int) -> str:
    """The last `parts` of `name`, if they name none of the `others`."""
    last = ".".join(name.split(".")[-parts:])
    return name if any(_is_named(other, [last]) for other in others) else last
