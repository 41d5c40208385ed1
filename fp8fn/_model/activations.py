"""What a module of experts does between its two layers, in a form that a graph can take."""

import copy
import functools
import itertools
import weakref
from typing import Any

from torch import Tensor, nn

from fp8fn._internals import has_hooks, tensor_dicts
from fp8fn._layers.grouped.mlp import ACTIVATIONS
from fp8fn._model.huggingface.experts import ExpertsLayout, activate

_numbers = itertools.count()
_by_settings = weakref.WeakValueDictionary[Any, "Activation"]()


def is_repeatable(module: nn.Module, layout: ExpertsLayout) -> bool:
    """Whether backward may run the activation again, and need give nothing else a gradient."""
    own = {name for held in tensor_dicts(module) for name in held}
    return (
        own == {*layout.weights, *layout.biases}
        and not getattr(module, "has_post_expert_norm", False)
        and not any(
            any(tensor_dicts(part)) or has_hooks(part) or isinstance(part, (nn.Dropout, nn.RReLU))
            for part in module.modules()
            if part is not module
        )
    )


class Activation:
    """A weightless copy of a module, which `ACTIVATIONS` has under `name` while it lives."""

    def __init__(self, shell: nn.Module) -> None:
        self.shell, self.name = shell, f"activation {next(_numbers)}"
        ACTIVATIONS[self.name] = self

    def __call__(self, x: Tensor) -> Tensor:
        return activate(self.shell, x)

    def __reduce__(self) -> tuple[Any, tuple[nn.Module]]:
        return _shared, (self.shell,)


def activation_of(module: nn.Module, layout: ExpertsLayout) -> Activation | None:
    if not is_repeatable(module, layout):
        return None
    shell = copy.deepcopy(module)
    for name in (*layout.weights, *layout.biases):
        delattr(shell, name)
    return _shared(shell)


def _shared(shell: nn.Module) -> Activation:
    """Modules that are alike get one `Activation`, and so their compiled blocks share a graph."""
    torchs = vars(nn.Module()).keys() - {"training"}
    settings = tuple(
        (type(part), *[(key, _value(x)) for key, x in vars(part).items() if key not in torchs])
        for part in shell.modules()
    )
    return _by_settings.get(settings) or _by_settings.setdefault(settings, Activation(shell))


def _value(x: Any) -> Any:
    """Plain data and configs count by their values, and all else by identity."""
    if isinstance(x, functools.partial):
        return _value([x.func, x.args, list(x.keywords.items())])
    if type(x) in (list, tuple):
        return tuple(map(_value, x))
    if hasattr(x, "to_diff_dict"):
        return type(x), repr(x.to_dict())
    return repr(x) if x is None or isinstance(x, (int, float, str)) else id(x)
