"""A tensor-parallel plan as it applies to one module on one rank."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fp8fn._model.linear import is_linear, obstacle
from fp8fn._names import fold_name, is_inside
from fp8fn._text import printable
from fp8fn.parallel._sharding.parts import Span

Spans = tuple[Span, ...]
CONFIG = "config."  # before the name of a size that a module reads from its config


@dataclass
class Assignment:
    """All keys are names of submodules.

    Attributes:
        styles: the style of each submodule that has one.
        parts: the sizes of the projections that a column layer holds end to end.
        rows: for a column layer that every rank stores whole, as when it has fewer heads than
            there are ranks, the output features that this rank computes.
        slices: for a parameter with entries for each head, the dim and this rank's entries.
        items: for a list with a module for each head, the numbers of this rank's.
        sizes: the numbers of heads and the widths that a module has on this rank.
        norms: the whole width of a norm that spans the features of all ranks.
        last: layers that run after the tokens have been gathered for good.
        whole: the linear layers in blocks for which no sharding was found.
    """

    styles: dict[str, str] = field(default_factory=dict)
    parts: dict[str, tuple[int, ...]] = field(default_factory=dict)
    rows: dict[str, Spans] = field(default_factory=dict)
    slices: dict[str, dict[str, tuple[int, Spans]]] = field(default_factory=dict)
    items: dict[str, list[int]] = field(default_factory=dict)
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)
    norms: dict[str, int] = field(default_factory=dict)
    last: Sequence[str] = ()
    whole: Sequence[str] = ()

    @property
    def sequence_parallel(self) -> bool:
        return "split" in self.styles.values()

    def has_all_tokens(self, name: str) -> bool:
        """Whether a module in the style "gather_values" has gathered them for this submodule."""
        outer = [name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)]
        return any(self.styles.get(x) == "gather_values" or x in self.last for x in outer)

    def describe(self) -> str:
        """For the printed model."""
        lines = [f"tp {'shards' if self.sequence_parallel else 'does not shard'} the tokens"]
        whole = dict.fromkeys(fold_name(name, every=True)[0] for name in self.whole)
        lines += [f"tp leaves whole: {printable(', '.join(whole))}"] if whole else []
        return "".join(f"\n  {line}" for line in lines) if self.styles else ""

    def check_recomputed(self, recomputed: list[str]) -> None:
        gathering = [name for name, style in self.styles.items() if style == "gather"]
        for name, part in itertools.product(gathering, recomputed):
            if is_inside(part, name):
                raise ValueError(
                    f"parallelize: {part!r} cannot be recomputed apart from {name!r}, which "
                    "gathers its input. Make remat match that module, or one around it."
                )


def resize(module: Any, sizes: Mapping[str, int]) -> None:
    """Give a module these sizes, and a config of its own if any of them is the config's."""
    of_config = {key.removeprefix(CONFIG): n for key, n in sizes.items() if key.startswith(CONFIG)}
    vars(module).update({key: n for key, n in sizes.items() if not key.startswith(CONFIG)})
    if of_config:
        module.config = copy.copy(module.config)
        vars(module.config).update(of_config)


def with_first(args: Any, kwargs: Any, change: Callable[[Tensor], Tensor]) -> tuple[Any, Any]:
    """The arguments, with the first tensor among them changed."""
    if args and isinstance(args[0], Tensor):
        return (change(args[0]), *args[1:]), kwargs
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    name = "hidden_states" if "hidden_states" in names else names[0]
    return args, {**kwargs, name: change(kwargs[name])}


def parent_name(name: str) -> str:
    return name.rpartition(".")[0]


def can_shard(module: nn.Module, name: str) -> bool:
    """Whether a submodule is a linear layer that holds its weight and only multiplies by it."""
    layer, parent = module.get_submodule(name), module.get_submodule(parent_name(name))
    return (
        is_linear(layer)
        and obstacle(layer, parent) is None
        and "weight" in dict(layer.named_parameters(recurse=False))
    )


def features(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's N and K."""
    rows, columns = layer.get_parameter("weight").shape
    return (rows, columns) if isinstance(layer, nn.Linear) else (columns, rows)
